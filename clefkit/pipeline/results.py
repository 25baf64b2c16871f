"""Scores each stage of a run, and its baseline, with the metrics that need no model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clefkit.api import Concepts, ConceptScores, Grammar, ImageFile
from clefkit.api.cutoffs import calibrate, threshold_curve
from clefkit.api.records import multi_hot
from clefkit.pipeline.job import Job
from clefkit.pipeline.plausibility import SplitResults, overnaming_warnings, plausibility_warnings
from clefkit.pipeline.stages.chain import Chain, Labels
from clefkit.pipeline.stages.fit_data import FitData
from clefkit.pipeline.stages.kinds import RemoteStage
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.pipeline.stored_run import RunOutput, predict_within
from clefkit.scoring.findings import Findings
from clefkit.scoring.measure import Gold, MetricSuite, measure
from clefkit.scoring.style import measure_style
from clefkit.store.manifest import RunScores, StageScores
from clefkit.tasks import TASKS

_THRESHOLDS = np.arange(2, 100, 2) / 100

Curve = list[list[float]]
"""Points [score, probability], as `clefkit.api.cutoffs` fits and applies them."""


def score_stages(job: Job, tune: Mapping[str, Labels], valid: Mapping[str, Labels]) -> RunScores:
    """Score the predictions, which may be empty for a split, and warn of implausible results."""
    predictor, dataset = job.predictor, job.dataset
    suite = MetricSuite.choose(predictor.edition, job.task)
    cheap = suite.cheap().with_also_shown()
    tune_gold = Gold(
        labels=job.tune_labels,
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
    findings = Findings(valid_gold.labels, dataset.train.labels.values())
    has_style = is_text and bool(valid)
    rows = {
        label: StageScores(
            label=label,
            tune=tune_results[label].scores,
            valid=result.scores,
            tracks={track: scores for track, scores in result.tracks.items() if scores},
            style=measure_style(valid[label].values(), grammar) if has_style else {},
            overnamed=findings.overnamed(valid[label]) if has_style else [],
            threshold_curve=curves.get(label, []),
        )
        for label, result in results.items()
    }
    for warning in overnaming_warnings(rows[predictor.last]):
        predictor.cache.reporter.warn(warning)
    final = results[predictor.last]
    return RunScores(
        scores=final.scores,
        unavailable=final.unavailable,
        signatures=final.signatures,
        costly=[metric.name for metric in suite.metrics if valid and not metric.cheap],
        stages=[rows[stage.label] for stage in predictor.chain.stages],
        baseline=rows[predictor.baseline.label] if predictor.baseline else None,
        reference_style=measure_style(valid_gold.labels.values(), grammar) if has_style else {},
        out_of_fold=_out_of_fold(job, primary),
        calibration=[]
        if is_text
        else calibration_curve(predictor.chain, tune_outputs, job.fit_data),
    )


def _out_of_fold(job: Job, suite: MetricSuite) -> dict[str, dict[str, float]]:
    """Score each tagger's or captioner's members together, each on the fold that it held out."""
    members = [stage for stage in job.predictor.chain.members if stage.fold]
    folds, found = job.recipe.split.folds, {}
    groups = [members[start : start + folds] for start in range(0, len(members), folds)]
    plugins = [group[0].label.rpartition(" #")[0] for group in groups]
    for plugin, group in zip(plugins, groups, strict=True):
        if not has_out_of_fold(group[0]):
            continue
        images: list[ImageFile] = []
        predicted: Labels = {}
        for number, stage in enumerate(group):
            images += (held := job.fit_data.of_fold(number, folds).tune_images)
            labels = stage.predict(held, []).predictions.labels
            predicted.update(zip((image.id for image in held), labels, strict=True))
        gold = Gold(
            labels={key: job.dataset.train.labels[key] for key in predicted},
            images=images.copy,
            names=job.fit_data.all_names,
        )
        name = plugin if plugins.count(plugin) == 1 else f"{group[0].label} to {group[-1].label}"
        found[name] = measure(predicted, gold, suite, job.predictor.cache).scores
    return found


def has_out_of_fold(stage: Stage[Any]) -> bool:
    """Say whether a member is scored on its fold.

    A server's replies cost money, and a run that only guides decoding was trained on the fold.
    """
    is_unseen = all(map(stage.is_fitted_with, stage.upstream))
    return bool(stage.fold) and is_unseen and not isinstance(stage, RemoteStage)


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


def stage_scores(output: Output, concepts: Concepts) -> NDArray[np.float32]:
    """Return images x concepts. A stage with only labels scores them 1; an unknown concept is 0."""
    if isinstance(output, RunOutput):
        return run_scores(output.chain, output.outputs, concepts)
    if (scores := output.predictions.scores) is None:
        return multi_hot(output.predictions.labels, concepts).astype(np.float32)
    column_of = {cui: column for column, cui in enumerate(scores.concepts)}
    known = np.array([cui in column_of for cui in concepts], dtype=np.bool_)
    return scores.values[:, [column_of.get(cui, 0) for cui in concepts]] * known


def run_scores(chain: Chain, outputs: Sequence[Output], concepts: Concepts) -> NDArray[np.float32]:
    """Return the ensembler's scores or, if it gives none or there is none, the members' mean."""
    count = len(chain.members)
    scoring = [output for output in outputs[count:] if output.predictions.scores] or outputs[:count]
    total = sum(stage_scores(output, concepts) for output in scoring)
    return np.asarray(total / len(scoring), dtype=np.float32)


def scored_concepts(outputs: Sequence[Output]) -> Concepts:
    """Return every concept that a stage scores or predicts."""
    found: set[str] = set()
    for output in outputs:
        scores = output.predictions.scores
        found.update(*([scores.concepts] if scores else output.predictions.labels))
        if isinstance(output, RunOutput):
            found.update(scored_concepts(output.outputs))
    return tuple(sorted(found))


def calibration_curve(chain: Chain, outputs: Sequence[Output], data: FitData) -> Curve:
    """Return the calibration of the run's scores on tune.

    `outputs` are from `predict_within` on tune, on which the chain must not have been trained.

    The curve is empty if they have no concept.
    """
    if not (concepts := scored_concepts(outputs)):
        return []
    scores = ConceptScores(concepts=concepts, values=run_scores(chain, outputs, concepts))
    curve: Curve = calibrate(scores, [example.concepts for example in data.training.tune])["curve"]
    return curve
