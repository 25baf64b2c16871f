"""Scores each stage of a run, and its baseline, with the metrics that need no model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from clefkit.api import Grammar
from clefkit.api.decisions.thresholds import threshold_curve
from clefkit.pipeline.confidence import calibration_curve
from clefkit.pipeline.job import Job
from clefkit.pipeline.member_runs import predict_within
from clefkit.pipeline.plausibility import SplitResults, plausibility_warnings
from clefkit.pipeline.predictor import Labels
from clefkit.pipeline.stages.stage import Output
from clefkit.scoring.measure import Gold, MetricSuite, measure
from clefkit.scoring.style import measure_style
from clefkit.store.manifest import RunScores, StageScores
from clefkit.tasks import TASKS

_THRESHOLDS = np.arange(2, 100, 2) / 100


def score_stages(job: Job, tune: Mapping[str, Labels], valid: Mapping[str, Labels]) -> RunScores:
    """Score the predictions, which may be empty for a split, and warn of implausible results."""
    predictor, dataset = job.predictor, job.dataset
    suite = MetricSuite.choose(predictor.edition, job.task)
    cheap = suite.cheap().with_also_shown()
    tune_gold = Gold(
        labels={
            example.id: dataset.train.labels[example.id] for example in job.fit_data.training.tune
        },
        images=lambda: job.fit_data.tune_images,
        names=job.fit_data.all_names,
    )
    valid_gold = Gold(
        labels=dataset.valid.labels,
        manual=dataset.valid.manual,
        images=lambda: dataset.valid.images,
        names=job.fit_data.all_names,
        tracks=dataset.valid.tracks,
    )
    primary = replace(suite, metrics=suite.cheap().metrics[:1]).with_also_shown()
    on_tune = replace(primary, metrics=primary.metrics if tune else [])
    on_valid = replace(cheap, metrics=cheap.metrics if valid else [])
    tune_outputs = predict_within(predictor.chain, job.fit_data.tune_images) if tune else []
    curves = _threshold_curves(job, tune_outputs)
    results = {
        stage.label: measure(valid.get(stage.label, {}), valid_gold, on_valid, predictor.cache)
        for stage in predictor.stages
    }
    tune_results = {
        label: measure(tune.get(label, {}), tune_gold, on_tune, predictor.cache)
        for label in results
    }
    is_text = TASKS[job.task].label_is_text
    grammar = Grammar(map(str, job.dataset.train.labels.values()) if is_text else ())
    for warning in plausibility_warnings(
        job,
        grammar,
        SplitResults(split="tune", gold=tune_gold.labels, rows=tune, scores=tune_results),
        SplitResults(split="valid", gold=valid_gold.labels, rows=valid, scores=results),
        metric=cheap.metrics[0].name if cheap.metrics else "",
    ):
        predictor.cache.reporter.warn(warning)
    rows = {
        label: StageScores(
            label=label,
            tune=tune_results[label].scores,
            valid=result.scores,
            tracks={track: scores for track, scores in result.tracks.items() if scores},
            style=measure_style(valid[label].values(), grammar) if valid and is_text else {},
            threshold_curve=curves.get(label, []),
        )
        for label, result in results.items()
    }
    final = results[predictor.last]
    return RunScores(
        scores=final.scores,
        unavailable=final.unavailable,
        signatures=final.signatures,
        costly=[metric.name for metric in suite.metrics if valid and not metric.cheap],
        stages=[rows[stage.label] for stage in predictor.chain.stages],
        baseline=rows[predictor.baseline.label] if predictor.baseline else None,
        calibration=[]
        if is_text
        else calibration_curve(predictor.chain, tune_outputs, job.fit_data),
    )


def _threshold_curves(
    job: Job, tune_outputs: Sequence[Output]
) -> dict[str, list[tuple[float, float]]]:
    gold = [example.concepts for example in job.fit_data.training.tune]
    curves = {}
    for output in tune_outputs:
        if scores := output.predictions.scores:
            means = threshold_curve(scores, gold, _THRESHOLDS, fewest=0).round(4)
            curves[output.predictions.name] = [
                *zip(_THRESHOLDS.tolist(), means.tolist(), strict=True)
            ]
    return curves
