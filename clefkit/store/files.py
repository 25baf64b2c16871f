"""Writes that a crash cannot leave half done."""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from clefkit.api.temporary import TemporaryFolder, remove_leftovers
from clefkit.errors import ClefkitError, UsageError

_REFUSED = (errno.EACCES, errno.EPERM, errno.EROFS)
_FULL_DISK = re.compile(r"No space left|not enough space|quota exceeded|requested and \d+ written")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once the block has succeeded.

    Through a symbolic link, its target is replaced.
    """
    _refuse_special_file(path)
    path = Path(os.path.realpath(path)) if path.is_symlink() else path
    with explaining_failed_writes(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryFolder(path.parent) as folder:
            yield (temporary := folder / path.name)
            _flush(temporary)
            temporary.replace(path)


def require_writable(path: Path) -> None:
    """Raise now, before any work, if `replacing` could not write this file."""
    _refuse_special_file(path)
    real = Path(os.path.realpath(path))
    with explaining_failed_writes(real), TemporaryFolder(_nearest_existing(real.parent)):
        pass


def _refuse_special_file(path: Path) -> None:
    """Refuse a pipe or a device, which a rename would replace by a plain file."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise UsageError(f"{path} is a pipe or a device. Name a file to write.")


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode())


def commit_folder(partial: Path, final: Path) -> None:
    """Flush a finished folder to the disk, then give it its name in one move."""
    for path in partial.rglob("*"):
        if path.is_file():
            _flush(path)
    partial.rename(final)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Make a hard link, or a copy where the disk allows none."""
    try:
        Path(target).hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def empty_folder(name: str | os.PathLike[str]) -> Path:
    """Return the absolute path of a folder to write, which must be new or empty."""
    folder = Path(name).expanduser().resolve()
    remove_leftovers(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ClefkitError(f"{folder} exists and is not an empty folder. Name a new one.")
    return folder


def is_full_disk(error: Exception) -> bool:
    # safetensors raises its own error class, and NumPy sets no errno.
    numbered = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return numbered or bool(_FULL_DISK.search(str(error)))


@contextmanager
def explaining_failed_writes(path: Path | None = None) -> Iterator[None]:
    """Turn a full disk or a read-only folder into a plain error. The block writes to `path`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and (place := _unwritable(error, path)):
            raise ClefkitError(
                f"{place} cannot be written to ({error.strerror}). Make it writable, or write "
                "elsewhere and repeat the command. For runs and their cache, that is --runs DIR."
            ) from error
        if isinstance(error, ClefkitError) or not is_full_disk(error):
            raise
        # A failed copy or move names its source first.
        named = path or getattr(error, "filename2", None) or getattr(error, "filename", None)
        disk = f"the disk of {named}" if named else "a disk that this command writes to"
        raise ClefkitError(
            f"No space is left on {disk}. Free some, or write to another disk, and repeat the "
            "command. Finished runs and steps are unharmed, and `clefkit run clean` frees what "
            "no run uses."
        ) from error


def _unwritable(error: OSError, destination: Path | None) -> Path | None:
    """Return the folder or file that refused a write. None for other errors, as in reading."""
    named = error.filename2 or error.filename  # A failed move names its source first.
    if error.errno not in _REFUSED or not isinstance(named, str | os.PathLike):
        return None
    path = Path(named).absolute()
    place = _nearest_existing(path)
    folder = place.parent if place.is_file() and not os.access(place.parent, os.W_OK) else place
    if error.errno != errno.EROFS:
        is_readable = os.access(place, os.R_OK | (os.X_OK if place.is_dir() else 0))
        beside = destination and _nearest_existing(destination.absolute())
        is_destination = beside and place.is_relative_to(beside) and place != path
        if not (is_destination or (is_readable and not os.access(folder, os.W_OK))):
            return None
    # A cache's inner folders mean nothing to the user.
    runs = next((up.parent for up in (folder, *folder.parents) if up.name == ".cache"), None)
    return runs if runs and not os.access(runs, os.W_OK) else folder


def _nearest_existing(path: Path) -> Path:
    # Unlike `Path.exists`, this does not fail in a folder that only its owner may enter.
    return next(filter(os.path.exists, (path, *path.parents)), path)


def check_format(source: Path, found: object, supported: int) -> None:
    if not isinstance(found, int):
        raise ClefkitError(f"{source} has no whole number as its `format`.")
    if found > supported:
        raise ClefkitError(
            f"{source} has format {found}, and this clefkit reads up to {supported}. "
            "Upgrade clefkit."
        )


def _flush(path: Path) -> None:
    # Windows can flush only a file that is open for writing.
    with path.open("rb+" if os.name == "nt" else "rb") as file:
        os.fsync(file.fileno())
