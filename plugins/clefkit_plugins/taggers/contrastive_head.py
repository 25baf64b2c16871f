"""The head of `contrastive`, and its starting vectors: embeddings of the concepts' names."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel

from clefkit.api import (
    Context,
    Example,
    TrainingData,
    TrainingOptions,
    UnavailableError,
    UsageError,
    Weights,
    access_advice,
)
from clefkit.nn import (
    Batches,
    Criterion,
    FeatureBatches,
    TaggerHead,
    TextModel,
    best_device,
    fetch_text_model,
    train,
)

_REGRESSOR_WIDTH = 64
_LOGIT_EPS = 1e-7
_TIE_MARGIN = 1e-3
_RANDOM_WIDTH = 256
_BATCH_SIZE = 64
_MAX_NAME_TOKENS = 62


class CountRegressor(nn.Module):
    """Predicts the number of an image's concepts from its cosines with all the concept vectors."""

    def __init__(self, concepts: int, batch_size: int, seed: int) -> None:
        super().__init__()
        self._batch_size, self._seed = batch_size, seed
        self.hidden = nn.Sequential(nn.Linear(concepts, _REGRESSOR_WIDTH), nn.ReLU())
        self.output = nn.Linear(_REGRESSOR_WIDTH, 1)

    def counts(self, cosines: Tensor) -> Tensor:
        counts: Tensor = self.output(self.hidden(cosines))[:, 0]
        return counts

    def forward(self, cosines: Tensor, counts: Tensor) -> Tensor:
        return functional.mse_loss(self.counts(cosines).float(), counts)

    def fit(
        self,
        data: TrainingData,
        cosines_of: Callable[[Sequence[Example]], Iterable[Tensor]],
        context: Context,
    ) -> None:
        """Train on the cosines that `cosines_of(examples)` yields in batches."""
        context.note("  the regressor for the number of concepts")

        @torch.no_grad()
        def batches(examples: Sequence[Example]) -> Batches:
            cosines = torch.empty(len(examples), len(data.concepts), dtype=torch.float16)
            done = 0
            for batch in cosines_of(examples):
                cosines[done : done + len(batch)] = batch.cpu()
                done += len(batch)
            counts = torch.from_numpy(data.targets(examples).sum(axis=1)).float()
            return Batches(
                len(examples), lambda at: {"cosines": cosines[at].float(), "counts": counts[at]}
            )

        nn.init.constant_(self.output.bias, data.targets(data.train).sum() / len(data.train))
        train(
            self,
            train=batches(data.train),
            tune=batches(data.tune),
            options=TrainingOptions(batch_size=self._batch_size),
            seed=self._seed,
            context=context,
        )


class ContrastiveHead(TaggerHead):
    """A concept's logit is the cosine of its vector and the image's, / temperature + a bias.

    A `classifier`'s probabilities are mixed in. A `counter`, trained afterwards, says how many
    concepts to assign.
    """

    per_fit = ("counter.",)

    def __init__(
        self,
        vectors: Tensor,
        temperature: float,
        *,
        projection: nn.Sequential,
        classifier: nn.Sequential | None,
        counter: CountRegressor | None,
    ) -> None:
        super().__init__()
        self._temperature = temperature
        self.projection, self.classifier, self.counter = projection, classifier, counter
        self.vectors = nn.Parameter(vectors.clone())
        self.bias = nn.Parameter(torch.zeros(len(vectors)))
        if classifier:
            self.mix = nn.Parameter(torch.zeros(()))  # The logit of the classifier's weight.

    def forward(self, features: Tensor) -> Tensor:
        logits = self._similarity_logits(features)
        return self._mixed(self.classifier(features), logits) if self.classifier else logits

    def cosines(self, features: Tensor) -> Tensor:
        images = functional.normalize(self.projection(features), dim=1)
        return images @ functional.normalize(self.vectors, dim=1).T

    def start_at(self, log_odds: Tensor) -> None:
        self.bias.copy_(log_odds)
        if self.classifier:
            self.classifier.get_parameter("1.bias").copy_(log_odds)

    def loss(self, features: Tensor, targets: Tensor, criterion: Criterion) -> Tensor:
        # The paper's two directions, image to concepts and concept to images, sum the same terms.
        logits = self._similarity_logits(features)
        loss = criterion(logits, targets)
        if not self.classifier:
            return loss
        return (loss + criterion(self._mixed(self.classifier(features), logits), targets)) / 2

    def scores(self, views: Sequence[Tensor]) -> Tensor:
        probabilities = super().scores(views)
        if self.counter is None:
            return probabilities
        counts = torch.stack([self.counter.counts(self.cosines(features)) for features in views])
        return centre_on_top_k(probabilities, counts.mean(0))

    def after_training(
        self, data: TrainingData, features: FeatureBatches, context: Context
    ) -> None:
        if self.classifier:
            context.record(classifier_share=self.mix.sigmoid().item())
        if self.counter:
            self.counter.fit(data, lambda examples: map(self.cosines, features(examples)), context)

    def _similarity_logits(self, features: Tensor) -> Tensor:
        return self.cosines(features).float() / self._temperature + self.bias

    def _mixed(self, classified: Tensor, similarities: Tensor) -> Tensor:
        """Return the logit of the two heads' mixed probabilities, in log space to stay finite."""
        logits = torch.stack([classified.float(), similarities])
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


