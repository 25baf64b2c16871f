"""The layout of an exported zip, and its index: what it holds, and what else prediction needs.

clefkit-export.json
runs/NAME/...             each run's own files
steps/NAME/KIND/KEY/...   the cached steps that its predictions read
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt

from clefkit.api import BackboneOptions, Metric, RemoteCaptioner, Reporter
from clefkit.data.tables.findings import bullets
from clefkit.errors import ClefkitError
from clefkit.loader import registry
from clefkit.loader.registry import InstalledPlugin
from clefkit.store.keys import file_digest
from clefkit.store.manifest import Manifest, Record, StageRecord
from clefkit.store.migrations import EXPORT_FORMAT
from clefkit.store.runs import NAME_PATTERN

INDEX = "clefkit-export.json"
MAX_FILES = 100_000
STEP_NAME = r"^[\w-]{1,100}/[0-9a-f]{64}(-[0-9]{1,20})?$"
DESKTOP_FILE = re.compile(r"__MACOSX/.*|(.*/)?(\.DS_Store|Thumbs\.db|desktop\.ini)")
"""What a file manager leaves in the folders that it shows or zips."""
_MAX_NAME_BYTES = 255
_MAX_DEPTH = 32

RunName = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]
StepName = Annotated[str, Field(pattern=STEP_NAME)]


class FileEntry(Record):
    size: NonNegativeInt
    sha256: str

    @classmethod
    def of(cls, file: Path) -> Self:
        return cls(size=file.stat().st_size, sha256=file_digest(file))


class RunEntry(Record):
    name: RunName
    upstream: dict[str, RunName]
    """For each `@RUN` in its options, that run's name in this zip. It may be absent from it."""
    steps: list[StepName]


class Contents(Record):
    """What to know of an export before passing it on, or predicting with it."""

    training_captions: list[str]
    """The models whose plugins say that they hold captions of their training data."""
    baseline_captions: list[str]
    """The bundled baselines that do, which every run of captions has."""
    unchecked: list[str]
    """Why the zip may hold further training captions."""
    gold_labels: list[str]
    """The runs' files that hold the gold labels of a validation split."""
    needs: list[str]
    """What prediction may need that is not in the zip."""


class Index(Record):
    format: int = EXPORT_FORMAT.number
    runs: list[RunEntry] = Field(min_length=1)
    """Each run follows those that it uses, so the exported one is last."""
    files: dict[str, FileEntry]
    empty_folders: list[str]
    contents: Contents

    def sources(self) -> dict[str, str]:
        """Map each path to the zip's entry for it. Equal files of steps are stored once."""
        first: dict[FileEntry, str] = {}
        return {
            path: first.setdefault(entry, path) if path.startswith("steps/") else path
            for path, entry in self.files.items()
        }

    def under(self, folder: str) -> dict[str, FileEntry]:
        """Return the files in a folder of the zip, by their paths from there."""
        start = f"{folder}/"
        return {
            path.removeprefix(start): entry
            for path, entry in self.files.items()
            if path.startswith(start)
        }


def report_contents(contents: Contents, reporter: Reporter) -> None:
    if contents.training_captions:
        reporter.warn(
            "The zip holds training captions. Share it only as the data's licence allows."
            + bullets(contents.training_captions)
        )
    elif baselines := ", ".join(contents.baseline_captions):
        reporter.note(f"The baseline's caption, from the training set, is in the zip: {baselines}.")
    if contents.unchecked:
        reporter.warn(
            f"It is not certain which training captions the zip holds:{bullets(contents.unchecked)}"
        )
    if contents.gold_labels:
        reporter.warn(f"The zip holds gold labels: {', '.join(contents.gold_labels)}.")
    if contents.needs:
        reporter.warn(f"Prediction may need what is not in the zip:{bullets(contents.needs)}")


def run_path(run: str) -> str:
    return f"runs/{run}"


def step_path(run: str, step: str) -> str:
    return f"steps/{run}/{step}"


def files_in(folder: Path) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(name for name in names if not DESKTOP_FILE.fullmatch(name))


