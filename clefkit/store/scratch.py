"""A step's folder for checkpoints, which must not be resumed from other weights or files."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from clefkit.api import Reporter
from clefkit.store.files import write_json


def open_scratch(folder: Path, models: Mapping[str, str], reporter: Reporter) -> Path:
    """Make the folder. Empty it if its checkpoints started from other versions of `models`."""
    now = {"models": dict(models)}
    try:
        before = json.loads(_origin(folder).read_bytes()) if folder.is_dir() else None
    except (FileNotFoundError, ValueError):
        before = None
    if before and any(models.get(name, was) != was for name, was in before["models"].items()):
        reporter.note("The checkpoint is from other weights, so this starts afresh.")
        shutil.rmtree(folder)
    elif before:
        now["models"] = before["models"] | dict(models)
    if now != before:
        write_json(_origin(folder), now)
    folder.mkdir(exist_ok=True)
    return folder


def remove_scratch(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for record in (_origin(folder), reads_log(folder)):
        record.unlink(missing_ok=True)


def reads_log(folder: Path) -> Path:
    """Return the list of the files that the checkpoints' plugin has read."""
    return folder.with_suffix(".reads")


def _origin(folder: Path) -> Path:
    """Return the record of models. It is outside the folder, which plugins expect empty."""
    return folder.with_suffix(".origin")
