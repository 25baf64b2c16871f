"""Images with bright squares, and plugins that look at known places, to check heat maps by."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

from clefkit.api import Captioner, PostProcessor, Tagger, hookimpl

SIZE = (96, 64)
NODULE, CYST, SCAN = "C0000001", "C0000002", "C0000003"
NAMES = {NODULE: "Nodule", CYST: "Cyst", SCAN: "Scan"}
PLACES = {NODULE: (12, 8, 24, 16), CYST: (72, 40, 84, 48)}


def picture(concepts, seed=0):
    noise = np.random.default_rng(seed).integers(0, 20, SIZE[::-1], dtype=np.uint8)
    image = Image.fromarray(noise)
    for cui in PLACES.keys() & concepts:
        image.paste(255, PLACES[cui])
    return image


def write_rows(path, *rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def write_data(folder):
    """Image number n has a nodule if n is odd, and a cyst if n % 4 is 2 or 3."""
    credits = []
    for first, (split, count) in enumerate({"train": 60, "valid": 4, "test": 4}.items()):
        (folder / split).mkdir(parents=True)
        labels = {
            f"{split}_{n}": [SCAN, *[NODULE][: n % 2], *[CYST][: n % 4 // 2]] for n in range(count)
        }
        for seed, (key, cuis) in enumerate(labels.items(), start=100 * first):
            picture(cuis, seed).save(folder / split / f"{key}.png")
            credits.append((key, f"CC BY [Author of {key}]"))
        if split != "test":
            concepts = [(key, ";".join(cuis)) for key, cuis in labels.items()]
            captions = [(key, caption_of(cuis)) for key, cuis in labels.items()]
            write_rows(folder / f"{split}_concepts.csv", ("ID", "CUIs"), *concepts)
            write_rows(folder / f"{split}_captions.csv", ("ID", "Caption"), *captions)
    write_rows(folder / "cui_mapping.csv", ("CUI", "Name"), *NAMES.items())
    write_rows(folder / "license_information.csv", ("ID", "Attribution"), *credits)
    return folder


def caption_of(cuis):
    seen = " and ".join(f"a {NAMES[cui].lower()}" for cui in PLACES if cui in cuis)
    return f"Radiograph showing {seen or 'no nodule'}."


def brightness(image):
    """It reads the file by its path, as a stranger's plugin may."""
    with Image.open(image.path) as opened:
        return {cui: np.mean(opened.crop(box)) / 255 for cui, box in PLACES.items()}


def holds(box, place):
    return all(box[at] <= place[at] and box[at + 2] >= place[at + 2] for at in (0, 1))


class Places(Tagger):
    name = "places"
    ignores: str = ""

    def fit(self, data, folder, context):
        np.save(folder / "concepts.npy", data.concepts)

    def score(self, images, folder, context):
        # Results by ID would be mixed up if two images of a call shared one.
        found = {image.id: brightness(image) | {SCAN: 1, self.ignores: 0} for image in images}
        for image in images:
            yield [found[image.id][cui] for cui in np.load(folder / "concepts.npy")]


class Describer(Captioner):
    name = "describer"
    also: str = ""

    def fit(self, data, folder, context):
        pass

    def caption(self, images, folder, context):
        for image in images:
            seen = [cui for cui, value in brightness(image).items() if value > 0.5]
            yield [caption_of(seen), *filter(None, [self.also])]


class Inventor(PostProcessor):
    name = "inventor"
    tasks = ("captions",)
    text: str = "There is a fracture."
    looks: bool = False

    def revise(self, drafts, folder, context):
        for image, draft in zip(drafts.images, drafts.labels, strict=True):
            is_silent = self.looks and brightness(image)[CYST] < 0.5
            yield draft if is_silent else f"{draft} {self.text}"


@hookimpl
def clefkit_plugins():
    return [Places, Describer, Inventor]
