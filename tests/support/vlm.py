"""Fits and runs `vlm` on tiny models and images that are told apart by colour."""

from functools import cache
from itertools import count

import torch

from clefkit.api import TrainingData
from clefkit.store.reuse import Dependencies
from clefkit.store.steps import StepCache
from clefkit_plugins.captioners.vlm import loading
from clefkit_plugins.captioners.vlm.plugin import Vlm
from support import Recorder
from support.captioning import draw_examples
from support.tiny_vlms import write_vlm

CAPTIONS = {"red": "CT: 3.5", "green": "Chest X-ray", "blue": "Lung (T2)"}
TRAINING = {"epochs": 1, "batch_size": 6, "lr": 0.01, "patience": 99}


class VlmHarness:
    def __init__(self, root):
        self.root, self.steps = root, count()
        self.cache = StepCache(root / "cache", Recorder())
        self.images = draw_examples(root, CAPTIONS, [(32 + at % 2 * 32, 32) for at in range(15)])
        self.data = TrainingData(train=self.images[:12], tune=self.images[12:])
        self.pictures = [image.open() for image in self.data.tune]
        self.checkpoint = cache(lambda family: write_vlm(family, root / family))

    def model_and_processor(self, family, dtype=torch.float32, quantize="none"):
        folder = self.checkpoint(family)
        return loading.load_model(folder, dtype, quantize), loading.load_processor(folder)

    def plugin(self, family, **options):
        training = TRAINING if "finetune" in options else {}
        return Vlm(**{"weights": self.checkpoint(family), "max_tokens": 14} | training | options)

    def fit(self, plugin, data=None, key=None):
        def work(folder, step):
            plugin.prepare(step)
            plugin.fit(data or self.data, folder, step)

        depends = Dependencies(precision=plugin.precision)
        return self.cache.run("test", {"step": key or next(self.steps)}, work, depends)

    def collect(self, work, precision=None):
        """Call `work` with the context of a new step, and list what it yields."""
        found = []
        key, depends = {"step": next(self.steps)}, Dependencies(precision=precision)
        self.cache.run("test", key, lambda _, step: found.extend(work(step)), depends)
        return found

    def caption(self, plugin, folder, images=None):
        images = images or self.data.tune
        return self.collect(lambda step: plugin.caption(images, folder, step), plugin.precision)
