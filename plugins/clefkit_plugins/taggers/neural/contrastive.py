"""The head of the `contrastive` tagger, and the regressor that says how many concepts to assign."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from clefkit.api import Context, Example, ImageFile, TrainingData, TrainingOptions
from clefkit.nn import Batches, train
from clefkit_plugins.taggers.neural.concept_vectors import concept_vectors
from clefkit_plugins.taggers.neural.heads import Head, base_rates, concept_loss, feed_forward
from clefkit_plugins.taggers.neural.training import (
    fit_head,
    load_head,
    pooled_batches,
    save_head,
    score_with,
)

if TYPE_CHECKING:
    from clefkit_plugins.taggers.neural.contrastive_plugin import Contrastive

_COUNTER_WIDTH = 64
_SURE = 1e-7
_LEAST_MARGIN = 1e-3


class Counter(nn.Module):
    """Predicts the number of an image's concepts from its cosines with them all."""

    def __init__(self, concepts: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(concepts, _COUNTER_WIDTH), nn.ReLU())
        self.output = nn.Linear(_COUNTER_WIDTH, 1)

    def counts(self, cosines: Tensor) -> Tensor:
        counts: Tensor = self.output(self.hidden(cosines))[:, 0]
        return counts

    def forward(self, cosines: Tensor, counts: Tensor) -> Tensor:
        return functional.mse_loss(self.counts(cosines).float(), counts)


class JointSpace(Head):
    def __init__(self, options: Contrastive, features: int, vectors: Tensor) -> None:
        super().__init__(options, features)
        self.options = options
        concepts, width = vectors.shape
        self.projection = nn.Sequential(*feed_forward(options, features, width))
        self.vectors = nn.Parameter(vectors.clone())
        self.bias = nn.Parameter(torch.zeros(concepts))
        if options.mixed:
            self.classifier = nn.Sequential(*feed_forward(options, features, concepts))
            self.mix = nn.Parameter(torch.zeros(()))  # The logit of the classifier's share.
        self.counter = Counter(concepts) if options._learns_k else None

    @torch.no_grad()
    def start_at_base_rates(self, targets: NDArray[np.bool_]) -> None:
        self.bias.copy_(base_rates(targets).logit())
        if self.options.mixed:
            self.classifier.get_parameter("1.bias").copy_(self.bias)

    def cosines(self, pooled: Tensor) -> Tensor:
        images = functional.normalize(self.projection(self.standardised(pooled)), dim=1)
        return images @ functional.normalize(self.vectors, dim=1).T

    def loss(self, pooled: Tensor, targets: Tensor) -> Tensor:
        # The paper's two directions, image to concepts and concept to images, sum the same terms.
        logits = self._similarities(pooled)
        loss = concept_loss(self.options, logits, targets)
        if not self.options.mixed:
            return loss
        return (loss + concept_loss(self.options, self._mixed(pooled, logits), targets)) / 2

    def probabilities(self, pooled: Tensor) -> Tensor:
        logits = self._similarities(pooled)
        return (self._mixed(pooled, logits) if self.options.mixed else logits).sigmoid()

    def scores(self, views: Sequence[Tensor]) -> Tensor:
        probabilities = super().scores(views)
        if self.counter is None:
            return probabilities
        counts = torch.stack([self.counter.counts(self.cosines(pooled)) for pooled in views])
        return centre_on_top_k(probabilities, counts.mean(0))

    def _similarities(self, pooled: Tensor) -> Tensor:
        return self.cosines(pooled).float() / self.options.temperature + self.bias

    def _mixed(self, pooled: Tensor, similarities: Tensor) -> Tensor:
        """Return the logit of the two heads' mixed probabilities, by logarithms to stay finite."""
        logits = torch.stack([self.classifier(self.standardised(pooled)).float(), similarities])
        shares = functional.logsigmoid(torch.stack([self.mix, -self.mix])).view(2, 1, 1)
        present, absent = (
            torch.logaddexp(*(shares + functional.logsigmoid(side))) for side in (logits, -logits)
        )
        return present - absent


def centre_on_top_k(probabilities: Tensor, counts: Tensor) -> Tensor:
    """Shift each row's logits so that exactly its top `count`, one at least, lie above one half."""
    k = counts.round().long().clamp(1, probabilities.shape[1])[:, None]
    ranked, order = probabilities.logit(_SURE).sort(dim=1, descending=True, stable=True)
    last = ranked.shape[1] - 1
    ranked = ranked - (ranked.gather(1, k - 1) + ranked.gather(1, k.clamp(max=last))) / 2
    # The margin parts equal scores.
    inside = torch.arange(ranked.shape[1], device=ranked.device) < k
    ranked = ranked + torch.where(inside, _LEAST_MARGIN, -_LEAST_MARGIN)
    return ranked.sigmoid().gather(1, order.argsort(dim=1))


def fit(options: Contrastive, data: TrainingData, folder: Path, context: Context) -> None:
    vectors = concept_vectors(options.text_model, options.text_weights, data, options.seed, context)
    head = fit_head(options, lambda size: JointSpace(options, size, vectors), data, folder, context)
    if options.mixed:
        context.record(classifier_share=head.mix.sigmoid().item())
    if head.counter:
        context.note("  the number of concepts")
        _fit_counter(options, head, head.counter, data, folder, context)
    save_head(head, folder)


def score(
    options: Contrastive, images: Sequence[ImageFile], folder: Path, context: Context
) -> Iterator[NDArray[np.float32]]:
    def make(weights: dict[str, Tensor]) -> JointSpace:
        return JointSpace(options, len(weights["centre"]), weights["vectors"])

    return score_with(options, load_head(make, folder), images, folder, context)


def _fit_counter(
    options: Contrastive,
    head: JointSpace,
    counter: Counter,
    data: TrainingData,
    folder: Path,
    context: Context,
) -> None:
    @torch.no_grad()
    def batches(examples: Sequence[Example]) -> Batches:
        cosines = torch.empty(len(examples), len(data.concepts), dtype=torch.float16)
        done = 0
        for (pooled,) in pooled_batches(options, head, [examples], folder, context):
            cosines[done : done + len(pooled)] = head.cosines(pooled).cpu()
            done += len(pooled)
        counts = torch.from_numpy(data.targets(examples).sum(axis=1)).float()
        return Batches(
            len(examples), lambda at: {"cosines": cosines[at].float(), "counts": counts[at]}
        )

    nn.init.constant_(counter.output.bias, data.targets(data.train).sum() / len(data.train))
    train(
        counter,
        train=batches(data.train),
        tune=batches(data.tune),
        options=TrainingOptions(batch_size=options.batch_size),
        seed=options.seed,
        context=context,
    )
