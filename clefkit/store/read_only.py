"""Lets a run in a read-only runs folder predict, as one in a Kaggle input must."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from clefkit.api import Reporter, TemporaryFolder
from clefkit.store.runs import CACHE, Run, all_run_folders

_STEPS = "*/" + "[0-9a-f]" * 64 + "*"


@contextmanager
def writable(run: Run, reporter: Reporter) -> Iterator[Run]:
    """Yield the run or, if its cache is read-only, a temporary copy made of symbolic links."""
    root = run.root
    folders = [*root.glob(CACHE), *root.glob(f"{CACHE}/*")]
    if all(os.access(folder, os.W_OK) for folder in folders):
        yield run
        return
    reporter.note(f"{root} is read-only, so this prediction's steps are not kept.")
    with TemporaryFolder() as temporary:
        mirror = temporary.resolve()
        # All runs are linked, as this one may use the others.
        files = [file for folder in all_run_folders(root) for file in folder.iterdir()]
        steps = [path for path in (root / CACHE).glob(_STEPS) if not path.suffix]
        paid = [path for path in (root / CACHE).glob("durable/**/*") if path.is_file()]
        for path in (*files, *steps, *paid):
            link = mirror / path.relative_to(root)
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():  # A run may be inside another.
                _symlink_or_copy(path, link)
        inside = run.folder.is_relative_to(root)
        folder = mirror / run.folder.relative_to(root) if inside else run.folder
        yield replace(run, folder=folder, root=mirror)


def _symlink_or_copy(path: Path, link: Path) -> None:
    try:
        link.symlink_to(path, path.is_dir())
    except OSError:  # Windows gives most users no right to make symbolic links.
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, link)
