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
from clefkit.data.discovery.listing import Listing, open_table
from clefkit.data.discovery.sources import sources_of
from clefkit.errors import ClefkitError, UsageError
from clefkit.scoring.editions import open_data
from clefkit.store import runs
from clefkit.store.runs import data_folder_of
from clefkit.store.seen_images import SEEN_IMAGES
from clefkit.store.steps import StepCache
from clefkit.store.submissions import SUBMISSIONS
from clefkit.tasks import TASKS

_OUTPUT_ENDINGS = (*TABLE_ENDINGS, "", ".zip", ".html", ".htm", ".pdf")
_RUN_FILES = {
    *(runs.MANIFEST, runs.RECIPE, runs.SCORES, SEEN_IMAGES, SUBMISSIONS),
    *(runs.VALID_PREDICTIONS, runs.SUBMISSION_TABLE, runs.SUBMISSION_ZIP),
    *(runs.TUNE_PREDICTIONS, runs.VALID_GOLD, runs.VALID_MANUAL_GOLD),
}


def refuse_overwrite(
    output: Path, inputs: Collection[Path], data: Collection[Path], cache: StepCache
) -> None:
    """Raise if `output` is a protected file. `data` lists the data folders and files in use."""
    data = [*data, *_configured_paths()]
    inputs = [*inputs, *map(names.manual_table_beside, data)]
    # Check both a link and its target. The folders above it may be links too.
    for path in dict.fromkeys([real_path(output.parent) / output.name, real_path(output)]):
        if what := _protected_as(path, inputs, data, cache):
            raise UsageError(f"Writing {output} would overwrite {what}. Name another file.")
        if not path.exists() and _would_be_taken_as_labels(path, data, cache):
            raise UsageError(
                f"{output} would then be read as the data set's own labels. Name another file."
            )


def data_paths_of(run: runs.Run) -> list[Path]:
    """Return the folders and tables that a run was built from."""
    record = run.manifest.data
    tables = [data_folder_of(run) / source.path for source in record.sources]
    return [data_folder_of(run), *tables, *(Path(source.path) for source in record.extra)]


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
    if any(_is_or_contains(path, other) for other in inputs):
        return "an input"
    if path.name in _RUN_FILES and is_run(path.parent):
        return f"a file of the run '{path.parent.name}'"
    if any(above.name == runs.CACHE and (above / "fit").is_dir() for above in path.parents):
        return "a file of the runs' cache"
    is_data = any(_is_or_contains(path, other) for other in data) or _is_data(path, data, cache)
    return "a file of a data set" if is_data else None


def _is_or_contains(file: Path, path: Path) -> bool:
    """Say whether `file` is `path`, or the zip that `path` leads into."""
    return any(place.is_file() and file.samefile(place) for place in (path, *path.parents))


def _is_data(file: Path, data: Collection[Path], cache: StepCache) -> bool:
    roots = [root for root in data if root.is_dir() and _lies_in(file, root)]
    if file.suffix.lower() == ".zip":
        inside = Listing(file, cache).directories_under(file)
        tables = (Path(name) for folder in inside for name in folder.table_names)
        return any(folder.images for folder in inside) or any(map(_is_named_as_labels, tables))
    if roots and file.suffix.lower() not in _OUTPUT_ENDINGS:
        return True
    if file.suffix.lower() not in TABLE_ENDINGS:
        return False
    table = open_table(file, cache, None)
    if table.kinds & {"concept_names", "attribution", "file_names"}:
        return True  # No command writes these.
    if roots and _is_named_as_labels(file):
        # Predictions for the test images may be called `concepts.csv` too.
        labelled_splits = set(map(names.split_in, table.first_ids)) - {None, "test"}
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
                sources = sources_of(folder, names.SPLITS)
                used = ((root / source.path).resolve() for source in sources)
                if folder.in_layout(file) or file in used:
                    return True
    return False


def _lies_in(file: Path, folder: Path) -> bool:
    """Say whether a file is below `folder`, or below the target of a link in `folder`."""
    if file.is_relative_to(folder):
        return True
    with os.scandir(folder) as entries:
        links = (Path(entry) for entry in entries if entry.is_symlink())
        return any(file.is_relative_to(link.resolve()) for link in links)


def _is_named_as_labels(path: Path) -> bool:
    words = names.words(path.stem) & (names.LABEL_WORDS | names.LIST_WORDS)
    return bool(words) and names.is_standard(path.stem) and path.suffix.lower() in TABLE_ENDINGS


def _would_be_taken_as_labels(path: Path, data: Collection[Path], cache: StepCache) -> bool:
    if not _is_named_as_labels(path):
        return False
    with suppress(ClefkitError):
        own = (open_data(path.parent, task, cache, files={}, search=False) for task in TASKS)
        data = [*data, *(folder.root for folder in own if folder.rows("train"))]
    inside = [path.relative_to(root).parts for root in data if path.is_relative_to(root)]
    return any(
        names.split_in(*parts) == "valid" and not any(map(names.is_output, parts))
        for parts in inside
    )


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises on a symlink loop.


def _configured_paths() -> list[Path]:
    with suppress(ClefkitError):  # Data that cannot be found cannot be overwritten.
        if root := configured_data(None):
            return [root, *(path for some in configured_files(root).values() for path in some)]
    return []
