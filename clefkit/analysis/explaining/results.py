"""What `explain` returns. The page, the figures and the data files all show these records."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from clefkit.api import Concepts, Task
from clefkit.data.ids import SplitName

if TYPE_CHECKING:  # The command line imports this module when it starts.
    import numpy as np
    from numpy.typing import NDArray

NEIGHBOURS = 8

Method = Literal["gradients", "occlusion"]
Status = Literal["predicted", "near miss", "requested", "missed"]
Fit = Literal["only", "first", "final"]


class Box(NamedTuple):
    """In pixels of the upright image. As in Pillow, `right` and `bottom` are just outside it."""

    left: int
    top: int
    right: int
    bottom: int


@dataclass(frozen=True, kw_only=True)
class Faithfulness:
    score: float
    """The run's score with nothing hidden."""
    drop: float
    """How far it falls when the box is hidden."""
    random_drop: float
    """The mean fall when a box of the same size is hidden at a random place."""
    random_boxes_beaten: int
    """How many of those boxes lower the score less."""
    better_than_chance: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class HeatMap:
    values: NDArray[np.float32] = field(repr=False)
    """From 0 to 1, on a square grid that is stretched over the whole upright image."""
    methods: tuple[Method, ...]
    box: Box | None
    """None, like `faithfulness`, if no region speaks for the prediction: the map is all 0."""
    faithfulness: Faithfulness | None


@dataclass(frozen=True, kw_only=True)
class MemberShare:
    member: str
    score: float
    """For a phrase, the share of its words in the member's candidates."""
    predicted: bool
    """Whether the member's own prediction has the concept or phrase."""
    share: float


@dataclass(frozen=True, kw_only=True)
class ConceptExplanation:
    cui: str
    name: str
    status: Status
    """A gold concept that is neither predicted nor requested is `missed`."""
    in_gold: bool | None = None
    """Whether the image's gold labels have it. None if those are unknown."""
    score: float
    confidence: float | None
    """The share of such scores that were correct on the tune split. None if that is unknown."""
    members: list[MemberShare]
    """Empty unless the run is an ensemble."""
    heat_map: HeatMap | None
    """None if no member that has a share reads pixels, or if no maps were asked for."""


@dataclass(frozen=True, kw_only=True)
class PhraseExplanation:
    text: str
    spans: list[tuple[int, int]]
    """Each place where it occurs in the caption."""
    candidates: int
    """How many of the image's `other_candidates` have it."""
    neighbours: list[str]
    """The IDs of the neighbours whose captions have it."""
    unsupported: bool
    """True if there are other candidates or neighbours, and none has it."""
    in_gold: bool | None = None
    """Whether the image's gold caption has it. None if that is unknown."""
    members: list[MemberShare]
    heat_map: HeatMap | None


@dataclass(frozen=True, kw_only=True)
class Neighbour:
    id: str
    path: Path
    similarity: float
    attribution: str
    concepts: Concepts
    caption: str
    is_source: bool = False
    """Whether the run copied its caption from here. It then supports no phrase."""


@dataclass(frozen=True, kw_only=True)
class GoldConcept:
    cui: str
    name: str
    predicted: bool


@dataclass(frozen=True, kw_only=True)
class ImageExplanation:
    id: str
    path: Path
    size: tuple[int, int]
    """The upright image's width and height."""
    attribution: str
    split: SplitName | None = None
    """None unless it is an image of the run's data."""
    fit: Fit = "only"
    """Which models are explained, if the run has a final fit."""
    trained_on: bool
    """Whether those models were trained on it."""
    gold_concepts: list[GoldConcept] | None = None
    """None, like `gold_caption`, unless the run's data has labels for it."""
    gold_caption: str | None = None
    neighbours: list[Neighbour]
    concepts: list[ConceptExplanation] = field(default_factory=list)
    caption: str | None = None
    phrases: list[PhraseExplanation] = field(default_factory=list)
    other_candidates: int = 0
    """The number of captions that the members offered, besides the one that was taken."""


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Each image's explanation, and the files that `explain` wrote."""

    run: str
    task: Task
    images: list[ImageExplanation]
    file: Path
    figures: list[Path]
    maps: Path | None
    boxes: Path | None
    left_out: dict[str, str]
    """For each part that is missing or incomplete, the reason. The page lists them too."""
