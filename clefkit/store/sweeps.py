"""A sweep's results, and `sweep.json`, which says which runs belong to which point of its grid."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Self

from pydantic import Field

from clefkit.api.limits import read_json
from clefkit.errors import ClefkitError, did_you_mean
from clefkit.loader.spec import format_value
from clefkit.output import for_terminal
from clefkit.store.files import write_json
from clefkit.store.manifest import Record
from clefkit.store.migrations import SWEEP_FORMAT
from clefkit.store.runs import (
    MANIFEST,
    NAME_PATTERN,
    SWEEP,
    PathLike,
    Run,
    open_run,
    runs_folder,
)


@dataclass(frozen=True)
class SeedMean:
    """A score's mean over seeds."""

    mean: float
    sd: float | None
    """The sample standard deviation. One seed has none."""

    @classmethod
    def of(cls, scores: list[float]) -> Self:
        return cls(fmean(scores), stdev(scores) if len(scores) > 1 else None)

    def __str__(self) -> str:
        return f"{self.mean:.4f}" + ("" if self.sd is None else f" ± {self.sd:.4f}")


@dataclass(kw_only=True)
class SweepRun:
    """One seed of one point. With neither `run` nor `error`, it is still to be built."""

    name: str
    seed: int
    """The lowest of its members' seeds."""
    run: Run | None = field(default=None, repr=False)
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class SweepPoint:
    """One combination of the grid's values."""

    options: dict[str, Any]
    tune_split: dict[str, Any]
    """The options that draw its tune split. Points can be ranked only if these are equal."""
    runs: list[SweepRun]

    @property
    def label(self) -> str:
        return describe_options(self.options)

    @property
    def finished(self) -> list[Run]:
        return [entry.run for entry in self.runs if entry.run]

    @property
    def tune(self) -> SeedMean | None:
        """The score that ranks it: the edition's first metric that needs no model."""
        return next(iter(_means(run.tune_scores for run in self.finished).values()), None)

    @property
    def valid(self) -> dict[str, SeedMean]:
        return _means(run.scores.scores for run in self.finished)


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """A grid of options times seeds."""

    folder: Path
    points: list[SweepPoint]
    """In the grid's order."""
    refit_id: str | None = field(default=None, repr=False)
    """Marks the `--refit` that built its runs, so that an interrupted one can resume."""

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def runs(self) -> list[SweepRun]:
        return [entry for point in self.points for entry in point.runs]

    @property
    def failures(self) -> dict[str, str]:
        """The cause of each failure, by the run's name."""
        return {entry.name: entry.error for entry in self.runs if entry.error}

    @property
    def best(self) -> SweepPoint | None:
        """The best point on tune. None if none has a tune score, or if the tune splits differ."""
        rankings = rankings_of(self)
        return rankings[0][0] if len(rankings) == 1 else None


def rankings_of(sweep: Sweep) -> list[list[SweepPoint]]:
    """Return, for each tune split, the points that have a tune score, with the best first."""
    by_split: dict[str, list[tuple[float, SweepPoint]]] = {}
    for point in sweep.points:
        if tune := point.tune:
            split = describe_options(point.tune_split)
            by_split.setdefault(split, []).append((tune.mean, point))
    return [
        [point for _, point in sorted(scored, key=lambda pair: -pair[0])]
        for scored in by_split.values()
    ]


class _RunRecord(Record):
    name: str = Field(pattern=f"^{NAME_PATTERN}$")
    seed: int
    identity: str | None
    """Of the finished run, to notice if another has taken its name."""
    error: str | None


class _PointRecord(Record):
    options: dict[str, Any]
    tune_split: dict[str, Any]
    runs: list[_RunRecord]


class _SweepRecord(Record):
    format: int = SWEEP_FORMAT.number
    refit_id: str | None
    points: list[_PointRecord]


def describe_options(options: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={format_value(value)}" for key, value in options.items())


def sweep_names(root: Path) -> list[str]:
    return sorted(path.parent.name for path in root.glob(f"[!.]*/{SWEEP}"))


def find_sweep(name: PathLike, runs: PathLike | None) -> Path | None:
    """Return the folder of the sweep, unless `name` is that of a file or a run."""
    for folder in (Path(name).expanduser(), runs_folder(runs) / name):
        if folder.is_file() or (folder / MANIFEST).is_file():
            break
        if (folder / SWEEP).is_file():
            return folder.resolve()
    return None


def open_sweep(sweep: PathLike, *, runs: PathLike | None = None) -> Sweep:
    """Open a sweep by its folder, or by its name in the runs folder."""
    if not (folder := find_sweep(sweep, runs)):
        root = runs_folder(runs)
        hint = did_you_mean(str(sweep), sweep_names(root))
        raise ClefkitError(f"'{sweep}' is neither a sweep's folder nor a sweep in {root}. {hint}")
    record = _read(folder / SWEEP)
    points = [
        SweepPoint(
            options=point.options,
            tune_split=point.tune_split,
            runs=[_open_run(folder.parent, entry) for entry in point.runs],
        )
        for point in record.points
    ]
    return Sweep(folder=folder, points=points, refit_id=record.refit_id)


def write_sweep(sweep: Sweep) -> None:
    def stored(entry: SweepRun) -> _RunRecord:
        identity = entry.run.manifest.identity if entry.run else None
        error = entry.error and for_terminal(entry.error)  # It may name a file that is not Unicode.
        return _RunRecord(name=entry.name, seed=entry.seed, identity=identity, error=error)

    points = [
        _PointRecord(
            options=point.options, tune_split=point.tune_split, runs=[*map(stored, point.runs)]
        )
        for point in sweep.points
    ]
    record = _SweepRecord(refit_id=sweep.refit_id, points=points)
    write_json(sweep.folder / SWEEP, record.model_dump(mode="json"))


def _read(path: Path) -> _SweepRecord:
    try:
        stored = SWEEP_FORMAT.migrated(read_json(path), path)
        return _SweepRecord.model_validate(stored)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ClefkitError(
            f"{path} cannot be read ({str(error).splitlines()[0]}). Repeat the sweep with --force, "
            "which keeps its finished runs."
        ) from error


def _open_run(root: Path, record: _RunRecord) -> SweepRun:
    found = SweepRun(name=record.name, seed=record.seed, error=record.error)
    if record.identity:
        try:
            run = open_run(root / record.name, runs=root)
        except ClefkitError as error:
            found.error = str(error) if (root / record.name).exists() else "It has been deleted."
        else:
            if run.manifest.identity == record.identity:
                found.run = run
            else:
                found.error = "It has been replaced by a run of another recipe or other data."
    return found


def _means(scores: Iterable[Mapping[str, float]]) -> dict[str, SeedMean]:
    by_metric: dict[str, list[float]] = {}
    for of_run in scores:
        for metric, score in of_run.items():
            by_metric.setdefault(metric, []).append(score)
    return {metric: SeedMean.of(values) for metric, values in by_metric.items()}
