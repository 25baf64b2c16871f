"""The built-in sample: synthetic phantoms that are drawn from a seed, in ROCOv2's layout."""

import random
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from clefkit.api import Concepts, Context, SubmissionFormat, TemporaryFolder
from clefkit.data.config import CONFIG_FILE
from clefkit.data.tables.writer import write_csv, write_table
from clefkit.store.files import empty_folder, explaining_failed_writes
from clefkit.store.migrations import CONFIG_FORMAT
from clefkit.store.runs import PathLike
from clefkit.store.steps import StepCache

if TYPE_CHECKING:
    from PIL.Image import Image

_REVISION = 4
"""Raise it whenever the sample's images, labels or settings change."""

_README = """\
# Synthetic sample

These images are geometric phantoms drawn by clefkit. They show no patient, and their concepts and
captions were made by the same code. The CUIs are real. Scores on them say nothing about real data.
"""
_CONFIG = f"""\
# Settings for the synthetic sample, small so that a build is quick.
format = {CONFIG_FORMAT.number}
data = "."

[settings.cnn]
weights = "optional"
image_size = 48
pooling = "max"
hidden = "none"
dropout = 0
epochs = 10

[settings.contrastive]
text_weights = "none"

[settings.knn]
weights = "optional"
backbone = "resnet18"
image_size = 64

[settings.retrieval]
weights = "optional"
backbone = "resnet18"
image_size = 64

[settings.cnn-rnn]
weights = "optional"
backbone = "resnet18"
image_size = 64
epochs = 8
batch_size = 16

[settings.encoder-decoder]
weights = "optional"
image_size = 64
short_side = "none"
freeze = true
rotate = 0
pool_to = 1
epochs = 2
min_epochs = 0
batch_size = 16
warmup_steps = 0
lr = 3e-4
max_tokens = 32

[settings.denoiser]
epochs = 2

[settings.synthesizer]
epochs = 2

[settings.fuser]
epochs = 2
"""

ID_PREFIX = "synthetic_"
SIZES = {"train": 480, "valid": 120, "test": 80}

CUIS = {
    "Plain x-ray": "C1306645",
    "X-Ray Computed Tomography": "C0040405",
    "Magnetic Resonance Imaging": "C0024485",
    "Ultrasonography": "C0041618",
    "Chest": "C0817096",
    "Abdomen": "C0000726",
    "Brain": "C0006104",
    "Kidney": "C0022646",
    "Pleural effusion disorder": "C0032227",
    "Nodule": "C0028259",
    "Neoplasms": "C0027651",
    "Ascites": "C0003962",
    "Mass lesion of brain": "C0742078",
    "Edema": "C0013604",
    "Kidney Calculi": "C0022650",
    "Fluid behavior": "C0444611",
}

_SIZE = 128


def write_sample(folder: PathLike) -> Path:
    """Write the synthetic sample into a new or empty folder, and return that folder."""
    target = empty_folder(folder)
    with explaining_failed_writes(target):
        target.mkdir(parents=True, exist_ok=True)
        with TemporaryFolder(target) as staging:
            _write_images(staging)
            _write_tables(staging)
            for entry in list(staging.iterdir()):
                shutil.move(entry, target)
    return target


def cached_sample(cache: StepCache) -> Path:
    def work(folder: Path, step: Context) -> None:
        write_sample(folder)

    return cache.run("sample", {"revision": _REVISION}, work).folder


def _write_tables(folder: Path) -> None:
    form = SubmissionFormat()
    for split in ("train", "valid"):
        cases = draw_cases(split)
        concepts = {case.id: case.concepts for case in cases}
        manual = {case.id: case.manual_concepts for case in cases}
        captions = {case.id: case.caption for case in cases}
        write_table(folder / f"{split}_concepts.csv", "concepts", concepts, form)
        write_table(folder / f"{split}_concepts_manual.csv", "concepts", manual, form)
        write_table(folder / f"{split}_captions.csv", "captions", captions, form)
    names = [(cui, name) for name, cui in CUIS.items()]
    write_csv(folder / "cui_mapping.csv", ("CUI", "Canonical name"), names)
    (folder / "README.md").write_text(_README, encoding="utf-8")
    (folder / CONFIG_FILE).write_text(_CONFIG, encoding="utf-8")


