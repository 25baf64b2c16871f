"""Looks up which steps of a build the cache lacks. It makes none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from clefkit.api import DraftOptions, ImageFile
from clefkit.pipeline.final_fit import chain_for_upload
from clefkit.pipeline.job import Job
from clefkit.pipeline.stages.chain import Chain
from clefkit.pipeline.stages.kinds import DecidingStage
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.pipeline.stored_run import StoredRun, run_of
from clefkit.pipeline.trial import NotCachedError, TrialCache, with_cache


@dataclass(kw_only=True)
class Uncached:
    """What the cache lacks of a stage."""

    stage: Stage[Any]
    """A copy that only reads the cache. It is fitted, if its fit is there."""
    images: dict[str, Sequence[ImageFile]]
    """Those of each split that it predicts for."""
    splits: list[str]
    """Those that it has yet to predict."""
    fit: bool = True
    final_fit: bool = False
    refits: bool = False
    """Whether its runs have to be fitted again, as they have seen images that it holds out."""
    drafts: bool = False
    """Whether the earlier stages have yet to write the drafts that it learns from."""
    sample: Output | None = None
    """Its cached predictions for some split."""


def uncached_of(job: Job) -> list[Uncached]:
    """Return an entry for each stage, with the baseline's last."""
    lookup, chain = TrialCache(job.predictor.cache, None), job.predictor.chain
    stages = [with_cache(one.unfitted(lookup), lookup, StoredRun) for one in job.predictor.stages]
    members, count = len(chain.members), len(chain.stages)
    return [
        _look_up(job, Chain(stages[: at + 1] if members <= at < count else [stage]), at == count)
        for at, stage in enumerate(stages)
    ]


def _look_up(job: Job, chain: Chain, is_baseline: bool) -> Uncached:
    """Look up the steps of a chain's last stage."""
    *earlier, stage = chain.stages
    data, options = job.fit_data, stage.plugin
    images: dict[str, Sequence[ImageFile]] = {
        split: own
        for split, images in job.to_predict.items()
        if (own := [image for image in images if image.digest or is_baseline])
    }
    everything = job.everything if job.recipe.split.final and not is_baseline else None
    found = Uncached(stage=stage, images=images, splits=list(images))
    found.final_fit = bool(everything and (stage.is_trained or run_of(stage)))
    found.refits = bool(_missing_step(lambda: stage.use_unseen_runs(data)))
    if run_of(stage) and not found.refits:
        stage.is_fitted = True  # Its fit does nothing, and the run's predictions do not need it.
    elif _missing_step(lambda: chain.fit(data)) and not hasattr(stage, "fitted"):
        found.drafts = isinstance(options, DraftOptions) and (
            not all(other.is_fitted for other in earlier)
            or bool(_missing_step(lambda: Chain(earlier).drafts(data, options, stage)))
        )
        return found
    found.fit, upload = False, [chain]
    if _missing_step(lambda: upload.append(chain_for_upload(chain, everything, stage.cache))):
        images = {split: own for split, own in images.items() if split != "test"}
    else:
        found.final_fit = False

    def predict(split: str) -> None:
        found.sample = (upload[-1] if split == "test" else chain).predict(images[split])[-1]

    # A tagger's scores may be there, and only its decisions missing. Those take no time.
    done = (None, "predict") if stage.is_trained and isinstance(stage, DecidingStage) else (None,)
    for split in images:
        if _missing_step(partial(predict, split)) in done:
            found.splits.remove(split)
    return found


def _missing_step(work: Callable[[], object]) -> str | None:
    """Return the kind of the first step of some work that is not cached."""
    try:
        work()
    except NotCachedError as error:
        return str(error)
    return None
