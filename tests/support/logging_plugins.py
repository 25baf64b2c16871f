"""A tagger with a training loop of its own, which logs, keeps a checkpoint and can be stopped."""

import json
from pathlib import Path

import numpy as np

from clefkit.api import Tagger, hookimpl
from support.toy_plugins import Memory

HOOKS = {}
"""For a step, a function of the context that is called once, after that step is logged."""
OFFSETS = []
"""Added to each loss, to tell a resumed fit's values from the earlier ones."""


def lines_of(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_text().splitlines()]


def curve(lines, stage, name):
    return [
        (one["step"], one["value"]) for one in lines if (one["stage"], one["name"]) == (stage, name)
    ]


def interrupt(context):
    raise KeyboardInterrupt


class Counting(Tagger):
    name = "counting"
    saves: bool = True

    def fit(self, data, folder, context):
        checkpoint = context.scratch / "step"
        done = int(checkpoint.read_text()) if checkpoint.exists() else 0
        for step in range(done + 1, 5):
            loss = np.float32(10 * self.seed + step + sum(OFFSETS))
            context.log_metrics({"loss": loss}, step=step)
            if self.saves and step == 2:
                checkpoint.write_text("2")
            HOOKS.pop(step, id)(context)
        np.save(folder / "row.npy", data.targets(data.train).mean(axis=0))

    def score(self, images, folder, context):
        return [np.load(folder / "row.npy")] * len(images)


class Sizing(Memory):
    name = "sizing"

    def fit(self, data, folder, context):
        super().fit(data, folder, context)
        context.log_metrics({"images": len(data.train)}, step=0)


@hookimpl
def clefkit_plugins():
    return [Counting, Sizing]
