"""`TaggerHead`: the layers from an image's features to its scores."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from clefkit.api import Concepts, Context, ImageFile, TrainingData
from clefkit.api.returns import described, wrong_return

Criterion = Callable[[Tensor, Tensor], Tensor]
"""A function from logits and targets to the batch's mean loss."""
FeatureBatches = Callable[[Sequence[ImageFile]], Iterator[Tensor]]
"""A function that yields the images' features in batches, on the head's device."""


class TaggerHead(nn.Module):
    """The base class of a head with a loss or scores of its own. Return it from `make_head`.

    Define `forward`, from features (images x width) to logits (images x concepts). Every other
    method has a default.

    The bundled taggers `multitask` and `contrastive` are full examples.
    """

    per_fit: ClassVar[tuple[str, ...]] = ()
    """Tensors whose names start with one of these belong to one fit, so `init` leaves them out."""

    def start_at(self, log_odds: Tensor) -> None:
        """Set the output biases to the concepts' base rates. The default leaves them as they are.

        No epochs then go to learning that most concepts are rare. Under an asymmetric or focal
        `loss`, the values are those that suit that loss.
        """

    def loss(self, features: Tensor, targets: Tensor, criterion: Criterion) -> Tensor:
        """Return the batch's mean loss. `criterion` is the loss of the tagger's `make_loss`."""
        return criterion(self(features), targets)

    def probabilities(self, features: Tensor) -> Tensor:
        """Return images x concepts, from 0 to 1. Early stopping on F1 reads these."""
        logits: Tensor = self(features)
        return logits.sigmoid()

    def scores(self, views: Sequence[Tensor]) -> Tensor:
        """Return the tagger's scores, given one batch's features under each view of `tta`."""
        each = [checked_scores(self, "probabilities", self.probabilities(view)) for view in views]
        return torch.stack(each).mean(0)

    def after_epoch(self, epoch: int) -> None:
        """Update the head between epochs. Keep state in buffers, which a checkpoint restores."""

    def after_training(
        self, data: TrainingData, features: FeatureBatches, context: Context
    ) -> None:
        """Record facts or fit further parts, once the best epoch's weights are back in place."""

    def concept_rows(
        self, weights: Mapping[str, Tensor], concepts: Concepts
    ) -> Mapping[str, Sequence[str]] | None:
        """Return the CUI of each row of those `weights` whose rows are concepts, for `init`.

        The default, None, has clefkit find the tensors with a row for every concept, in order.
        """
        return None


def checked_scores(head: TaggerHead, method: str, scores: Tensor) -> Tensor:
    if not isinstance(scores, Tensor) or scores.dim() != 2:
        raise wrong_return(head, method, described(scores), "a tensor of images x concepts")
    return scores


class PlainHead(TaggerHead):
    """Gives any module from features to logits the defaults of a `TaggerHead`."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.head(features)
        return logits

    def start_at(self, log_odds: Tensor) -> None:
        *_, last = self.head.modules()
        is_output = isinstance(last, nn.Linear) and last.out_features == len(log_odds)
        if is_output and isinstance(last.bias, Tensor) and last.bias.requires_grad:
            last.bias.copy_(log_odds)
