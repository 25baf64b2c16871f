"""`clefkit run clean`: free the cached steps that no run refers to."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from clefkit.errors import ClefkitError
from clefkit.store.journal import cleaning_lock, delete_journal, is_running, journals
from clefkit.store.runs import CACHE, MANIFEST, PathLike, all_run_folders, open_run, runs_folder

_STEP = re.compile(r"[0-9a-f]{64}(-\d+)?(\.partial|\.scratch|\.gone)?")


@dataclass(frozen=True, kw_only=True)
class Cleaning:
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
    """
    root = runs_folder(runs)
    cache = root / CACHE
    if not cache.is_dir():
        raise ClefkitError(f"{root} has no cache to clean.")
    with cleaning_lock(cache):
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
            manifest.upstream_name(one, key) for one in manifest.stages for key in one.upstream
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
            links.update((one.st_ino, one.st_nlink, one.st_size) for one in found)
    return sum(size for (_, total, size), seen in links.items() if seen == total)


def _remove(path: Path) -> None:
    # Renamed first, so that an interruption leaves no half-deleted step.
    with FileLock(path.with_suffix(".lock")):
        if path.exists():
            gone = path.with_suffix(".gone")
            if gone != path:
                shutil.rmtree(gone, ignore_errors=True)
            shutil.rmtree(path.rename(gone))
