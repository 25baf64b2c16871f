"""Recognises a checkpoint of a torchvision model, and writes out a tagger that loads it."""

from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_FAMILIES = ["*resne*t*", "densenet*", "efficientnet*", "convnext*", "mobilenet*", "vgg*"]
"""Those whose trunk is one of `_TRUNKS`, and gives channels x height x width."""
_MODELS_TRIED = 8
_TRUNKS: dict[str, Callable[[Any], Any]] = {
    "model.features": lambda model: getattr(model, "features", None),
    "nn.Sequential(*list(model.children())[:-2])": lambda model: nn.Sequential(
        *list(model.children())[:-2]
    ),
}
"""The usual ways to cut off a model's pooling and head, each under its source."""

_ADVICE = """\
{path} has torchvision's names, those of its {name}, and '{backbone}' is not torchvision's \
model. Load it in a TorchTagger: save this as mine.py.

from collections import OrderedDict
from pathlib import Path

import clefkit.nn
import torchvision
from torch import nn


class Mine(clefkit.TorchTagger):
    checkpoint: Path = Path({file!r})

    def make_network(self, concepts, pretrained):
        model = torchvision.models.{name}()
        backbone = {trunk}
        if pretrained:
            clefkit.nn.load_weights(backbone, self.checkpoint)
        pool = nn.Sequential({activation}nn.AdaptiveAvgPool2d(1), nn.Flatten())
        head = nn.LazyLinear(len(concepts))
        return nn.Sequential(OrderedDict(backbone=backbone, pool=pool, head=head))

Then build with --tagger ./mine.py:Mine"""


def torchvision_advice(path: Path, tensors: Mapping[str, Tensor], backbone: str) -> str | None:
    """Return a message with the way to load a file, if it holds a torchvision model's trunk.

    Only the models with names like `backbone` are tried.
    """
    found = [
        (len(shapes), name, trunk)
        for name, trunk, shapes in _trunks_like(backbone)
        if _has_all(tensors, shapes)
    ]
    if not found:
        return None
    _, name, trunk = max(found)  # A deeper model has every tensor of a shallower one.
    # torchvision's DenseNet applies its last ReLU outside `features`.
    activation = "nn.ReLU(), " if name.startswith("densenet") else ""
    return _ADVICE.format(
        path=path, file=str(path), name=name, backbone=backbone, trunk=trunk, activation=activation
    )


def _trunks_like(backbone: str) -> Iterator[tuple[str, str, dict[str, torch.Size]]]:
    """Yield each model's name, the source of its trunk, and the shapes of that trunk's weights."""
    from torchvision import models  # timm depends on it.

    names = models.list_models(models, include=_FAMILIES)
    wanted = backbone.rpartition("/")[2].partition(".")[0]
    for name in get_close_matches(wanted, names, n=_MODELS_TRIED):
        with torch.device("meta"):
            model = models.get_model(name)
        for source, cut in _TRUNKS.items():
            if (trunk := cut(model)) is not None:
                yield name, source, {key: value.shape for key, value in trunk.named_parameters()}
                break


def _has_all(tensors: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]) -> bool:
    first = next(iter(shapes))
    prefixes = [key.removesuffix(first) for key in tensors if f".{key}".endswith(f".{first}")]
    stored = {key: tensor.shape for key, tensor in tensors.items()}
    return any(
        all(stored.get(prefix + key) == shape for key, shape in shapes.items())
        for prefix in prefixes
    )
