"""The parts of which the page is made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Series(NamedTuple):
    label: str
    points: Sequence[tuple[float, float]]
    colour: int
    dashed: bool = False
    chosen: float | None = None
    """The x at which to mark the line."""


@dataclass(frozen=True, kw_only=True)
class Chart:
    name: str
    """What its file is called."""
    title: str
    x_label: str
    y_label: str = ""
    series: Sequence[Series]
    groups: Sequence[str] = ()
    """Where given, the chart has bars, and each point is a group's index and its value."""


@dataclass(frozen=True, kw_only=True)
class Table:
    title: str = ""
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


class Piece(NamedTuple):
    """A concept or a word, and whether the label beside it has it too."""

    text: str
    shared: bool


@dataclass(frozen=True, kw_only=True)
class Card:
    id: str
    value: float
    picture: str | None
    """A data URI."""
    attribution: str
    gold: Sequence[Piece]
    predicted: Sequence[Piece]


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
    gap: str = ""
    """What it lacks, and why."""
