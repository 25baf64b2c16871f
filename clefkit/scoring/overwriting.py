"""The one guard of every file that a user asks clefkit to write.

It protects the command's inputs, runs with their cache, and data sets. An earlier output is none
of these, so a command can be repeated.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from clefkit.api import Task
from clefkit.data.config import configured_data, configured_files
from clefkit.data.discovery import names
from clefkit.data.discovery.directory import TABLE_ENDINGS
from clefkit.data.discovery.listing import Listing
from clefkit.data.discovery.sources import sources_of
from clefkit.errors import ClefkitError, UsageError
from clefkit.scoring.editions import open_data
from clefkit.scoring.pooled import open_table
from clefkit.store import runs
from clefkit.store.seen_images import SEEN_IMAGES
from clefkit.store.steps import StepCache
from clefkit.store.submissions import SUBMISSIONS

_TASKS: tuple[Task, ...] = ("concepts", "captions")
_OUTPUT_ENDINGS = (*TABLE_ENDINGS, "", ".zip", ".html", ".htm", ".pdf")
_RUN_FILES = {
    *(runs.MANIFEST, runs.RECIPE, runs.SCORES, SEEN_IMAGES, SUBMISSIONS),
    *(runs.VALID_PREDICTIONS, runs.SUBMISSION_TABLE, runs.SUBMISSION_ZIP),
    *(runs.VALID_GOLD, runs.VALID_MANUAL_GOLD),
}


def protect(
    output: Path, inputs: Collection[Path], data: Collection[Path], cache: StepCache
) -> None:
    """Refuse an output that is not free. `data` are the data folders and files in use."""
    data = [*data, *_configured()]
    # The manual concepts beside a gold table are read with it.
    inputs = [*inputs, *(one.parent / f"{one.stem}_manual{one.suffix}" for one in data)]
    # A link is replaced by a file, and a folder on the way to it may be a link too.
    for path in dict.fromkeys([_real(output.parent) / output.name, _real(output)]):
        if owner := _owner(path, inputs, data, cache):
            raise UsageError(f"Writing {output} would overwrite {owner}. Name another file.")
        if not path.exists() and _would_be_taken_as_labels(path, data, cache):
            raise UsageError(
                f"{output} would then be read as the data set's own labels. Name another file."
            )


def data_paths_of(run: runs.Run) -> list[Path]:
    record = run.manifest.data
    tables = [run.data_folder / one.path for one in record.sources]
    return [run.data_folder, *tables, *(Path(one.path) for one in record.extra)]


def is_run(folder: Path) -> bool:
    """Say whether a folder is a run's, even a damaged one's. Other tools write manifests too."""
    manifest = folder / runs.MANIFEST
    if not manifest.is_file():
        return False
    return (folder / runs.RECIPE).is_file() or b'"identity"' in manifest.read_bytes()


def _owner(
    path: Path, inputs: Collection[Path], data: Collection[Path], cache: StepCache
) -> str | None:
    if not path.is_file():
        return None
    if any(_is_or_holds(path, one) for one in inputs):
        return "an input"
    if path.name in _RUN_FILES and is_run(path.parent):
        return f"a file of the run '{path.parent.name}'"
    if any(one.name == runs.CACHE and (one / "fit").is_dir() for one in path.parents):
        return "a file of the runs' cache"
    is_data = any(_is_or_holds(path, one) for one in data) or _is_data(path, data, cache)
    return "a file of a data set" if is_data else None


def _is_or_holds(file: Path, path: Path) -> bool:
    """A path may lead through a zip."""
    return any(one.is_file() and file.samefile(one) for one in (path, *path.parents))


def _is_data(file: Path, data: Collection[Path], cache: StepCache) -> bool:
    roots = [one for one in data if one.is_dir() and _lies_in(file, one)]
    if file.suffix.lower() == ".zip":
        inside = Listing(file, cache).below(file)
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
        said = {names.split_in(one) for one in table.first_ids} - {None, "test"}
        if said or names.split_in(*table.parts):
            return True
    # The command may not have been told of the data set, so the folders above are tried too.
    near = file.parents[:2] if table.is_named_as_labels else ()
    # Only the file's own folder is searched: the one above may be a home folder.
    searched = {root: root == file.parent for root in near} | dict.fromkeys(roots, True)
    return any(_is_table_of(root, file, search, cache) for root, search in searched.items())


def _is_table_of(root: Path, file: Path, search: bool, cache: StepCache) -> bool:
    for task in _TASKS:
        with suppress(ClefkitError):
            folder = open_data(root, task, cache, files={}, search=search)
            # Predictions beside their images look like labels too, but tell of no split.
            train, valid = folder.rows("train"), folder.rows("valid")
            is_valid = valid and valid[0].file.split and folder.images("valid").folders
            if is_valid or (train and (valid or train[0].file.split)):
                used = ((root / one.path).resolve() for one in sources_of(folder, names.SPLITS))
                if folder.in_layout(file) or file in used:
                    return True
    return False


def _lies_in(file: Path, folder: Path) -> bool:
    """Also where the folder holds a link to the file, or to its folder."""
    if file.is_relative_to(folder):
        return True
    with os.scandir(folder) as entries:
        return any(one.is_symlink() and file.is_relative_to(Path(one).resolve()) for one in entries)


def _is_named_as_labels(path: Path) -> bool:
    said = names.words(path.stem) & (names.LABEL_WORDS | names.LIST_WORDS)
    return bool(said) and names.is_standard(path.stem) and path.suffix.lower() in TABLE_ENDINGS


def _would_be_taken_as_labels(path: Path, data: Collection[Path], cache: StepCache) -> bool:
    if not _is_named_as_labels(path):
        return False
    with suppress(ClefkitError):
        own = (open_data(path.parent, task, cache, files={}, search=False) for task in _TASKS)
        data = [*data, *(one.root for one in own if one.rows("train"))]
    inside = [path.relative_to(one).parts for one in data if path.is_relative_to(one)]
    return any(
        names.split_in(*one) == "valid" and not any(map(names.is_output, one)) for one in inside
    )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises at a link to itself.


def _configured() -> list[Path]:
    with suppress(ClefkitError):  # Data that cannot be found cannot be overwritten.
        if root := configured_data(None):
            return [root, *(path for some in configured_files(root).values() for path in some)]
    return []
