"""Times SigLIP2's frozen features beside a plain script and OpenVINO, and scores each side's F1.

Usage: python benchmarks/siglip2.py DATA_FOLDER

The data folder is laid out like ROCOv2, and only its training set is used. Each side runs in its
own process, from the image files to the embeddings. clefkit's time includes loading the model,
and the others' does not. oneDNN is held to the instructions of a CPU that has no bf16.
F1 is that of `cnn` and `knn`, averaged, with each fifth of the images held out in turn.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from PIL import Image
from subsets import write_subset
from training import in_own_process
from transformers import AutoImageProcessor, SiglipVisionModel

import clefkit
from clefkit.api import BackboneOptions, Context, ImageFile, Reporter
from clefkit.nn import Pooling, fetch_encoder, frozen_features, quiet_transformers
from clefkit.output import SilentReporter
from clefkit.store.reuse import Dependencies
from clefkit.store.steps import StepCache

MODEL = "google/siglip2-base-patch16-224"
SIZE, BATCH, FOLDS = 224, 32, 5
PLAIN_IMAGES, CALIBRATION_IMAGES = 256, 128

Timed = tuple[float, np.ndarray]
"""Images a second, and their embeddings."""


class Embedder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        with quiet_transformers():
            self.model = SiglipVisionModel.from_pretrained(MODEL, use_kernels=False)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixels).pooler_output


def timed(embed: Callable[[Sequence[Path]], np.ndarray], paths: Sequence[Path]) -> Timed:
    embed(paths[:2])
    started = time.perf_counter()
    vectors = embed(paths)
    return len(paths) / (time.perf_counter() - started), vectors


@torch.no_grad()
def plain(paths: Sequence[Path]) -> Timed:
    model, processor = Embedder().eval(), AutoImageProcessor.from_pretrained(MODEL)

    def embed(some: Sequence[Path]) -> np.ndarray:
        batches = (map(Image.open, some[at : at + BATCH]) for at in range(0, len(some), BATCH))
        inputs = (processor([image.convert("RGB") for image in batch]) for batch in batches)
        return np.concatenate([model(torch.stack(batch["pixel_values"])) for batch in inputs])

    return timed(embed, paths[:PLAIN_IMAGES])


def with_openvino(weights: str, paths: Sequence[Path]) -> Timed:
    """Run one stream on each core, which is OpenVINO's fastest."""
    os.environ["CI"] = "true"  # This turns its telemetry off.
    import nncf
    import openvino

    def pixels(path: Path) -> np.ndarray:
        square = Image.open(path).convert("RGB").resize((SIZE, SIZE), Image.Resampling.BILINEAR)
        return np.asarray(square, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1

    example = torch.zeros(1, 3, SIZE, SIZE)
    model = openvino.convert_model(Embedder().eval(), example_input=example, input=example.shape)
    settings = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": "f32"}
    if weights == "dynamic":
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_SYM)
        settings["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "128"
    elif weights == "calibrated":
        examples = nncf.Dataset(paths[:CALIBRATION_IMAGES], pixels)
        model = nncf.quantize(
            model, examples, model_type=nncf.ModelType.TRANSFORMER, subset_size=CALIBRATION_IMAGES
        )
    streams = openvino.compile_model(model, "CPU", settings | {"NUM_STREAMS": os.cpu_count()})

    def embed(some: Sequence[Path]) -> np.ndarray:
        vectors, queue = {}, openvino.AsyncInferQueue(streams, 2 * os.cpu_count())
        queue.set_callback(
            lambda done, at: vectors.update({at: done.get_output_tensor().data.copy()})
        )
        for at, path in enumerate(some):
            queue.start_async(pixels(path), at)
        queue.wait_all()
        return np.concatenate([vectors[at] for at in range(len(some))])

    return timed(embed, paths)


def with_clefkit(paths: Sequence[Path]) -> Timed:
    results = []

    def work(_: Path, step: Context) -> None:
        encoder = fetch_encoder(BackboneOptions(backbone=MODEL), step)

        def embed(some: Sequence[Path]) -> np.ndarray:
            images = [ImageFile(id=path.name, path=path, digest=path.name) for path in some]
            return frozen_features(encoder, Pooling("auto"), images, step)

        results.append(timed(embed, paths))

    with tempfile.TemporaryDirectory() as cache:
        StepCache(Path(cache), Reporter()).run("fit", {}, work, Dependencies(precision="auto"))
    return results[0]


def cross_validated_f1(paths: Sequence[Path], vectors: np.ndarray, work: Path) -> float:
    ids, data, scores = [path.stem for path in paths], paths[0].parents[1], []
    np.savez(file := work / "embeddings.npz", ids=ids, embeddings=vectors)
    taggers = [{"plugin": name, "embeddings": [file]} for name in ("cnn", "knn")]
    for fold in range(FOLDS):
        held = set(ids[fold::FOLDS])
        folder = write_subset(data, work / str(fold), {"train": set(ids) - held, "valid": held})
        recipe = clefkit.Recipe(data=folder, taggers=taggers, ensemble="mean:weighting=equal")
        run = clefkit.build_run(recipe, runs=work / "runs", force=True, reporter=SilentReporter())
        scores.append(clefkit.score(run.folder, reporter=SilentReporter()).scores["f1"])
    return fmean(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, help="time only this many, and score no F1")
    arguments = parser.parse_args()
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE_VNNI"
    paths = sorted((arguments.data.resolve() / "train").iterdir())[: arguments.images]
    sides = {
        "A plain fp32 script": plain,
        "OpenVINO, fp32": partial(with_openvino, "float"),
        "OpenVINO, dynamic int8": partial(with_openvino, "dynamic"),
        "clefkit": with_clefkit,
        "OpenVINO, calibrated int8": partial(with_openvino, "calibrated"),
    }
    results = {name: in_own_process(side, paths) for name, side in sides.items()}
    slowest, exact = next(iter(results.values()))
    print("| Side | Images a second | Times the script's | Cosine with the script's | F1 |")
    with tempfile.TemporaryDirectory() as work:
        for name, (rate, vectors) in results.items():
            pair = torch.from_numpy(exact), torch.from_numpy(vectors[: len(exact)])
            cells = [f"{rate:.1f}", f"{rate / slowest:.2f}"]
            cells.append(f"{torch.cosine_similarity(*pair).mean():.4f}")
            if len(vectors) > len(exact) and not arguments.images:
                cells.append(f"{cross_validated_f1(paths, vectors, Path(work)):.4f}")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
