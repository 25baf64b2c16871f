"""Run folders: finding, opening and publishing them."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from clefkit.api import Reporter
from clefkit.api.limits import read_json
from clefkit.errors import ClefkitError, UsageError, did_you_mean
from clefkit.store.files import check_format, commit_folder
from clefkit.store.keys import file_digest
from clefkit.store.manifest import Manifest, RunScores, StageRecord
from clefkit.store.migrations import RECIPE_FORMAT, RUN_FORMAT, Stored, read_manifest, read_toml
from clefkit.store.seen_images import SEEN_IMAGES, SeenImages
from clefkit.store.step_files import read_record

PREVIOUS = "previous"

PathLike: TypeAlias = str | os.PathLike[str]
M = TypeVar("M")

CACHE = ".cache"
RECIPE = "recipe.toml"
MANIFEST = "manifest.json"
SCORES = "scores.json"
VALID_PREDICTIONS = "run.csv"
TUNE_PREDICTIONS = "run_tune.csv"
SUBMISSION_TABLE = "submission.csv"
SUBMISSION_ZIP = "submission.zip"
VALID_GOLD = "gold.csv"
VALID_MANUAL_GOLD = "gold_manual.csv"
SWEEP = "sweep.json"
NAME_PATTERN = r"\w[\w.+-]{0,99}"
_STAGING = "staging"
_OWN_FILES = {
    RECIPE,
    MANIFEST,
    SCORES,
    SEEN_IMAGES,
    VALID_PREDICTIONS,
    TUNE_PREDICTIONS,
    SUBMISSION_TABLE,
    SUBMISSION_ZIP,
}


@dataclass(frozen=True)
class Staging:
    """Replacing a folder takes two renames, and a process can be killed between them."""

    manifest: Path
    """The published run's manifest, which marks its folder as a run."""
    home: Path

    @property
    def partial(self) -> Path:
        return self.home / "partial"

    @property
    def previous(self) -> Path:
        return self.home / PREVIOUS

    def lock(self) -> AbstractContextManager[object]:
        from filelock import FileLock  # Slow to import, and scoring seldom needs it.

        return FileLock(self.home / "lock")

    def is_interrupted(self) -> bool:
        """Say whether only the first rename happened, so that the run's folder is missing."""
        # Unlike `Path.is_file`, this does not fail on a cache that only its owner may enter.
        is_file = os.path.isfile
        return is_file(self.previous / self.manifest.name) and not is_file(self.manifest)

    def recover(self) -> None:
        """Restore the old run if need be, and delete leftovers. Hold the lock to call this."""
        if self.is_interrupted():
            self.previous.rename(self.manifest.parent)
        # The manifest goes first, so that a run that is half deleted is never put back.
        (self.previous / self.manifest.name).unlink(missing_ok=True)
        for leftover in (self.partial, self.previous):
            shutil.rmtree(leftover, ignore_errors=True)


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    manifest: Manifest = field(repr=False)
    scores: RunScores = field(repr=False)
    root: Path = field(repr=False)
    """The runs folder whose cache has its models. The run may have been moved since its build."""

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def upload(self) -> Path | None:
        """The file to upload, or None if the data had no test split."""
        files = (self.folder / SUBMISSION_ZIP, self.folder / SUBMISSION_TABLE)
        return next((file for file in files if file.is_file()), None)

    @property
    def tune_scores(self) -> dict[str, float]:
        """The run's result on the tune split, by which to choose between runs."""
        return self.scores.stages[-1].tune


def cache_of(run: Run) -> Path:
    return run.root / CACHE


def ids_fitted_on(run: Run) -> frozenset[str]:
    """Return the IDs of the images whose predictions come from models trained or tuned on them."""
    return SeenImages.read(run.folder).ids


def data_folder_of(run: Run) -> Path:
    """Return where the run's data was at its build, relative to where the run is now."""
    # The built-in sample is in the cache, and its path starts where the run was built.
    data = run.manifest.data
    if data.sample and Path(data.path).parts[:1] == (os.pardir,):
        return run.root.joinpath(*Path(data.path).parts[1:]).resolve()
    return (run.folder / data.path).resolve()


