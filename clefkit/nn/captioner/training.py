"""Trains a `TorchCaptioner`: a new model, or that of a finished run (`init`)."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

from clefkit.api import Context, DecodingOptions, Example, TrainingData, UsageError
from clefkit.api.plugin import inherited_options
from clefkit.loader.spec import format_value
from clefkit.nn.captioner.model import CaptionModel, padded
from clefkit.nn.device import best_device
from clefkit.nn.generation.guidance import store_captions
from clefkit.nn.generation.search import Hypothesis
from clefkit.nn.rewards.loss import RewardLoss, sampling_log_probs
from clefkit.nn.rewards.training import CaptionTrainer
from clefkit.nn.training.batches import Batches
from clefkit.nn.user_network import OtherNetworkError

if TYPE_CHECKING:
    from clefkit.nn.captioner.plugin import TorchCaptioner

_PASSES = 4


def fit(
    plugin: "TorchCaptioner",
    start: Path | None,
    data: TrainingData,
    folder: Path,
    context: Context,
) -> None:
    """Train a model, from the fitted one in `start` if there is one, and save it in `folder`."""
    torch.manual_seed(plugin.seed)
    model = _starting_model(plugin, start) if start else None
    options = model.options if model else inherited_options(plugin)  # `init` fixes some.
    data = CaptionTrainer.captioned(data, context, options.target_text)
    captions = [options.target_text(example.caption) for example in data.train]
    if model:
        model = CaptionModel(options, model.encoder, model.decoder.adapted_to(captions))
    else:
        model = plugin._new_model(data.train, captions, context)
    model.decoder.check_length("train_tokens", options.train_tokens)
    if options.sample_tokens:
        model.decoder.check_length("sample_tokens", options.sample_tokens)
    model.decoder.check_before_training(context)
    trainer = _Trainer(model, data, context)
    trainer.run()
    model.decoder.check_after_training(context)
    model.encoder.save(folder)
    model.decoder.save(folder)
    store_captions(data.train, captions, folder)


def _starting_model(plugin: "TorchCaptioner", folder: Path) -> CaptionModel:
    """Load the model of `init`. If it does not fit, name the options that differ from its run's."""
    try:
        return plugin._load_model(folder)
    except OtherNetworkError as error:
        carried, stated = plugin.carried_options(), dict(plugin)
        differing = [key for key, value in carried.items() if stated.get(key, value) != value]
        wanted = ",".join(f"{key}={format_value(carried[key])}" for key in differing)
        remedy = f"That run has {wanted}." if wanted else "Name a run of this same captioner."
        raise UsageError(
            f"init={plugin.init} has another network than '{plugin.name}' builds. {remedy}"
        ) from error


class CaptionLoss(nn.Module):
    """The mean loss of a batch's captions, divided by the training set's `mean_length` in tokens.

    Batches are grouped by length, so dividing by a batch's own would overweight short captions.
    """

    def __init__(self, model: CaptionModel, mean_length: float, reward: RewardLoss | None) -> None:
        super().__init__()
        self.model = model
        self._mean_length = mean_length
        self._reward = reward

    def forward(self, targets: Tensor, positions: Tensor, **image: Tensor) -> Tensor:
        policy = DecoderPolicy(self.model, self.model.encoder(**image), targets)
        loss = self._reward(policy, positions) if self._reward else policy.cross_entropy()
        loss = loss / self._mean_length
        if (l2 := self.model.options.l2) and self.training:
            trained = (weights for weights in self.parameters() if weights.requires_grad)
            loss = loss + l2 / 2 * sum(weights.square().sum() for weights in trained)
        return loss


