"""Fits and applies tiny neural captioners, on images that are told apart by colour."""

from dataclasses import replace
from itertools import count

from clefkit.api import FittedModel, TrainingData
from clefkit.loader import registry
from clefkit.store.steps import StepCache
from support import Recorder
from support.captioning import ToyRun, draw_examples
from support.tiny_text_models import write_text_model

CAPTIONS = {"red": "CT: 3.5 mass.", "green": "Chest X-ray", "blue": "Left lung (T2)"}
TINY = {"backbone": "test_resnet", "weights": "none", "image_size": 32}


class Run(ToyRun):
    def __init__(self, plugin, step):
        self.plugin, self.folder, self.facts = plugin, step.folder, step.facts
        self.members = [FittedModel(plugin=plugin, folder=step.folder)]
        self.warnings = step.warnings

    def model(self):
        return self.plugin._load_model(self.folder).eval()


class CaptionerHarness:
    def __init__(self, root):
        self.root, self.steps = root, count()
        self.cache = StepCache(root, Recorder())
        self.images = draw_examples(root, CAPTIONS, [(40 + at % 4 * 10, 50) for at in range(30)])
        self.data = TrainingData(train=self.images[:24], tune=self.images[24:])
        self.cache.splits[:] = [self.images]
        self.trained = {}

    def step(self, work, key=None):
        return self.cache.run("test", {"step": key or next(self.steps)}, work)

    def fit(self, family, data=None, key=None, **options):
        if family == "gru":
            name, own = "cnn-rnn", {"hidden": 32, "embedding": 32, "dropout": 0.1}
        else:
            if not (folder := self.root / family).exists():
                write_text_model(family, folder)
            name, own = "encoder-decoder", {"decoder_weights": folder, "freeze": True, "pool_to": 1}
            own |= {"beams": 1, "repetition_penalty": 1}  # These decoders spell letter by letter.
        usual = {"batch_size": 12, "lr": 0.01, "epochs": 1, "patience": 99, "train_tokens": 20}
        plugin = type(registry.create("captioner", name))(**TINY | usual | own | options)

        def work(folder, step):
            plugin.prepare(step)
            plugin.fit(data or self.data, folder, step)

        return Run(plugin, self.step(work, key))

    def converged(self, family):
        if family not in self.trained:
            self.trained[family] = self.fit(family, epochs=30, lr_decay=0.5)
        return self.trained[family]

    def caption(self, run, images=None, **options):
        plugin, found = run.plugin.model_copy(update=options), []
        images = images or self.data.tune
        self.step(lambda _, step: found.extend(plugin.caption(images, run.folder, step)))
        return found

    def relabelled(self, caption_of):
        images = [replace(one, caption=caption_of(one)) for one in self.images]
        return TrainingData(train=images[:24], tune=images[24:])
