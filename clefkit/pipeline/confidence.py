"""A run's score for a concept, whatever its last stage, and that score's calibration on tune."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from clefkit.api import Concepts, ConceptScores
from clefkit.api.decisions.expected import calibrate
from clefkit.api.records import multi_hot
from clefkit.pipeline.member_runs import RunOutput
from clefkit.pipeline.stages.chain import Chain
from clefkit.pipeline.stages.fit_data import FitData
from clefkit.pipeline.stages.stage import Output

Curve = list[list[float]]
"""Points [score, probability], as `clefkit.api.decisions.calibration` fits and applies them."""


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
