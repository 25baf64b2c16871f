"""Writes the sample as a data folder with ROCOv2's layout."""

import shutil
import tempfile
from pathlib import Path

from clefkit.api import Context, SubmissionFormat
from clefkit.data.config import CONFIG_FILE, CONFIG_FORMAT
from clefkit.data.sample.cases import CUIS, SIZES, draw_cases
from clefkit.data.tables.writer import write_csv, write_table
from clefkit.store.files import empty_folder, explaining_full_disk
from clefkit.store.runs import PathLike
from clefkit.store.steps import StepCache

_REVISION = 4
"""Raise it whenever the sample's images, labels or settings change."""

_README = """\
# Synthetic sample

These images are geometric phantoms drawn by clefkit. They show no patient, and their concepts and
captions were made by the same code. The CUIs are real. Scores on them say nothing about real data.
"""
_CONFIG = f"""\
# Settings for the synthetic sample, small so that a build is quick.
format = {CONFIG_FORMAT}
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


def write_sample(folder: PathLike) -> Path:
    """Write the synthetic sample into a new or empty folder, and return that folder."""
    target = empty_folder(folder)
    with explaining_full_disk(target):
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target, prefix=".drawing-") as staging:
            _write_images(Path(staging))
            _write_tables(Path(staging))
            for entry in list(Path(staging).iterdir()):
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
    from clefkit.data.sample.phantoms import draw_phantom  # Scoring never needs Pillow.

    for split in SIZES:
        (folder / split).mkdir()
        for case in draw_cases(split):
            path = folder / split / f"{case.id}.jpg"
            draw_phantom(case).save(path, quality=90, comment="Synthetic phantom by clefkit")
