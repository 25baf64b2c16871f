"""Lays the explanations out as one HTML page."""

from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

from PIL.Image import Image

from clefkit.analysis.explaining import faithfulness, wording
from clefkit.analysis.explaining.drawing import fitted, overlay
from clefkit.analysis.explaining.results import Explanation, HeatMap, ImageExplanation
from clefkit.analysis.explaining.run_data import RunData
from clefkit.analysis.pages import data_uri, render
from clefkit.api.decoding import decode
from clefkit.tasks import TASKS

_IMAGE_PIXELS, _MAP_PIXELS, _NEIGHBOUR_PIXELS = 640, 400, 240


def render_page(
    explanation: Explanation, data: RunData, similarity: str, warnings: list[str]
) -> str:
    @lru_cache(maxsize=1)
    def background(path: Path) -> Image:
        return fitted(decode(path), _MAP_PIXELS)

    def map_uri(image: ImageExplanation, heat_map: HeatMap) -> str:
        return data_uri(overlay(background(image.path), heat_map, image.size), _MAP_PIXELS)

    return render(
        "explanation.html.jinja",
        explanation=explanation,
        label_is_text=TASKS[explanation.task].label_is_text,
        stages=[stage.label for stage in data.run.manifest.stages],
        synthetic=data.run.manifest.data.sample,
        names=data.names,
        similarity=similarity,
        warnings=warnings,
        left_out=explanation.left_out,
        wording=wording,
        faithfulness=faithfulness,
        caption_parts=_caption_parts,
        image_uri=lambda path: data_uri(decode(path), _IMAGE_PIXELS),
        neighbour_uri=cache(lambda path: data_uri(decode(path), _NEIGHBOUR_PIXELS)),
        map_uri=map_uri,
    )


def _caption_parts(image: ImageExplanation) -> Iterator[tuple[str, int | None]]:
    """Cut the caption into its phrases, each with its index, and the text between them."""
    caption, done = image.caption or "", 0
    spans = [(*span, at) for at, phrase in enumerate(image.phrases) for span in phrase.spans]
    for start, end, at in sorted(spans):
        yield caption[done:start], None
        yield caption[start:end], at
        done = end
    yield caption[done:], None