def read_recipe(run: Run) -> dict[str, Any]:
    """Return the content of the run's `recipe.toml`."""
    try:
        return read_toml(run.folder / RECIPE, RECIPE_FORMAT)
    except ClefkitError as error:
        raise ClefkitError(f"{error} Build the run again with --force.") from error


def upstream_folder(run: Run, record: StageRecord, option: str) -> Path:
    """Return the folder of the run that an option names, wherever either has been moved to.

    If no run has the recorded fingerprint, return the place that its name stands for.
    """
    name, wanted = run.manifest.upstream_name(record, option), record.upstream[option]
    places = [run.root / name, run.folder.parent / name]
    for folder in chain(places, all_run_folders(run.root)):
        with suppress(ClefkitError):
            other = _open(folder, run.root) if (folder / MANIFEST).is_file() else None
            if other and other.manifest.fingerprint == wanted:
                return folder
    return places[0]


def runs_folder(runs: PathLike | None = None) -> Path:
    return Path(runs or os.environ.get("CLEFKIT_RUNS") or "runs").expanduser().resolve()


def open_run(run: PathLike, *, runs: PathLike | None = None) -> Run:
    """Open a run by its folder, or by its name in the runs folder."""
    root = runs_folder(runs)
    for folder in (Path(run), root / run):
        restore_runs(folder.parent)
        if (folder / MANIFEST).is_file():
            return _open(folder, root)
        _refuse_if_interrupted(folder)
        if (folder / SWEEP).is_file():
            raise ClefkitError(
                f"'{run}' is a sweep, which `clefkit compare` shows. Here, name one of its runs: "
                "`clefkit run list` has them, with their scores on tune."
            )
    hint = did_you_mean(str(run), (folder.name for folder in run_folders(root)))
    raise ClefkitError(f"'{run}' is neither a run's folder nor a run in {root}. {hint}")


def intact_run(folder: Path) -> Run | None:
    """Open a run. Return None if it is missing or damaged, as it can still be built again."""
    with suppress(ClefkitError):
        return open_run(folder)
    return None


def list_runs(*, runs: PathLike | None = None, reporter: Reporter | None = None) -> list[Run]:
    """Return the finished runs, oldest first. One that cannot be opened gets a warning."""
    found, root = [], runs_folder(runs)
    for folder in run_folders(root):
        try:
            _refuse_if_interrupted(folder)
            found.append(_open(folder, root))
        except ClefkitError as error:
            (reporter or Reporter()).warn(str(error))
    return sorted(found, key=lambda run: run.manifest.created)


def run_folders(root: Path) -> list[Path]:
    """Return the runs directly in `root`, even those that a killed build left unrestored."""
    unrestored = restore_runs(root)
    return sorted({*unrestored, *(path.parent for path in root.glob(f"[!.]*/{MANIFEST}"))})


def all_run_folders(
    root: Path, on_error: Callable[[OSError], None] | None = None
) -> Iterator[Path]:
    """Yield the runs at any depth, also in hidden folders and behind symbolic links."""
    yield from (listed := run_folders(root))
    seen = {*root.resolve().parents}
    for parent, folders, files in os.walk(root, onerror=on_error, followlinks=True):
        folder = Path(parent)
        if (real := folder.resolve()) in seen or folder == root / CACHE:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(set(folders) - {"lost+found"})
        # Other tools write a manifest.json too.
        if MANIFEST in files and not {SCORES, RECIPE}.isdisjoint(files) and folder not in listed:
            yield folder


def restore_runs(root: Path) -> list[Path]:
    """Restore the runs whose replacement was killed halfway. Return those where that failed."""
    try:
        found = list((root / CACHE / _STAGING).glob(f"*/{PREVIOUS}"))
    except OSError:
        return []  # Someone else's runs can be read without their cache.
    missing = [
        folder for previous in found if _is_interrupted(folder := root / previous.parent.name)
    ]
    for folder in missing:
        # If the build is still running, the lock waits for it to finish the replacement.
        with suppress(OSError), (staging := _staging(folder)).lock():
            staging.recover()
    return list(filter(_is_interrupted, missing))


def check_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise UsageError(
            f"'{name}' cannot name a run. Use up to 100 letters, digits, '_', '-', '+' and '.', "
            "starting with a letter or digit."
        )


def check_replaceable(folder: Path, identity: str, force: bool) -> None:
    restore_runs(folder.parent)
    _refuse_if_interrupted(folder)
    _check_identity(folder, identity, force)


