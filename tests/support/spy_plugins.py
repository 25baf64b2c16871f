"""The real trained plugins, made to leave a trace of what each process did."""

import hashlib
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from clefkit.api import hookimpl
from clefkit.nn import image_cache
from clefkit.nn.training.trainer import Trainer
from clefkit.tasks import TASKS
from clefkit_plugins.captioners.cnn_rnn import CnnRnn
from clefkit_plugins.taggers.cnn import Cnn
from clefkit_plugins.taggers.frequent import Frequent

TINY = "backbone=test_resnet,weights=none,image_size=32,epochs=2,batch_size=50"
TAGGER = f"spy-tagger:{TINY}"
CAPTIONER = f"spy-captioner:{TINY},embedding=16,hidden=16,max_tokens=12,beams=1"
_SLEEP = "import time; time.sleep(120)"


def use_small_parts():
    TASKS.update({task: replace(traits, images_per_part=32) for task, traits in TASKS.items()})
    image_cache._BLOCK = 64


def trace(name, lines):
    if any(Path("runs/.cache").glob(".clefkit-*")):
        return  # This is the trial, which the main process takes alone.
    with Path(f"{name}-{os.environ.get('RANK', '0')}.trace").open("a") as file:
        file.writelines(f"{line}\n" for line in lines)


def trace_weights(name, folder):
    files = sorted(folder.rglob("*.safetensors"))
    trace(f"{name}-weights", [hashlib.sha256(file.read_bytes()).hexdigest() for file in files])


def trace_threads():
    trace("threads", [file.read_text().strip() for file in Path("/proc/self/task").glob("*/comm")])


class SpyTagger(Cnn):
    name = "spy-tagger"

    def fit(self, data, folder, context):
        super().fit(data, folder, context)
        trace_weights("concepts", folder)

    def score(self, images, folder, context):
        trace("concepts-rows", [image.id for image in images])
        return super().score(images, folder, context)


class SpyCaptioner(CnnRnn):
    name = "spy-captioner"

    def fit(self, data, folder, context):
        super().fit(data, folder, context)
        trace_weights("captions", folder)

    def caption(self, images, folder, context):
        trace("captions-rows", [image.id for image in images])
        return super().caption(images, folder, context)


class Buggy(Frequent):
    name = "buggy"

    def fit(self, data, folder, context):
        if os.environ["RANK"] == "1":
            # A program that outlives this process, with its standard output.
            trace("orphan", [subprocess.Popen([sys.executable, "-c", _SLEEP]).pid])
            raise RuntimeError("a bug in process 1")
        super().fit(data, folder, context)


class Dying(Cnn):
    name = "dying"

    def fit(self, data, folder, context):
        if os.environ["RANK"] == "1":
            Trainer.step = self.die
        else:  # Otherwise torchrun may stop process 0 before it notices that process 1 is gone.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        super().fit(data, folder, context)

    @staticmethod
    def die(*_):
        os.write(2, b"a fault in C\n")
        signal.raise_signal(signal.SIGKILL)


@hookimpl
def clefkit_plugins():
    if os.environ.get("SPY_SMALL_PARTS"):
        use_small_parts()
    return [SpyTagger, SpyCaptioner, Buggy, Dying]
