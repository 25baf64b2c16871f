"""`clefkit run build`: fit, predict, score and publish a run."""

import os
import uuid
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from clefkit.api import Reporter, SubmissionFormat
from clefkit.api.systems import Member
from clefkit.data.findings import Severity, bullets
from clefkit.data.reader import read_table
from clefkit.data.writer import write_table
from clefkit.errors import ClefkitError
from clefkit.pipeline.job import Job, set_up
from clefkit.pipeline.launch import launch, needs_launch
from clefkit.pipeline.predictor import Labels, Predictor
from clefkit.pipeline.recipe import Recipe
from clefkit.pipeline.replacing import has_other_fits, refuse_if_used
from clefkit.pipeline.results import score_stages
from clefkit.pipeline.teamwork import joining, leader_first
from clefkit.scoring.checks import check_table
from clefkit.store import runs as store
from clefkit.store.files import explaining_full_disk, write_bytes, write_json
from clefkit.store.journal import journalled
from clefkit.store.keys import digest, file_digest
from clefkit.store.manifest import DataRecord, Manifest
from clefkit.store.refit import refitting
from clefkit.store.runs import PathLike, Run
from clefkit.store.steps import StepCache
from clefkit.store.team import Team

_LIBRARIES = ("clefkit", "accelerate", "numpy", "pillow", "timm", "torch", "transformers")


@dataclass(frozen=True, kw_only=True)
class Preview:
    """What a build would do."""

    folder: Path
    recipe: Recipe
    """Fully resolved."""
    sizes: dict[str, int]
    fitted: dict[str, bool]
    """For each member, whether its model is already in the cache."""
    shares: dict[str, str]
    """For a member that needs no model of its own, the earlier one whose model it uses."""


def build_run(
    recipe: Recipe,
    *,
    name: str | None = None,
    runs: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    force: bool = False,
    refit: bool = False,
    devices: int = 1,
    reporter: Reporter | None = None,
) -> Run:
    """Build a run, reusing every step that is already done.

    `overrides` are settings that win over all that the recipe states. `force` lets the run
    replace another of the same name. `refit` trains every stage again, and other runs keep their
    models. With several `devices`, torchrun starts a process for each.
    """
    request: dict[str, Any] = {"name": name, "overrides": dict(overrides or {}), "force": force}
    root = store.runs_folder(runs)
    if needs_launch(devices):
        stated = recipe.model_dump(mode="json", exclude_unset=True)
        request |= {"recipe": stated, "runs": root, "refit": refit}
        return store.open_run(launch(devices, "build", request, reporter or Reporter()))
    with joining(reporter) as (team, listener):
        cache = StepCache(root / store.CACHE, listener)
        with (
            explaining_full_disk(root),
            journalled(cache) if team.leads else nullcontext(),
            refitting(cache, repr([recipe, name, overrides])) if refit else nullcontext(),
        ):
            job = leader_first(team, partial(set_up, recipe, cache, fetch=True, **request))
            _build(job, team, force)
        # A network disk may still tell the others that the folder is missing.
        return team.from_leader(partial(store.open_run, job.folder))


def preview_run(
    recipe: Recipe,
    *,
    name: str | None = None,
    runs: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    force: bool = False,
    refit: bool = False,
    reporter: Reporter | None = None,
) -> Preview:
    """Check a recipe and its data as `build_run` would, but fetch and train nothing."""
    cache = StepCache(store.runs_folder(runs) / store.CACHE, reporter or Reporter())
    cache.refit = uuid.uuid4().hex if refit else None
    job = set_up(recipe, cache, name=name, overrides=overrides or {}, force=force, fetch=False)
    members = [one for one in job.predictor.chain.stages if isinstance(one.plugin, Member)]
    keys = {stage.label: stage.member_key(job.lesson) for stage in members}
    first = {key: label for label, key in reversed(keys.items())}
    return Preview(
        folder=job.folder,
        recipe=job.recipe,
        sizes=job.sizes,
        fitted={stage.label: stage.is_fitted(job.lesson) for stage in members},
        shares={label: first[key] for label, key in keys.items() if first[key] != label},
    )


