"""Merges multi-label image sets into one data folder, as CSIRO did to pretrain its encoder.

Nicolson et al., AEHRC CSIRO at ImageCLEFmed Caption 2021, section 3.2.1.
"""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from clefkit.api import Reporter, SubmissionFormat
from clefkit.curation.merge.sets import LabelledSet, read_set
from clefkit.curation.merge.vocabulary import Vocabulary
from clefkit.data.discovery.names import TrackChoice
from clefkit.data.tables.findings import bullets
from clefkit.data.tables.writer import write_csv, write_table
from clefkit.errors import ClefkitError, UsageError
from clefkit.reporters import WarningLog
from clefkit.store.files import empty_folder, explaining_full_disk
from clefkit.store.runs import PathLike
from clefkit.store.steps import StepCache

_MISSING_SHOWN = 10


@dataclass(frozen=True, kw_only=True)
class MergedSet:
    path: Path
    images: int
    concepts: int
    skipped: int
    """How many rows had no image."""


@dataclass(frozen=True, kw_only=True)
class MergedData:
    folder: Path
    sets: list[MergedSet]
    images: int
    concepts: int
    stand_ins: int
    """How many of the concepts are not CUIs of UMLS."""
    copied: int
    """How many images could not be linked."""


@dataclass(frozen=True)
class _Image:
    id: str
    source: Path
    codes: set[str] = field(default_factory=set)


def merge_data(
    sets: Sequence[PathLike],
    out: PathLike,
    *,
    track: TrackChoice | None = None,
    encoding: str | None = None,
    skip_bad_images: bool = False,
    reporter: Reporter | None = None,
) -> MergedData:
    """Write the sets, each a data folder or `FILE.csv:key=value,...`, as one training split."""
    if isinstance(sets, str) or not sets:
        raise UsageError("Give a list of the sets to merge.")
    target = empty_folder(out)
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        explaining_full_disk(target),
        tempfile.TemporaryDirectory(dir=target.parent, prefix=".merging-") as staging,
    ):
        cache = StepCache(Path(staging, "unpacked"), WarningLog(reporter))
        read = [read_set(one, track, encoding, cache) for one in sets]
        _require_images(read, skip_bad_images, cache.reporter)
        vocabulary = Vocabulary(read)
        images: dict[Path, _Image] = {}
        summaries = [_add_set(one, at + 1, images, vocabulary) for at, one in enumerate(read)]
        codes = {code for image in images.values() for code in image.codes}
        folder = Path(staging, "merged")
        copied = _link_images(images, folder / "train", cache)
        names = {code: vocabulary.names.get(code, "") for code in codes}
        _write_tables(folder, images, names, cache.root)
        for entry in list(folder.iterdir()):
            target.mkdir(exist_ok=True)
            shutil.move(entry, target)
    return MergedData(
        folder=target,
        sets=summaries,
        images=len(images),
        concepts=len(codes),
        stand_ins=len(vocabulary.stand_ins),
        copied=copied,
    )


def _require_images(sets: Sequence[LabelledSet], skip: bool, reporter: Reporter) -> None:
    if missing := [reason for one in sets for reason in one.missing]:
        listed = f"{len(missing):,} in all:{bullets(missing[:_MISSING_SHOWN])}"
        if not skip or not all(one.rows for one in sets):
            raise ClefkitError(
                f"Images are missing, {listed}\nName their folder, as in FILE.csv:images=DIR. "
                "If only some are lost, pass --skip-bad-images to go on without them."
            )
        reporter.warn(f"Rows without an image are left out, {listed}")
    for one in sets:
        if not any(labels for _, labels in one.rows):
            raise ClefkitError(f"No image of {one.path} has a label.")


def _add_set(
    source: LabelledSet, number: int, images: dict[Path, _Image], vocabulary: Vocabulary
) -> MergedSet:
    """Add a set's images. A file that appears in several rows or sets gets all their labels."""
    distinct = dict.fromkeys(label for _, labels in source.rows for label in labels)
    codes = {label: vocabulary.code(label, source) for label in distinct}
    for path, labels in source.rows:
        new = _Image(f"set{number}_{len(images) + 1:07}", source.path)
        images.setdefault(path, new).codes.update(codes[label] for label in labels)
    return MergedSet(
        path=source.path,
        images=len({path for path, _ in source.rows}),
        concepts=len(set(codes.values())),
        skipped=len(source.missing),
    )


def _link_images(images: dict[Path, _Image], folder: Path, cache: StepCache) -> int:
    folder.mkdir(parents=True)
    copied = 0
    with cache.reporter.progress("Linking images", len(images)) as advance:
        for path, image in images.items():
            link = folder / f"{image.id}{path.suffix.lower()}"
            if not _link(path, link, allow_symlink=not path.is_relative_to(cache.root)):
                shutil.copyfile(path, link)
                copied += 1
            advance(1)
    return copied


def _link(original: Path, link: Path, allow_symlink: bool) -> bool:
    """Return whether a link was made. A hard link comes first, as it survives a move."""
    for make in (link.hardlink_to, link.symlink_to) if allow_symlink else (link.hardlink_to,):
        with suppress(OSError):
            make(original.resolve())
            return True
    return False


def _write_tables(
    folder: Path, images: dict[Path, _Image], names: dict[str, str], unpacked: Path
) -> None:
    concepts = {image.id: tuple(sorted(image.codes)) for image in images.values()}
    write_table(folder / "train_concepts.csv", "concepts", concepts, SubmissionFormat())
    named = sorted((code, name) for code, name in names.items() if name)
    write_csv(folder / "cui_mapping.csv", ("CUI", "Canonical name"), named)
    sources = [
        (image.id, image.source, path.name if path.is_relative_to(unpacked) else path)
        for path, image in images.items()
    ]
    write_csv(folder / "sources.csv", ("ID", "Set", "File"), sources)