@dataclass(frozen=True)
class DecoderPolicy:
    """The `Policy` of a decoder, on the encoder's `features` of a batch."""

    model: CaptionModel
    features: Tensor
    targets: Tensor

    def decode(
        self, options: DecodingOptions, seeds: Sequence[Sequence[int]] = ()
    ) -> list[list[Hypothesis]]:
        with _without_dropout(self.model.decoder):
            return self.model.search(self.features, options, seeds)

    def text(self, tokens: Sequence[int]) -> str:
        return self.model.decoder.decode(tokens)

    def log_probs(self, captions: Sequence[Sequence[Sequence[int]]]) -> Tensor:
        rows = [tokens for row in captions for tokens in row]
        # Samples differ so much in length that one pass would be mostly padding.
        by_length = torch.tensor([len(tokens) for tokens in rows]).argsort(stable=True)
        found: dict[int, Tensor] = {}
        for part in by_length.chunk(_PASSES):
            indices = part.tolist()
            targets = padded([rows[at] for at in indices]).to(self.features.device)
            features = self.features[part.to(targets.device) % len(self.features)]
            with _without_dropout(self.model.decoder):
                logits = self.model.logits(features, targets)
            log_probs = sampling_log_probs(logits, targets, self.model.vocabulary)
            lengths = [len(rows[at]) for at in indices]
            found.update(zip(indices, log_probs.split(lengths), strict=True))
        return torch.cat([found[at] for at in range(len(rows))])

    def cross_entropy(self) -> Tensor:
        return -self.model.token_log_probs(self.features, self.targets).sum(dim=1).mean()


class _Trainer(CaptionTrainer):
    def __init__(self, model: CaptionModel, data: TrainingData, context: Context) -> None:
        super().__init__(model.options, model.options.seed, data, context)
        self._model, self._end = model, model.vocabulary.end
        splits = {"train": data.train, "tune": data.tune}
        # All processes cache the features together, before each decodes its own share of tune.
        self._loaders = {name: model.encoder.loader(splits[name], context) for name in splits}
        self._targets = {name: list(map(self._tokens, splits[name])) for name in splits}

    def loss(self, reward: RewardLoss | None) -> nn.Module:
        return CaptionLoss(self._model, fmean(map(len, self._targets["train"])), reward)

    def batches(self, split: Literal["train", "tune"], *, for_rewards: bool = False) -> Batches:
        targets, load_images = self._targets[split], self._loaders[split]

        def load(batch: Sequence[int]) -> dict[str, Tensor]:
            tokens = padded([targets[at] for at in batch])
            return {**load_images(batch), "targets": tokens, "positions": torch.tensor(batch)}

        # In GRPO, a batch of only long or short references would pull captions to that length.
        is_mixed = for_rewards and self.options.loss == "grpo"
        return Batches(len(targets), load, lengths=None if is_mixed else list(map(len, targets)))

    def tune_captions(self, positions: Sequence[int], options: DecodingOptions) -> list[str]:
        found = self._model.generate(self._loaders["tune"], positions, options, self.context)
        return [best for best, *_ in found]

    def held_weights(self) -> Iterable[nn.Parameter]:
        return self._model.to(best_device()).decoder.parameters()

    def after_epoch(self, history: Sequence[Mapping[str, float]]) -> None:
        if history[-1]["epoch"] == 1:
            self._model.decoder.check_after_first_epoch()

    def _tokens(self, example: Example) -> list[int]:
        model = self._model
        tokens = model.decoder.encode(model.options.target_text(example.caption))
        return [*tokens[: self.options.train_tokens], self._end]


@contextmanager
def _without_dropout(decoder: nn.Module) -> Iterator[None]:
    """Turn off dropout. Recurrent layers stay in training mode, as cuDNN's backward needs it."""
    training = decoder.training
    rates = {layer: layer.dropout for layer in decoder.modules() if isinstance(layer, nn.RNNBase)}
    for layer in decoder.modules():
        layer.training = layer in rates
    for recurrent in rates:
        recurrent.dropout = 0.0
    try:
        yield
    finally:
        for recurrent, rate in rates.items():
            recurrent.dropout = rate
        decoder.train(training)
