"""Writes a finished build as a run folder."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from clefkit.api import ImageFile, SubmissionFormat
from clefkit.data.tables.findings import Severity, bullets
from clefkit.data.tables.reader import read_table
from clefkit.data.tables.shape import HEADERS
from clefkit.data.tables.writer import write_csv, write_table
from clefkit.errors import ClefkitError
from clefkit.loader.classes import code_of, source_of, spec_name, trust
from clefkit.output import WarningLog
from clefkit.pipeline.job import Job, has_other_fits, refuse_if_used
from clefkit.pipeline.recipe.recipe import Recipe, map_entries, renamed, to_toml
from clefkit.pipeline.stages.chain import Chain, Labels, Predictor
from clefkit.pipeline.stages.stage import Stage
from clefkit.pipeline.stored_run import run_of
from clefkit.scoring.format_check import check_table
from clefkit.store import runs as store
from clefkit.store.files import write_bytes, write_json
from clefkit.store.keys import digest, file_digest
from clefkit.store.manifest import DataRecord, Manifest, RunScores
from clefkit.store.metrics import METRICS, Point, as_lines
from clefkit.store.migrations import RUN_FORMAT
from clefkit.store.seen_images import SeenImages, short_digest
from clefkit.store.step_files import total_usage

_LIBRARIES = ("clefkit", "accelerate", "numpy", "pillow", "timm", "torch", "transformers")


@dataclass(frozen=True, kw_only=True)
class BuildResults:
    predictor: Predictor
    """With the models that made the upload. The job's has those that were scored."""
    scores: RunScores
    tune: Labels | None
    valid: Labels | None
    test: Labels | None
    metrics: list[Point]


def publish(job: Job, built: BuildResults, steps: list[str], log: WarningLog, force: bool) -> None:
    """Write the run's folder. `steps` are the cached steps that `run clean` must keep for it."""
    predictor, valid, test = built.predictor, built.valid, built.test
    if not force and has_other_fits(job.folder, (stage.fitted.key for stage in predictor.stages)):
        refuse_if_used(job.folder)
    with store.publishing(job.folder, job.identity, force) as folder:
        if built.tune:
            _write_tune(job, folder, built.tune)
        if valid:
            _write_checked(job, folder / store.VALID_PREDICTIONS, valid)
        if test:
            _write_checked(job, folder / store.SUBMISSION_TABLE, test)
        if test and predictor.edition.submission.zip_member:
            _write_checked(job, folder / store.SUBMISSION_ZIP, test)
        if job.recipe.split.scheme == "merged":
            _write_gold(job, folder)
        _seen_images(job, predictor.chain).write(folder)
        _copy_code([*job.predictor.stages, *predictor.stages], folder)
        write_bytes(folder / store.RECIPE, to_toml(_with_copied_sources(job, folder)).encode())
        write_json(folder / store.SCORES, built.scores.model_dump(mode="json"))
        write_bytes(folder / METRICS, as_lines(built.metrics))
        manifest = _manifest(job, predictor, folder, steps, log.warnings)
        write_json(folder / store.MANIFEST, manifest.model_dump(mode="json"))


def _seen_images(job: Job, final: Chain) -> SeenImages:
    data, dataset = job.fit_data.training, job.dataset
    first = job.predictor.chain.seen_images(data.train, data.tune)
    everything = job.everything.training.train if job.recipe.split.final else ()
    both = first | final.seen_images(everything, ())

    def among(images: Sequence[ImageFile], seen: SeenImages) -> list[str]:
        digests = seen.trained | seen.tuned
        return [image.id for image in images if short_digest(image) in digests]

    ids = among([*dataset.train.readable, *dataset.valid.readable], first)
    return SeenImages(
        ids=frozenset(ids + among(dataset.test.readable, both)),
        trained=both.trained,
        tuned=first.tuned,
        final=both.trained - first.trained,
    )


def _training_images(chain: Chain, within: str = "") -> Iterator[tuple[str, int | None]]:
    for stage in chain.members:
        if run := run_of(stage):
            yield from _training_images(run.chain, f"{within}{stage.label}/")
        else:
            yield within + stage.label, stage.training_images


