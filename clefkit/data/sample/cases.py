"""What each image of the sample shows: a scene, its findings, their CUIs and a caption."""

import random
from dataclasses import dataclass

from clefkit.api import Concepts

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
