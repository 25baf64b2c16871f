"""Plugins whose work advances a fake clock by a known time for each image."""

from types import SimpleNamespace
from typing import Annotated

import numpy as np
import torch

from clefkit.api import (
    Affects,
    Captioner,
    DraftOptions,
    FinishedRun,
    PostProcessor,
    Tagger,
    TrainingOptions,
    hookimpl,
)
from clefkit.nn import Batches, image_rows, train

CLOCK = SimpleNamespace(now=0.0, imported=False)


def spend(seconds):
    CLOCK.now += seconds


class Writer(Captioner):
    name = "writer"
    cost: float = 1
    imports: float = 0
    fewest: int = 0
    word: Annotated[str, Affects.PREDICTION] = "CT"
    hints: Annotated[FinishedRun | None, Affects.PREDICTION] = None

    def fit(self, data, folder, context):
        assert len(data.train) >= self.fewest
        spend(5 + self.cost * len(data.train))

    def caption(self, images, folder, context):
        spend(self.imports * (not CLOCK.imported) + self.cost * len(images) / 4)
        CLOCK.imported = True
        return self.hints.predict(images).labels if self.hints else [self.word] * len(images)


class Editor(DraftOptions, PostProcessor):
    name = "editor"
    tasks = ("captions",)
    cost: float = 0.5

    def fit(self, data, drafts, folder, context):
        spend(self.cost * len(data.train))

    def revise(self, drafts, folder, context):
        spend(len(drafts.labels) / 8)
        return drafts.labels


class Probe(Tagger):
    """Its scores depend on cached features, so a stand-in row would show in them."""

    name = "probe"

    def features(self, images, context):
        def compute(block):
            for image in block:
                spend(0.5)
                yield np.array([[int(image.digest[:2], 16) / 256]])

        return image_rows("features", {}, images, compute, context)[:]

    def fit(self, data, folder, context):
        spend(len(data.train) / 4)
        weighted = self.features(data.train, context) * data.targets(data.train)
        np.save(folder / "rates.npy", weighted.mean(axis=0))

    def score(self, images, folder, context):
        spend(len(images) / 16)
        return self.features(images, context) * np.load(folder / "rates.npy")


class _Network(torch.nn.Linear):
    def forward(self, x):
        spend(len(x) / 8)
        return super().forward(x).square().mean()


class Learner(TrainingOptions, Writer):
    name = "learner"
    judging: float = 0.25

    def fit(self, data, folder, context):
        def judge():
            spend(self.judging * len(data.tune))
            return CLOCK.now  # Every epoch is the best so far.

        batches = Batches(len(data.train), lambda at: {"x": torch.ones(len(at), 1)})
        train(_Network(1, 1), train=batches, tune=judge, options=self, seed=0, context=context)


@hookimpl
def clefkit_plugins():
    return [Writer, Editor, Probe, Learner]
