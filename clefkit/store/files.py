"""Writes that a crash cannot leave half done."""

import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from clefkit.errors import ClefkitError, UsageError

_FULL_DISK = re.compile(r"No space left|not enough space|quota exceeded|requested and \d+ written")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once the block has succeeded.

    Through a symbolic link, its target is replaced.
    """
    refuse_special_file(path)
    path = Path(os.path.realpath(path)) if path.is_symlink() else path
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    with explaining_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            _flush(temporary)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def refuse_special_file(path: Path) -> None:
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
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ClefkitError(f"{folder} exists and is not an empty folder. Name a new one.")
    return folder


def is_full_disk(error: Exception) -> bool:
    # safetensors raises its own error class, and NumPy sets no errno.
    numbered = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return numbered or bool(_FULL_DISK.search(str(error)))


@contextmanager
def explaining_full_disk(path: Path | None = None) -> Iterator[None]:
    """Turn a full disk into a plain error that names `path`, which the OS error seldom does."""
    try:
        yield
    except Exception as error:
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
