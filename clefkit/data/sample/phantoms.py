"""Draws the sample's images. Coordinates run from 0 to 1; the patient's right is on the left."""

import random

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from clefkit.data.sample.cases import Case

_SIZE = 128


class _Canvas:
    def __init__(self, case: Case, rng: random.Random) -> None:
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


def draw_phantom(case: Case) -> Image.Image:
    rng = random.Random(f"pixels of {case.id}")
    canvas = _Canvas(case, rng)
    _PAINTERS[case.scene.region](canvas, case.findings)
    image = canvas.image.rotate(rng.uniform(-6, 6)).filter(ImageFilter.GaussianBlur(1))
    grain = 0.22 if case.scene.modality == "Ultrasonography" else 0.04
    noise = np.random.default_rng(rng.getrandbits(32)).normal(1, grain, (_SIZE, _SIZE))
    pixels = np.asarray(image) * noise * rng.uniform(0.9, 1.1)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
