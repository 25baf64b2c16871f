"""`clefkit data merge`: merges multi-label image sets into one data folder.

CSIRO did so to pretrain its encoder: Nicolson et al., AEHRC CSIRO at ImageCLEFmed Caption 2021,
section 3.2.1.
"""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from clefkit.api import Reporter, SubmissionFormat, TemporaryFolder
from clefkit.curation.sheet import (
    CUI,
    file_column,
    label_columns,
    plain_name,
    read_labels,
    read_sheet,
)
from clefkit.data.config import configured_files
from clefkit.data.discovery.names import TRACKS, TrackChoice
from clefkit.data.discovery.sources import other_track_note, require_training_files
from clefkit.data.ids import is_image_name, without_ending
from clefkit.data.tables.findings import bullets
from clefkit.data.tables.writer import write_csv, write_table
from clefkit.errors import ClefkitError, UsageError, did_you_mean
from clefkit.loader.spec import parse_spec
from clefkit.output import WarningLog
from clefkit.scoring.editions import open_data
from clefkit.store.files import empty_folder, explaining_failed_writes
from clefkit.store.runs import PathLike
from clefkit.store.steps import StepCache

_MISSING_SHOWN = 10

_OPTIONS = ("files", "labels", "images", "separator")

# UMLS assigns CUIs in rising order, and is millions short of this number.
_FIRST_STAND_IN = 9_000_000


@dataclass(frozen=True, kw_only=True)
class MergedSet:
    path: Path
    images: int
    concepts: int
    skipped: int
    """How many rows had no image."""


@dataclass(frozen=True, kw_only=True)
class MergedData:
    """The data set that `merge_data` wrote, and the sets that went into it."""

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


@dataclass(frozen=True)
class LabelledSet:
    """One set to merge, read from a CSV file or a data folder."""

    path: Path
    names: Mapping[str, str] = field(default_factory=dict)
    """The set's name for each CUI."""
    rows: list[tuple[Path, list[str]]] = field(default_factory=list)
    """Each image file, with its labels: CUIs or names."""
    missing: list[str] = field(default_factory=list)
    """A message for each row that has no image."""


class Vocabulary:
    """Gives each label of the sets a code: its CUI, or a made-up stand-in in CUI format."""

    def __init__(self, sets: Sequence[LabelledSet]) -> None:
        self.names: dict[str, str] = {}
        """The name of each code."""
        self.stand_ins: set[str] = set()
        for source in sets:
            for cui, name in source.names.items():
                if CUI.fullmatch(cui) and not _is_stand_in(cui):
                    self.names.setdefault(cui, name)
        cuis_by_name: dict[str, list[str]] = {}
        for cui, name in self.names.items():
            cuis_by_name.setdefault(plain_name(name), []).append(cui)
        self._codes = {name: cuis[0] for name, cuis in cuis_by_name.items() if len(cuis) == 1}

    def code(self, label: str, source: LabelledSet) -> str:
        if CUI.fullmatch(label) and not _is_stand_in(label):
            return label.upper()
        # Match an earlier merge's stand-ins by name, as each merge assigns its own codes.
        key = name = source.names.get(label, label)
        if CUI.fullmatch(name) or not any(map(str.isalpha, name)):
            # A bare number means something else in every set.
            key, name = f"{source.path} {name}", f"{source.path.stem} {name}"
        key = plain_name(key)
        if key not in self._codes:
            code = self._codes[key] = f"C{_FIRST_STAND_IN + len(self.stand_ins)}"
            self.names[code] = name
            self.stand_ins.add(code)
        return self._codes[key]


def merge_data(
    sets: Sequence[PathLike],
    out: PathLike,
    *,
    track: TrackChoice | None = None,
    encoding: str | None = None,
    skip_bad_images: bool = False,
    reporter: Reporter | None = None,
) -> MergedData:
    """Write the sets, each a data folder or `FILE.csv:key=value,...`, as one training split.

    A data folder gives its training split, of one `track`. A CSV file needs a column of image
    files, and labels in one of two forms:

    - One column, with labels separated by `|`, else `;`, else `,`, or as Python lists. An image
      may appear in several rows.
    - A column for each label, with `1` or `true`, and `0`, `false` or nothing. `-1`, as in
      CheXpert, gives the label `uncertain NAME`.

    A file takes these options:

    - `files`: the column of image files. Default: the one whose cells have image endings.
    - `labels`: the columns of labels. Default: the one with a heading like `Labels`, else all
      columns of 0 and 1, else the only other column.
    - `images`: the folder of images. Default: the file's own. Bare names are found at any depth.
    - `separator`: the mark between labels. Also give one for a single column of numbered classes.

    CUIs are kept. Any other label gets a stand-in code from `C9000000` up, unless a data folder
    has a CUI of that name. Names that differ only in case, spaces or underscores are one label.
    Labels that are bare numbers stay separate for each set.

    `out` gets `train/`, `train_concepts.csv` with new IDs, `cui_mapping.csv` with each code's name,
    and `sources.csv` with each ID's set and file. The images are hard links, else symbolic links,
    else copies.
    """
    if isinstance(sets, str) or not sets:
        raise UsageError("Give a list of the sets to merge.")
    target = empty_folder(out)
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        explaining_failed_writes(target),
        TemporaryFolder(target.parent) as staging,
    ):
        cache = StepCache(Path(staging, "unpacked"), WarningLog(reporter))
        read = [_read_set(spec, track, encoding, cache) for spec in sets]
        _require_images(read, skip_bad_images, cache.reporter)
        vocabulary = Vocabulary(read)
        images: dict[Path, _Image] = {}
        summaries = [_add_set(source, at + 1, images, vocabulary) for at, source in enumerate(read)]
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
    if missing := [reason for source in sets for reason in source.missing]:
        listed = f"{len(missing):,} in all:{bullets(missing[:_MISSING_SHOWN])}"
        if not skip or not all(source.rows for source in sets):
            raise ClefkitError(
                f"Images are missing, {listed}\nName their folder, as in FILE.csv:images=DIR. "
                "If only some are lost, pass --skip-bad-images to go on without them."
            )
        reporter.warn(f"Rows without an image are left out, {listed}")
    for source in sets:
        if not any(labels for _, labels in source.rows):
            raise ClefkitError(f"No image of {source.path} has a label.")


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