def fetch_name_encoder(name: str, weights: Weights, context: Context) -> Path | None:
    """Return a folder for `TextModel.load`, or None if the vectors are to start random."""
    if weights == "none":
        return None
    try:
        stated = "required" if weights == "optional" else weights
        return fetch_text_model(AutoModel, name, stated, context, weights_option="text_weights")
    except UnavailableError as error:
        problem = str(error).splitlines()[0]
        advice = access_advice(error)
        if weights != "optional":
            raise UnavailableError(
                f"{problem}\n{advice or 'Check text_model and the network.'} Or pass "
                "text_weights=FOLDER for a local copy, or text_weights=none to start from random "
                "concept vectors."
            ) from error
        context.record_model(name, "fallback")
        fallback = f"{problem} As text_weights=optional, the concept vectors start RANDOM."
        context.warn(f"{fallback} {advice}" if advice else fallback)
        return None


def concept_vectors(
    name: str, weights: Weights, data: TrainingData, seed: int, context: Context
) -> Tensor:
    """Return a unit vector for each concept. A concept without a name gets a random one."""
    encoder = fetch_name_encoder(name, weights, context)
    named = [row for row, cui in enumerate(data.concepts) if data.names.get(cui, "").strip()]
    if encoder and not named and weights != "optional":
        raise UsageError(
            "'contrastive' needs the concepts' names, and the data folder has no cui_mapping.csv "
            "that names any. Add that file, or pass text_weights=none for random concept vectors."
        )
    if encoder and (unnamed := len(data.concepts) - len(named)):
        context.note(
            f"{unnamed:,} of {len(data.concepts):,} concepts have no name in cui_mapping.csv, "
            "so their vectors start random."
        )
    embedded = torch.empty(0, _RANDOM_WIDTH)
    if encoder and named:
        embedded = _embed(encoder, [data.names[data.concepts[row]] for row in named], context)
    rng = torch.Generator().manual_seed(seed)
    vectors = torch.randn(len(data.concepts), embedded.shape[1], generator=rng)
    if len(embedded):
        # BERT's embeddings all point much the same way, so centre them to tell the names apart.
        can_centre = len(embedded.unique(dim=0)) > 1
        vectors[named] = embedded - embedded.mean(0) if can_centre else embedded
    source = "local" if isinstance(weights, Path) else "pretrained"
    context.record(text_weights=source if len(embedded) else "random")
    return functional.normalize(vectors, dim=1)


def _embed(encoder: Path, names: Sequence[str], context: Context) -> Tensor:
    """Return each name's mean token embedding."""

    @torch.no_grad()
    def work(folder: Path, step: Context) -> None:
        text, device = TextModel.load(encoder), best_device()
        model, tokenizer = text.model.to(device), text.tokenizer
        encoded = (tokenizer.encode(name)[:_MAX_NAME_TOKENS] for name in names)
        rows = [torch.tensor([tokenizer.start_id, *ids, tokenizer.end_id]) for ids in encoded]
        means = []
        with step.progress("Embedding the concepts' names", len(rows)) as advance:
            for start in range(0, len(rows), _BATCH_SIZE):
                batch = rows[start : start + _BATCH_SIZE]
                ids = pad_sequence(batch, True, tokenizer.pad_id).to(device)
                lengths = torch.tensor([[len(row)] for row in batch], device=device)
                mask = torch.arange(ids.shape[1], device=device) < lengths
                tokens = model(input_ids=ids, attention_mask=mask.long()).last_hidden_state
                means.append(((tokens * mask[..., None]).sum(1) / lengths).cpu())
                advance(len(batch))
        np.save(folder / "vectors.npy", torch.cat(means).numpy())

    stored = context.shared("name-vectors", {"model": encoder, "names": names}, work)
    return torch.from_numpy(np.load(stored / "vectors.npy"))
