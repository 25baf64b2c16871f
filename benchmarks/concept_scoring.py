"""Times `clefkit score`, as a whole process, against a per-image scikit-learn loop.

Usage: python benchmarks/concept_scoring.py [ROWS]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean, median

from sklearn.metrics import f1_score

MANUAL = ["C0040405", "C0024485", "C0041618", "C1306645", "C0817096", "C0000726", "C0030797"]
OTHERS = [f"C{number:07}" for number in range(2_000_000, 2_002_600)]
REPEATS = 7

Labels = dict[str, list[str]]


def draw_labels(rows: int, seed: int) -> Labels:
    rng = random.Random(seed)
    return {
        f"ImageCLEFmedical_Caption_2026_valid_{row}": rng.sample(MANUAL, rng.randint(1, 2))
        + rng.sample(OTHERS[: rng.choice((20, 2600))], rng.randint(0, 4))
        for row in range(rows)
    }


def only_manual(labels: Labels) -> Labels:
    return {key: [cui for cui in cuis if cui in MANUAL] for key, cuis in labels.items()}


def plain_f1(run: Labels, gold: Labels) -> float:
    values = []
    for key, truth in gold.items():
        either = sorted({*truth, *run[key]})
        values.append(f1_score([c in truth for c in either], [c in run[key] for c in either]))
    return fmean(values)


def time_clefkit(tables: dict[str, Labels]) -> tuple[float, dict[str, float]]:
    command = [sys.executable, "-m", "clefkit", "score", "run.csv", "--gold", "gold.csv", "--json"]
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for name, labels in tables.items():
            lines = [f"{key},{';'.join(cuis)}\n" for key, cuis in labels.items()]
            Path(folder, f"{name}.csv").write_text("".join(["ID,CUIs\n", *lines]))
        # pip compiles a package as it installs it, so time clefkit with its bytecode cached too.
        variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        run = partial(subprocess.run, cwd=folder, env=variables, capture_output=True, check=True)
        run(command)
        for _ in range(REPEATS):
            started = time.perf_counter()
            output = run(command).stdout
            seconds.append(time.perf_counter() - started)
    return median(seconds), json.loads(output)["scores"]


def draw_tables(rows: int) -> dict[str, Labels]:
    gold = draw_labels(rows, seed=0)
    return {"run": draw_labels(rows, seed=1), "gold": gold, "gold_manual": only_manual(gold)}


def main(rows: int) -> None:
    tables = draw_tables(rows)
    ours, scores = time_clefkit(tables)
    started = time.perf_counter()
    expected = {
        "f1": plain_f1(tables["run"], tables["gold"]),
        "f1_manual": plain_f1(only_manual(tables["run"]), tables["gold_manual"]),
    }
    theirs = time.perf_counter() - started
    print(f"{rows:,} rows: scikit-learn loop {theirs:.1f} s; clefkit score {ours:.2f} s")
    print(f"ratio {theirs / ours:.0f}")
    print(f"largest difference {max(abs(scores[key] - expected[key]) for key in expected):.1e}")
    for factor in (10, 20):
        larger, _ = time_clefkit(draw_tables(rows * factor))
        print(f"{factor} times the rows take {larger / ours:.1f} times as long")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000)
