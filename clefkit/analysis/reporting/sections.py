"""The parts of a report page (sections, charts, tables and cards), and how a chart is drawn."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from clefkit.output import one_line

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555")
_MARKERS = ("", "s", "^", "D")
_HATCHES = ("", "////", "....", "xxxx")
_WIDTH_INCHES = 4.2
_LEGEND_ROW_INCHES = 0.18
_WIDTH_CHARS = 44
_LEGEND_HANDLE_CHARS = 7


class Series(NamedTuple):
    label: str
    points: Sequence[tuple[float, float]]
    colour: int
    dashed: bool = False
    chosen: float | None = None
    """The x value to mark with a ring."""


class Chart(NamedTuple):
    name: str
    """Unique within a report. The PDF file is named after it."""
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    groups: Sequence[str] = ()
    """If given, this is a bar chart, and each point is (index of a group, value)."""


@dataclass(frozen=True, kw_only=True)
class Table:
    title: str = ""
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    is_long: bool = False
    """If so, it scrolls within the page, under its headings."""


@dataclass(frozen=True, kw_only=True)
class Card:
    id: str
    value: float
    picture: str | None
    """A data URI."""
    attribution: str
    lines: Mapping[str, str]
    """By heading. Empty ones are not shown."""


@dataclass(frozen=True, kw_only=True)
class Section:
    text: str
    findings: Sequence[str] = ()
    """What the top of the page, and the command, say of it."""
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    cards: Sequence[Card] = ()
    browser: Mapping[str, Any] | None = None
    """The JSON that the page's script shows."""
    left_out: str = ""
    """What the section lacks, and why."""


def chart_figure(chart: Chart) -> Figure:
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    drawn = _bars(axes, chart) if chart.groups else _lines(axes, chart)
    axes.set(title=_wrapped(chart.title), xlabel=one_line(chart.x_label), ylabel=chart.y_label)
    # One legend entry for each label. Solid lines come first, so they win over dashed ones.
    legend: dict[str, Artist] = {}
    for series, artist in zip(chart.series, drawn, strict=True):
        legend.setdefault(_wrapped(series.label), artist)
    columns = max(1, _WIDTH_CHARS // (max(map(len, legend)) + _LEGEND_HANDLE_CHARS))
    figure.legend(legend.values(), list(legend), loc="outside lower center", ncols=columns)
    rows = math.ceil(sum(label.count("\n") + 1 for label in legend) / columns)
    bars_height = max(2.0, 0.6 + len(chart.groups) * (0.1 + 0.07 * len(chart.series)))
    height = bars_height if chart.groups else 2.6
    figure.set_size_inches(_WIDTH_INCHES, height + _LEGEND_ROW_INCHES * rows)
    return figure


def _lines(axes: Axes, chart: Chart) -> list[Artist]:
    drawn: list[Artist] = []
    for series in chart.series:
        x, y = zip(*series.points, strict=True)
        drawn += axes.plot(
            x,
            y,
            color=_colour(series),
            linestyle="--" if series.dashed else "-",
            linewidth=1 if series.dashed else 1.5,
            marker=_pattern(series, _MARKERS) or ("." if len(x) == 1 else ""),
            markevery=max(1, len(x) // 8),
            markersize=4,
        )
        if series.chosen is not None and min(x) <= series.chosen <= max(x):
            height = np.interp(series.chosen, x, y)
            axes.plot(series.chosen, height, "o", color=_colour(series), markerfacecolor="white")
    if all(x == int(x) for series in chart.series for x, _ in series.points):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(axis="y")
    return drawn


def _bars(axes: Axes, chart: Chart) -> list[Any]:
    thickness = 0.8 / len(chart.series)
    drawn = [
        axes.barh(
            [group - 0.4 + (at + 0.5) * thickness for group, _ in series.points],
            [value for _, value in series.points],
            thickness,
            color=_colour(series),
            hatch=_pattern(series, _HATCHES),
        )
        for at, series in enumerate(chart.series)
    ]
    axes.set_yticks(range(len(chart.groups)), chart.groups)
    axes.invert_yaxis()
    axes.grid(axis="x")
    return drawn


def _colour(series: Series) -> str:
    return _COLOURS[series.colour % len(_COLOURS)]


def _pattern(series: Series, patterns: Sequence[str]) -> str:
    """Tell series apart once the colours have run out."""
    return patterns[series.colour // len(_COLOURS) % len(patterns)]


def _wrapped(text: str) -> str:
    return textwrap.fill(one_line(text), _WIDTH_CHARS)
