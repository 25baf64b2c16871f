"""What the tests of the neural captioners share."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from clefkit.api import Example, FinishedRun, Predictions, TrainingData
from clefkit.store.reuse import Dependencies
from clefkit.store.steps import StepCache
from support import Recorder


def in_a_step(work, reporter=None, **depends):
    """Return `work(context)`, run as a step in an empty cache."""
    results = []
    StepCache(Path(tempfile.mkdtemp(dir=".")).resolve(), reporter or Recorder()).run(
        "test", {}, lambda _, context: results.append(work(context)), Dependencies(**depends)
    )
    return results[0]


class ToyRun(FinishedRun):
    task, fingerprint, members = "captions", "", ()
    data = predict = predict_unseen = None

    def __str__(self):
        return "@toy"


class FakeTaggerRun(ToyRun):
    """A tagger's run that predicts `found`. A training image has C1 if its caption has `word`."""

    task = "concepts"

    def __init__(self, data, found, names, word="mass"):
        tagged = [replace(one, concepts=("C1",) * (word in one.caption)) for one in data.train]
        self.data = TrainingData(train=tagged, tune=[], names=names)
        self.predict = lambda images: Predictions(images=images, labels=found[: len(images)])
        self.fingerprint = repr(names)


def draw_examples(folder, captions, sizes):
    """Draw a noisy image of each size, cycling through `captions`, a dict by colour."""
    examples = []
    for number, size in enumerate(sizes):
        colour = [*captions][number % len(captions)]
        pixels = np.asarray(Image.new("RGB", size, colour)) // 2
        noise = np.random.default_rng(number).integers(30, size=pixels.shape, dtype=np.uint8)
        Image.fromarray(pixels + noise).save(path := folder / f"{number}.png")
        name = str(number)
        examples.append(Example(id=name, path=path, digest=name, caption=captions[colour]))
    return examples


def holds_captions(folder, captions):
    """Say whether any file of a fitted folder holds one of these captions."""
    stored = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    return any(caption.encode() in stored for caption in captions)
