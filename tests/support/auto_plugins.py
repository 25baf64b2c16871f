"""Plugins and a ladder for the tests of `run auto`. None imports torch."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Literal

from clefkit import Recipe
from clefkit.api import Tagger, hookimpl
from clefkit.auto.ladder import Ladder, Rung


class Seer(Tagger):
    """Knows the concepts of the images whose number leaves one of `knows` when divided by 4."""

    name = "seer"
    knows: str = "0"
    blind_on_valid: bool = False

    def fit(self, data, folder, context):
        (folder / "concepts").write_text(" ".join(data.concepts))

    def score(self, images, folder, context):
        concepts, gold = (folder / "concepts").read_text().split(), {}
        for split in ("train",) if self.blind_on_valid else ("train", "valid"):
            lines = Path(os.environ["SEERS_DATA"], f"{split}_concepts.csv").read_text().split()
            gold |= dict(line.split(",") for line in lines)
        for image in images:
            is_known = str(int(image.id.rpartition("_")[2]) % 4) in self.knows
            known = gold.get(image.id, "") if is_known else ""
            yield [float(concept in known) for concept in concepts]


class Doomed(Seer):
    name = "doomed"
    fault: Literal["raises", "exits", "is-killed", "hangs", "sleeps"]

    def fit(self, data, folder, context):
        if self.fault == "raises":
            raise RuntimeError("a bug")
        if self.fault == "exits":
            os._exit(3)
        child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
        with Path("pids").open("a") as file:
            file.write(f"{os.getpid()} {child.pid} ")
        if self.fault == "is-killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "hangs":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        Path("hanging").touch()
        time.sleep(600)


def ladder(*specs, kind="taggers", merge=None):
    """Return a ladder with a rung of each SPEC, which is also its name."""
    return Ladder([Rung(name=spec, recipe=Recipe(**{kind: [spec]})) for spec in specs], merge)


def download(reporter):
    """Hold a file open as the hub's client does, until the caller's clock has moved on."""
    with Path("weights.incomplete").open("w"):
        Path("downloading").touch()
        while not Path("arrived").exists():
            time.sleep(0.01)
    return "done"


def spins(reporter):
    return os.environ.get("GOMP_SPINCOUNT")


@hookimpl
def clefkit_plugins():
    return [Seer, Doomed]
