"""How any `Head` is fitted on a frozen or fine-tuned backbone, stored, and run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from clefkit.api import Context, Example, ImageFile, TrainingData, UsageError
from clefkit.nn import (
    Backbone,
    Batches,
    augment,
    best_device,
    fetch_encoder,
    frozen_features,
    image_batches,
    keep_encoder,
    kept_encoder,
    pixel_loader,
    train,
)
from clefkit_plugins.taggers.neural.heads import Head, pooling_of
from clefkit_plugins.taggers.neural.tta import views_of

if TYPE_CHECKING:
    from clefkit_plugins.taggers.neural.plugins import Cnn

H = TypeVar("H", bound=Head)

_HEAD = "head.safetensors"
_FEATURE_ROWS = 1024
_MICRO_F1_THRESHOLDS = [step / 20 for step in range(1, 20)]


class Network(nn.Module):
    """Takes pixels; or, with no backbone, features that are already pooled."""

    def __init__(self, options: Cnn, backbone: Backbone | None, head: Head) -> None:
        super().__init__()
        self.options = options
        self.backbone = backbone
        self.head = head
        self._frozen = _frozen_layers(options, backbone) if backbone else []
        for layer in self._frozen:
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        # In training mode, a frozen BatchNorm would go on changing its statistics.
        super().train(mode)
        for layer in self._frozen:
            layer.training = False
        return self

    def pooled(self, inputs: Tensor) -> Tensor:
        if self.backbone:
            if self.training:
                inputs = augment(inputs, rotate=self.options.rotate, crop=self.options.crop)
            inputs = self.head.pooling(self.backbone(inputs))
        return inputs

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.head.loss(self.pooled(inputs), targets)


def prepare(options: Cnn, context: Context) -> Path:
    stored = fetch_encoder(options, context)
    if options.freeze_layers:
        _frozen_layers(options, Backbone.load(stored))
    return stored


def fit_head(
    options: Cnn, make_head: Callable[[int], H], data: TrainingData, folder: Path, context: Context
) -> H:
    """Train the head that `make_head` builds for a number of features, and keep the backbone."""
    stored = prepare(options, context)
    torch.manual_seed(options.seed)
    if features_are_fixed(options):
        features = frozen_features(stored, pooling_of(options), data.train, context)
        backbone, head = None, make_head(features.shape[1])
        head.standardise(features)
    else:
        if options.freeze:
            context.note("Augmentation or a learned power runs the frozen backbone every epoch.")
        backbone = Backbone.load(stored)
        head = make_head(pooling_of(options)(backbone.probe()).shape[1])
    head.start_at_base_rates(data.targets(data.train))

    def batches(examples: Sequence[Example]) -> Batches:
        targets = torch.from_numpy(data.targets(examples))
        if backbone is None:
            rows = frozen_features(stored, head.pooling, examples, context)
            return Batches(
                len(examples), lambda at: {"inputs": torch.tensor(rows[at]), "targets": targets[at]}
            )
        pixels = pixel_loader(examples, backbone.image_size, context)
        return Batches(len(examples), lambda at: {"inputs": pixels(at), "targets": targets[at]})

    network, tune = Network(options, backbone, head), batches(data.tune)
    train(
        network,
        train=batches(data.train),
        tune=tune if options.stop_on == "loss" else partial(best_micro_f1, network, tune),
        options=options,
        seed=options.seed,
        context=context,
        after_epoch=lambda history: head.after_epoch(len(history)),
    )
    keep_encoder(backbone or stored, folder)
    return head


def save_head(head: Head, folder: Path) -> None:
    save_file(head.cpu().state_dict(), folder / _HEAD)


def load_head(make_head: Callable[[dict[str, Tensor]], H], folder: Path) -> H:
    """Read a head. `make_head` builds one in the shape of the stored weights."""
    weights = load_file(folder / _HEAD)
    head = make_head(weights)
    head.load_state_dict(weights)
    return head


@torch.no_grad()
def score_with(
    options: Cnn, head: Head, images: Sequence[ImageFile], folder: Path, context: Context
) -> Iterator[NDArray[np.float32]]:
    if "mirror" in options.tta:
        context.warn("tta=mirror swaps left and right, which blurs the concepts that name a side.")
    for views in pooled_batches(options, head, views_of(images, options.tta), folder, context):
        yield from head.scores(views).cpu().numpy()


@torch.no_grad()
def pooled_batches(
    options: Cnn, head: Head, views: Sequence[Sequence[ImageFile]], folder: Path, context: Context
) -> Iterator[list[Tensor]]:
    """Yield, a batch of images at a time, each view's pooled features under a fitted model."""
    backbone = None if features_are_fixed(options) else Backbone.load(kept_encoder(folder))

    def inputs(images: Sequence[ImageFile]) -> Iterator[Tensor]:
        if backbone:
            return image_batches(images, backbone.image_size)
        rows = frozen_features(kept_encoder(folder), head.pooling, images, context)
        batches: Sequence[Tensor] = torch.from_numpy(rows).split(_FEATURE_ROWS)
        return iter(batches)

    streams = [inputs(images) for images in views]
    device = best_device()
    network = Network(options, backbone, head).to(device).eval()
    for batches in zip(*streams, strict=True):
        yield [network.pooled(batch.to(device)) for batch in batches]


def best_micro_f1(network: Network, split: Batches) -> float:
    """Return the F1 over all images and concepts at once, at its best threshold.

    At a fixed one, the first epochs can all score 0, and training would stop there.
    """
    device, size = network.head.centre.device, network.options.batch_size
    counts = torch.zeros(len(_MICRO_F1_THRESHOLDS), 2, dtype=torch.int64)
    for start in range(0, split.size, size):
        batch = split.load(list(range(start, min(start + size, split.size))))
        found = network.head.probabilities(network.pooled(batch["inputs"].to(device))).cpu()
        chosen, gold = found > torch.tensor(_MICRO_F1_THRESHOLDS).view(-1, 1, 1), batch["targets"]
        counts += torch.stack([(chosen & gold).sum((1, 2)), chosen.sum((1, 2)) + gold.sum()], 1)
    return (2 * counts[:, 0] / counts[:, 1].clamp(min=1)).max().item()


def features_are_fixed(options: Cnn) -> bool:
    learns_power = options.pooling == "gem" and options.learn_gem_power
    return options.freeze and not (options.rotate or options.crop < 1 or learns_power)


def _frozen_layers(options: Cnn, backbone: Backbone) -> list[nn.Module]:
    if options.freeze:
        return list(backbone.modules())
    layers = [layer for layer in backbone.modules() if list(layer.parameters(recurse=False))]
    if options.freeze_layers > len(layers):
        raise UsageError(
            f"freeze_layers={options.freeze_layers}, but {options.encoder or options.backbone} "
            f"has {len(layers)} layers with weights. To freeze them all, use freeze=true."
        )
    return layers[: options.freeze_layers]
