"""Times the gradient heat maps of five concepts against one prediction of the same image.

Usage: python benchmarks/explanations.py

Both sides start from the image file, with the model loaded and no cached result. They take turns,
and each one's best round counts. The whole commands, with their faithfulness tests and page, are
timed once. The weights are random, which changes no time.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import clefkit
from clefkit.api import ImageFile
from clefkit.data.sample import write_sample
from clefkit.output import SilentReporter
from clefkit.pipeline.stored_run import restore
from clefkit.store.runs import CACHE
from clefkit.store.steps import StepCache

CONCEPTS = 5
MODELS = [
    ("facebook/dinov2-small", 224),
    ("efficientnet_b0", 224),
    ("resnet50", 224),
    ("efficientnet_b0", 48),
]


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def small_data(folder: Path) -> Path:
    """Keep a few labelled images of the sample, as the model's quality is not measured."""
    write_sample(folder)
    for table in folder.glob("*_concepts*.csv"):
        table.write_text("".join(table.read_text().splitlines(keepends=True)[:61]))
    for file in sorted((folder / "test").iterdir())[2:]:
        file.unlink()
    return folder


def warm_times(run: clefkit.Run, file: Path, rounds: int) -> tuple[float, float]:
    [stage] = restore(run, StepCache(run.folder.parent / CACHE, SilentReporter())).chain.stages
    # A frozen backbone would be loaded for each prediction, which would flatter the ratio.
    plugin = stage.plugin.model_copy(update={"freeze": False})
    image = ImageFile(id=file.stem, path=file, digest=file.stem)
    with stage.context() as context:
        sides = [
            lambda: list(plugin.score([image], stage.model, context)),
            partial(plugin.concept_maps, image, range(CONCEPTS), stage.model, context),
        ]
        if sides[1]() is None:
            raise SystemExit("The model gave no gradient maps.")
        times = [[seconds(side) for side in sides] for _ in range(rounds)]
    return min(one for one, _ in times), min(one for _, one in times)


def command_times(run: clefkit.Run, files: list[Path]) -> tuple[float, float]:
    """The run predicts two concepts and has three near misses. Each command has a new image."""

    def command(*arguments: object) -> float:
        line = [sys.executable, "-m", "clefkit", *map(str, arguments)]
        return seconds(partial(subprocess.run, line, check=True, capture_output=True))

    page = run.folder.parent / "page.html"
    return (
        command("run", "predict", run.folder, files[0]),
        command("explain", run.folder, files[1], "--out", page),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = small_data(Path(folder, "data"))
        files = sorted((data / "test").iterdir())
        for number, (backbone, size) in enumerate(MODELS):
            spec = (
                f"cnn:backbone={backbone},image_size={size},weights=none,freeze=true,pooling=gem,"
                "hidden=512,epochs=1,precision=fp32,decide=top-k,top_k=2"
            )
            run = clefkit.build_run(
                clefkit.Recipe(data=data, taggers=[spec]),
                name=f"model-{number}",
                runs=Path(folder, "runs"),
                reporter=SilentReporter(),
            )
            prediction, maps = warm_times(run, files[0], arguments.rounds)
            predict, explain = command_times(run, files)
            print(
                f"{backbone} at {size} px: a prediction {1000 * prediction:.0f} ms, {CONCEPTS} "
                f"maps {1000 * maps:.0f} ms; ratio {maps / prediction:.2f}. Whole commands: "
                f"predict {predict:.1f} s, explain {explain:.1f} s; ratio {explain / predict:.2f}"
            )


if __name__ == "__main__":
    main()
