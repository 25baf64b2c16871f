"""The calls that `run auto` makes in its worker. Arguments and results are JSON values."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from clefkit.api import Evaluation, Label, Metric, ObjectiveOptions, Plugin, Reporter
from clefkit.api.idle import used_options
from clefkit.api.objective import RANKING, proxy_of
from clefkit.api.systems import Member
from clefkit.data.config import configured_settings
from clefkit.distributed.launch import launch, needs_launch
from clefkit.distributed.torchrun import join_group
from clefkit.errors import ClefkitError, UsageError
from clefkit.loader import registry
from clefkit.loader.classes import spec_name
from clefkit.loader.running import running_plugins
from clefkit.output import SilentReporter
from clefkit.pipeline.build import build_run, open_job, preview_run
from clefkit.pipeline.job import Job, data_of, edition_of, resolve_plan
from clefkit.pipeline.plausibility import refuse_gold_files
from clefkit.pipeline.recipe.options import Settings, class_of
from clefkit.pipeline.recipe.plan import IN_A_SWEEP, SPLIT_KEYS, task_of, with_plain_sums
from clefkit.pipeline.recipe.recipe import Recipe, unpacked
from clefkit.pipeline.stages.chain import make_stage
from clefkit.pipeline.stages.external_members import TUNE_ADVICE, RunMember
from clefkit.store.keys import digest
from clefkit.store.runs import CACHE
from clefkit.store.steps import StepCache
from clefkit.tasks import TASKS

Packed = Mapping[str, Any]
"""A recipe, from `packed`."""


@running_plugins()
def survey(
    rungs: Sequence[Mapping[str, Any]], overrides: Mapping[str, Any], runs: str, reporter: Reporter
) -> list[dict[str, Any]]:
    """Check each rung. Return its `overrides`, whether it `has_models`, and any `fault`.

    A fault in what the user typed is raised.
    """
    cache = StepCache(Path(runs) / CACHE, SilentReporter())
    first = unpacked(rungs[0]["recipe"])
    edition = edition_of(first, data := data_of(first, cache), cache)
    settings, found = Settings(overrides), []
    classes: list[type[Plugin]] = [ObjectiveOptions]
    for rung in rungs:
        recipe = unpacked(rung["recipe"])
        try:
            classes += (used := _classes_of(recipe))
            own = _overrides_for(used, settings)
            plan = with_plain_sums(resolve_plan(recipe, data, own, cache), edition)
            stages = [make_stage(one.label, one.system, plan.task, cache) for one in plan.stages()]
        except ClefkitError as error:
            if rung["is_own"] or not (rung["is_idle"] or _is_faulty(recipe, data, cache)):
                raise
            found.append({"overrides": {}, "has_models": False, "fault": str(error)})
            continue
        if not _can_refit(plan.systems):
            own["split.final"] = False
        has_models = all(stage.prepared() or not stage.plugin.models() for stage in stages)
        found.append({"overrides": own, "has_models": has_models, "fault": None})
    if unknown := settings.unknown_keys(classes, SPLIT_KEYS):
        raise UsageError("\n".join(f"No rung has the option {key}" for key in unknown))
    return found


def machine(reporter: Reporter) -> dict[str, Any]:
    """Return the bytes of the smallest CUDA card, and the extras that are installed."""
    import torch

    from clefkit.doctor.machine import installed_extras

    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {
        "card": min((card.total_memory for card in cards), default=0),
        "extras": [name for name, is_there in installed_extras().items() if is_there],
    }


def download(recipe: Packed, overrides: Mapping[str, Any], runs: str, reporter: Reporter) -> None:
    from clefkit.doctor.diagnosis import diagnose  # It imports torch.

    found = diagnose(
        unpacked(recipe),
        download=True,
        trial=False,
        runs=runs,
        overrides=overrides,
        reporter=reporter,
    )
    if problems := [needs.problem for needs in found.all_needs if needs.problem]:
        raise ClefkitError(problems[0])


def estimate(recipe: Packed, **arguments: Any) -> dict[str, Any]:
    preview = preview_run(unpacked(recipe), force=True, download=True, trial=False, **arguments)
    assert preview.estimate
    return asdict(preview.estimate)


@running_plugins()
def score(devices: int, reporter: Reporter, **request: Any) -> Any:
    """Fit a rung, and score it on tune. It predicts for no other split.

    With a `name`, it must be the run of that name as it stands.
    """
    if needs_launch(devices):
        return launch(devices, score, request | {"devices": 1}, reporter)
    recipe, runs, name = unpacked(request["recipe"]), Path(request["runs"]), request["name"]
    opening = partial(open_job, overrides=request["overrides"], name=name, force=not name)
    with join_group(reporter) as (_, log), opening(recipe, runs, log) as (job, _):
        refuse_gold_files(job)
        _require_rows(job)
        mix = _measure(job, request["objective"])
        job.predictor.fit(job.fit_data)
        chain = job.predictor.chain
        labels = job.predictor.predict(job.to_predict["tune"], "tune")[job.predictor.last]
        return {
            "values": _values(job, mix, labels),
            "measure": " + ".join(metric.name for metric, _ in mix),
            "tune": digest([image.digest for image in job.fit_data.tune_images]),
            "fits": digest([stage.fitted.key for stage in chain.stages]),
            "members": _members(job),
            "can_refit": _can_refit([stage.plugin for stage in chain.members]),
        }


def publish(recipe: Packed, **arguments: Any) -> None:
    build_run(unpacked(recipe), force=True, trial=False, **arguments)


def _can_refit(systems: Sequence[Plugin]) -> bool:
    """Say whether a final fit has anything to fit. A file cannot be fitted again."""
    return any(isinstance(system, Member | RunMember) for system in systems)


def _classes_of(recipe: Recipe) -> list[type[Plugin]]:
    kinds = {
        TASKS[task_of(recipe)].member_kind: recipe.taggers or recipe.captioners,
        "ensembler": [recipe.ensemble] if recipe.ensemble else [],
        "post-processor": recipe.post,
    }
    return [
        class_of(kind, entry, recipe)
        for kind, entries in kinds.items()
        for entry in entries
        if not (isinstance(entry, str) and entry.startswith("@"))
    ]


def _overrides_for(classes: Sequence[type[Plugin]], settings: Settings) -> dict[str, Any]:
    """Return the settings that these plugins have. One that is idle here may serve another rung."""
    own = {
        key: value
        for key, value in settings.stated.items()
        if not Settings({key: value}).unknown_keys(classes, SPLIT_KEYS)
    }
    return own | ({IN_A_SWEEP: True} if own.keys() - set(SPLIT_KEYS) else {})


def _is_faulty(recipe: Recipe, data: Path, cache: StepCache) -> bool:
    """Say whether a recipe fails even without the user's settings."""
    try:
        resolve_plan(recipe, data, {}, cache)
    except ClefkitError:
        return True
    return False


