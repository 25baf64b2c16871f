"""One set of labelled images to merge: a CSV file or a data folder."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from clefkit.api import Reporter
from clefkit.curation.merge import columns
from clefkit.curation.merge.sheet import read_sheet
from clefkit.data.config import configured_files
from clefkit.data.discovery.names import TRACKS, TrackChoice
from clefkit.data.discovery.sources import other_track_note, require_training_files
from clefkit.data.ids import is_image_name, without_ending
from clefkit.errors import ClefkitError, UsageError, did_you_mean
from clefkit.scoring.editions import open_data
from clefkit.spec import parse_spec
from clefkit.store.runs import PathLike
from clefkit.store.steps import StepCache

_OPTIONS = ("files", "labels", "images", "separator")


@dataclass(frozen=True)
class LabelledSet:
    path: Path
    names: Mapping[str, str] = field(default_factory=dict)
    """The set's name for each CUI."""
    rows: list[tuple[Path, list[str]]] = field(default_factory=list)
    """Each image file, with its labels: CUIs or names."""
    missing: list[str] = field(default_factory=list)
    """A message for each row that has no image."""


def read_set(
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
    files = columns.file_column(sheet, options.get("files"))
    chosen = columns.label_columns(sheet, files, options.get("labels"), reporter)
    separator = options.get("separator") or None
    labels = [
        columns.read_labels(sheet, column, separator, reporter, alone=len(chosen) == 1)
        for column in chosen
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
