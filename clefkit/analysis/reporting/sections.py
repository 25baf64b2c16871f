"""The parts of a report page: sections with their charts, tables and galleries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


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


class Token(NamedTuple):
    """A concept or a word, and whether both the gold and the predicted label have it."""

    text: str
    shared: bool


@dataclass(frozen=True, kw_only=True)
class Card:
    id: str
    value: float
    picture: str | None
    """A data URI."""
    attribution: str
    gold: Sequence[Token]
    predicted: Sequence[Token]


@dataclass(frozen=True, kw_only=True)
class Gallery:
    system: str
    cards: dict[Literal["Best", "Worst"], Sequence[Card]]


@dataclass(frozen=True, kw_only=True)
class Section:
    text: str
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    galleries: Sequence[Gallery] = ()
    left_out: str = ""
    """What the section lacks, and why."""
