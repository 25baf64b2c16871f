"""Time and peak memory of `clefkit report` at the challenge's size, against a quarter of it.

python benchmarks/report.py FOLDER_OF_IMAGES [WORK_FOLDER]

Valid repeats the given images, so that decoding costs what it does on real ones. Train has five
times as many, tiny and made up, with 768 made-up features each. WORK_FOLDER keeps the builds.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import psutil
from PIL import Image

from clefkit.data.tables.writer import write_csv

IMAGES, CONCEPTS, WORDS, FEATURES = 19_000, 2_000, 20_000, 768
RUNS = {
    "concepts": "--tagger cnn:embeddings=features.npz,hidden=none,epochs=1,batch_size=512",
    "captions": "--captioner retrieval:embeddings=features.npz,neighbours=1",
}


def long_tail(rng, kinds, shape):
    weights = 1 / np.arange(2, kinds + 2)
    return rng.choice(kinds, shape, p=weights / weights.sum())


def generate(data: Path, real: list[Path], images: int) -> None:
    rng = np.random.default_rng(0)
    directions = rng.standard_normal((CONCEPTS, FEATURES), np.float32)
    words = ["".join(rng.choice(list(ascii_lowercase), 7)) for _ in range(WORDS)]
    ids, features = [], []
    for split, count in {"train": 5 * images, "valid": images}.items():
        (data / split).mkdir(parents=True)
        ids += (own := [f"{split}_{number:06}" for number in range(count)])
        for key, source in zip(own, cycle(real)):
            file = data / split / f"{key}.jpg"
            if split == "valid":
                shutil.copyfile(source, file)
            else:
                Image.fromarray(rng.integers(256, size=(32, 32), dtype=np.uint8)).save(file)
        concepts = long_tail(rng, CONCEPTS, (count, 4))
        features.append(5 * rng.standard_normal((count, FEATURES), np.float32))
        for column in concepts.T:
            features[-1] += directions[column]
        cuis = (";".join(f"C{cui:07}" for cui in np.unique(row)) for row in concepts)
        texts = (" ".join(words[at] for at in row) for row in long_tail(rng, WORDS, (count, 21)))
        write_csv(data / f"{split}_concepts.csv", ["ID", "CUIs"], zip(own, cuis, strict=True))
        write_csv(data / f"{split}_captions.csv", ["ID", "Caption"], zip(own, texts, strict=True))
    np.savez(data.parent / "features.npz", ids=ids, embeddings=np.concatenate(features))


def clefkit(work: Path, arguments: str) -> tuple[float, float]:
    """Return a command's seconds, and the peak memory of all its processes together, in GB."""
    start = time.perf_counter()
    with (work / "log.txt").open("w") as log:
        command = [sys.executable, "-m", "clefkit", *arguments.split()]
        process = subprocess.Popen(command, cwd=work, stdout=log, stderr=log)
        peak, main = 0, psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.Error):
                processes = [main, *main.children(recursive=True)]
                peak = max(peak, sum(one.memory_info().rss for one in processes))
            time.sleep(0.1)
    if process.returncode:
        raise SystemExit((work / "log.txt").read_text())
    return time.perf_counter() - start, peak / 1e9


def main(real: Path, root: Path) -> None:
    seconds = {}
    for images in (IMAGES // 4, IMAGES):
        work = root / str(images)
        if not (work / "features.npz").exists():
            generate(work / "data", sorted(real.glob("*.jpg")), images)
        for task, system in RUNS.items():
            if not (work / "runs" / task).exists():
                clefkit(work, f"run build --data data --name {task} --no-trial {system}")
            seconds[task, images], peak = clefkit(work, f"report {task} --out {task}.html")
            page = (work / f"{task}.html").read_text()
            assert 'id="doubtful-training-labels"' in page, "The report lacks its costliest part."
            print(
                f"{task}, {images:,} images: {seconds[task, images]:.0f} s, {peak:.2f} GB, "
                f"a page of {len(page) / 1e6:.0f} MB"
            )
    for task in RUNS:
        ratio = seconds[task, IMAGES] / seconds[task, IMAGES // 4]
        print(f"{task}: {ratio:.1f} times as long for 4 times the images")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path([*sys.argv[2:], folder][0]).resolve())
