"""Scores runs and files on the same images, and tests each against the first."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clefkit.analysis.comparison.entries import (
    Entry,
    choose_main_file,
    choose_suite,
    open_entries,
    repeat_build_warnings,
    require_same_signatures,
    score_entries,
    warn_of_fitted_images,
)
from clefkit.analysis.comparison.results import RESAMPLES, ComparedSystem, Comparison, Estimate
from clefkit.analysis.comparison.significance import Resampling, Values, holm
from clefkit.api import Metric, Reporter
from clefkit.data.discovery.names import TrackChoice
from clefkit.errors import ClefkitError
from clefkit.scoring.editions import EditionChoice
from clefkit.scoring.gold import find_gold
from clefkit.scoring.measure import Scores
from clefkit.store.runs import PathLike


def compare(
    runs_or_files: Sequence[PathLike],
    *,
    gold: PathLike | None = None,
    manual_gold: PathLike | None = None,
    data: PathLike | None = None,
    track: TrackChoice | None = None,
    edition: EditionChoice = None,
    metrics: Sequence[str | Metric] = (),
    resamples: int = RESAMPLES,
    seed: int = 0,
    encoding: str | None = None,
    column: str | None = None,
    runs: PathLike | None = None,
    reporter: Reporter | None = None,
) -> Comparison:
    """Score runs and files on the same images, and test each against the first.

    `metrics` are SPECs, by default the edition's that need no model. `track` leaves out the rows
    of the other track. The arguments that say where to find labels are those of `score`.
    """
    resampling = Resampling(resamples=resamples, seed=seed)
    entries = open_entries(
        runs_or_files, edition, runs, reporter, track=track, encoding=encoding, column=column
    )
    suite = choose_suite(entries, metrics)
    main_file = choose_main_file(entries, stated=bool(gold or data or track))
    scores = score_entries(entries, find_gold(main_file, gold, manual_gold, data), suite)
    return compare_scores(entries, scores, resampling)


def compare_scores(
    entries: Sequence[Entry], scores: Sequence[Scores], resampling: Resampling
) -> Comparison:
    """Scores without per-image values get no intervals and no tests."""
    unavailable = {name: why for one in scores for name, why in one.unavailable.items()}
    signatures = [
        {name: signature for name, signature in one.signatures.items() if name not in unavailable}
        for one in scores
    ]
    require_same_signatures(entries, signatures)
    if not signatures[0]:
        reasons = "".join(f"\n  - {name}: {why}" for name, why in unavailable.items())
        raise ClefkitError(f"There is no metric to compare by. Name one with --metric.{reasons}")
    warn_of_fitted_images(entries)
    repeat_build_warnings(entries)
    by_metric = {}
    with entries[0].file.reporter.progress("Resampling", len(signatures[0])) as advance:
        for metric in signatures[0]:
            by_metric[metric] = _estimates(metric, scores, resampling)
            advance(1)
    return Comparison(
        task=scores[0].task,
        edition=scores[0].edition,
        images=scores[0].images,
        systems=[
            ComparedSystem(
                name=entry.name,
                file=entry.file.table.path,
                estimates={metric: estimates[at] for metric, estimates in by_metric.items()},
                fitted_on=entry.fitted_on(),
                tracks=scores[at].tracks,
            )
            for at, entry in enumerate(entries)
        ],
        signatures=signatures[0],
        unavailable=unavailable,
        resamples=resampling.resamples,
        seed=resampling.seed,
    )


def _estimates(metric: str, scores: Sequence[Scores], resampling: Resampling) -> list[Estimate]:
    estimates = [Estimate(score=one.scores[metric]) for one in scores]
    if metric not in scores[0].per_image:
        return estimates
    # In the order of the IDs, so that the order of a file's rows changes nothing.
    values = np.array([one.per_image[metric] for one in scores], dtype=np.float64)
    values = values[:, np.argsort(scores[0].ids)]
    p_values = {}
    for system, row in enumerate(values):
        if len(counted := _without_nan(row)) > 1:
            estimates[system] = replace(estimates[system], interval=resampling.interval(counted))
        if system > 0 and len(differences := _without_nan(row - values[0])) > 1:
            p_values[system] = resampling.p_value(differences)
            estimates[system] = replace(
                estimates[system],
                difference=float(differences.mean()),
                difference_interval=resampling.interval(differences),
            )
    for system, corrected in zip(p_values, holm(list(p_values.values())), strict=True):
        estimates[system] = replace(estimates[system], p_value=p_values[system], p_holm=corrected)
    return estimates


def _without_nan(values: Values) -> Values:
    """NaN marks an image that the metric leaves out."""
    return values[~np.isnan(values)]
