"""The words that the page and the figures share."""

from clefkit.analysis.explaining.results import ConceptExplanation, HeatMap

NOT_A_DIAGNOSIS = "These are a model's reasons, not a diagnosis."
BY_CHANCE = "no better than chance"
NO_REGION = "no region raises its score"


def confidence_text(concept: ConceptExplanation) -> str:
    """A calibration never shows certainty, so the ends are not rounded to it."""
    if concept.confidence is None:
        return f"uncalibrated score {concept.score:.2f}"
    percent = round(100 * concept.confidence)
    return f"confidence {'<1' if percent < 1 else '>99' if percent > 99 else percent}%"


def faithfulness_text(heat_map: HeatMap) -> str:
    if (result := heat_map.faithfulness) is None:
        return NO_REGION
    digits = 2 if result.score >= 0.1 else 3
    whole, marked, by_chance = (
        f"{max(0, result.score - drop):.{digits}f}" for drop in (0, result.drop, result.random_drop)
    )
    return f"score {whole}; {marked} with the box hidden, {by_chance} with a random one"