def _build(job: Job, team: Team, force: bool) -> None:
    predictor, lesson = job.predictor, job.lesson
    sizes = ", ".join(f"{size:,} {split}" for split, size in job.sizes.items())
    predictor.cache.note(f"Edition {predictor.edition.name}; images: {sizes}.")
    predictor.chain.fit(lesson)
    if predictor.baseline:
        predictor.baseline.fit(lesson, [])

    def predict(split: str, title: str) -> dict[str, Labels]:
        return predictor.predict(job.targets[split], title) if split in job.targets else {}

    valid = predict("valid", "validation")
    scores = score_stages(job, predict("tune", "tune"), valid)
    if job.recipe.split.final:
        data = lesson.data
        everything = lesson.on([*data.train, *data.tune, *job.dataset.valid.examples()])
        predictor = replace(predictor, chain=predictor.chain.finally_fitted(everything))
    test = predict("test", "test")
    if not team.leads:
        return

    if not force and has_other_fits(job.folder, (one.fitted.key for one in predictor.stages)):
        refuse_if_used(job.folder)
    with store.publishing(job.folder, job.identity, force) as folder:
        if valid:
            _write_checked(job, folder / store.VALID_PREDICTIONS, valid[predictor.last])
        if test:
            _write_checked(job, folder / store.SUBMISSION_TABLE, test[predictor.last])
        if test and predictor.edition.submission.zip_member:
            _write_checked(job, folder / store.SUBMISSION_ZIP, test[predictor.last])
        if job.recipe.split.scheme == "merged":
            _write_gold(job, folder)
        job.exposure.write(folder)
        write_bytes(folder / store.RECIPE, job.recipe.to_toml().encode())
        write_json(folder / store.SCORES, scores.model_dump(mode="json"))
        manifest = _manifest(job, predictor, folder)
        write_json(folder / store.MANIFEST, manifest.model_dump(mode="json"))


def _write_gold(job: Job, folder: Path) -> None:
    valid = job.dataset.valid
    for name, labels in ((store.VALID_GOLD, valid.labels), (store.VALID_MANUAL_GOLD, valid.manual)):
        if labels:
            write_table(folder / name, job.task, labels, SubmissionFormat())


def _write_checked(job: Job, path: Path, labels: Labels) -> None:
    form = job.predictor.edition.submission
    write_table(path, job.task, labels, form)
    findings = check_table(read_table(path, job.task), form, list(labels))
    if faults := [one for one in findings if one.cause.severity is not Severity.DOUBT]:
        raise ClefkitError(f"The run's {path.name} would not be accepted:{bullets(faults)}")
    for finding in findings if path.suffix != ".zip" else ():
        job.predictor.cache.warn(f"{path.name} looks wrong: {finding}")


def _manifest(job: Job, predictor: Predictor, folder: Path) -> Manifest:
    dataset = job.dataset
    sample = job.recipe.data is None
    return Manifest(
        created=datetime.now(UTC),
        task=job.task,
        edition=predictor.edition.name,
        identity=job.identity,
        data=DataRecord(
            path=os.path.relpath(job.data_root, job.folder) if sample else str(job.data_root),
            sample=sample,
            sizes=job.sizes,
            hashes=job.hashes,
            valid_labels=digest(dataset.valid.labels),
            unreadable=dataset.train.unreadable
            + dataset.valid.unreadable
            + dataset.test.unreadable,
            track=job.recipe.track,
            files=job.files,
            encoding=job.recipe.encoding,
            sources=job.sources,
            extra=list(job.extra),
        ),
        stages=[stage.record() for stage in predictor.chain.stages],
        baseline=predictor.baseline.record() if predictor.baseline else None,
        steps=list(predictor.cache.touched),
        files={file.name: file_digest(file) for file in sorted(folder.iterdir())},
        libraries={library: _version(library) for library in _LIBRARIES},
        warnings=list(predictor.cache.warnings),
    )


def _version(library: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:
        return "not installed"
