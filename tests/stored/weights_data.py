"""The data of the runs in `weights-*` and `release-*`."""

import hashlib

import numpy as np
from PIL import Image

SIDE = 32
"""No stored model scales an image of this size, as libraries round differently when they do."""

MODALITIES = {"C0040405": "CT", "C1306645": "X-ray"}
FINDINGS = {"C0000011": "mass", "C0000012": "cyst", "C0000013": "fluid"}
SIDES = {"C0000021": "left", "C0000022": "right"}
NAMES = MODALITIES | FINDINGS | SIDES


def write_data(folder):
    """Write the same pixels and labels every time: they are in the stored models' keys."""
    for split, count in (("train", 48), ("valid", 4), ("test", 12)):
        (folder / split).mkdir(parents=True)
        concepts, captions = ["ID,CUIs"], ["ID,Caption"]
        for number in range(count):
            name, case = f"{split}_{number}", (number % 2, number % 3, number // 6 % 2)
            _draw(name, *case).save(folder / split / f"{name}.png")
            groups = (MODALITIES, FINDINGS, SIDES)
            cuis = [list(group)[at] for group, at in zip(groups, case, strict=True)]
            concepts.append(f"{name},{';'.join(cuis)}")
            captions.append(f"{name},{{}} shows {{}} on the {{}}.".format(*map(NAMES.get, cuis)))
        for task, lines in (("concepts", concepts), ("captions", captions)):
            if split != "test":
                (folder / f"{split}_{task}.csv").write_text("\n".join(lines) + "\n")
    names = ["CUI,Canonical name", *map(",".join, NAMES.items())]
    (folder / "cui_mapping.csv").write_text("\n".join(names) + "\n")
    return folder


def _draw(name, modality, finding, side):
    """Noise, stripes that tell the modality, and a patch whose colour tells the finding."""
    noise = hashlib.shake_128(name.encode()).digest(SIDE * SIDE * 3)
    pixels = np.frombuffer(noise, np.uint8).reshape(SIDE, SIDE, 3) // 8
    stripes = np.indices((SIDE, SIDE))[modality] % 4 < 2
    pixels[stripes] += 40 + 50 * modality
    pixels[4 : 16 + 12 * side, 4 + 12 * side : 16 + 12 * side, finding] += 130
    return Image.fromarray(pixels)
