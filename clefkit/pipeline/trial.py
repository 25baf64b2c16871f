"""The trial: before any training, each stage that is not cached fits and predicts in miniature.

It runs the plugins' own code, with their real models and options, and `clefkit.nn.train` takes a
single step. What it makes is thrown away.
"""

import copy
import gc
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, TypeVar

from clefkit.api import Affects, DraftOptions, Example, ImageFile, Predictions, TemporaryFolder
from clefkit.api.stopwatch import Stopwatch
from clefkit.distributed.group import current_group, single_process
from clefkit.errors import ClefkitError
from clefkit.output import SilentReporter
from clefkit.pipeline.job import Job
from clefkit.pipeline.stages.chain import Chain, count_requests
from clefkit.pipeline.stages.fit_data import FitData, Fold, unlabelled
from clefkit.pipeline.stages.keys import identity_of, images_key
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.pipeline.stored_run import StoredRun
from clefkit.store.keys import digest
from clefkit.store.reuse import Dependencies
from clefkit.store.step_files import Step, read_step
from clefkit.store.steps import StepCache

ImageT = TypeVar("ImageT", bound=ImageFile)

# Images of train, and of tune. A plugin may need more than the first, as to form 100 clusters.
_FEW, _MORE = (16, 8), (512, 128)


def try_stages(job: Job) -> None:
    """Raise the error of the first stage that fails in miniature."""
    chain, cache, group = job.predictor.chain, job.predictor.cache, current_group()
    if not (tried := group.from_main(partial(_uncached, chain, job.fit_data, cache))):
        return
    # The other stages train nothing, and the build needs their predictions anyway.
    real = Chain([stage for stage in chain.stages if stage.label not in tried])
    real.fit(job.fit_data)
    images = [image for image in next(iter(job.to_predict.values())) if image.digest]
    labels = (stage.label for stage in real.stages)
    outputs = dict(zip(labels, real.predict(images), strict=True))
    cache.reporter.note("Trying each stage on a few images first.")
    # In one process, as several could not agree to try again after only one had failed.
    group.from_main(partial(_try_all, job, images, outputs))


@single_process()
def _uncached(chain: Chain, data: FitData, cache: StepCache) -> list[str]:
    """Return the labels of the stages that this build has to fit, but for files and servers."""
    lookup = TrialCache(cache, None)
    copies = [with_cache(stage.unfitted(lookup), lookup, StoredRun) for stage in chain.stages]
    members, later = copies[: len(chain.members)], copies[len(chain.members) :]
    uncached = [member.label for member in members if _has_to_train(member, data)]
    if not uncached:
        with suppress(NotCachedError):
            Chain(copies).fit(data)
    return uncached + [stage.label for stage in later if not stage.is_fitted]


def _has_to_train(member: Stage[Any], data: FitData) -> bool:
    if count_requests([member], 1, 0, 0):
        return False  # The prompts of a miniature would differ, and be paid for in vain.
    try:
        member.use_unseen_runs(data)
    except NotCachedError:
        return True
    return member.is_trained and not member.fit_status(data)[1]


@single_process()
def _try_all(job: Job, images: Sequence[ImageFile], outputs: Mapping[str, Output]) -> None:
    chain, real_cache = job.predictor.chain, job.predictor.cache
    with (
        # Beside the cache, so that a large model is linked and not copied.
        TemporaryFolder(real_cache.root) as folder,
        real_cache.reporter.progress("Trial", len(chain.stages) - len(outputs)) as advance,
    ):
        cache = TrialCache(real_cache, folder)
        done: list[Stage[Any]] = []
        for stage in _miniatures(chain, cache):
            if stage.label not in outputs:
                earlier = done if len(done) >= len(chain.members) else []
                stage = _try(stage, _TrialChain(earlier, outputs), job.fit_data, images)
                advance(1)
            done.append(stage)


def _miniatures(chain: Chain, cache: StepCache) -> list[Stage[Any]]:
    """Copy the stages into the trial's cache. Members that differ in seed or fold share a fit."""
    stages = [with_cache(stage, cache, TrialRun) for stage in chain.stages]
    first: dict[str, Any] = {}
    for stage in stages:
        if stage.is_fitted:
            continue
        stage.fold = None
        if stage.is_trained:
            unseeded = identity_of(stage.plugin.model_copy(update={"seed": 0}), Affects.DECISION)
            stage.plugin = first.setdefault(digest(unseeded), stage.plugin)
        elif isinstance(stage.plugin, DraftOptions):
            stage.plugin = stage.plugin.model_copy(update={"drafts": "in-sample"})
    return stages


