"""`clefkit run clean`, and the journals that tell it which steps an unfinished build needs."""

import os
import re
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from clefkit.api.temporary import remove_leftovers
from clefkit.errors import ClefkitError
from clefkit.store.files import explaining_failed_writes
from clefkit.store.runs import CACHE, MANIFEST, PathLike, all_run_folders, open_run, runs_folder

BUILDS = "builds"

_STEP = re.compile(r"[0-9a-f]{64}(-\d+)?(\.partial|\.scratch|\.gone)?")


def cleaning_lock(cache: Path) -> FileLock:
    """Return the lock that cleaning holds, and that each build takes for a moment as it starts."""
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
        remove_leftovers()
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


@dataclass(frozen=True, kw_only=True)
class Cleaning:
    """What `clean_runs` removed from the cache, or would remove."""

    cache: Path
    steps: int
    size: int
    """The bytes that removing those steps frees."""
    unfinished_size: int
    """The bytes that are kept so that interrupted builds can resume."""
    done: bool = False


def clean_runs(
    *,
    runs: PathLike | None = None,
    unfinished: bool = False,
    confirm: Callable[[Cleaning], bool] = lambda planned: True,
) -> Cleaning:
    """Remove the cached steps that no run under the folder uses, if `confirm` agrees to the plan.

    What interrupted builds need in order to resume is kept, unless `unfinished` is set.
    A server's stored replies are always kept.
    """
    root = runs_folder(runs)
    cache = root / CACHE
    if not cache.is_dir():
        raise ClefkitError(f"{root} has no cache to clean.")
    with explaining_failed_writes(root), cleaning_lock(cache):
        interrupted = journals(cache)
        if any(map(is_running, interrupted)):
            raise ClefkitError(f"A build or prediction is using {cache}. Clean when it has ended.")
        used = _steps_in_use(root)
        resumable = set() if unfinished else set().union(*interrupted.values())
        unused = [
            path
            for path in cache.glob("*/*")
            if _STEP.fullmatch(path.name) and path.is_dir() and _step(path) not in used
        ]
        to_remove = [path for path in unused if _step(path) not in resumable]
        size = _freed_by(to_remove)
        planned = Cleaning(
            cache=cache, steps=len(to_remove), size=size, unfinished_size=_freed_by(unused) - size
        )
        if not confirm(planned):
            return planned
        for path in to_remove:
            _remove(path)
        for journal in interrupted if unfinished else ():
            delete_journal(journal)
    remove_leftovers(cache)
    remove_leftovers()
    return replace(planned, done=True)


def _steps_in_use(root: Path) -> set[str]:
    """Return the steps of the runs under `root`, and of the runs elsewhere that they use."""
    pending = list(all_run_folders(root, _refuse_unread_folder))
    steps, seen = set(), set(pending)
    while pending:
        folder = pending.pop()
        try:
            manifest = open_run(folder).manifest
        except ClefkitError as error:
            raise ClefkitError(
                f"Nothing was cleaned, as it is not known what '{folder.name}' needs. {error}"
            ) from error
        steps.update(manifest.steps)
        names = (
            manifest.upstream_name(stage, key)
            for stage in manifest.stages
            for key in stage.upstream
        )
        others = {root / name for name in names if (root / name / MANIFEST).is_file()} - seen
        seen |= others
        pending += others
    return steps


def _refuse_unread_folder(error: OSError) -> None:
    raise ClefkitError(
        f"Nothing was cleaned, as {error.filename} may hold runs and cannot be read "
        f"({error.strerror}). Make it readable, or move it out of the runs folder."
    ) from error


def _step(path: Path) -> str:
    return f"{path.parent.name}/{path.stem}"


def _freed_by(folders: Iterable[Path]) -> int:
    """Count the bytes. A file with a hard link in a step that stays frees none."""
    links: Counter[tuple[int, int, int]] = Counter()
    for folder in folders:
        for parent, _, names in os.walk(folder):
            found = (Path(parent, name).lstat() for name in names)
            links.update((file.st_ino, file.st_nlink, file.st_size) for file in found)
    return sum(size for (_, total, size), seen in links.items() if seen == total)


def _remove(path: Path) -> None:
    # Renamed first, so that an interruption leaves no half-deleted step.
    with FileLock(path.with_suffix(".lock")):
        if path.exists():
            gone = path.with_suffix(".gone")
            if gone != path:
                shutil.rmtree(gone, ignore_errors=True)
            shutil.rmtree(path.rename(gone))
