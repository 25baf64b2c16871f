"""A finished step's folder: `step.json`, and the files that it vouches for."""

import json
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from clefkit.errors import ClefkitError
from clefkit.store.files import check_format, write_json

STEP_FORMAT = 1
_LARGEST_CHECKED = 2**28
"""Larger files are known by their size alone, as reading them would slow every build."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """A finished step."""

    kind: str
    key: str
    id: str
    """Given at commit. The same key can give other weights, so later keys are chained on this."""
    folder: Path
    seconds: float
    facts: dict[str, Any]
    warnings: list[str]
    uses: list[str]
    """The shared steps that it read, as `kind/key`."""


def seal_step(home: Path, fields: dict[str, Any]) -> None:
    root = home / "files"
    files = {path.relative_to(root).as_posix(): path for path in root.rglob("*") if path.is_file()}
    sizes = {name: path.stat().st_size for name, path in files.items()}
    sums = {name: _checksum(files[name]) for name in files if sizes[name] <= _LARGEST_CHECKED}
    stored = {"format": STEP_FORMAT, "step": fields, "sizes": sizes, "crc32": sums}
    write_json(home / "step.json", stored)


def read_step(home: Path) -> Step:
    try:
        stored = json.loads((home / "step.json").read_bytes())
        check_format(home, stored["format"], STEP_FORMAT)
        for name, size in stored["sizes"].items():
            if (home / "files" / name).stat().st_size != size:
                raise ValueError(f"{name} has changed size")
        for name, checksum in stored["crc32"].items():
            if _checksum(home / "files" / name) != checksum:
                raise ValueError(f"{name} has changed")
        return Step(kind=home.parent.name, key=home.name, folder=home / "files", **stored["step"])
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise ClefkitError(
            f"The cached step {home} is damaged ({error}). Delete that folder and build again. "
            "The files of finished runs are not affected."
        ) from error


def _checksum(path: Path) -> int:
    status = path.stat()
    return _remembered_checksum(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@cache
def _remembered_checksum(path: Path, *version: int) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
