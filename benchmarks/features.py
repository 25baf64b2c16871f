"""Times frozen DINOv2-small features against a plain fp32 transformers script.

Usage: python benchmarks/features.py FOLDER_OF_IMAGES

Each side runs in its own process, from the image files to one pooled vector for each. clefkit's
time includes loading the model, and the plain script's does not. The sides take turns, and each
one's best round counts.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import transforms
from training import in_own_process
from transformers import AutoModel, BitImageProcessor, Dinov2Config

from clefkit.api import BackboneOptions, Context, ImageFile, Reporter
from clefkit.nn import Pooling, fetch_encoder, frozen_features
from clefkit.store.reuse import Dependencies
from clefkit.store.steps import StepCache

MODEL = "facebook/dinov2-small"
SIZE, BATCH = 224, 32
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def plain(paths: Sequence[Path], model_folder: Path) -> tuple[float, np.ndarray]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModel.from_pretrained(model_folder, use_kernels=False).to(device).eval()
    resize = transforms.Resize((SIZE, SIZE), transforms.InterpolationMode.BICUBIC)
    prepare = transforms.Compose([resize, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])

    @torch.no_grad()
    def embed(batch: Sequence[Path]) -> torch.Tensor:
        pixels = torch.stack([prepare(Image.open(path).convert("RGB")) for path in batch])
        tokens = model(pixels.to(device)).last_hidden_state
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1).cpu()

    embed(paths[:2])
    started = time.perf_counter()
    vectors = torch.cat([embed(paths[at : at + BATCH]) for at in range(0, len(paths), BATCH)])
    return len(paths) / (time.perf_counter() - started), vectors.numpy()


def with_clefkit(paths: Sequence[Path], model_folder: Path) -> tuple[float, np.ndarray]:
    images = [ImageFile(id=path.name, path=path, digest=path.name) for path in paths]
    options = BackboneOptions(backbone=MODEL, weights=model_folder, image_size=SIZE)
    results = []

    def work(_: Path, step: Context) -> None:
        encoder = fetch_encoder(options, step)
        frozen_features(encoder, Pooling("mean"), images[:2], step)
        started = time.perf_counter()
        vectors = frozen_features(encoder, Pooling("mean"), images, step)
        results.append((len(paths) / (time.perf_counter() - started), vectors))

    with tempfile.TemporaryDirectory() as cache:
        StepCache(Path(cache), Reporter()).run("fit", {}, work, Dependencies(precision="auto"))
    return results[0]


def rates(images: Sequence[Path], pretrained: bool = False, rounds: int = 1) -> tuple[float, float]:
    """Return the images a second of the plain script and of clefkit."""
    with tempfile.TemporaryDirectory() as folder:
        shape = Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
        model = AutoModel.from_pretrained(MODEL) if pretrained else AutoModel.from_config(shape)
        model.save_pretrained(folder)
        BitImageProcessor(image_mean=MEAN, image_std=STD).save_pretrained(folder)
        sides = [plain, with_clefkit] * rounds
        speeds, vectors = zip(
            *(in_own_process(side, images, Path(folder)) for side in sides), strict=True
        )
    cosines = torch.cosine_similarity(*map(torch.from_numpy, vectors[:2]))
    if cosines.median() < 0.99:
        raise SystemExit(f"The two sides give other features: a cosine of {cosines.median():.3f}.")
    return max(speeds[::2]), max(speeds[1::2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=3200 if torch.cuda.is_available() else 240)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    images = sorted(arguments.folder.iterdir())[: arguments.images]
    theirs, ours = rates(images, pretrained=True, rounds=arguments.rounds)
    print(f"DINOv2-small at {SIZE} px, {len(images):,} images")
    print(f"images a second: plain {theirs:.1f}, clefkit {ours:.1f}; ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
