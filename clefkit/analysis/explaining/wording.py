"""The words that the page and the figures share."""

from clefkit.analysis.explaining.faithfulness import RANDOM_BOXES
from clefkit.analysis.explaining.results import ConceptExplanation, HeatMap

NOT_A_DIAGNOSIS = "These are a model's reasons, not a diagnosis."
BY_CHANCE = "no better than chance"
NO_REGION = "no single region stands out"


def confidence(concept: ConceptExplanation) -> tuple[str, str]:
    """Return a label and a value. A calibration never shows certainty, so none is rounded to it."""
    if concept.confidence is None:
        return "uncalibrated score", f"{concept.score:.2f}"
    percent = round(100 * concept.confidence)
    return "confidence", f"{'<1' if percent < 1 else '>99' if percent > 99 else percent}%"


def faithfulness_text(heat_map: HeatMap) -> str:
    if (result := heat_map.faithfulness) is None:
        return NO_REGION
    digits = 2 if result.score >= 0.1 and abs(result.drop) >= 0.01 else 3
    whole, marked, by_chance = (
        f"{max(0, result.score - drop):.{digits}f}" for drop in (0, result.drop, result.random_drop)
    )
    return (
        f"score {whole}; {marked} with the box hidden, {by_chance} with a random one "
        f"(beats {result.random_boxes_beaten} of {RANDOM_BOXES})"
    )
