"""Time and peak memory of `clefkit compare` on three made-up concept files of 20,000 images.

python benchmarks/comparison.py
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

IMAGES, CONCEPTS, PER_IMAGE = 20_000, 2_000, 4
ERROR_RATES = {"gold": 0, "a": 0.5, "b": 0.49, "c": 0.45}


def main() -> None:
    rng = np.random.default_rng(0)
    gold = rng.integers(CONCEPTS, size=(IMAGES, PER_IMAGE))
    with tempfile.TemporaryDirectory() as folder:
        for name, rate in ERROR_RATES.items():
            wrong = rng.random(gold.shape) < rate
            labels = np.where(wrong, rng.integers(CONCEPTS, size=gold.shape), gold)
            cells = (";".join(f"C{cui:07}" for cui in np.unique(row)) for row in labels)
            rows = "".join(f"image_{at},{cell}\n" for at, cell in enumerate(cells))
            Path(folder, f"{name}.csv").write_text(f"ID,CUIs\n{rows}")
        arguments = "-m clefkit compare a.csv b.csv c.csv --gold gold.csv --metric f1"
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments.split()], cwd=folder, check=True)
        seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"{seconds:.1f} s, {peak / 2 ** (20 if sys.platform == 'darwin' else 10):.0f} MB at most")


if __name__ == "__main__":
    main()
