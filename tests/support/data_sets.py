"""A small data set with both tracks, and helpers that lay it out as the downloads do."""

import csv
import io
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

import clefkit
from support import write

SIZES = {"train": 12, "valid": 4, "test": 11}
CHALLENGE = "ImageCLEFmedical_Caption_2026"


@dataclass(frozen=True)
class Item:
    id: str
    split: str
    image: bytes
    concepts: str
    caption: str


def picture(seed, side=48):
    noise = np.random.default_rng(seed).integers(0, 256, (8, 8), dtype=np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(noise).resize((side, side)).save(buffer, "PNG")
    return buffer.getvalue()


def items(pattern=CHALLENGE + "_{split}_{number}", seed=0):
    """`pattern` may use the `split`, the `number` within it, and the `serial` across splits."""
    places = [(split, number) for split, size in SIZES.items() for number in range(size)]
    return [
        Item(
            pattern.format(split=split, number=number, serial=serial),
            split,
            picture([seed, serial]),
            f"C0000001;C00000{seed}{2 + serial % 3}",
            f"A scan, of kind {serial % 3}.",
        )
        for serial, (split, number) in enumerate(places)
    ]


ORIGINAL = items()
SYNTHETIC = items(CHALLENGE + "_synth_{split}_{number:06}", seed=1)


def of(some, *splits):
    return [item for item in some if item.split in splits]


def ids(some, *splits):
    return [item.id for item in of(some, *splits)]


def table(path, some, task="concepts", delimiter=","):
    rows = [(one.id, one.concepts if task == "concepts" else one.caption) for one in some]
    return csv_file(path, [("ID", "CUIs" if task == "concepts" else "Caption"), *rows], delimiter)


def csv_file(path, rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return write(path, text.getvalue())


def images(folder, some):
    for item in some:
        write(Path(folder) / f"{item.id}.png", item.image)


def zip_up(folder):
    folder = Path(folder).resolve()
    made = shutil.make_archive(folder, "zip", folder.parent, folder.name)
    shutil.rmtree(folder)
    return Path(made)


def download_2026(root="d", zipped=False):
    root = Path(root)
    for suffix, some in (("", ORIGINAL), ("_synth", SYNTHETIC)):
        dev = of(some, "train", "valid")
        table(root / f"dev_concept{suffix}/concepts.csv", dev)
        table(root / f"dev_caption{suffix}/captions.csv", dev, "captions")
        credits = [(item.id, f"CC BY [<b>{item.split}</b> et al.]") for item in dev]
        csv_file(root / f"dev_concept{suffix}/attribution.csv", [("ID", "Attribution"), *credits])
        images(root / f"dev_concept{suffix}/images", dev)
        images(root / f"dev_caption{suffix}/images", dev)
        images(root / f"test{suffix}/images", of(some, "test"))
    for folder in list(root.iterdir()) if zipped else ():
        zip_up(folder)
    return root


def by_split(root, some=ORIGINAL):
    """Write a folder and tables for each split, as in 2024."""
    root = Path(root)
    for split in SIZES:
        images(root / split, of(some, split))
    for split in ("train", "valid"):
        table(root / f"{split}_concepts.csv", of(some, split))
        table(root / f"{split}_captions.csv", of(some, split), "captions")
    return root


def baseline(data, task="concepts", reporter=None, name=None, **recipe):
    members = {"taggers": ["frequent"]} if task == "concepts" else {"captioners": ["constant"]}
    planned = clefkit.Recipe(data=data, **members | recipe)
    return clefkit.build_run(planned, reporter=reporter, name=name)


def hashes(data, task="concepts", **recipe):
    """For each split, a hash of its IDs in order, its pixels and its labels."""
    return baseline(data, task, **recipe).manifest.data.hashes
