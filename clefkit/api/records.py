"""The records that pass between the core and plugins."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Literal, NamedTuple, TypeAlias, TypeVar

from clefkit.errors import ClefkitError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image


class Stamp(NamedTuple):
    """A file's size, and its mtime and ctime in ns. No copy or restore can set the ctime back."""

    size: int
    modified: int
    changed: int


class ImageChangedError(ClefkitError):
    def __init__(self, path: Path, *, rewritten: bool) -> None:
        super().__init__(
            f"{path} has changed since this command checked it, so the step that reads it is not "
            "kept. Leave the images alone, and repeat the command."
        )
        self.rewritten = rewritten
        """False if only the ctime differs, as after a change of owner or mode, or a new link."""


_scanned: dict[Path, tuple[str, Stamp | None]] = {}


def stamp_of(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def record_stamp(path: Path, digest: str, stamp: Stamp | None) -> None:
    _scanned[path] = digest, stamp


def require_unchanged(path: Path, digest: str) -> None:
    scanned_digest, before = _scanned.get(path, ("", None))
    # The digest of a rotated or mirrored view begins with the original image's digest.
    if before and digest.startswith(scanned_digest) and (now := stamp_of(path)) != before:
        raise ImageChangedError(path, rewritten=now is None or now[:2] != before[:2])


Task: TypeAlias = Literal["concepts", "captions"]
"""One of the challenge's two tasks."""
Concepts: TypeAlias = tuple[str, ...]
"""The CUIs of one image. In a prediction, the most confident comes first."""

MOST_CONCEPTS = 100
"""The most concepts that `top-k` and `expected-f1` assign to an image: the organisers' limit."""

COPY_MARK = "+"
"""The digest of an altered copy is the original's, this mark, and what was altered."""

Label: TypeAlias = Concepts | str
"""One image's label: its CUIs, or its caption."""
L = TypeVar("L", bound=Label)


@dataclass(frozen=True, kw_only=True)
class ImageFile:
    """An image without its labels. `digest` is a hash of its pixels, for use in cache keys."""

    id: str
    path: Path
    digest: str

    @property
    def original_digest(self) -> str:
        """For a copy that `explain` has partly hidden, the original's digest; else `digest`."""
        return self.digest.partition(COPY_MARK)[0]

    def open(self) -> Image:
        """Return the image as a Pillow image: upright, 8-bit RGB."""
        from clefkit.api.images import decode  # Scoring never needs Pillow.

        try:
            return decode(self.path)
        finally:  # Checking first would miss a change between the check and the read.
            require_unchanged(self.path, self.digest)


@dataclass(frozen=True, kw_only=True)
class Example(ImageFile):
    """An image with its gold label for the run's task."""

    concepts: Concepts = ()
    caption: str = ""


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    """The data that a plugin may use. Learn weights on `train`, and choose settings on `tune`."""

    train: Sequence[Example]
    tune: Sequence[Example]
    concepts: Concepts = ()
    """The columns of a tagger's scores. The default is the concepts of `train`, sorted.

    All folds have the same columns, so a concept may have no example in a fold's `train`.
    """
    names: Mapping[str, str] = field(default_factory=dict)
    """Concept names by CUI, where the data set has them. Captions have no concepts, so there it is
    empty, unless one of the plugin's `metrics` sets `needs_names`."""

    def __post_init__(self) -> None:
        if not self.concepts:
            found = {cui for example in self.train for cui in example.concepts}
            object.__setattr__(self, "concepts", tuple(sorted(found)))

    def targets(self, examples: Sequence[Example]) -> NDArray[np.bool_]:
        """Return a multi-hot matrix: a row for each example and a column for each of `concepts`."""
        return multi_hot([example.concepts for example in examples], self.concepts)


@dataclass(frozen=True, kw_only=True)
class ConceptScores:
    """The scores of a tagger or `ScoreEnsembler`, for each image and concept."""

    concepts: Concepts
    """The CUI of each column."""
    values: NDArray[np.float32]
    """Images x concepts, from 0 to 1. A member's may be read-only, so copy before changing it."""


@dataclass(frozen=True, kw_only=True)
class Predictions(Generic[L]):
    """What one stage of a run predicts: a label for each image, in the images' order."""

    name: str = ""
    """The stage's label in its run, such as `cnn #2`."""
    images: Sequence[ImageFile]
    labels: Sequence[L]
    """For each image, its CUIs or its caption."""
    scores: ConceptScores | None = None
    """The scores behind the labels. None if the stage has only labels, like a submission file."""
    candidates: Sequence[Sequence[str]] | None = None
    """From a captioner, every caption that it offered for each image, best first."""

    def of(self, images: Sequence[ImageFile]) -> Predictions[L]:
        """Return the predictions for some of the images, found by ID."""
        if images == self.images:
            return self  # Avoids copying the scores, which may be a large memory map.
        row_of = {image.id: row for row, image in enumerate(self.images)}
        rows = [row_of[image.id] for image in images]
        scores, candidates = self.scores, self.candidates
        return Predictions(
            name=self.name,
            images=[self.images[row] for row in rows],
            labels=[self.labels[row] for row in rows],
            scores=scores and ConceptScores(concepts=scores.concepts, values=scores.values[rows]),
            candidates=candidates and [candidates[row] for row in rows],
        )


def multi_hot(labels: Sequence[Concepts], columns: Concepts) -> NDArray[np.bool_]:
    import numpy as np  # Scoring concepts never needs it.

    column_of = {cui: column for column, cui in enumerate(columns)}
    matrix = np.zeros((len(labels), len(columns)), dtype=np.bool_)
    for row, concepts in enumerate(labels):
        matrix[row, [column_of[cui] for cui in concepts if cui in column_of]] = True
    return matrix
