"""Taggers that replace parts of clefkit's training: the backbone, loss, optimiser and head.

clefkit run build --tagger ./examples/torch_tagger.py:Weighted:lr=0.01
clefkit run build --tagger ./examples/torch_tagger.py:Prototypes:freeze=true
"""

from collections import OrderedDict

import timm
import torch
from torch import nn

from clefkit.api import PretrainedModel
from clefkit.nn import BackboneTagger, TaggerHead, TorchTagger


class Weighted(TorchTagger):
    """A timm model, trained by SGD with more weight on rare concepts."""

    model: str = "resnet18"
    """The timm model."""
    download: bool = True
    """Start from its pretrained weights."""

    def make_network(self, concepts, pretrained):
        # `pretrained` is false in prediction, which then downloads nothing.
        fetch = pretrained and self.download
        backbone = timm.create_model(self.model, pretrained=fetch, num_classes=0)
        head = nn.Linear(backbone.num_features, len(concepts))
        # The options `backbone_lr` and `finetune` apply to the submodule called `backbone`.
        return nn.Sequential(OrderedDict(backbone=backbone, head=head))

    def make_loss(self, data):
        positives = torch.from_numpy(data.targets(data.train)).sum(0).clamp(min=1)
        return nn.BCEWithLogitsLoss(pos_weight=(len(data.train) / positives).sqrt())

    def make_optimizer(self, groups):
        return torch.optim.SGD(groups, momentum=0.9)

    def models(self):
        return [PretrainedModel(name=self.model, weights="required" if self.download else "none")]


class PrototypeHead(TaggerHead):
    """One vector for each concept. Its loss also keeps the vectors apart."""

    def __init__(self, width, count):
        super().__init__()
        self.vectors = nn.Parameter(torch.randn(count, width) / width**0.5)

    def forward(self, features):
        return features @ self.vectors.T

    def loss(self, features, targets, criterion):
        overlap = (self.vectors @ self.vectors.T).triu(1).square().mean()
        return criterion(self(features), targets) + overlap


class Prototypes(BackboneTagger):
    """A `PrototypeHead` on any backbone."""

    def make_head(self, width, concepts):
        return PrototypeHead(width, len(concepts))