def _write_images(folder: Path) -> None:
    for split in SIZES:
        (folder / split).mkdir()
        for case in draw_cases(split):
            path = folder / split / f"{case.id}.jpg"
            draw_phantom(case).save(path, quality=90, comment="Synthetic phantom by clefkit")


@dataclass(frozen=True)
class Scene:
    modality: str
    region: str
    openings: tuple[str, ...]
    findings: dict[str, tuple[str, ...]]
    """For each finding's concept name, the phrases that a caption may use."""


SCENES = (
    Scene(
        "Plain x-ray",
        "Chest",
        ("Chest X-ray", "Frontal chest radiograph", "Plain film of the chest"),
        {
            "Pleural effusion disorder": ("a {side} pleural effusion", "fluid at the {side} base"),
            "Nodule": ("a {size} cm nodule in the {side} lung", "a round {side} lung nodule"),
        },
    ),
    Scene(
        "X-Ray Computed Tomography",
        "Abdomen",
        ("Axial CT of the abdomen", "Abdominal CT scan", "Contrast-enhanced abdominal CT"),
        {
            "Neoplasms": ("a {size} cm hypodense liver tumour", "a dark tumour in the liver"),
            "Ascites": ("ascites", "free fluid around the abdominal organs"),
        },
    ),
    Scene(
        "Magnetic Resonance Imaging",
        "Brain",
        ("Axial brain MRI", "T2-weighted MRI of the brain", "MR image of the head"),
        {
            "Mass lesion of brain": ("a {size} cm {side} frontal mass", "a bright {side} mass"),
            "Edema": ("occipital edema", "a band of edema in both occipital lobes"),
        },
    ),
    Scene(
        "Ultrasonography",
        "Kidney",
        ("Renal ultrasound", "Ultrasound of the kidney", "Longitudinal renal sonogram"),
        {
            "Kidney Calculi": ("a {size} cm stone with a shadow", "an echogenic calculus"),
            "Fluid behavior": ("an anechoic fluid collection", "fluid above the kidney"),
        },
    ),
)
_VERBS = ("showing", "demonstrating", "reveals", "shows")
_NORMAL = ("no abnormality", "normal appearances", "no focal lesion")
_FINDING_RATE = 0.4


@dataclass(frozen=True, kw_only=True)
class Case:
    """What one image shows: a scene, its findings and a caption."""

    id: str
    scene: Scene
    findings: tuple[str, ...]
    side: str
    size: float
    caption: str

    @property
    def concepts(self) -> Concepts:
        names = (self.scene.modality, self.scene.region, *self.findings)
        return tuple(CUIS[name] for name in names)

    @property
    def manual_concepts(self) -> Concepts:
        """Modality and region, the kinds of concept that the challenge's manual tables hold."""
        return self.concepts[:2]


def draw_cases(split: str) -> list[Case]:
    return [_draw_case(f"{ID_PREFIX}{split}_{number + 1:06}") for number in range(SIZES[split])]


def _draw_case(image_id: str) -> Case:
    rng = random.Random(image_id)
    scene = rng.choice(SCENES)
    findings = tuple(name for name in scene.findings if rng.random() < _FINDING_RATE)
    side, size = rng.choice(("left", "right")), rng.choice((2.5, 3.0, 3.5))
    phrases = [rng.choice(scene.findings[name]) for name in findings] or [rng.choice(_NORMAL)]
    seen = " and ".join(phrases).format(side=side, size=size)
    caption = f"{rng.choice(scene.openings)} {rng.choice(_VERBS)} {seen}."
    return Case(id=image_id, scene=scene, findings=findings, side=side, size=size, caption=caption)


class _Canvas:
    """A picture whose coordinates run from 0 to 1. The patient's right is on the left."""

    def __init__(self, case: Case, rng: random.Random) -> None:
        from PIL import Image, ImageDraw

        self.image = Image.new("L", (_SIZE, _SIZE))
        self.pen = ImageDraw.Draw(self.image)
        self.side = 1 if case.side == "left" else -1
        self.lesion_radius = case.size * 0.032
        self._shift = (rng.uniform(-0.03, 0.03), rng.uniform(-0.03, 0.03))
        self._scale = rng.uniform(0.92, 1.05)

    def box(self, x: float, y: float, half_width: float, half_height: float) -> list[float]:
        corners = ((x - half_width, y - half_height), (x + half_width, y + half_height))
        return [
            (0.5 + (value - 0.5) * self._scale + shift) * _SIZE
            for corner in corners
            for value, shift in zip(corner, self._shift, strict=True)
        ]

    def oval(self, x: float, y: float, half_width: float, half_height: float, grey: int) -> None:
        self.pen.ellipse(self.box(x, y, half_width, half_height), fill=grey)

    def lesion(self, x: float, y: float, grey: int) -> None:
        self.oval(x, y, self.lesion_radius, self.lesion_radius, grey)