def _check_identity(folder: Path, identity: str, force: bool) -> None:
    if not folder.exists():
        return
    if not (folder / MANIFEST).is_file():
        raise ClefkitError(f"{folder} exists and is not a run. Choose another --name.")
    if force:
        return
    manifest = _read(folder / MANIFEST, read_manifest)
    remedy = "Choose another --name, or pass --force to replace it."
    if manifest.identity != identity:
        code = ", other code" if manifest.sources else ""
        cause = f"from another recipe{code} or other data"
        if manifest.format < RUN_FORMAT.number:
            cause = "by an earlier release, and this build would train other models"
        raise ClefkitError(f"The run '{folder.name}' was built {cause}. {remedy}")
    for name, expected in manifest.files.items():
        if (folder / name).is_file() and file_digest(folder / name) != expected:
            raise ClefkitError(f"{folder / name} has been edited since it was built. {remedy}")


@contextmanager
def publishing(folder: Path, identity: str, force: bool) -> Iterator[Path]:
    """Yield a hidden folder that becomes the run once the block has succeeded."""
    staging = _staging(folder)
    staging.home.mkdir(parents=True, exist_ok=True)
    with staging.lock():
        staging.recover()
        _check_identity(folder, identity, force)
        staging.partial.mkdir()
        try:
            yield staging.partial
            if folder.exists():
                _carry_over_users_files(folder, staging.partial)
                folder.rename(staging.previous)
            commit_folder(staging.partial, folder)
        finally:
            staging.recover()


def _open(folder: Path, runs: Path) -> Run:
    manifest, scores = (
        _read(folder / MANIFEST, read_manifest),
        _read(folder / SCORES, read_run_scores),
    )
    # Around the run, around the link that leads to it, or else the runs folder in use.
    roots = [*folder.resolve().parents, *folder.absolute().parents, runs]
    root = next((place for place in roots if _has_fit(place / CACHE, manifest)), roots[0])
    return Run(folder.resolve(), manifest, scores, root.resolve())


def _has_fit(cache: Path, manifest: Manifest) -> bool:
    with suppress(ClefkitError, OSError, ValueError, IndexError):
        last = manifest.stages[-1]
        return read_record(cache / "fit" / last.fit_key).id == last.fit_id
    return False


def _staging(folder: Path) -> Staging:
    return Staging(folder / MANIFEST, folder.parent / CACHE / _STAGING / folder.name)


def _is_interrupted(folder: Path) -> bool:
    return _staging(folder).is_interrupted()


def _refuse_if_interrupted(folder: Path) -> None:
    if _is_interrupted(folder):
        raise ClefkitError(
            f"A build was killed while it replaced the run '{folder.name}', which cannot be put "
            f"back. Move {_staging(folder).previous} to {folder}, in place of anything there."
        )


def _carry_over_users_files(old: Path, new: Path) -> None:
    # Each path is relative to the run's folder. The user may have files of their own in `code`.
    written = (path for path in new.rglob("*") if path.is_file())
    built = _OWN_FILES | {path.relative_to(new).as_posix() for path in written}
    with suppress(ClefkitError):  # A damaged run can still be replaced.
        built |= set(_read(old / MANIFEST, read_manifest).files)

    def is_built(path: Path) -> bool:
        inner = (old / path).iterdir() if (old / path).is_dir() else ()
        if path.as_posix() in built or not any(Path(file).is_relative_to(path) for file in built):
            return path.as_posix() in built
        return all(is_built(path / child.name) for child in inner)

    def own_files(folder: str, names: list[str]) -> set[str]:
        inside = Path(folder).relative_to(old)
        return {name for name in names if is_built(inside / name)}

    shutil.copytree(old, new, symlinks=True, ignore=own_files, dirs_exist_ok=True)


def read_run_scores(stored: Stored, file: Path) -> RunScores:
    check_format(file, stored.get("format"), RunScores.model_fields["format"].default)
    return RunScores.model_validate(stored)


def _read(path: Path, parse: Callable[[Stored, Path], M]) -> M:
    try:
        return parse(read_json(path), path)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        reason = str(error).splitlines()[0]
        raise ClefkitError(
            f"{path} cannot be read ({reason}). Build the run again with --force."
        ) from error
