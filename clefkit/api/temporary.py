"""Temporary folders that a later command removes, if their own process is killed."""

import os
import re
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

_PREFIX, _SUFFIX = ".clefkit-", ".tmp"
_NAME = re.compile(rf"{re.escape(_PREFIX)}\w{{8}}{re.escape(_SUFFIX)}")
_LOCK, _FILES = "lock", "files"


class TemporaryFolder:
    """A new folder under `parent`, or else the system's temporary one. `with` gives its path.

    It is locked for as long as it is in use, and the system frees the lock of a killed process.
    """

    def __init__(self, parent: Path | None = None) -> None:
        remove_leftovers(parent)
        home = Path(tempfile.mkdtemp(_SUFFIX, _PREFIX, parent)).absolute()
        lock = _lock_of(home)
        self._remove = weakref.finalize(self, _remove, home, lock)
        # Some network disks have no locks. No other process can then take this one either.
        with suppress(OSError, NotImplementedError):
            lock.acquire()
        self.path = home / _FILES
        self.path.mkdir()  # Only now, as this marks the folder as one whose lock tells its state.

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *error: object) -> None:
        self._remove()


def remove_leftovers(parent: Path | None = None) -> None:
    """Delete the temporary folders under `parent` whose process has ended."""
    try:
        folder = parent or Path(tempfile.gettempdir())
        names = os.listdir(folder)  # noqa: PTH208  (Quicker, and it may be a folder of images.)
    except OSError:
        return
    for home in (folder / name for name in filter(_NAME.fullmatch, names)):
        with suppress(OSError, NotImplementedError):  # Another user's, or in use.
            if not home.is_symlink() and {path.name for path in home.iterdir()} == {_LOCK, _FILES}:
                (lock := _lock_of(home)).acquire(timeout=0)
                _remove(home, lock)


def _lock_of(home: Path) -> Any:
    from filelock import FileLock  # Slow to import, and many commands write nothing.

    return FileLock(home / _LOCK, thread_local=False)


def _remove(home: Path, lock: Any) -> None:
    # The lock goes last, so that a removal which is itself killed is taken up again.
    shutil.rmtree(home / _FILES, ignore_errors=True)
    lock.release()
    shutil.rmtree(home, ignore_errors=True)
