"""How many altered copies the duplicate search finds, and how long it takes at full size.

Usage: python benchmarks/duplicates.py FOLDER_OF_IMAGES
"""

import argparse
import io
import resource
import time
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from clefkit.api import ImageFile, Reporter
from clefkit.api.images import decode
from clefkit.data.duplicates import NEAR_COSINE, find_duplicates, sketch
from clefkit.data.ids import is_image_name

SIZES = {"train": 96_000, "valid": 19_000, "test": 15_000}
PLANTED = 100


def compressed(image, quality):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def cropped(image, share):
    return ImageOps.crop(image, (round(image.width * share), round(image.height * share)))


ALTERATIONS = {
    "JPEG quality 10": lambda image: compressed(image, 10),
    "half size, quality 75": lambda image: compressed(ImageOps.scale(image, 0.5), 75),
    "quarter size, quality 50": lambda image: compressed(ImageOps.scale(image, 0.25), 50),
    "stretched to 224 x 224": lambda image: compressed(image.resize((224, 224)), 75),
    "gamma 0.7": lambda image: image.point(lambda grey: 255 * (grey / 255) ** 0.7),
    "1% cut from each side": lambda image: cropped(image, 0.01),
    "2% cut from each side": lambda image: cropped(image, 0.02),
    "5% cut from each side": lambda image: cropped(image, 0.05),
}


def count_copies_found(folder):
    names = sorted(path.name for path in folder.glob("[!.]*") if is_image_name(path.name))
    found = Counter()
    for name in names:
        image = decode(folder / name)
        original = sketch(image)
        for label, alter in ALTERATIONS.items():
            found[label] += int(original @ sketch(alter(image)) >= NEAR_COSINE)
    for label, count in found.items():
        print(f"{label:<26} {count} of {len(names)}")


def time_search():
    """Every pair is compared, so random sketches take as long as real ones."""
    rng = np.random.default_rng(0)
    width = len(sketch(Image.new("L", (1, 1))))
    vectors, images = {}, {}
    for split, size in SIZES.items():
        rows = vectors[split] = rng.standard_normal((size, width), dtype=np.float32)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        images[split] = [
            ImageFile(id=str(n), path=Path(), digest=f"{split}{n}") for n in range(size)
        ]
    vectors["test"][:PLANTED] = vectors["train"][-PLANTED:]
    started, processor = time.perf_counter(), time.process_time()
    found = find_duplicates(images, vectors, Reporter())
    print(
        f"{sum(SIZES.values()):,} images: {len(found)} pairs for {PLANTED} planted, "
        f"{time.perf_counter() - started:.0f} s ({time.process_time() - processor:.0f} s of CPU), "
        f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    count_copies_found(parser.parse_args().folder)
    time_search()