def _chest(canvas: _Canvas, findings: tuple[str, ...]) -> None:
    canvas.pen.rounded_rectangle(canvas.box(0.5, 0.55, 0.45, 0.5), radius=24, fill=160)
    for x in (0.29, 0.71):
        canvas.oval(x, 0.5, 0.16, 0.36, 35)
        for y in (0.3, 0.42, 0.54, 0.66):
            canvas.pen.arc(canvas.box(x, y + 0.05, 0.16, 0.06), 200, 340, fill=85, width=2)
    canvas.oval(0.54, 0.66, 0.11, 0.13, 185)
    if "Pleural effusion disorder" in findings:
        canvas.pen.rectangle(canvas.box(0.5 + 0.22 * canvas.side, 0.75, 0.17, 0.14), fill=235)
    if "Nodule" in findings:
        canvas.lesion(0.5 + 0.21 * canvas.side, 0.36, 250)


def _abdomen(canvas: _Canvas, findings: tuple[str, ...]) -> None:
    canvas.oval(0.5, 0.5, 0.47, 0.38, 125)
    if "Ascites" in findings:
        canvas.oval(0.5, 0.5, 0.43, 0.34, 30)
        canvas.oval(0.5, 0.52, 0.3, 0.22, 125)
    canvas.oval(0.36, 0.45, 0.19, 0.18, 185)
    canvas.oval(0.68, 0.55, 0.07, 0.09, 165)
    canvas.oval(0.5, 0.72, 0.07, 0.07, 250)
    if "Neoplasms" in findings:
        canvas.lesion(0.36, 0.44, 25)


def _brain(canvas: _Canvas, findings: tuple[str, ...]) -> None:
    canvas.oval(0.5, 0.5, 0.38, 0.46, 215)
    canvas.oval(0.5, 0.5, 0.35, 0.43, 15)
    canvas.oval(0.5, 0.5, 0.33, 0.41, 95)
    for x in (0.45, 0.55):
        canvas.oval(x, 0.5, 0.03, 0.11, 170)
    if "Edema" in findings:
        canvas.oval(0.5, 0.75, 0.23, 0.11, 195)
    if "Mass lesion of brain" in findings:
        canvas.lesion(0.5 + 0.15 * canvas.side, 0.29, 255)


def _kidney(canvas: _Canvas, findings: tuple[str, ...]) -> None:
    canvas.pen.pieslice(canvas.box(0.5, 0.02, 0.92, 0.92), 52, 128, fill=125)
    canvas.oval(0.5, 0.62, 0.27, 0.14, 70)
    canvas.oval(0.5, 0.62, 0.15, 0.05, 150)
    if "Fluid behavior" in findings:
        canvas.oval(0.5, 0.34, 0.15, 0.11, 0)
    if "Kidney Calculi" in findings:
        x = 0.5 + 0.1 * canvas.side
        canvas.pen.rectangle(canvas.box(x, 0.8, canvas.lesion_radius, 0.18), fill=10)
        canvas.lesion(x, 0.62, 255)


_PAINTERS = {"Chest": _chest, "Abdomen": _abdomen, "Brain": _brain, "Kidney": _kidney}


def draw_phantom(case: Case) -> "Image":
    import numpy as np  # Scoring reads `ID_PREFIX`, and loads neither NumPy nor Pillow.
    from PIL import Image, ImageFilter

    rng = random.Random(f"pixels of {case.id}")
    canvas = _Canvas(case, rng)
    _PAINTERS[case.scene.region](canvas, case.findings)
    image = canvas.image.rotate(rng.uniform(-6, 6)).filter(ImageFilter.GaussianBlur(1))
    grain = 0.22 if case.scene.modality == "Ultrasonography" else 0.04
    noise = np.random.default_rng(rng.getrandbits(32)).normal(1, grain, (_SIZE, _SIZE))
    pixels = np.asarray(image) * noise * rng.uniform(0.9, 1.1)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
