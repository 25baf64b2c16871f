"""`clefkit run build`: fit, predict, score and publish a run."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from clefkit.api import Reporter, TemporaryFolder
from clefkit.api.systems import Member
from clefkit.distributed.group import current_group, main_process_first
from clefkit.distributed.launch import launch, needs_launch
from clefkit.distributed.torchrun import join_group
from clefkit.loader.running import explaining_full_gpu, running_plugins
from clefkit.output import WarningLog, default_reporter
from clefkit.pipeline.estimate import Estimate, TimedLog, estimate_job
from clefkit.pipeline.final_fit import chain_for_upload
from clefkit.pipeline.job import Job, prepare_job
from clefkit.pipeline.plausibility import refuse_gold_files
from clefkit.pipeline.publish import BuildResults, publish
from clefkit.pipeline.recipe.recipe import Recipe, packed, unpacked
from clefkit.pipeline.results import score_stages
from clefkit.pipeline.stages.chain import Labels, count_requests
from clefkit.pipeline.stages.kinds import RemoteStage
from clefkit.pipeline.tracking import MetricsLog, checked_trackers, logging_metrics
from clefkit.pipeline.trial import try_stages
from clefkit.store import runs as store
from clefkit.store.cleaning import Journal
from clefkit.store.files import explaining_failed_writes
from clefkit.store.reuse import ReusePolicy, refitting
from clefkit.store.runs import PathLike, Run
from clefkit.store.steps import StepCache


@dataclass(frozen=True, kw_only=True)
class Preview:
    """What a build would do."""

    folder: Path
    recipe: Recipe
    """With every option resolved."""
    sizes: dict[str, int]
    fitted: dict[str, bool]
    """For each member, whether its model is already in the cache."""
    shares: dict[str, str]
    """For a member with the same fit as an earlier member, that member's label."""
    requests: dict[str, int] = field(default_factory=dict)
    """For each url that would get images, the number of requests if no reply is stored yet."""
    estimate: Estimate | None = None
    """The build's time, disk and memory. Only a preview with `download` has one."""


@running_plugins()
def build_run(
    recipe: Recipe,
    *,
    name: str | None = None,
    runs: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    force: bool = False,
    refit: bool = False,
    trial: bool = True,
    devices: int = 1,
    log_to: Sequence[str] = (),
    reporter: Reporter | None = None,
) -> Run:
    """Build a run, reusing every step that is already done.

    `overrides` are settings that win over all that the recipe states. `force` lets the run
    replace another of the same name. `refit` trains every stage again, and other runs keep their
    models. With `trial`, each stage first runs on a few images. With several `devices`, torchrun
    starts a process for each. `log_to` names trackers that get the curves and scores:
    `tensorboard`, `wandb` or `mlflow`.
    """
    log_to, reporter = checked_trackers(log_to), reporter or default_reporter()
    request: dict[str, Any] = {"name": name, "overrides": dict(overrides or {}), "force": force}
    root = store.runs_folder(runs)
    if needs_launch(devices):
        with TemporaryFolder() as sources:
            request |= {"recipe": packed(recipe, sources, reporter), "runs": root}
            request |= {"refit": refit, "log_to": log_to, "trial": trial}
            folder = launch(devices, _build_in_worker, request, reporter)
        return store.open_run(folder)
    with join_group(reporter) as (group, log):
        with (
            open_job(recipe, root, log, refit=refit, **request) as (job, journal),
            logging_metrics(job, log_to) if group.is_main else nullcontext() as metrics,
        ):
            results = _fit_and_predict(job, log, metrics, trial)
            if journal:
                publish(job, results, list(journal.used), log, force)
        # A network disk may still tell the other processes that the folder is missing.
        return group.from_main(partial(store.open_run, job.folder))


