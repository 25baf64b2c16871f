"""Draws a heat map over its image, and an image's figure for a paper."""

import math
import textwrap
from collections.abc import Iterator

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from clefkit.analysis.explaining import wording
from clefkit.analysis.explaining.regions import resized
from clefkit.analysis.explaining.results import HeatMap, ImageExplanation
from clefkit.api.decoding import decode
from clefkit.escaping import one_line

_OPACITY = 0.6
_BOX_COLOUR = "#00e5ff"  # No colour of the heat map is near it.
_COLUMNS = 4
_PANEL_INCHES, _PANEL_PIXELS, _PANEL_CHARS = 1.75, 525, 30
_LINE_INCHES, _MARGIN_INCHES = 0.125, 0.04
_FONT_SIZE = 7


def fitted(picture: Image.Image, side: int) -> Image.Image:
    """Scale up or down to a longer side of `side` pixels."""
    width, height = (max(1, round(length * side / max(picture.size))) for length in picture.size)
    return picture.resize((width, height), Image.Resampling.LANCZOS)


def overlay(picture: Image.Image, heat_map: HeatMap, image_size: tuple[int, int]) -> Image.Image:
    """The picture turns grey, so that colour means heat. Cold parts stay as they are."""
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
    """The image, then a panel for each concept or phrase. Near misses are left to the page."""
    picture = fitted(decode(image.path), _PANEL_PIXELS)
    panels = [(picture, _wrapped([image.id], 1))]
    notes = [image.caption] if image.caption else []
    for lines, heat_map in _labelled_maps(image):
        if heat_map is None:
            notes.append(f"{', '.join(lines)}; no heat map.")
            continue
        lines.append(wording.faithfulness_text(heat_map))
        if heat_map.faithfulness and not heat_map.faithfulness.better_than_chance:
            lines.append(wording.BY_CHANCE)
        panels.append((overlay(picture, heat_map, image.size), _wrapped(lines, 1)))
    columns = min(max(len(panels), 2), _COLUMNS)
    notes += [f"Image: {image.attribution}"] if image.attribution else []
    return _lay_out(panels, columns, _wrapped([*notes, wording.NOT_A_DIAGNOSIS], columns))


def _labelled_maps(image: ImageExplanation) -> Iterator[tuple[list[str], HeatMap | None]]:
    for concept in (one for one in image.concepts if one.status != "near miss"):
        lines = [concept.name, " ".join(wording.confidence(concept))]
        if concept.status != "predicted":
            lines.append("not predicted")
        yield lines, concept.heat_map
    for phrase in image.phrases:
        yield [phrase.text, "unsupported"] if phrase.unsupported else [phrase.text], phrase.heat_map


def _lay_out(panels: list[tuple[Image.Image, list[str]]], columns: int, notes: list[str]) -> Figure:
    """Positions are in inches from the top, as the texts decide the heights."""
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
    return [line for some in lines for line in some]
