"""The models that make the upload. Unlike those that are scored, they may have seen every image."""

import copy
from typing import Any

from clefkit.api import FinishedRun
from clefkit.errors import ClefkitError, UsageError
from clefkit.pipeline.stages.chain import Chain
from clefkit.pipeline.stages.fit_data import FitData
from clefkit.pipeline.stages.stage import Stage
from clefkit.pipeline.stored_run import StoredRun, run_of, runs_within
from clefkit.store.manifest import WEIGHT_OPTIONS
from clefkit.store.seen_images import short_digests
from clefkit.store.steps import StepCache


def chain_for_upload(chain: Chain, everything: FitData | None, cache: StepCache) -> Chain:
    """Return the chain with its final fits, or the chain itself if it has none.

    With `everything`, all labelled images, each member is fitted on those, through any depth of
    runs. Without it, the runs that have a final fit of their own use that.
    """
    stages = [_stage_for_upload(stage, everything, cache) for stage in chain.stages]
    is_same = all(new is old for new, old in zip(stages, chain.stages, strict=True))
    return chain if is_same else Chain(stages)


def check_final_fit(chain: Chain, everything: FitData) -> None:
    """Fail before any training unless the members can be fitted on all labelled images."""
    _check_runs(chain, everything)
    chains = [chain, *(run.chain for run in runs_within(chain))]
    if not any(stage.is_trained for inner in chains for stage in inner.members):
        raise UsageError("split.final has nothing to fit: every member is a file. Leave it out.")


def _check_runs(chain: Chain, everything: FitData) -> None:
    for run in filter(None, map(run_of, chain.members)):
        if run.is_final:
            continue
        try:
            run.require_files()
            data = run.everything(everything)
        except ClefkitError as error:
            raise ClefkitError(
                f"split.final cannot fit {run} again. {error} Build that run here from its "
                "recipe, or leave out split.final."
            ) from None
        _check_runs(run.chain, data)


def _stage_for_upload(
    stage: Stage[Any], everything: FitData | None, cache: StepCache
) -> Stage[Any]:
    refits = everything is not None and stage.is_trained
    runs: dict[str, FinishedRun] = {}
    for option, run in stage.upstream.items():
        if not isinstance(run, StoredRun):
            continue
        if run is run_of(stage):
            final = _run_for_upload(run, everything, cache)
        elif not stage.is_fitted_with(option) or (refits and option in WEIGHT_OPTIONS):
            final = _run_for_upload(run, everything if _shares(run, everything) else None, cache)
        else:
            continue  # The stage learns from its predictions, which must be those for new images.
        if final is not run:
            runs[option] = final
    if runs:
        stage = copy.copy(stage)
        stage.use_runs(runs)
    return stage.refit_on_all(everything, cache) if everything and refits else stage


def _run_for_upload(run: StoredRun, everything: FitData | None, cache: StepCache) -> StoredRun:
    is_whole = everything is None or run.run.manifest.final_fit_reaches_runs or run is run.as_stored
    if run.is_final and is_whole:
        return run.as_stored
    everything = everything and run.everything(everything)
    if (final := chain_for_upload(run.chain, everything, cache)) is run.chain:
        return run
    trained = everything.training.train if everything else ()
    return run.with_chain(final, run.seen_images | final.seen_images(trained, ()), run.other_data)


def _shares(run: StoredRun, everything: FitData | None) -> bool:
    """Say whether a run is of this data set, and so gains from a fit on all its labelled images."""
    if everything is None or not run.has_data(everything):
        return False
    images = short_digests(everything.training.train)
    return 2 * len(images & run.as_stored.seen_images.trained) > len(images)
