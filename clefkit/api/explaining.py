"""Optional methods that make `clefkit explain` faster and sharper. Inherit them beside a kind.

A plugin with none of them is explained by occlusion, through its `score` or `caption`.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from clefkit.api.context import Context
from clefkit.api.plugin import Plugin
from clefkit.api.records import ImageFile

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class ConceptGradients(Plugin):
    """A tagger that makes heat maps from its gradients, as with `clefkit.nn.gradient_maps`.

    Inherit it beside `Tagger`. Without it, `clefkit explain` uses occlusion, which is slower and
    coarser: it passes `score` copies of the image, each with a part hidden and with its own file,
    ID and `digest`. A subclass that overrides `score` is explained by occlusion too, unless it also
    overrides `concept_maps`.
    """

    @abstractmethod
    def concept_maps(
        self, image: ImageFile, columns: Sequence[int], folder: Path, context: Context
    ) -> "ArrayLike | None":
        """Return a 2-D map for each of these columns of `score`, or None to ask for occlusion.

        A map may have any size and scale. It covers the whole upright image, and is above 0 where
        the image speaks for the concept.
        """


class PhraseGradients(Plugin):
    """A captioner that can say how likely a phrase is, and make heat maps from the gradient.

    Inherit it beside `Captioner`. Without it, `clefkit explain` uses occlusion, through `caption`.
    A subclass that overrides `caption` is explained by occlusion too, unless it also overrides
    `phrase_maps`.
    """

    @abstractmethod
    def phrase_probabilities(
        self,
        images: Sequence[ImageFile],
        caption: str,
        spans: Sequence[tuple[int, int]],
        folder: Path,
        context: Context,
    ) -> "ArrayLike":
        """Return images x spans: how likely each `caption[start:end]` is, after the text before it.

        The caption is the run's, so in an ensemble another member may have written it.
        """

    @abstractmethod
    def phrase_maps(
        self,
        image: ImageFile,
        caption: str,
        spans: Sequence[tuple[int, int]],
        folder: Path,
        context: Context,
    ) -> "ArrayLike | None":
        """Return a map for each span, or None, as `ConceptGradients.concept_maps` does."""


class NeighbourSearch(Plugin):
    """A tagger or captioner that predicts from neighbours. An explanation shows these same ones."""

    @abstractmethod
    def nearest_images(
        self, images: Sequence[ImageFile], count: int, folder: Path, context: Context
    ) -> Iterable[Sequence[tuple[str, float]]]:
        """Yield for each image the digest and the similarity of its neighbours, nearest first."""
