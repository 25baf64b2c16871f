"""Reads an exported zip, which may come from anyone, and checks it and its records first."""

import errno
import hashlib
import json
import re
import stat
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from pydantic import TypeAdapter, ValidationError

from clefkit.api import Reporter
from clefkit.api.limits import parse_json
from clefkit.data.discovery.directory import damaged
from clefkit.data.tables.text import ZIP_ERRORS
from clefkit.errors import ClefkitError, brief_cause
from clefkit.sharing.index import (
    DESKTOP_FILE,
    INDEX,
    MAX_FILES,
    STEP_NAME,
    FileEntry,
    Index,
    RunEntry,
    path_fault,
    run_path,
    step_path,
)
from clefkit.store.keys import digest
from clefkit.store.manifest import ImportRecord, Manifest
from clefkit.store.migrations import EXPORT_FORMAT, STEP_FORMAT, read_manifest
from clefkit.store.runs import MANIFEST, SCORES, read_run_scores
from clefkit.store.step_files import STEP_RECORD, Step
from clefkit.store.submissions import SUBMISSIONS

RECORDS = (MANIFEST, SCORES, SUBMISSIONS)
"""The files of a run that are exported whether or not its manifest lists them."""
_MAX_RECORD_BYTES = 2**26
_MAX_RATIO = 100
"""An export is not compressed, and one that is zipped again shrinks little."""
_SMALL_BYTES = 2**24


def copy_hashing(
    source: IO[bytes], target: IO[bytes] | None, advance: Callable[[int], None]
) -> FileEntry:
    size, hashed = 0, hashlib.sha256()
    while chunk := source.read(2**20):
        size += len(chunk)
        hashed.update(chunk)
        if target:
            target.write(chunk)
        advance(len(chunk))
    return FileEntry(size=size, sha256=hashed.hexdigest())


@contextmanager
def open_export(file: Path) -> Iterator["ExportReader"]:
    try:
        stream = file.open("rb")
    except OSError as error:
        raise ClefkitError(f"{file} cannot be read: {error.strerror}.") from error
    with stream:
        is_zip = stream.read(2) == b"PK"
        with _explaining_damage(file):
            if not (is_zip or zipfile.is_zipfile(stream)):
                raise ClefkitError(f"{file} is not a zip. Import one that `run export` wrote.")
            archive = zipfile.ZipFile(stream)
        yield ExportReader(file, archive)


class ExportReader:
    """The zip's paths are safe, and it has just the files of its index, at their sizes."""

    def __init__(self, file: Path, archive: zipfile.ZipFile) -> None:
        self.file = file
        self._archive = archive
        self._entries = self._checked_entries()
        with self.checking(INDEX):
            stored = EXPORT_FORMAT.migrated(self._json_in(INDEX), file)
            self.index = index = Index.model_validate(stored)
        self._check_paths([*index.files, *index.empty_folders])
        self.sources = index.sources()
        sizes = {name: index.files[name].size for name in self.sources.values()}
        for name, size in sizes.items():
            if name not in self._entries:
                raise damaged(file, f"{name} is missing")
            if self._entries[name].file_size != size:
                raise damaged(file, f"{name} has changed size")
        if others := self._entries.keys() - {INDEX, *sizes}:
            raise self.refusal(f"{min(others)!r} is not one of the files that were exported")
        self.size = sum(sizes.values())

    def refusal(self, reason: str) -> ClefkitError:
        return ClefkitError(f"{self.file} was not imported: {reason}.")

    @contextmanager
    def checking(self, record: str) -> Iterator[None]:
        """Turn the errors of a record that has another shape than it should into a refusal."""
        try:
            yield
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise self.refusal(f"{record} is not valid ({place}: {first['msg']})") from error
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise self.refusal(f"{record} is not valid ({brief_cause(error)})") from error

    def verify(self, reporter: Reporter) -> None:
        with reporter.progress("Checking bytes", self.size) as advance:
            for path in dict.fromkeys(self.sources.values()):
                self.copy(path, None, advance)

    def copy(self, path: str, target: IO[bytes] | None, advance: Callable[[int], None]) -> None:
        # `zipfile` stops at an entry's declared size, and checks the CRC there.
        entry = self._entries[self.sources[path]]
        with _explaining_damage(self.file), self._archive.open(entry) as source:
            if copy_hashing(source, target, advance) != self.index.files[path]:
                raise damaged(self.file, f"{path} has changed")

    def record(self, path: str) -> Any:
        if path not in self.sources:
            raise damaged(self.file, f"{path} is missing")
        return self._json_in(self.sources[path])

    def _json_in(self, name: str) -> Any:
        if self._entries[name].file_size > _MAX_RECORD_BYTES:
            raise self.refusal(f"{name} is too large to be a record")
        with _explaining_damage(self.file), self._archive.open(self._entries[name]) as source:
            content = source.read(_MAX_RECORD_BYTES)
        value = parse_json(content)
        json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair cannot be written.
        return value

    def _checked_entries(self) -> dict[str, zipfile.ZipInfo]:
        entries = self._archive.infolist()
        self._check_paths([entry.orig_filename for entry in entries])
        for entry in entries:
            if stat.S_IFMT(entry.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
                raise self.refusal(f"{entry.filename!r} is a link or a device, not a file")
            # For the other methods, `zipfile` unpacks any amount into memory at once.
            is_plain = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            if entry.flag_bits & 1 or not is_plain:
                raise self.refusal("it is encrypted, or compressed by another method than deflate")
        size = sum(entry.file_size for entry in entries)
        if size > max(_SMALL_BYTES, _MAX_RATIO * self.file.stat().st_size):
            raise self.refusal(
                f"it would unpack to {size / 1e6:,.0f} MB, far too much for its size"
            )
        files = {
            entry.filename: entry
            for entry in entries
            if not entry.is_dir() and not DESKTOP_FILE.fullmatch(entry.filename)
        }
        # A browser may have unpacked the zip, and the user zipped its folder again.
        indexes = [name for name in files if name.rpartition("/")[2] == INDEX]
        if not indexes:
            raise self.refusal(f"it has no {INDEX}, so `clefkit run export` did not write it")
        top = min(indexes, key=len).removesuffix(INDEX)
        return {name.removeprefix(top): entry for name, entry in files.items()}

    def _check_paths(self, paths: list[str]) -> None:
        if len(paths) > MAX_FILES:
            raise self.refusal(f"it has {len(paths):,} files, and the limit is {MAX_FILES:,}")
        if fault := path_fault(paths):
            raise self.refusal(fault)


@contextmanager
def _explaining_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except (*ZIP_ERRORS, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # The disk failed, not the zip.
        raise damaged(file, error) from error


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
        """Return the manifest to store. `names` maps the zip's runs to their new folders.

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