def _try(
    stage: Stage[Any], earlier: Chain, data: FitData, images: Sequence[ImageFile]
) -> Stage[Any]:
    """Return the stage, fitted on a few images or, if that fails, on more."""

    def attempt(train: Sequence[Example], tune_size: int) -> Stage[Any]:
        small = data.with_examples(train, spread(data.training.tune, tune_size))
        predicted = spread(images, tune_size)
        stage.cache.splits[:] = [unlabelled(train), small.tune_images, predicted]
        chain = replace(earlier, stages=[*earlier.stages, stage.unfitted(stage.cache)])
        chain.fit(small)
        chain.predict(predicted)
        return chain.stages[-1]

    train = data.training.train
    with suppress(Exception):  # A plugin can raise anything.
        return attempt(spread(train, _FEW[0]), _FEW[1])
    gc.collect()  # A failed fit leaves its model in reference cycles, on the device.
    of_each_concept = {cui: example for example in train for cui in example.concepts}
    chosen = {example.id for example in (*spread(train, _MORE[0]), *of_each_concept.values())}
    try:
        return attempt([example for example in train if example.id in chosen], _MORE[1])
    except Exception as error:
        note = f"{stage.label} failed in its trial, before any training."
        if len(chosen) < len(train) or len(data.training.tune) > _MORE[1]:
            note += f" If it needs more than these {len(chosen):,} images, pass --no-trial."
        if isinstance(error, ClefkitError):
            error.args = (f"{error}\n{note}",)
        else:
            error.add_note(note)
        raise


def spread(images: Sequence[ImageT], count: int) -> list[ImageT]:
    """Take images from all over the split, as neighbouring IDs are often of one article."""
    return list(images[:: max(1, len(images) // count)][:count])


def with_cache(stage: Stage[Any], cache: StepCache, run_class: type[StoredRun]) -> Stage[Any]:
    """Return a copy of the stage whose steps, and those of the runs that it uses, go to `cache`."""
    moved = copy.copy(stage)
    moved.cache = cache
    runs = {key: run for key, run in stage.upstream.items() if isinstance(run, StoredRun)}
    moved.use_runs({key: run_class(run.folder, cache) for key, run in runs.items()})
    return moved


class NotCachedError(Exception):
    """A `TrialCache` with no folder was asked for a step of this kind that is not done."""


class TrialCache(StepCache):
    """Reads the build's cache, and writes new steps into `folder`. With none, it makes no step."""

    is_trial = True

    def __init__(
        self, real: StepCache, folder: Path | None, stopwatch: Stopwatch | None = None
    ) -> None:
        super().__init__(real.root, SilentReporter(), reuse=real.reuse)
        self._folder, self.splits_of_build, self.stopwatch = folder, real.splits, stopwatch

    def at(self, root: Path) -> StepCache:
        other = TrialCache(super().at(root), self._folder, self.stopwatch)
        other.splits = self.splits
        return other

    def find(self, kind: str, key: str) -> Step | None:
        if self._folder and (own := self._folder / kind / key).is_dir():
            return read_step(own)
        return super().find(kind, key)

    def _home(self, kind: str, key: Mapping[str, Any], depends: Dependencies) -> Path:
        home = super()._home(kind, key, depends)
        name, retry = self._look_up(home, depends)
        if name and not retry:
            return home
        if self._folder is None:
            raise NotCachedError(kind)
        return self._folder / kind / home.name


class TrialRun(StoredRun):
    """A run that is never fitted again. Leaks cannot harm a model that is thrown away."""

    def unseen(self, data: FitData, fold: Fold | None, fit: bool) -> StoredRun:
        return self

    def predict_unseen(self, images: Sequence[ImageFile]) -> Predictions[Any]:
        return self.predict(images)


@dataclass(frozen=True)
class _TrialChain(Chain):
    real: Mapping[str, Output]
    """By label, the predictions for a whole split of the stages that are not tried."""

    def _output(
        self, stage: Stage[Any], images: Sequence[ImageFile], inputs: Sequence[Output]
    ) -> Output:
        if (real := self.real.get(stage.label)) is None:
            return stage.predict(images, inputs)
        known, key = real.predictions, digest([real.id, images_key(images)])
        if {image.id for image in images} <= {image.id for image in known.images}:
            return Output(key, known.of(images))
        if not count_requests([stage], len(images), 0, 0):
            return stage.predict(images, inputs)
        # Other images' captions serve as drafts, so that the trial adds no paid request.
        return repeated(real, images)


def repeated(output: Output, images: Sequence[ImageFile]) -> Output:
    """Give these images the predictions of an output's own, in turn."""
    known = output.predictions
    others = [image for image, _ in zip(cycle(known.images), images)]
    return Output(digest([output.id, images_key(images)]), replace(known.of(others), images=images))
