"""Run folders: finding, opening and publishing them."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, TypeVar

from pydantic import BaseModel

from clefkit.api import Reporter
from clefkit.errors import ClefkitError, UsageError, did_you_mean
from clefkit.store.exposure import EXPOSURE, Exposure
from clefkit.store.files import check_format, commit_folder
from clefkit.store.keys import file_digest
from clefkit.store.manifest import RUN_FORMAT, Manifest, RunScores

PathLike: TypeAlias = str | os.PathLike[str]
M = TypeVar("M", bound=BaseModel)

CACHE = ".cache"
RECIPE = "recipe.toml"
MANIFEST = "manifest.json"
SCORES = "scores.json"
VALID_PREDICTIONS = "run.csv"
SUBMISSION_TABLE = "submission.csv"
SUBMISSION_ZIP = "submission.zip"
VALID_GOLD = "gold.csv"
VALID_MANUAL_GOLD = "gold_manual.csv"
_OWN_FILES = {
    RECIPE,
    MANIFEST,
    SCORES,
    EXPOSURE,
    VALID_PREDICTIONS,
    SUBMISSION_TABLE,
    SUBMISSION_ZIP,
}


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    manifest: Manifest
    scores: RunScores

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def upload(self) -> Path | None:
        """The file to upload, or None if the data had no test split."""
        files = (self.folder / SUBMISSION_ZIP, self.folder / SUBMISSION_TABLE)
        return next((file for file in files if file.is_file()), None)

    @property
    def fitted_on(self) -> frozenset[str]:
        """The IDs of the images that the models which predict for them were trained or tuned on."""
        return Exposure.read(self.folder).ids

    @property
    def data_folder(self) -> Path:
        return (self.folder / self.manifest.data.path).resolve()


def runs_folder(runs: PathLike | None = None) -> Path:
    return Path(runs or os.environ.get("CLEFKIT_RUNS") or "runs").expanduser().resolve()


def open_run(run: PathLike, *, runs: PathLike | None = None) -> Run:
    """Open a run by its folder, or by its name in the runs folder."""
    root = runs_folder(runs)
    for folder in (Path(run), root / run):
        if (folder / MANIFEST).is_file():
            return Run(
                folder.resolve(),
                _read(folder / MANIFEST, Manifest),
                _read(folder / SCORES, RunScores),
            )
    hint = did_you_mean(str(run), (folder.name for folder in run_folders(root)))
    raise ClefkitError(f"'{run}' is neither a run's folder nor a run in {root}. {hint}")


def list_runs(*, runs: PathLike | None = None, reporter: Reporter | None = None) -> list[Run]:
    """Return the finished runs, oldest first. One that cannot be opened gets a warning."""
    found = []
    for folder in run_folders(runs_folder(runs)):
        try:
            found.append(open_run(folder))
        except ClefkitError as error:
            (reporter or Reporter()).warn(str(error))
    return sorted(found, key=lambda run: run.manifest.created)


def run_folders(root: Path) -> list[Path]:
    return sorted(path.parent for path in root.glob(f"[!.]*/{MANIFEST}"))


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise UsageError(
            f"'{name}' cannot name a run. Use up to 100 letters, digits, '_', '-', '+' and '.', "
            "starting with a letter or digit."
        )


def check_replaceable(folder: Path, identity: str, force: bool) -> None:
    if not folder.exists():
        return
    if not (folder / MANIFEST).is_file():
        raise ClefkitError(f"{folder} exists and is not a run. Choose another --name.")
    if force:
        return
    manifest = _read(folder / MANIFEST, Manifest)
    remedy = "Choose another --name, or pass --force to replace it."
    if manifest.identity != identity:
        raise ClefkitError(
            f"The run '{folder.name}' was built from another recipe or other data. {remedy}"
        )
    for name, expected in manifest.files.items():
        if (folder / name).is_file() and file_digest(folder / name) != expected:
            raise ClefkitError(f"{folder / name} has been edited since it was built. {remedy}")


@contextmanager
def publishing(folder: Path, identity: str, force: bool) -> Iterator[Path]:
    """Yield a hidden folder that becomes the run once the block has succeeded."""
    from filelock import FileLock  # Slow to import, and scoring never publishes.

    staging = folder.parent / CACHE / "staging" / folder.name
    partial, previous = staging / "partial", staging / "previous"
    staging.mkdir(parents=True, exist_ok=True)
    with FileLock(staging / "lock"):
        _settle(folder, partial, previous)
        check_replaceable(folder, identity, force)
        partial.mkdir()
        try:
            yield partial
            if folder.exists():
                _carry_over_users_files(folder, partial)
                folder.rename(previous)
            commit_folder(partial, folder)
        finally:
            _settle(folder, partial, previous)


def _settle(folder: Path, partial: Path, previous: Path) -> None:
    """Put back a run whose replacement did not arrive, and clear what is left over."""
    if previous.exists() and not folder.exists():
        previous.rename(folder)
    for leftover in (partial, previous):
        shutil.rmtree(leftover, ignore_errors=True)


def _carry_over_users_files(old: Path, new: Path) -> None:
    built = _OWN_FILES | {path.name for path in new.iterdir()}
    with suppress(ClefkitError):  # A damaged run can still be replaced.
        built |= set(_read(old / MANIFEST, Manifest).files)

    def own_files(folder: str, names: list[str]) -> set[str]:
        return built if Path(folder) == old else set()

    shutil.copytree(old, new, symlinks=True, ignore=own_files, dirs_exist_ok=True)


def _read(path: Path, record: type[M]) -> M:
    try:
        stored = json.loads(path.read_bytes())
        check_format(path, stored.get("format"), RUN_FORMAT)
        return record.model_validate(stored)
    except (OSError, ValueError, AttributeError) as error:
        reason = str(error).splitlines()[0]
        raise ClefkitError(
            f"{path} cannot be read ({reason}). Build the run again with --force."
        ) from error