def _read_set(
    spec: PathLike, track: TrackChoice | None, encoding: str | None, cache: StepCache
) -> LabelledSet:
    """Read `PATH` or `FILE:key=value,key=value`."""
    text, *rest = re.split(r":(?=\w+=)", os.fspath(spec), maxsplit=1)
    options = parse_spec(f"set:{rest[0]}").options if rest else {}
    path = Path(text).expanduser().absolute()
    for key in options:
        if key not in _OPTIONS:
            raise UsageError(f"A set has no option '{key}'. {did_you_mean(key, _OPTIONS)}")
    if not path.is_dir():
        return _read_file(path, options, encoding, cache.reporter)
    if options:
        raise UsageError(f"{path} is a data folder, and only a CSV file takes options.")
    return _read_folder(path, track, encoding, cache)


def _read_folder(
    root: Path, track: TrackChoice | None, encoding: str | None, cache: StepCache
) -> LabelledSet:
    """Read only the training split, so that the folder's valid images stay unseen."""
    files = configured_files(root, own_only=True)
    data = open_data(root, "concepts", cache, track=track, files=files, encoding=encoding)
    if track and not all(map(data.has_track, TRACKS)):
        data = replace(data, track=None)  # `--track` applies only to sets with both tracks.
    require_training_files(data)
    if note := other_track_note(data):
        cache.reporter.note(f"{root}: {note}")
    labels, images = data.labels("train"), data.images("train")
    paths = images.paths(labels)
    found = LabelledSet(root, data.concept_names())
    for image_id, cuis in labels.items():
        own = [path for path in paths.get(image_id, ()) if is_image_name(path.name)]
        if len(own) == 1:
            found.rows.append((own[0], list(cuis)))
        else:
            found.missing.append(
                f"{image_id} has {len(own) or 'no'} images in {images.folder_paths[0]}"
            )
    return found


def _read_file(
    path: Path, options: Mapping[str, str], encoding: str | None, reporter: Reporter
) -> LabelledSet:
    sheet = read_sheet(path, encoding, reporter)
    files = file_column(sheet, options.get("files"))
    chosen = label_columns(sheet, files, options.get("labels"), reporter)
    separator = options.get("separator") or None
    labels = [
        read_labels(sheet, column, separator, reporter, alone=len(chosen) == 1) for column in chosen
    ]
    images = _ImageFinder(Path(options.get("images", path.parent)).expanduser().absolute())
    if not images.root.is_dir():
        raise ClefkitError(f"The folder of images {images.root} does not exist.")
    found = LabelledSet(path)
    for line, name, *cells in zip(sheet.lines, sheet.columns[files], *labels, strict=True):
        matches = images.find(name)
        if len(matches) > 1:
            raise ClefkitError(
                f"{path}: line {line}: {name} could be {matches[0]} or {matches[1]}. "
                f"Name the folder, as in {path.name}:images=DIR."
            )
        if matches:
            found.rows.append((matches[0], [label for cell in cells for label in cell]))
        else:
            found.missing.append(f"{path}: line {line}: '{name}' is not an image in {images.root}")
    return found


@dataclass(frozen=True)
class _ImageFinder:
    root: Path

    def find(self, name: str) -> list[Path]:
        name = name.replace("\\", "/")
        # Some sets, such as CheXpert, start each path with the name of the table's own folder.
        for base in (self.root, self.root.parent) if "/" in name else (self.root,):
            if is_image_name(name) and (base / name).is_file():
                return [base / name]
        return self._by_name.get(name, [])

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        """The images at any depth, by their bare names with and without the ending."""
        index: dict[str, list[Path]] = {}
        for folder, folders, names in os.walk(self.root):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for name in sorted(filter(is_image_name, names)):
                for key in (name, without_ending(name)):
                    index.setdefault(key, []).append(Path(folder, name))
        return index


def _is_stand_in(cui: str) -> bool:
    return int(cui[1:]) >= _FIRST_STAND_IN
