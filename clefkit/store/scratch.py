"""A step's folder for checkpoints, which must not be resumed from other weights or code."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from clefkit.api import Reporter
from clefkit.store.code import Code
from clefkit.store.files import write_json


def open_scratch(
    folder: Path, models: Mapping[str, str], code: Code | None, refit: bool, reporter: Reporter
) -> Path:
    """Make the folder. Empty it if its checkpoints started from other versions of `models`."""
    now = {"models": dict(models), "code": code and code.digest}
    try:
        before = json.loads(_origin(folder).read_bytes()) if folder.is_dir() else None
    except (FileNotFoundError, ValueError):
        before = None
    if before:
        other_models = any(models.get(name, was) != was for name, was in before["models"].items())
        other_code = code and before["code"] != code.digest
        if other_models or (other_code and refit):
            reporter.note("The checkpoint is from other weights or code, so this starts afresh.")
            shutil.rmtree(folder)
        else:
            now["models"] = before["models"] | dict(models)
            if code and other_code:
                # The checkpoint stays: the edit may just fix the crash that interrupted training.
                now["code"] = before["code"]
                reporter.warn(
                    f"The code of '{code.name}' changed while its work was interrupted, and the "
                    "result is partly that of the earlier code. To start afresh, pass --refit."
                )
    if now != before:
        write_json(_origin(folder), now)
    folder.mkdir(exist_ok=True)
    return folder


def remove_scratch(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    _origin(folder).unlink(missing_ok=True)


def _origin(folder: Path) -> Path:
    """The record of models and code. It is outside the folder, which plugins expect empty."""
    return folder.with_suffix(".origin")