def folded(name: str) -> str:
    """Return what the file systems of Windows and macOS take a file's name for."""
    return unicodedata.normalize("NFC", name).casefold().rstrip(". ")


def path_fault(paths: Iterable[str]) -> str | None:
    """Say why these are not distinct paths inside one folder on every system, if they are not.

    A path that ends in `/` is a folder's.
    """
    seen: dict[tuple[str, ...], tuple[str, bool]] = {}
    for path in paths:
        parts = path.removesuffix("/").split("/")
        if "\\" in path or ":" in path or not all(map(folded, parts)):
            return f"the path {path!r} could lead outside its folder"
        is_long = len(parts) > _MAX_DEPTH or any(_is_too_long(part) for part in parts)
        if is_long or not path.isprintable():
            return f"{path[:200]!r} cannot be the name of a file"
        for depth, part in enumerate(parts, start=1):
            key, is_file = (
                tuple(map(folded, parts[:depth])),
                depth == len(parts) and path[-1] != "/",
            )
            if key in seen and (is_file or seen[key] != (part, False)):
                return f"the path {path!r} is there twice, or differs from another only in case"
            seen[key] = part, is_file
    return None


def _is_too_long(name: str) -> bool:
    return len(name.encode(errors="replace")) > _MAX_NAME_BYTES


def outside_needs(manifest: Manifest) -> Iterator[str]:
    """Yield what any machine needs."""
    edition = None if manifest.edition_source else _installed("edition", manifest.edition)
    if edition and edition.package != "clefkit":
        yield f"the package {edition.package} {edition.version}, for edition {manifest.edition}"
    for record in manifest.records:
        if record.kind == "file" or _has_embeddings(record):
            yield f"rows for new images: the member {record.label} has only those of its files"
        if record.source and record.package != "local":
            yield f"the libraries and large files that the {record.kind} '{record.plugin}' uses"
        elif _is_packaged(record) and record.package != "clefkit":
            yield (
                f"the package {record.package} {record.version}, for the {record.kind} "
                f"'{record.plugin}', and anything that it reads from outside its model's folder"
            )
        yield from _of_metrics(record)
        found = _installed(record.kind, record.plugin)
        if found and issubclass(found.cls, RemoteCaptioner):
            yield f"the server {record.options.get('url')}, to which it sends your images"


def not_installed(manifest: Manifest) -> Iterator[str]:
    """Yield what this machine lacks."""
    if not manifest.edition_source and not _installed("edition", manifest.edition):
        yield f"edition {manifest.edition}, which is not installed here"
    for record in filter(_is_packaged, manifest.records):
        found = _installed(record.kind, record.plugin)
        if found is None or found.cls.revision != record.revision:
            fault = "has another revision" if found else "is not installed"
            yield (
                f"the {record.kind} '{record.plugin}' of {record.package} {record.version}, "
                f"which {fault} here"
            )


def _of_metrics(record: StageRecord) -> Iterator[str]:
    for name, settings in record.metrics:
        found = _installed("metric", name)
        if found.package != "clefkit" if found else not record.metric_sources:
            package = f" of the package {found.package} {found.version}" if found else ""
            yield f"the metric '{name}'{package}, which {record.label} uses"
        if found and issubclass(found.cls, Metric) and not found.cls.cheap:
            stated = record.models.items()
            models = [value for key, value in stated if key.startswith(f"{name}.")]
            model = ", ".join(models) or settings.get("model")
            which = f" ({model})" if model else ""
            yield f"the model of the metric '{name}'{which}, which {record.label} uses"


def _has_embeddings(record: StageRecord) -> bool:
    found = _installed(record.kind, record.plugin)
    takes_them = found is not None and issubclass(found.cls, BackboneOptions)
    return takes_them and bool(record.options.get("embeddings"))


def _is_packaged(record: StageRecord) -> bool:
    """Say whether a stage needs a package, unlike a run, a file or a class that the run copied."""
    return record.kind not in ("run", "file") and not record.source


def _installed(kind: str, name: str) -> InstalledPlugin | None:
    try:
        return registry.find(kind, name) if kind in registry.GROUP_OF_KIND else None
    except ClefkitError:
        return None
