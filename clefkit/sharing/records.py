"""Checks the manifests and step records in a zip, and rewrites them for their new runs folder."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from clefkit.sharing.index import (
    STEP_NAME,
    FileEntry,
    RunEntry,
    path_fault,
    run_path,
    step_path,
)
from clefkit.sharing.reading import RECORDS, ExportReader
from clefkit.store.keys import digest
from clefkit.store.manifest import ImportRecord, Manifest
from clefkit.store.migrations import STEP_FORMAT, read_manifest
from clefkit.store.runs import MANIFEST, SCORES, read_run_scores
from clefkit.store.step_files import STEP_RECORD, Step


@dataclass(frozen=True, kw_only=True)
class PackedStep:
    path: str
    """Its folder in the zip."""
    name: str
    """Its `kind/key` in the new cache."""
    id: str
    files: dict[str, FileEntry]
    record: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class PackedRun:
    entry: RunEntry
    manifest: Manifest
    stored: dict[str, Any]
    """The manifest as it was stored, with any fields that a later clefkit added."""
    steps: dict[str, PackedStep]
    """By the names that they had."""

    def manifest_for(self, names: dict[str, str], file: Path) -> dict[str, Any]:
        """`names` maps the zip's runs to their new folders.

        Options stay as they are, since the runs that use this one hold a hash of them.
        """

        def moved(stage: dict[str, Any]) -> dict[str, Any]:
            step = self.steps.get(f"fit/{stage['fit_key']}")
            others = stage.get("other_fits", {})
            return stage | {
                "fit_key": step.name.removeprefix("fit/") if step else "0" * 64,
                "other_fits": {option: list(map(moved, others[option])) for option in others},
            }

        upstream = {text: names.get(name, name) for text, name in self.entry.upstream.items()}
        imported = ImportRecord(file=file.name, time=datetime.now(UTC), upstream=upstream)
        return self.stored | {
            "stages": list(map(moved, self.stored["stages"])),
            "first_fit": [],  # An export has only the models that made the upload.
            "baseline": self.stored["baseline"] and moved(self.stored["baseline"]),
            "steps": [step.name for step in self.steps.values()],
            "imported": imported.model_dump(mode="json"),
        }


def read_runs(export: ExportReader) -> list[PackedRun]:
    index = export.index
    if fault := path_fault(entry.name for entry in index.runs):
        raise export.refusal(fault)
    runs = [_read_run(export, entry) for entry in index.runs]
    homes = {run_path(run.entry.name) for run in runs}
    homes |= {f"{step.path}/files" for run in runs for step in run.steps.values()}
    records = {f"{step.path}/{STEP_RECORD}" for run in runs for step in run.steps.values()}
    for path in (*index.files, *index.empty_folders):
        parts = path.split("/")
        if path not in records and homes.isdisjoint("/".join(parts[:end]) for end in (2, 5)):
            raise export.refusal(f"{path!r} belongs to no run or step")
    return runs


def _read_run(export: ExportReader, entry: RunEntry) -> PackedRun:
    home = run_path(entry.name)
    with export.checking(f"{home}/{SCORES}"):
        if not read_run_scores(
            export.record(f"{home}/{SCORES}"), export.file / home / SCORES
        ).stages:
            raise ValueError("it has no stages")
    shared = {
        name: _read_step(export, entry, name, []) for name in entry.steps if name[:4] != "fit/"
    }
    # A fit's predictions get the shared steps that it `uses`, although no build does.
    uses = [step.name for step in shared.values()]
    fits = {
        name: _read_step(export, entry, name, uses) for name in entry.steps if name not in shared
    }
    with export.checking(f"{home}/{MANIFEST}"):
        stored = export.record(f"{home}/{MANIFEST}")
        manifest = read_manifest(stored, export.file / home / MANIFEST)
        _check_manifest(manifest, entry, fits)
        if others := export.index.under(home).keys() - {*RECORDS, *manifest.files}:
            raise ValueError(f"it does not list {min(others)!r}")
    return PackedRun(entry=entry, manifest=manifest, stored=stored, steps=fits | shared)


def _check_manifest(manifest: Manifest, entry: RunEntry, fits: dict[str, PackedStep]) -> None:
    """Raise ValueError for what would lead outside, or stop `run list` for all runs."""
    if fault := path_fault(manifest.files):
        raise ValueError(fault)
    if not manifest.stages or manifest.created.tzinfo is None or "\0" in manifest.data.path:
        raise ValueError("it lacks its stages, the time zone of its build or its data's path")
    _check_step_names(manifest.steps)
    for record in manifest.records_for_prediction:
        fit = fits.get(f"fit/{record.fit_key}")
        if fit is None or fit.id != record.fit_id:
            raise ValueError(f"the fitted model of {record.label} is not in the zip")
    for record in manifest.records:
        for option in record.upstream:
            if str(record.options[option]) not in entry.upstream:
                raise ValueError(f"{record.options[option]} is not one of the zip's runs")


def _read_step(export: ExportReader, run: RunEntry, name: str, uses: list[str]) -> PackedStep:
    path = step_path(run.name, name)
    files = export.index.under(f"{path}/files")
    kind, key = name.split("/")
    with export.checking(f"{path}/{STEP_RECORD}"):
        if kind != "fit" and not kind.startswith("shared-"):
            raise ValueError(f"no export holds a step of the kind '{kind}'")
        stored = STEP_FORMAT.migrated(export.record(f"{path}/{STEP_RECORD}"), export.file / path)
        for file in (*stored["sizes"].keys(), *stored["crc32"].keys()):
            if file not in files or files[file].size != stored["sizes"][file]:
                raise ValueError(f"its file {file!r} is not in the zip as it was fitted")
        _check_step_names(stored["step"]["uses"])
        # Nothing proves that the step is what its key says, so no build may take it for its own.
        fields = stored["step"] | {"uses": uses, "reusable": False}
        step = Step(kind=kind, key=key, folder=Path(), **fields)
        TypeAdapter(Step).validate_python(vars(step))
    record = stored | {"step": fields}
    # A number from its content keeps it apart from the user's steps, and from other imports'.
    number = int(digest([record, files])[:12], 16)
    name = f"{kind}/{key.partition('-')[0]}-{number}"
    return PackedStep(path=path, name=name, id=step.id, files=files, record=record)


def _check_step_names(names: list[str]) -> None:
    for name in names:
        if not re.fullmatch(STEP_NAME, name):
            raise ValueError(f"{name!r} is not the name of a step")
