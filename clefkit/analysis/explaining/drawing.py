"""Shows explanations: as one HTML page, and as a figure of each image for a paper."""

import math
import textwrap
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from clefkit.analysis.explaining.regions import BOXES_TO_BEAT, RANDOM_BOXES, resized
from clefkit.analysis.explaining.results import (
    ConceptExplanation,
    Explanation,
    HeatMap,
    ImageExplanation,
)
from clefkit.analysis.explaining.run_data import RunData
from clefkit.analysis.pages import render
from clefkit.analysis.thumbnails import data_uri
from clefkit.api.images import decode
from clefkit.output import one_line
from clefkit.tasks import TASKS

_IMAGE_PIXELS, _MAP_PIXELS, _NEIGHBOUR_PIXELS = 640, 400, 240

_OPACITY = 0.6
_BOX_COLOUR = "#00e5ff"  # No colour of the heat map is near it.
_COLUMNS = 4
_PANEL_INCHES, _PANEL_PIXELS, _PANEL_CHARS = 1.75, 525, 30
_LINE_INCHES, _MARGIN_INCHES = 0.125, 0.04
_FONT_SIZE = 7

_NOT_A_DIAGNOSIS = "These are a model's reasons, not a diagnosis."
_BY_CHANCE = "no better than chance"


def render_page(
    explanation: Explanation, data: RunData, similarity: str, warnings: list[str]
) -> str:
    @lru_cache(maxsize=1)
    def background(path: Path) -> Image.Image:
        return _fitted(decode(path), _MAP_PIXELS)

    def map_uri(image: ImageExplanation, heat_map: HeatMap) -> str:
        return data_uri(_overlay(background(image.path), heat_map, image.size), _MAP_PIXELS)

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
        not_a_diagnosis=_NOT_A_DIAGNOSIS,
        by_chance=_BY_CHANCE,
        confidence_text=confidence_text,
        faithfulness_text=faithfulness_text,
        random_boxes=RANDOM_BOXES,
        boxes_to_beat=BOXES_TO_BEAT,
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


def _fitted(picture: Image.Image, side: int) -> Image.Image:
    """Scale up or down to a longer side of `side` pixels."""
    width, height = (max(1, round(length * side / max(picture.size))) for length in picture.size)
    return picture.resize((width, height), Image.Resampling.LANCZOS)


def _overlay(picture: Image.Image, heat_map: HeatMap, image_size: tuple[int, int]) -> Image.Image:
    """Draw a heat map and its box over the picture.

    The picture turns grey, so that colour means heat. Cold parts stay as they are.
    """
    heat = resized(heat_map.values, picture.size)
    colours = Image.fromarray(colormaps["inferno"](0.25 + 0.65 * heat, bytes=True)[..., :3])
    opacity = Image.fromarray(np.uint8(255 * _OPACITY * heat))
    shown = Image.composite(colours, picture.convert("L").convert("RGB"), opacity)
    if box := heat_map.box:
        scale = np.tile((np.array(picture.size) - 1) / image_size, 2)
        width = max(1, max(picture.size) // 140)
        ImageDraw.Draw(shown).rectangle((scale * box).tolist(), outline=_BOX_COLOUR, width=width)
    return shown


def image_figure(image: ImageExplanation) -> Figure:
    """Draw the image, then a panel for each concept or phrase. Misses are left out."""
    picture = _fitted(decode(image.path), _PANEL_PIXELS)
    panels = [(picture, _wrapped([image.id], 1))]
    notes = [image.caption] if image.caption else []
    for lines, heat_map in _labelled_maps(image):
        if heat_map is None:
            notes.append(f"{', '.join(lines)}; no heat map.")
            continue
        lines.append(faithfulness_text(heat_map))
        if heat_map.faithfulness and not heat_map.faithfulness.better_than_chance:
            lines.append(_BY_CHANCE)
        panels.append((_overlay(picture, heat_map, image.size), _wrapped(lines, 1)))
    columns = min(max(len(panels), 2), _COLUMNS)
    notes += [f"Image: {image.attribution}"] if image.attribution else []
    return _lay_out(panels, columns, _wrapped([*notes, _NOT_A_DIAGNOSIS], columns))


def _labelled_maps(image: ImageExplanation) -> Iterator[tuple[list[str], HeatMap | None]]:
    for concept in image.concepts:
        if concept.status in ("near miss", "missed"):
            continue
        lines = [concept.name, " ".join(confidence_text(concept))]
        if concept.status != "predicted":
            lines.append("not predicted")
        yield lines, concept.heat_map
    for phrase in image.phrases:
        yield [phrase.text, "unsupported"] if phrase.unsupported else [phrase.text], phrase.heat_map


def _lay_out(panels: list[tuple[Image.Image, list[str]]], columns: int, notes: list[str]) -> Figure:
    """Arrange the panels in rows above the notes. Positions are in inches from the top."""
    picture_width, picture_height = (
        0.95 * _PANEL_INCHES * side / _PANEL_PIXELS for side in panels[0][0].size
    )
    row_height = picture_height + _LINE_INCHES * (1 + max(len(lines) for _, lines in panels))
    notes_top = row_height * math.ceil(len(panels) / columns)
    width, height = columns * _PANEL_INCHES, notes_top + _LINE_INCHES * (len(notes) + 0.5)
    figure = Figure(figsize=(width, height))

    def write(lines: list[str], left: float, top: float) -> None:
        for number, line in enumerate(lines):
            y = 1 - (top + _LINE_INCHES * (number + 1)) / height
            figure.text(left / width, y, line, size=_FONT_SIZE)

    for number, (picture, lines) in enumerate(panels):
        left, top = (
            _MARGIN_INCHES + number % columns * _PANEL_INCHES,
            _MARGIN_INCHES + number // columns * row_height,
        )
        bottom = 1 - (top + picture_height) / height
        axes = figure.add_axes(
            (left / width, bottom, picture_width / width, picture_height / height)
        )
        axes.imshow(np.asarray(picture), interpolation="none")
        axes.set_axis_off()
        write(lines, left, top + picture_height)
    write(notes, _MARGIN_INCHES, notes_top)
    return figure


def _wrapped(texts: list[str], columns: int) -> list[str]:
    lines = (
        textwrap.wrap(one_line(" ".join(text.split())), columns * _PANEL_CHARS) for text in texts
    )
    return [line for wrapped in lines for line in wrapped]


def confidence_text(concept: ConceptExplanation) -> tuple[str, str]:
    """Return a label and a value. A calibration never shows certainty, so none is rounded to it."""
    if concept.confidence is None:
        return "uncalibrated score", f"{concept.score:.2f}"
    percent = round(100 * concept.confidence)
    return "confidence", f"{'<1' if percent < 1 else '>99' if percent > 99 else percent}%"


def faithfulness_text(heat_map: HeatMap) -> str:
    if (result := heat_map.faithfulness) is None:
        return "no single region stands out"
    digits = 2 if result.score >= 0.1 and abs(result.drop) >= 0.01 else 3
    whole, marked, by_chance = (
        f"{max(0, result.score - drop):.{digits}f}" for drop in (0, result.drop, result.random_drop)
    )
    return (
        f"score {whole}; {marked} with the box hidden, {by_chance} with a random one "
        f"(beats {result.random_boxes_beaten} of {RANDOM_BOXES})"
    )
