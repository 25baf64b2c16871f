"""Builds a run undisturbed, then again with random kills. Usage: killed_build.py DATA TASK

Each attempt is a fork, so that torch is imported once. The moment of a kill is a count of file
operations or of layers' forward passes, so it does not depend on the machine's speed.
"""

import json
import os
import random
import signal
import sys
import traceback
from pathlib import Path

import timm  # noqa: F401
import torch
import torch._dynamo

import clefkit
from clefkit.nn.training import loop
from support import spy_plugins

SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT)


def attempt(recipe, runs, kind=None, moment=None, signal_number=None):
    """Return the exit status. A build that finishes writes its count of each kind of event."""
    if child := os.fork():
        return os.waitpid(child, 0)[1]
    counts = {"file": 0, "layer": 0}

    def tick(seen):
        counts[seen] += 1
        if (seen, counts[seen]) == (kind, moment):
            os.kill(os.getpid(), signal_number)

    def audit(event, arguments):
        if event in ("open", "os.rename", "os.mkdir") and f"/{runs}/" in str(arguments[0]):
            tick("file")

    sys.addaudithook(audit)
    torch.nn.modules.module.register_module_forward_hook(lambda *_: tick("layer"))
    try:
        clefkit.build_run(recipe, name="run", runs=runs)
        Path("counts.json").write_text(json.dumps(counts))
    except KeyboardInterrupt:
        os._exit(130)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main(data, task):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    spy_plugins.use_small_parts()
    members = {"taggers": [f"{spy_plugins.TAGGER},rotate=10"]}
    if task == "captions":
        members = {"captioners": [spy_plugins.CAPTIONER]}
    recipe = clefkit.Recipe(data=data, **members)
    assert attempt(recipe, "alone") == 0
    counts = json.loads(Path("counts.json").read_text())
    rng = random.Random(0)
    for kills in range(40):
        loop._SECONDS_BETWEEN_CHECKPOINTS = rng.choice((0, 120))
        kind = ("layer", "file")[kills % 3 == 0]
        # The first kills come early in the build. Later ones may come anywhere up to its end.
        reach = counts[kind] * (kills + 2) // (12 if kind == "file" else 24)
        status = attempt(recipe, "killed", kind, rng.randint(1, reach), SIGNALS[kills % 4])
        assert os.waitstatus_to_exitcode(status) != 1
        if status == 0:
            Path("kills").write_text(str(kills))
            return
    raise AssertionError("the build never got to its end")


if __name__ == "__main__":
    main(*sys.argv[1:])
