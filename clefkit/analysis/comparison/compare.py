"""Scores runs, files and sweeps on the same images, and tests each against the first."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from clefkit.analysis.comparison.entries import (
    Entry,
    choose_main_file,
    choose_suite,
    open_entries,
    repeat_build_warnings,
    require_same_signatures,
    score_entries,
)
from clefkit.analysis.comparison.results import RESAMPLES, ComparedSystem, Comparison, Estimate
from clefkit.analysis.comparison.significance import (
    Resampling,
    holm,
    paired_test,
    per_image_means,
    without_nan,
)
from clefkit.analysis.comparison.sweeps import Group, expand_sweeps
from clefkit.api import Metric, Reporter
from clefkit.data.discovery.names import TrackChoice
from clefkit.errors import ClefkitError
from clefkit.output import default_reporter
from clefkit.scoring.editions import EditionChoice
from clefkit.scoring.gold import find_gold, fitted_on
from clefkit.scoring.measure import Gold, Scores
from clefkit.scoring.prediction_file import ScoredSplit
from clefkit.store.runs import PathLike
from clefkit.store.sweeps import SeedMean


def compare(
    runs_or_files: Sequence[PathLike],
    *,
    split: ScoredSplit | None = None,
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

    A sweep gives a system for each point of its grid, with the mean over its seeds. `metrics` are
    SPECs, by default the edition's that need no model. `track` leaves out the rows of the other
    track. `split`, and the arguments that say where to find labels, are those of `score`.

    The result depends on `resamples` and `seed`, and not on the order of a file's rows. The
    smallest possible p is the number of tests / (resamples + 1). Holm's correction applies to each
    metric separately, and not to the intervals. An image that a metric leaves out is in none of its
    intervals or tests. With `split="tune"`, a file must cover the runs' tune split.

    For a sweep, each image's value is first averaged over seeds, so the interval is over images
    only. The p-value is the larger of the paired test's and that of Welch's t-test on the seeds'
    scores, in which a side with one seed counts as a constant. Unfinished runs are left out, with a
    warning. A sweep cannot stand beside one of its own runs.
    """
    resampling = Resampling(resamples=resamples, seed=seed)
    sources, groups = expand_sweeps(runs_or_files, runs, reporter or default_reporter())
    entries = open_entries(
        sources,
        edition,
        runs,
        reporter,
        split=split,
        track=track,
        encoding=encoding,
        column=column,
        ids_from=gold or data,
    )
    suite = choose_suite(entries, metrics)
    main_file = choose_main_file(entries, stated=bool(gold or data or track))
    found = find_gold(main_file, gold, manual_gold, data)
    _, scores = score_entries(entries, found, suite)
    return compare_scores(entries, scores, found, resampling, groups)


def compare_scores(
    entries: Sequence[Entry],
    scores: Sequence[Scores],
    gold: Gold | None,
    resampling: Resampling,
    groups: Sequence[Group] = (),
) -> Comparison:
    """Test each system against the first. Scores without per-image values get no tests.

    `gold` includes the images that the scores leave out. With no `groups`, each entry is a system.
    """
    groups = groups or [Group([at]) for at in range(len(entries))]
    by_system = [[scores[at] for at in group.entries] for group in groups]
    unavailable = {name: why for scored in scores for name, why in scored.unavailable.items()}
    signatures = [
        {name: text for name, text in scored.signatures.items() if name not in unavailable}
        for scored in scores
    ]
    require_same_signatures(entries, signatures)
    if not signatures[0]:
        reasons = "".join(f"\n  - {name}: {why}" for name, why in unavailable.items())
        raise ClefkitError(f"There is no metric to compare by. Name one with --metric.{reasons}")
    repeat_build_warnings(entries)
    by_metric = {}
    with entries[0].file.reporter.progress("Resampling", len(signatures[0])) as advance:
        for metric in signatures[0]:
            by_metric[metric] = _estimates(metric, by_system, resampling)
            advance(1)
    return Comparison(
        task=scores[0].task,
        edition=scores[0].edition,
        images=scores[0].images,
        systems=[
            ComparedSystem(
                name=group.name or entries[group.entries[0]].name,
                file=entries[group.entries[0]].file.table.path,
                estimates={metric: estimates[at] for metric, estimates in by_metric.items()},
                fitted_on=_fitted_on([entries[seed] for seed in group.entries], gold),
                tracks=_mean_tracks(by_system[at]),
                point=group.point,
            )
            for at, group in enumerate(groups)
        ],
        signatures=signatures[0],
        unavailable=unavailable,
        resamples=resampling.resamples,
        seed=resampling.seed,
        ranking=scores[0].ranking,
        on_tune=entries[0].file.split == "tune",
    )


def _fitted_on(seeds: Sequence[Entry], gold: Gold | None) -> list[str]:
    if gold is None:
        return []
    return list(dict.fromkeys(key for entry in seeds for key in fitted_on(entry.file, gold)))


def _mean_tracks(seeds: Sequence[Scores]) -> dict[str, dict[str, float]]:
    return {
        track: {metric: fmean(seed.tracks[track][metric] for seed in seeds) for metric in scores}
        for track, scores in seeds[0].tracks.items()
    }


def _estimates(
    metric: str, by_system: Sequence[Sequence[Scores]], resampling: Resampling
) -> list[Estimate]:
    """Return each system's estimate. `by_system` has its scores, one for each seed."""
    by_seed = [[seed.scores[metric] for seed in seeds] for seeds in by_system]
    estimates = [Estimate(score=seeds.mean, sd=seeds.sd) for seeds in map(SeedMean.of, by_seed)]
    if metric not in by_system[0][0].per_image:
        return estimates
    p_values = {}
    for system, seeds in enumerate(by_system):
        if len(counted := without_nan(per_image_means(metric, seeds))) > 1:
            estimates[system] = replace(estimates[system], interval=resampling.interval(counted))
        if system > 0 and (tested := paired_test(metric, seeds, by_system[0], resampling)):
            differences, p_values[system] = tested
            estimates[system] = replace(
                estimates[system],
                difference=float(differences.mean()),
                difference_interval=resampling.interval(differences),
            )
    for system, corrected in zip(p_values, holm(list(p_values.values())), strict=True):
        estimates[system] = replace(estimates[system], p_value=p_values[system], p_holm=corrected)
    return estimates
