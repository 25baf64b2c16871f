"""Times fine-tuning and image loading against a plain timm and DataLoader script.

Usage: python benchmarks/training.py DATA_FOLDER

The data folder has the ROCOv2 layout. Each side runs in its own process, on the same images and
batch size, from random weights. The first epoch warms both up, and the second is timed. The sides
take turns, and each one's best round counts.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from clefkit.api import Example, ImageFile, Reporter, TrainingData
from clefkit.data.tables.reader import read_table
from clefkit.nn import pixel_loader
from clefkit.store.reuse import Dependencies
from clefkit.store.steps import StepCache
from clefkit_plugins.taggers.cnn import EffNet

SIZE = 224
BATCH = 32


def training_data(folder: Path, count: int) -> TrainingData:
    labels = read_table(folder / "train_concepts.csv", "concepts").labels
    files = {path.stem: path for path in (folder / "train").iterdir()}
    examples = [
        Example(id=key, path=files[key], digest=key, concepts=tuple(labels[key]))
        for key in list(labels)[:count]
    ]
    return TrainingData(train=examples, tune=examples[:2])


class PlainImages(Dataset):
    def __init__(self, data: TrainingData) -> None:
        self.paths = [example.path for example in data.train]
        self.targets = torch.from_numpy(data.targets(data.train)).float()
        normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        self.transform = transforms.Compose(
            [transforms.Resize((SIZE, SIZE)), transforms.ToTensor(), normalise]
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.transform(Image.open(self.paths[index]).convert("RGB")), self.targets[index]


def plain_rate(data: TrainingData) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = timm.create_model("efficientnet_b0", num_classes=len(data.concepts)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    workers = 8 if device == "cuda" else 1
    loader = DataLoader(
        PlainImages(data),
        BATCH,
        shuffle=True,
        num_workers=workers,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    for _ in range(2):
        started = time.perf_counter()
        for images, targets in loader:
            loss = torch.nn.functional.binary_cross_entropy_with_logits(
                model(images.to(device)), targets.to(device)
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()
    return len(data.train) / (time.perf_counter() - started)


class EpochClock(Reporter):
    seconds = 0.0

    @contextmanager
    def progress(self, description: str, total: int) -> Iterator[Callable[[int], None]]:
        started = time.perf_counter()
        yield lambda count: None
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        if "epoch" in description:
            self.seconds = time.perf_counter() - started


def clefkit_rate(data: TrainingData) -> float:
    tagger = EffNet(weights="none", image_size=SIZE, batch_size=BATCH, epochs=2)
    clock = EpochClock()
    with tempfile.TemporaryDirectory() as cache:
        steps = StepCache(Path(cache), clock)
        default = Dependencies(precision="auto")  # As a build passes it.
        steps.run("fit", {}, lambda folder, step: tagger.fit(data, folder, step), default)
    return len(data.train) / clock.seconds


def input_rates(folder: Path) -> tuple[float, float]:
    """Return images per second: decoding on one core, and reading random batches from the cache."""
    images = [ImageFile(id=p.name, path=p, digest=p.name) for p in sorted(folder.iterdir())]
    loaders = []
    with tempfile.TemporaryDirectory() as cache:
        StepCache(Path(cache), Reporter()).run(
            "fit", {}, lambda _, step: loaders.append(pixel_loader(images, SIZE, step))
        )
        started = time.perf_counter()
        for image in images:
            Image.open(image.path).convert("RGB").resize((SIZE, SIZE), Image.Resampling.BILINEAR)
        decoding = len(images) / (time.perf_counter() - started)
        batches = [torch.randperm(len(images))[:BATCH].tolist() for _ in range(300)]
        started = time.perf_counter()
        fed = sum(len(loaders[0](batch)) for batch in batches)
        return decoding, fed / (time.perf_counter() - started)


def in_own_process(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=3200 if torch.cuda.is_available() else 160)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    data = training_data(arguments.data, arguments.images)
    rates = [in_own_process(rate, data) for rate in (plain_rate, clefkit_rate) * arguments.rounds]
    plain, ours = max(rates[::2]), max(rates[1::2])
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(f"EfficientNet-B0 at {SIZE} px, batch {BATCH}, {len(data.train):,} images, on {device}")
    print(f"images a second: plain {plain:.1f}, clefkit {ours:.1f}; ratio {ours / plain:.2f}")
    decoding, cached = input_rates(arguments.data / "test")
    print(
        f"input alone: decoding {decoding:,.0f}, cache {cached:,.0f}; ratio {cached / decoding:.0f}"
    )


if __name__ == "__main__":
    main()