def _with_copied_sources(job: Job, folder: Path) -> Recipe:
    """Copy the local plugins into the run, and return the recipe that names the copies."""
    copies = {}
    plugins = [plugin for stage in job.predictor.stages for plugin in stage.plugins]
    for plugin in (job.predictor.edition, *plugins):
        if source := source_of(plugin):
            source.write(folder)
            copies[spec_name(plugin)] = source.stored
            try:
                trust(source)  # This user has just run it.
            except ClefkitError as error:
                job.predictor.cache.reporter.warn(str(error))
    return map_entries(
        job.recipe, lambda entry: renamed(entry, lambda name: copies.get(name, name))
    )


def _copy_code(stages: Sequence[Stage[Any]], folder: Path) -> None:
    """Keep installed plugins' code too, and the files beside any plugin that it has read."""
    for stage in stages:
        for source in filter(None, [code_of(stage.plugin), *map(source_of, stage.plugins[1:])]):
            source.write(folder, stage.reads)
            with suppress(ClefkitError):  # It needs trust only once the installed code differs.
                trust(source)


def _write_tune(job: Job, folder: Path, labels: Labels) -> None:
    """Write the predictions for tune as plain CSV: no rule of an upload applies to their IDs."""
    rows = ((key, row if isinstance(row, str) else ";".join(row)) for key, row in labels.items())
    write_csv(folder / store.TUNE_PREDICTIONS, HEADERS[job.task], rows)


def _write_gold(job: Job, folder: Path) -> None:
    valid = job.dataset.valid
    for name, labels in ((store.VALID_GOLD, valid.labels), (store.VALID_MANUAL_GOLD, valid.manual)):
        if labels:
            write_table(folder / name, job.task, labels, SubmissionFormat())


def _write_checked(job: Job, path: Path, labels: Labels) -> None:
    form = job.predictor.edition.submission
    write_table(path, job.task, labels, form)
    findings = check_table(read_table(path, job.task, known=lambda: labels), form, list(labels))
    if faults := [finding for finding in findings if finding.cause.severity is not Severity.DOUBT]:
        raise ClefkitError(f"The run's {path.name} would not be accepted:{bullets(faults)}")
    for finding in findings if path.suffix != ".zip" else ():
        job.predictor.cache.reporter.warn(f"{path.name} looks wrong: {finding}")


def _manifest(
    job: Job, predictor: Predictor, folder: Path, steps: list[str], warnings: list[str]
) -> Manifest:
    dataset, first = job.dataset, job.predictor.chain
    sample = job.recipe.data is None
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    return Manifest(
        format=RUN_FORMAT.number,
        created=datetime.now(UTC),
        task=job.task,
        edition=predictor.edition.name,
        edition_source=source.stored if (source := source_of(predictor.edition)) else None,
        identity=job.identity,
        data=DataRecord(
            path=os.path.relpath(job.data_root, job.folder) if sample else str(job.data_root),
            sample=sample,
            sizes=job.sizes,
            hashes=job.hashes,
            valid_labels=digest(dataset.valid.labels),
            tune_labels=digest(job.tune_labels),
            unreadable=dataset.train.unreadable
            + dataset.valid.unreadable
            + dataset.test.unreadable,
            track=job.recipe.track,
            files=job.files,
            encoding=job.recipe.encoding,
            sources=job.sources,
            extra=list(job.extra),
            labelled=len(job.everything.training.train),
            left_out=job.left_out,
        ),
        stages=[stage.record() for stage in predictor.chain.stages],
        first_fit=[] if first is predictor.chain else [stage.record() for stage in first.stages],
        training_images=dict(_training_images(predictor.chain)),
        baseline=predictor.baseline.record() if predictor.baseline else None,
        steps=steps,
        files={file.relative_to(folder).as_posix(): file_digest(file) for file in files},
        libraries={library: _version(library) for library in _LIBRARIES},
        warnings=warnings,
        usage=total_usage(predictor.cache.root, steps),
    )


def _version(library: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:
        return "not installed"
