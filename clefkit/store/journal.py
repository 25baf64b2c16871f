"""Each build lists the steps that it uses, so that `run clean` keeps an unfinished build's."""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

BUILDS = "builds"


def cleaning_lock(cache: Path) -> FileLock:
    """Held while the cache is cleaned, and for a moment by each build that starts."""
    (cache / BUILDS).mkdir(parents=True, exist_ok=True)
    return FileLock(cache / BUILDS / "gate.lock")


def journals(cache: Path) -> dict[Path, set[str]]:
    """Return the steps of each build that is running or was interrupted, as `kind/key`."""
    found = {}
    for path in (cache / BUILDS).glob("*.steps"):
        try:
            found[path] = set(path.read_text(encoding="ascii", errors="replace").split())
        except FileNotFoundError:
            continue  # That build has just finished.
    return found


def is_running(journal: Path) -> bool:
    try:
        with FileLock(journal.with_suffix(".lock"), timeout=0):
            return False
    except Timeout:
        return True


def delete_journal(journal: Path) -> None:
    journal.unlink(missing_ok=True)
    journal.with_suffix(".lock").unlink(missing_ok=True)


class Journal:
    """The steps of one running command. Use it in a `with` block."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._path = cache / BUILDS / f"{uuid.uuid4().hex}.steps"
        self._running = FileLock(self._path.with_suffix(".lock"))
        self.used: dict[str, None] = {}
        """The finished steps that the command has used, as `kind/key`, in order."""

    def protect(self, steps: Sequence[str]) -> None:
        """Keep `run clean` from deleting these steps."""
        if not self._running.is_locked:  # Not earlier, so that a mistyped command writes nothing.
            with cleaning_lock(self._cache):
                self._running.acquire()
                self._path.touch()
        with self._path.open("a", encoding="ascii") as journal:
            journal.writelines(f"{step}\n" for step in steps)

    def record_use(self, steps: Sequence[str]) -> None:
        if new := [step for step in steps if step not in self.used]:
            self.used.update(dict.fromkeys(new))
            self.protect(new)

    def _completes(self, steps: set[str]) -> bool:
        # A kind that this command never needed served only to make a step that it found cached.
        kinds = {"fit", *(step.partition("/")[0] for step in self.used)}
        needed = {step for step in steps if step.partition("/")[0] in kinds}
        return needed <= self.used.keys() and (needed == steps or _has_fit(needed))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """Delete this journal unless there is a fit to resume, and those that it completes."""
        self._running.release()
        for path, steps in journals(self._cache).items():
            if path == self._path:
                obsolete = not error or not _has_fit(steps)
            else:
                obsolete = not error and self._completes(steps) and not is_running(path)
            if obsolete:
                delete_journal(path)


def _has_fit(steps: set[str]) -> bool:
    return any(step.startswith("fit/") for step in steps)