def _require_rows(job: Job) -> None:
    for split in ("tune", "test"):
        if job.sizes[split] and split not in job.to_predict:
            advice = f" {TUNE_ADVICE}" if split == "tune" else ""
            raise ClefkitError(f"It has no rows for the {split} split.{advice}")


def _measure(job: Job, objective: str | None) -> list[tuple[Metric, float]]:
    """Return the weighted metrics to choose by: the objective, in terms that need no model."""
    scoring, create = job.predictor.edition.scoring(job.task), partial(registry.create, "metric")
    stated: dict[str, Any] = {}
    for settings, _ in configured_settings(job.data_root).values():
        stated |= Settings(settings).options_for(ObjectiveOptions)
    is_text = TASKS[job.task].label_is_text
    text = objective or (stated.get("objective") if is_text else None) or RANKING
    mix = [(create(spec), weight) for spec, weight in proxy_of(text, scoring, create).items()]
    if wrong := [metric.name for metric, _ in mix if metric.task != job.task or metric.manual_gold]:
        raise UsageError(f"The metric '{wrong[0]}' cannot choose between systems for {job.task}.")
    return mix


def _values(
    job: Job, mix: Sequence[tuple[Metric, float]], predicted: Mapping[str, Label]
) -> list[float]:
    data, gold = job.fit_data, job.dataset.train.labels
    ids = [image.id for image in data.tune_images]
    corpus = [gold[example.id] for example in data.training.train if example.id in gold]
    evaluation = Evaluation(
        ids=ids,
        predicted=[predicted[key] for key in ids],
        gold=[gold[key] for key in ids],
        images=data.tune_images,
        names=data.all_names() if any(metric.needs_names for metric, _ in mix) else {},
    )
    reporter = job.predictor.cache.reporter
    columns = [
        [weight * (value or 0) for value in metric.checked_judge(corpus, reporter)(evaluation)]
        for metric, weight in mix
    ]
    return [sum(row) for row in zip(*columns, strict=True)]


def _members(job: Job) -> list[Any]:
    """Return an entry for each member's seed, so that another recipe finds their fits cached."""
    return [
        {"plugin": spec_name(stage.plugin), **used_options(stage.plugin)}
        if stage.is_trained
        else str(stage.plugin)
        for stage in job.predictor.chain.members
        if not (stage.fold and stage.fold[0])
    ]
