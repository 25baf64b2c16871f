"""A finished step's folder: its files, and `step.json` with their sizes and checksums."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from clefkit.api.limits import read_json
from clefkit.errors import ClefkitError
from clefkit.store.files import write_json
from clefkit.store.migrations import STEP_FORMAT

STEP_RECORD = "step.json"
_MAX_CHECKSUM_BYTES = 2**28
"""Only the size of a larger file is checked, as reading it would slow every build."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """A finished step."""

    kind: str
    key: str
    id: str
    """Random. Training twice under one key can give other weights, so later keys hold this."""
    folder: Path
    seconds: float
    facts: dict[str, Any]
    warnings: list[str]
    uses: list[str]
    """The shared steps that it read, as `kind/key`."""
    reads: dict[str, str | None] = field(default_factory=dict)
    """The hash of each file that a user's plugin read by itself."""
    models: dict[str, str] = field(default_factory=dict)
    """For each model, the kind of weights given to `Context.record_model`."""
    versions: dict[str, str | None] = field(default_factory=dict)
    """The version of each model that the step read, as the key holds only its name."""
    device: str | None = None
    """The name of the device that ran its networks."""
    precision: dict[str, str] = field(default_factory=dict)
    """For each part given to `clefkit.nn.choose_precision`, the result."""
    refit: str | None = None
    """The ID of the refit that made it."""
    reusable: bool = True
    """False if an input file changed while it ran, so that the key may not match the result."""
    usage: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)
    """By service and request, the counts given to `Context.record_usage`."""

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.key}"

    @property
    def record(self) -> Path:
        return self.folder.with_name(STEP_RECORD)

    @property
    def fallbacks(self) -> set[str]:
        return {name for name, weights in self.models.items() if weights == "fallback"}


def seal_step(home: Path, fields: dict[str, Any]) -> None:
    """Write the record of a step whose files are complete. `fields` are those of its `Step`."""
    root = home / "files"
    files = {path.relative_to(root).as_posix(): path for path in root.rglob("*") if path.is_file()}
    sizes = {name: path.stat().st_size for name, path in files.items()}
    sums = {name: _checksum(files[name]) for name in files if sizes[name] <= _MAX_CHECKSUM_BYTES}
    stored = {"format": STEP_FORMAT.number, "step": fields, "sizes": sizes, "crc32": sums}
    write_json(home / STEP_RECORD, stored)


def read_step(home: Path) -> Step:
    """Read a step, and check its files."""
    with _reading(home) as stored:
        for name, size in stored["sizes"].items():
            if (home / "files" / name).stat().st_size != size:
                raise ValueError(f"{name} has changed size")
        for name, checksum in stored["crc32"].items():
            if _checksum(home / "files" / name) != checksum:
                raise ValueError(f"{name} has changed")
        return _step(home, stored)


def intact_step(home: Path) -> Step | None:
    """Read a step, or return None if it is missing or damaged."""
    try:
        return read_step(home)
    except ClefkitError:
        return None


def read_record(home: Path) -> Step:
    """Read a step without the cost of checking its files."""
    with _reading(home) as stored:
        return _step(home, stored)


def _step(home: Path, stored: dict[str, Any]) -> Step:
    return Step(kind=home.parent.name, key=home.name, folder=home / "files", **stored["step"])


@contextmanager
def _reading(home: Path) -> Iterator[dict[str, Any]]:
    try:
        yield STEP_FORMAT.migrated(read_json(home / STEP_RECORD), home)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ClefkitError(
            f"The cached step {home} is damaged ({error}). Delete that folder and build again, "
            "or import the run's zip again. The files of finished runs are not affected."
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


def total_usage(cache: Path, steps: Iterable[str]) -> dict[str, dict[str, int]]:
    """Add up what these steps recorded, by service. A request that several used counts once."""
    requests: dict[str, dict[str, dict[str, int]]] = {}
    for name in steps:
        # A reused step lists those that it read, which may have been deleted since.
        if (cache / name).is_dir():
            for service, counts in read_record(cache / name).usage.items():
                requests.setdefault(service, {}).update(counts)
    totals = {}
    for service, by_request in requests.items():
        total = Counter(requests=len(by_request))
        for of_request in by_request.values():
            total.update(of_request)
        totals[service] = dict(total)
    return totals
