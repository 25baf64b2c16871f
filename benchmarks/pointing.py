"""Measures how often a heat map's peak is in the right place: the pointing game.

Usage: python benchmarks/pointing.py mosaics RUN [--split valid]
       python benchmarks/pointing.py phantoms RUN

`mosaics` needs a run of concepts on real data. Each mosaic has an X-ray, a CT, an MRI and an
ultrasound image, in random order, and a modality's map should peak in its own tile. `phantoms`
needs a run on the built-in sample, and a finding's map should peak on that finding.
"""

import argparse
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import binary_dilation

import clefkit
from clefkit.analysis.explaining.regions import resized
from clefkit.api import Reporter
from clefkit.data.sample import CUIS, draw_cases, draw_phantom
from clefkit.pipeline.stored_run import edition_of, reload_data
from clefkit.scoring.editions import open_data_of
from clefkit.store.runs import CACHE
from clefkit.store.steps import StepCache

MODALITIES = ("C1306645", "C0040405", "C0024485", "C0041618")
TILE = 224
TOLERANCE = 4  # Pixels, of a phantom's 128.

Case = tuple[Image.Image, dict[str, NDArray[np.bool_]]]
"""An image, and for some concepts the pixels at which their maps should peak."""


def mosaics(run: clefkit.Run, split: str, count: int) -> Iterator[Case]:
    cache = StepCache(run.folder.parent / CACHE, Reporter())
    loaded = reload_data(run, open_data_of(run, "concepts", cache, edition_of(run)), run.name)
    examples = loaded.fit_data.training.tune if split == "tune" else loaded.dataset.valid.examples()
    of = {cui: [one for one in examples if cui in one.concepts] for cui in MODALITIES}
    rng = random.Random(0)
    for _ in range(count):
        mosaic, places = Image.new("RGB", (2 * TILE, 2 * TILE)), {}
        for tile, cui in enumerate(rng.sample(MODALITIES, 4)):
            top, left = (TILE * at for at in divmod(tile, 2))
            mosaic.paste(rng.choice(of[cui]).open().resize((TILE, TILE)), (left, top))
            places[cui] = np.zeros(mosaic.size, dtype=np.bool_)
            places[cui][top : top + TILE, left : left + TILE] = True
        yield mosaic, places


def phantoms(count: int) -> Iterator[Case]:
    """A finding is where the phantom differs from the same one drawn without it."""
    for case in [one for one in draw_cases("valid") if one.findings][:count]:
        picture, places = draw_phantom(case), {}
        for finding in case.findings:
            others = tuple(one for one in case.findings if one != finding)
            without = draw_phantom(replace(case, findings=others))
            differs = abs(np.asarray(picture, dtype=int) - np.asarray(without)) > 20
            places[CUIS[finding]] = binary_dilation(differs, iterations=TOLERANCE)
        yield picture, places


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", choices=["mosaics", "phantoms"])
    parser.add_argument("run")
    parser.add_argument("--split", choices=["tune", "valid"], default="valid")
    parser.add_argument("--count", type=int, default=100)
    arguments = parser.parse_args()
    run, count = clefkit.open_run(arguments.run), arguments.count
    is_real = arguments.images == "mosaics"
    cases = list(mosaics(run, arguments.split, count) if is_real else phantoms(count))
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.png") for number in range(len(cases))]
        for file, (picture, _) in zip(files, cases, strict=True):
            picture.save(file)
        page, wanted = Path(folder, "page.html"), MODALITIES if is_real else ()
        images = clefkit.explain(run, files, out=page, concepts=wanted, neighbours=0).images
    hits, chance, passed = defaultdict(list), [], []
    for image, (_, places) in zip(images, cases, strict=True):
        maps = {one.cui: one.heat_map for one in image.concepts}
        for cui, place in places.items():
            # A finding that is not predicted, or whose map marks nothing, counts as a miss.
            found = maps.get(cui)
            test = found and found.faithfulness
            hits[cui].append(bool(test and place.flat[resized(found.values, image.size).argmax()]))
            passed.append(bool(test and test.better_than_chance))
            chance.append(place.mean())
    every = [hit for some in hits.values() for hit in some]
    print(f"{len(every)} maps: {fmean(every):.1%} peak in place; chance is {fmean(chance):.1%}")
    print(f"{fmean(passed):.1%} pass the faithfulness test")
    print(", ".join(f"{cui} {fmean(some):.0%}" for cui, some in sorted(hits.items())))


if __name__ == "__main__":
    main()
