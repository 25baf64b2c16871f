"""Runs `consensus` on given captions, without a build."""

import random
from pathlib import Path

from clefkit.api import Example, ImageFile, Predictions, Reporter, TrainingData
from clefkit.loader import registry
from clefkit.store.steps import StepCache

WORDS = ["ct", "of", "the", "chest", "mass", "left", "lung", "shows", "3", "cm"]


def image(number):
    return ImageFile(id=f"i{number}", path=Path(), digest=str(number))


def sentence(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(2, 9)))


def random_members(seed, sizes, images=8):
    rng = random.Random(seed)
    return [[[sentence(rng) for _ in range(size)] for _ in range(images)] for size in sizes]


CORPUS = random_members(0, [30])[0][0]


def choose(options, *members, gold=None):
    """Return the choices and the fit's facts. A member lists candidates or a label by image."""
    options = options if "utility=" in options else f"utility=rouge1,{options}"
    spec = f"consensus:{options}" if gold else f"consensus:{options},tune_for=none"
    plugin = registry.create("ensembler", spec)
    images = [image(number) for number in range(len(members[0]))]
    given = [
        Predictions(images=images, labels=one)
        if isinstance(one[0], str)
        else Predictions(images=images, labels=[offer[0] for offer in one], candidates=one)
        for one in members
    ]
    data = TrainingData(
        train=[Example(**vars(image(-1)), caption=caption) for caption in CORPUS],
        tune=[Example(**vars(image(at)), caption=text) for at, text in enumerate(gold or [])],
    )

    def work(folder, context):
        plugin.fit(data, given, folder, context)
        context.record(chosen=list(plugin.combine(given, folder, context)))

    step = StepCache(Path("cache"), Reporter()).run("fit", {"of": [options, members, gold]}, work)
    return step.facts["chosen"], step.facts
