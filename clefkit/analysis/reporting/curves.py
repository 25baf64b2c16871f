"""Learning curves and threshold curves. Runs store them, so they need no data folder."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from clefkit.analysis.reporting.report_data import ReportData
from clefkit.analysis.reporting.sections import Chart, Section, Series
from clefkit.errors import UnavailableError
from clefkit.scoring.gold import source_run
from clefkit.store.manifest import StageRecord
from clefkit.store.runs import Run

_HISTORY = "history"
_PART = "tune_score_"
_MEASURES = {"loss": ("tune_loss", "train_loss"), "score on tune": ("tune_score",)}


def learning_curves(data: ReportData) -> Section:
    if not (charts := learning_charts(_runs(data))):
        raise UnavailableError("No stage of these runs was trained in epochs.")
    text = (
        "Solid lines are on tune, or on a member's held-out fold, and dashed ones on train. "
        "A ring marks the epoch that was kept."
    )
    return Section(text=text, charts=charts)


def threshold_curves(data: ReportData) -> Section:
    if not (charts := threshold_charts(_runs(data))):
        raise UnavailableError("No stage of these runs gives scores to which a threshold applies.")
    text = (
        "F1 on the tune split if one threshold applied to all of a stage's scores. "
        "A ring marks the threshold in use, where the stage's rule has one."
    )
    return Section(text=text, charts=charts)


def learning_charts(runs: Sequence[tuple[str, Run]]) -> list[Chart]:
    """Return a chart for each measure that each named run recorded by epoch."""
    return [
        Chart(f"learning {name} {measure}", name, "epoch", measure, series)
        for name, run in runs
        for measure, keys in _measures(run).items()
        if (series := list(_histories(run, keys)))
    ]


def threshold_charts(runs: Sequence[tuple[str, Run]]) -> list[Chart]:
    """Return a chart of F1 against the threshold for each named run that has scores."""
    charts = []
    for name, run in runs:
        chosen = {stage.label: stage.tuned.get("threshold") for stage in run.manifest.stages}
        series = [
            Series(stage.label, stage.threshold_curve, colour, chosen=_number(chosen[stage.label]))
            for colour, stage in enumerate(run.scores.stages)
            if stage.threshold_curve
        ]
        if series:
            charts.append(Chart(f"threshold {name}", name, "threshold", "F1 on tune", series))
    return charts


def _runs(data: ReportData) -> list[tuple[str, Run]]:
    return [(entry.name, run) for entry in data.entries if (run := source_run(entry.file))]


def _measures(run: Run) -> dict[str, tuple[str, ...]]:
    """Return each chart's measure, with the keys of the history that it plots.

    A score that is a mix of rewards comes with each of them, as `tune_score_NAME`.
    """
    keys = (
        str(key)
        for stage, suffix in _trainings(run)
        for epoch in stage.facts[_HISTORY + suffix]
        if isinstance(epoch, Mapping)
        for key in epoch
    )
    parts = (key for key in keys if key.startswith(_PART))
    return _MEASURES | {f"{key.removeprefix(_PART)} on tune": (key,) for key in parts}


def _trainings(run: Run) -> list[tuple[StageRecord, str]]:
    """Return each recorded training: its stage, and the suffix of its facts.

    A stage that trains several times records `history_SUFFIX` and `best_epoch_SUFFIX`.
    """
    return [
        (stage, fact.removeprefix(_HISTORY))
        for stage in run.manifest.stages
        for fact, value in stage.facts.items()
        if fact.startswith(_HISTORY) and isinstance(value, list)
    ]


def _histories(run: Run, keys: Sequence[str]) -> Iterator[Series]:
    for colour, (stage, suffix) in enumerate(_trainings(run)):
        label = f"{stage.label} {suffix.strip('_ ')}".strip()
        best_epoch = _number(stage.facts.get(f"best_epoch{suffix}"))
        for key in keys:
            if points := _points(stage.facts[_HISTORY + suffix], key):
                on_train = key.startswith("train")
                yield Series(label, points, colour, on_train, None if on_train else best_epoch)


def _points(history: Sequence[Any], key: str) -> list[tuple[float, float]]:
    epochs = (epoch for epoch in history if isinstance(epoch, Mapping))
    pairs = ((_number(epoch.get("epoch")), _number(epoch.get(key))) for epoch in epochs)
    return [(x, y) for x, y in pairs if x is not None and y is not None]


def _number(value: object) -> float | None:
    """Return a finite number or None, as a plugin may have recorded a value of any type."""
    return value if isinstance(value, int | float) and math.isfinite(value) else None
