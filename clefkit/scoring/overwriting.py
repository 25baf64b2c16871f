"""Checks every output path that a user gives, before anything is written.

The command's inputs, runs, their cache and data sets are never overwritten. An earlier output may
be, so that a command can be repeated.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from clefkit.data.config import configured_data, configured_files
from clefkit.data.discovery import names
from clefkit.data.discovery.directory import TABLE_ENDINGS
from clefkit.data.discovery.listing import Listing
from clefkit.data.discovery.sources import sources_of
from clefkit.errors import ClefkitError, UsageError
from clefkit.scoring.editions import open_data
from clefkit.scoring.selection import manual_table_beside, open_table
from clefkit.store import runs
from clefkit.store.seen_images import SEEN_IMAGES
from clefkit.store.steps import StepCache
from clefkit.store.submissions import SUBMISSIONS
from clefkit.tasks import TASKS

_OUTPUT_ENDINGS = (*TABLE_ENDINGS, "", ".zip", ".html", ".htm", ".pdf")
_RUN_FILES = {
    *(runs.MANIFEST, runs.RECIPE, runs.SCORES, SEEN_IMAGES, SUBMISSIONS),
    *(runs.VALID_PREDICTIONS, runs.SUBMISSION_TABLE, runs.SUBMISSION_ZIP),
    *(runs.VALID_GOLD, runs.VALID_MANUAL_GOLD),
}


def refuse_overwrite(
    output: Path, inputs: Collection[Path], data: Collection[Path], cache: StepCache
) -> None:
    """Raise if `output` is a protected file. `data` lists the data folders and files in use."""
    data = [*data, *_configured_paths()]
    inputs = [*inputs, *map(manual_table_beside, data)]
    # Check both a link and its target. The folders above it may be links too.
    for path in dict.fromkeys([_real(output.parent) / output.name, _real(output)]):
        if what := _protected_as(path, inputs, data, cache):
            raise UsageError(f"Writing {output} would overwrite {what}. Name another file.")
        if not path.exists() and _would_be_taken_as_labels(path, data, cache):
            raise UsageError(
                f"{output} would then be read as the data set's own labels. Name another file."
            )


def data_paths_of(run: runs.Run) -> list[Path]:
    record = run.manifest.data
    tables = [run.data_folder / one.path for one in record.sources]
    return [run.data_folder, *tables, *(Path(one.path) for one in record.extra)]


def is_run(folder: Path) -> bool:
    """Recognise a run, even a damaged one. A manifest is no proof: other tools write them too."""
    manifest = folder / runs.MANIFEST
    if not manifest.is_file():
        return False
    return (folder / runs.RECIPE).is_file() or b'"identity"' in manifest.read_bytes()


def _protected_as(
    path: Path, inputs: Collection[Path], data: Collection[Path], cache: StepCache
) -> str | None:
    if not path.is_file():
        return None
    if any(_is_or_contains(path, one) for one in inputs):
        return "an input"
    if path.name in _RUN_FILES and is_run(path.parent):
        return f"a file of the run '{path.parent.name}'"
    if any(one.name == runs.CACHE and (one / "fit").is_dir() for one in path.parents):
        return "a file of the runs' cache"
    is_data = any(_is_or_contains(path, one) for one in data) or _is_data(path, data, cache)
    return "a file of a data set" if is_data else None


def _is_or_contains(file: Path, path: Path) -> bool:
    """Say whether `file` is `path`, or the zip that `path` leads into."""
    return any(one.is_file() and file.samefile(one) for one in (path, *path.parents))


def _is_data(file: Path, data: Collection[Path], cache: StepCache) -> bool:
    roots = [one for one in data if one.is_dir() and _lies_in(file, one)]
    if file.suffix.lower() == ".zip":
        inside = Listing(file, cache).directories_under(file)
        tables = (Path(name) for one in inside for name in one.table_names)
        return any(one.images for one in inside) or any(map(_is_named_as_labels, tables))
    if roots and file.suffix.lower() not in _OUTPUT_ENDINGS:
        return True
    if file.suffix.lower() not in TABLE_ENDINGS:
        return False
    table = open_table(file, cache, None)
    if table.kinds & {"concept_names", "attribution", "file_names"}:
        return True  # No command writes these.
    if roots and _is_named_as_labels(file):
        # Predictions for the test images may be called `concepts.csv` too.
        labelled_splits = {names.split_in(one) for one in table.first_ids} - {None, "test"}
        if labelled_splits or names.split_in(*table.parts):
            return True
    # The command may not have been told of the data set, so the folders above are tried too.
    near = file.parents[:2] if table.is_named_as_labels else ()
    # Only the file's own folder is searched in depth: its parent may be a home folder.
    searched = {root: root == file.parent for root in near} | dict.fromkeys(roots, True)
    return any(_is_table_of(root, file, search, cache) for root, search in searched.items())


def _is_table_of(root: Path, file: Path, search: bool, cache: StepCache) -> bool:
    for task in TASKS:
        with suppress(ClefkitError):
            folder = open_data(root, task, cache, files={}, search=search)
            # Predictions beside their images look like labels too, but name no split.
            train, valid = folder.rows("train"), folder.rows("valid")
            is_valid = valid and valid[0].file.split and folder.images("valid").folders
            if is_valid or (train and (valid or train[0].file.split)):
                used = ((root / one.path).resolve() for one in sources_of(folder, names.SPLITS))
                if folder.in_layout(file) or file in used:
                    return True
    return False


def _lies_in(file: Path, folder: Path) -> bool:
    """Also true if `folder` holds a link to the file, or to a folder above the file."""
    if file.is_relative_to(folder):
        return True
    with os.scandir(folder) as entries:
        return any(one.is_symlink() and file.is_relative_to(Path(one).resolve()) for one in entries)


def _is_named_as_labels(path: Path) -> bool:
    words = names.words(path.stem) & (names.LABEL_WORDS | names.LIST_WORDS)
    return bool(words) and names.is_standard(path.stem) and path.suffix.lower() in TABLE_ENDINGS


def _would_be_taken_as_labels(path: Path, data: Collection[Path], cache: StepCache) -> bool:
    if not _is_named_as_labels(path):
        return False
    with suppress(ClefkitError):
        own = (open_data(path.parent, task, cache, files={}, search=False) for task in TASKS)
        data = [*data, *(one.root for one in own if one.rows("train"))]
    inside = [path.relative_to(one).parts for one in data if path.is_relative_to(one)]
    return any(
        names.split_in(*one) == "valid" and not any(map(names.is_output, one)) for one in inside
    )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises on a symlink loop.


def _configured_paths() -> list[Path]:
    with suppress(ClefkitError):  # Data that cannot be found cannot be overwritten.
        if root := configured_data(None):
            return [root, *(path for some in configured_files(root).values() for path in some)]
    return []
