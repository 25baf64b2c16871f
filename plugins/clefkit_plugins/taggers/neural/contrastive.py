"""The `contrastive` tagger: images and concepts embedded in one space.

Kaliosis et al., AUEB NLP Group at ImageCLEFmedical Caption 2023, section 3.1.3. A concept's logit
is cosine / temperature + bias. A regressor, trained afterwards, says how many concepts to assign.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from clefkit.api import Concepts, Context, Example, TrainingData, TrainingOptions
from clefkit.nn import Batches, concept_loss, train
from clefkit_plugins.taggers.neural import training
from clefkit_plugins.taggers.neural.concept_vectors import concept_vectors
from clefkit_plugins.taggers.neural.heads import Head, base_rates, feed_forward
from clefkit_plugins.taggers.neural.options import ContrastiveOptions

_REGRESSOR_WIDTH = 64
_LOGIT_EPS = 1e-7
_TIE_MARGIN = 1e-3


class CountRegressor(nn.Module):
    """Predicts the number of an image's concepts from its cosines with all the concept vectors."""

    def __init__(self, concepts: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(concepts, _REGRESSOR_WIDTH), nn.ReLU())
        self.output = nn.Linear(_REGRESSOR_WIDTH, 1)

    def counts(self, cosines: Tensor) -> Tensor:
        counts: Tensor = self.output(self.hidden(cosines))[:, 0]
        return counts

    def forward(self, cosines: Tensor, counts: Tensor) -> Tensor:
        return functional.mse_loss(self.counts(cosines).float(), counts)


class ContrastiveHead(Head):
    options: ContrastiveOptions
    per_fit = ("counter.",)

    def __init__(self, options: ContrastiveOptions, features: int, vectors: Tensor) -> None:
        super().__init__(options, features)
        concepts, width = vectors.shape
        self.projection = nn.Sequential(*feed_forward(options, features, width))
        self.vectors = nn.Parameter(vectors.clone())
        self.bias = nn.Parameter(torch.zeros(concepts))
        if options.mixed:
            self.classifier = nn.Sequential(*feed_forward(options, features, concepts))
            self.mix = nn.Parameter(torch.zeros(()))  # The logit of the classifier's weight.
        self.counter = CountRegressor(concepts) if options._learns_k else None

    @torch.no_grad()
    def init_output_bias(self, targets: NDArray[np.bool_]) -> None:
        self.bias.copy_(base_rates(targets).logit())
        if self.options.mixed:
            self.classifier.get_parameter("1.bias").copy_(self.bias)

    def cosines(self, pooled: Tensor) -> Tensor:
        images = functional.normalize(self.projection(self.standardised(pooled)), dim=1)
        return images @ functional.normalize(self.vectors, dim=1).T

    def loss(self, pooled: Tensor, targets: Tensor) -> Tensor:
        # The paper's two directions, image to concepts and concept to images, sum the same terms.
        logits = self._similarity_logits(pooled)
        loss = concept_loss(self.options, logits, targets)
        if not self.options.mixed:
            return loss
        return (loss + concept_loss(self.options, self._mixed_logits(pooled, logits), targets)) / 2

    def logits(self, pooled: Tensor) -> Tensor:
        logits = self._similarity_logits(pooled)
        return self._mixed_logits(pooled, logits) if self.options.mixed else logits

    def scores(self, views: Sequence[Tensor]) -> Tensor:
        probabilities = super().scores(views)
        if self.counter is None:
            return probabilities
        counts = torch.stack([self.counter.counts(self.cosines(pooled)) for pooled in views])
        return centre_on_top_k(probabilities, counts.mean(0))

    def concept_rows(
        self, weights: Mapping[str, Tensor], concepts: Concepts
    ) -> Mapping[str, Sequence[str]]:
        names = ("vectors", "bias", "classifier.1.weight", "classifier.1.bias")
        return dict.fromkeys(names, concepts)

    def _similarity_logits(self, pooled: Tensor) -> Tensor:
        return self.cosines(pooled).float() / self.options.temperature + self.bias

    def _mixed_logits(self, pooled: Tensor, similarities: Tensor) -> Tensor:
        """Return the logit of the two heads' mixed probabilities, in log space to stay finite."""
        logits = torch.stack([self.classifier(self.standardised(pooled)).float(), similarities])
        log_weights = functional.logsigmoid(torch.stack([self.mix, -self.mix])).view(2, 1, 1)
        present = torch.logaddexp(*(log_weights + functional.logsigmoid(logits)))
        absent = torch.logaddexp(*(log_weights + functional.logsigmoid(-logits)))
        return present - absent


def centre_on_top_k(probabilities: Tensor, counts: Tensor) -> Tensor:
    """Shift each row's logits so that exactly its top `count` (at least 1) score above 0.5."""
    k = counts.round().long().clamp(1, probabilities.shape[1])[:, None]
    ranked, order = probabilities.logit(_LOGIT_EPS).sort(dim=1, descending=True, stable=True)
    last = ranked.shape[1] - 1
    ranked = ranked - (ranked.gather(1, k - 1) + ranked.gather(1, k.clamp(max=last))) / 2
    # The margin separates tied scores.
    in_top_k = torch.arange(ranked.shape[1], device=ranked.device) < k
    ranked = ranked + torch.where(in_top_k, _TIE_MARGIN, -_TIE_MARGIN)
    return ranked.sigmoid().gather(1, order.argsort(dim=1))


def fit(options: ContrastiveOptions, data: TrainingData, folder: Path, context: Context) -> None:
    vectors = concept_vectors(options.text_model, options.text_weights, data, options.seed, context)
    make_head = partial(ContrastiveHead, options, vectors=vectors)
    head = training.fit_head(options, make_head, data, folder, context)
    if options.mixed:
        context.record(classifier_share=head.mix.sigmoid().item())
    _fit_regressor(head, data, folder, context)
    training.save_head(head, folder)


def load(options: ContrastiveOptions, folder: Path) -> ContrastiveHead:
    def make_head(weights: dict[str, Tensor]) -> ContrastiveHead:
        return ContrastiveHead(options, len(weights["centre"]), weights["vectors"])

    return training.load_head(make_head, folder)


def _fit_regressor(
    head: ContrastiveHead, data: TrainingData, folder: Path, context: Context
) -> None:
    if head.counter is None:
        return
    context.note("  the regressor for the number of concepts")

    @torch.no_grad()
    def batches(examples: Sequence[Example]) -> Batches:
        cosines = torch.empty(len(examples), len(data.concepts), dtype=torch.float16)
        done = 0
        for (pooled,) in training.pooled_batches(head, [examples], folder, context):
            cosines[done : done + len(pooled)] = head.cosines(pooled).cpu()
            done += len(pooled)
        counts = torch.from_numpy(data.targets(examples).sum(axis=1)).float()
        return Batches(
            len(examples), lambda at: {"cosines": cosines[at].float(), "counts": counts[at]}
        )

    nn.init.constant_(head.counter.output.bias, data.targets(data.train).sum() / len(data.train))
    train(
        head.counter,
        train=batches(data.train),
        tune=batches(data.tune),
        options=TrainingOptions(batch_size=head.options.batch_size),
        seed=head.options.seed,
        context=context,
    )
