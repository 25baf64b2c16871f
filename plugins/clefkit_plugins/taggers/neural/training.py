"""Trains, saves, loads and runs any `Head`, on a frozen or a fine-tuned backbone."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from clefkit.api import Context, Example, ImageFile, TrainingData, UsageError
from clefkit.nn import (
    Backbone,
    Batches,
    InitModel,
    augment,
    autocast,
    best_device,
    choose_precision,
    concatenated_widths,
    fetch_encoder,
    frozen_features,
    gradient_maps,
    image_batches,
    keep_encoder,
    kept_encoder,
    pixel_loader,
    train,
    tta_views,
    tune_criterion,
)
from clefkit_plugins.taggers.neural.heads import Head, make_pooling
from clefkit_plugins.taggers.neural.options import CnnOptions, ModalityOptions
from clefkit_plugins.taggers.neural.warm_start import find_init, load_init

H = TypeVar("H", bound=Head)

_HEAD = "head.safetensors"
_FEATURE_BATCH_SIZE = 1024


class Network(nn.Module):
    """A backbone and a head. Its inputs are pixels, or pooled features if there is no backbone."""

    def __init__(self, backbone: Backbone | None, head: Head) -> None:
        super().__init__()
        self.options = head.options
        self.backbone = backbone
        self.head = head
        self._frozen = _frozen_layers(head.options, backbone) if backbone else []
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
                inputs = augment(inputs, **self.options.augmentation)
            inputs = self.head.pooling(self.backbone(inputs))
        return inputs

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.head.loss(self.pooled(inputs), targets)

    def probabilities(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        with autocast(dtype):
            pooled = self.pooled(inputs.to(self.head.centre.device))
        return self.head.probabilities(pooled)


def prepare_backbone(options: CnnOptions, start: InitModel | None, context: Context) -> Path:
    """Fetch the backbone, check `freeze_layers` against it, and return its folder."""
    to_train = not (options.freeze or options.freeze_layers)
    if start:
        encoder = kept_encoder(start.folder)
    else:
        encoder = fetch_encoder(options, context, to_train=to_train)
    # A run may bring several backbones. If they have to see pixels, loading refuses them.
    if options.freeze_layers or (concatenated_widths(encoder) and not _features_are_fixed(options)):
        _frozen_layers(options, Backbone.load(encoder))
    return encoder


def modality_columns(options: ModalityOptions, data: TrainingData, context: Context) -> list[int]:
    """Return the position in `data.concepts` of each modality that the data has."""
    absent = ", ".join(cui for cui in options.modalities if cui not in data.concepts)
    columns = [data.concepts.index(cui) for cui in options.modalities if cui in data.concepts]
    if not columns:
        raise UsageError(
            f"'{options.name}' needs modalities, but the training data has none of {absent}. "
            "Give this data set's modalities with modalities=CUI,CUI."
        )
    if absent:
        # A data set need not have all the usual modalities, but a stated one may be mistyped.
        is_usual = options.modalities == ModalityOptions.model_fields["modalities"].default
        tell = context.note if is_usual else context.warn
        tell(f"'{options.name}' leaves out the modalities that the data lacks: {absent}.")
    return columns


def fit_head(
    options: CnnOptions,
    make_head: Callable[[int], H],
    data: TrainingData,
    folder: Path,
    context: Context,
    start: InitModel | None = None,
) -> H:
    """Train the head that `make_head(feature_width)` builds, and save the backbone in `folder`.

    `start` takes the place of the model that the option `init` names.
    """
    start = start or find_init(options, context)
    encoder = prepare_backbone(options, start, context)
    torch.manual_seed(options.seed)
    if _features_are_fixed(options):
        features = frozen_features(encoder, make_pooling(options), data.train, context)
        backbone, head = None, make_head(features.shape[1])
        head.fit_standardisation(features, concatenated_widths(encoder))
    else:
        if options.freeze:
            context.note("With augmentation or learn_gem_power, a frozen backbone runs each epoch.")
        backbone = Backbone.load(encoder)
        head = make_head(make_pooling(options)(backbone.probe()).shape[1])
    head.init_output_bias(data.targets(data.train))
    if start:
        load_init(head, data.concepts, start, load_file(start.folder / _HEAD), context)

    def batches(examples: Sequence[Example]) -> Batches:
        targets = torch.from_numpy(data.targets(examples))
        if backbone is None:
            rows = frozen_features(encoder, head.pooling, examples, context)
            return Batches(
                len(examples), lambda at: {"inputs": torch.tensor(rows[at]), "targets": targets[at]}
            )
        pixels = pixel_loader(examples, backbone.image_size, context)
        return Batches(len(examples), lambda at: {"inputs": pixels(at), "targets": targets[at]})

    network, tune = Network(backbone, head), batches(data.tune)
    dtype = choose_precision("model", network, context)  # This lets `train` use bf16 on a CPU.
    probabilities = partial(network.probabilities, dtype=dtype)
    train(
        network,
        train=batches(data.train),
        tune=tune_criterion(options, data.tune, tune, probabilities, data),
        options=options,
        seed=options.seed,
        context=context,
        after_epoch=lambda history: head.after_epoch(len(history)),
    )
    keep_encoder(backbone or encoder, folder)
    return head


def save_head(head: Head, folder: Path) -> None:
    save_file(head.cpu().state_dict(), folder / _HEAD)


def load_head(make_head: Callable[[dict[str, Tensor]], H], folder: Path) -> H:
    """Load a saved head. `make_head` builds an untrained one to fit the saved state dict."""
    weights = load_file(folder / _HEAD)
    head = make_head(weights)
    head.load_state_dict(weights)
    return head


@torch.no_grad()
def score_images(
    head: Head, images: Sequence[ImageFile], folder: Path, context: Context
) -> Iterator[NDArray[np.float32]]:
    views = tta_views(images, head.options.tta, context)
    for pooled in pooled_batches(head, views, folder, context):
        yield from head.scores(pooled).cpu().numpy()


@torch.no_grad()
def pooled_batches(
    head: Head, views: Sequence[Sequence[ImageFile]], folder: Path, context: Context
) -> Iterator[list[Tensor]]:
    """Yield, for each batch of images, the fitted model's pooled features under each view.

    They are in fp32, and so is the head that scores them: in bf16, many scores would tie.
    """
    encoder = kept_encoder(folder)
    head.to(device := best_device()).eval()

    def from_cache(images: Sequence[ImageFile]) -> Iterator[Tensor]:
        rows = frozen_features(encoder, head.pooling, images, context)
        return (batch.to(device) for batch in torch.from_numpy(rows).split(_FEATURE_BATCH_SIZE))

    if _features_are_fixed(head.options):
        streams = [from_cache(images) for images in views]
    else:
        backbone = context.load_once(str(encoder), partial(Backbone.load, encoder))
        dtype = choose_precision("model", backbone, context)
        streams = [map(head.pooling, backbone.run_frozen(images, dtype)) for images in views]
    for batches in zip(*streams, strict=True):
        yield list(batches)


def concept_maps(
    load: Callable[[Path], Head],
    image: ImageFile,
    columns: Sequence[int],
    folder: Path,
    context: Context,
) -> NDArray[np.float32] | None:
    """`load(folder)` returns the head. The views of `tta` are left out."""
    if not Backbone.can_load(encoder := kept_encoder(folder)):
        return None
    device = best_device()
    backbone, head = context.load_once(
        f"gradients of {folder}",
        lambda: (Backbone.load(encoder).to(device), load(folder).to(device).eval()),
    )
    [pixels] = image_batches([image], backbone.image_size)
    return gradient_maps(
        backbone,
        pixels.to(device),
        lambda batch: head.logits(head.pooling(backbone(batch)))[:, list(columns)],
        pooled=True,
    )


def _features_are_fixed(options: CnnOptions) -> bool:
    learns_power = options.pooling == "gem" and options.learn_gem_power
    return options.freeze and not (options.augmentation or learns_power)


def _frozen_layers(options: CnnOptions, backbone: Backbone) -> list[nn.Module]:
    if options.freeze:
        return list(backbone.modules())
    layers = [layer for layer in backbone.modules() if list(layer.parameters(recurse=False))]
    if options.freeze_layers > len(layers):
        source = options.init or options.encoder or options.backbone
        raise UsageError(
            f"freeze_layers={options.freeze_layers}, but {source} "
            f"has {len(layers)} layers with weights. To freeze them all, use freeze=true."
        )
    return layers[: options.freeze_layers]