@contextmanager
def open_job(
    recipe: Recipe,
    runs: Path,
    log: WarningLog,
    *,
    overrides: Mapping[str, Any],
    name: str | None = None,
    force: bool = False,
    refit: bool = False,
) -> Iterator[tuple[Job, Journal | None]]:
    """Yield a job that is ready to train, and in the main process the journal of its steps."""
    cache_root, command = runs / store.CACHE, repr([recipe, name, overrides])
    with (
        explaining_failed_writes(runs),
        explaining_full_gpu(),
        Journal(cache_root) if current_group().is_main else nullcontext() as journal,
        refitting(cache_root, command) if refit else nullcontext() as refit_id,
    ):
        cache = StepCache(cache_root, log, reuse=ReusePolicy(refit=refit_id), journal=journal)
        prepare = partial(prepare_job, recipe, cache, name=name, overrides=overrides, force=force)
        yield main_process_first(partial(prepare, fetch=True)), journal


@running_plugins()
def preview_run(
    recipe: Recipe,
    *,
    name: str | None = None,
    runs: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    force: bool = False,
    refit: bool = False,
    download: bool = False,
    trial: bool = True,
    devices: int = 1,
    reporter: Reporter | None = None,
) -> Preview:
    """Check a recipe and its data as `build_run` would, but keep no model and write no run.

    With `download`, fetch the pretrained models, and estimate the build's cost from a few real
    steps of each stage. `trial` and `devices` are those of the build that is meant.
    """
    reuse = ReusePolicy(refit=uuid.uuid4().hex if refit else None)
    log = TimedLog(reporter)
    cache = StepCache(store.runs_folder(runs) / store.CACHE, log, reuse=reuse)
    job = prepare_job(recipe, cache, name=name, overrides=overrides or {}, force=force, fetch=False)
    reading = log.seconds
    refuse_gold_files(job)
    stages = job.predictor.chain.stages
    for stage in stages:
        if isinstance(stage, RemoteStage):
            stage.announce()
    estimate = estimate_job(job, reading, trial=trial, devices=devices) if download else None
    readable = sum(bool(image.digest) for images in job.to_predict.values() for image in images)
    members = [stage for stage in stages if isinstance(stage.plugin, Member)]
    waiting = [
        stage.label for stage in stages if not stage.use_unseen_runs(job.fit_data, fit=False)
    ]
    status = {stage.label: stage.fit_status(job.fit_data) for stage in members}
    keys = {label: key for label, (key, _) in status.items()}
    first = {key: label for label, key in reversed(keys.items())}
    return Preview(
        folder=job.folder,
        recipe=job.recipe,
        sizes=job.sizes,
        fitted={label: cached and label not in waiting for label, (_, cached) in status.items()},
        shares={label: first[key] for label, key in keys.items() if first[key] != label},
        requests=count_requests(stages, readable, job.sizes["train"], job.sizes["tune"]),
        estimate=estimate,
    )


def _fit_and_predict(
    job: Job, reporter: Reporter, metrics: MetricsLog | None, trial: bool
) -> BuildResults:
    predictor, fit_data = job.predictor, job.fit_data
    sizes = ", ".join(f"{size:,} {split}" for split, size in job.sizes.items())
    reporter.note(f"Edition {predictor.edition.name}; images: {sizes}.")
    refuse_gold_files(job)
    if trial:
        try_stages(job)
    predictor.fit(fit_data)

    def predict(split: str, title: str) -> dict[str, Labels]:
        return predictor.predict(job.to_predict[split], title) if split in job.to_predict else {}

    valid = predict("valid", "validation")
    tune = predict("tune", "tune")
    scores = score_stages(job, tune, valid)
    if metrics:
        metrics.add_scores(scores)
    everything = job.everything if job.recipe.split.final else None
    final = chain_for_upload(predictor.chain, everything, predictor.cache)
    predictor = replace(predictor, chain=final)
    test = predict("test", "test")
    last = predictor.last
    return BuildResults(
        predictor=predictor,
        scores=scores,
        tune=tune.get(last),
        valid=valid.get(last),
        test=test.get(last),
        metrics=metrics.points if metrics else [],
    )


def _build_in_worker(recipe: Mapping[str, Any], **arguments: Any) -> str:
    return str(build_run(unpacked(recipe), **arguments).folder)
