"""How many training images with a swapped modality `report --suspects` puts among its first 200.

python benchmarks/suspects.py DATA_FOLDER [TAGGER [RUNS_FOLDER]]

The folder has `train_concepts.csv`. Each of five trials gives 100 images of one modality another.
"""

import csv
import random
import sys
import tempfile
from pathlib import Path

import clefkit
from clefkit.analysis.reporting.modalities import MODALITY_OF
from clefkit.data.tables.writer import write_csv

SWAPPED, FIRST, TRIALS = 100, 200, 5
TAGGER = "knn:backbone=google/siglip2-base-patch16-224"


def rows_of(file: Path) -> list[list[str]]:
    with file.open(newline="", encoding="utf-8") as opened:
        return list(csv.reader(opened))[1:]


def swap_modalities(source: Path, target: Path, seed: int) -> set[str]:
    rng = random.Random(seed)
    labels = {key: set(cuis.split(";")) for key, cuis in rows_of(source)}
    named = {key: cuis & MODALITY_OF.keys() for key, cuis in labels.items()}
    in_use = set().union(*named.values())
    swapped = rng.sample([key for key, own in named.items() if len(own) == 1], SWAPPED)
    for key in swapped:
        labels[key] ^= {*named[key], rng.choice(sorted(in_use - named[key]))}
    write_csv(target, ["ID", "CUIs"], [(key, ";".join(sorted(labels[key]))) for key in labels])
    return set(swapped)


def main(work: Path, data: str, tagger: str = TAGGER, runs: str | None = None) -> None:
    table, found = "train_concepts.csv", []
    (copy := work / "data").mkdir()
    for entry in Path(data).resolve().iterdir():
        if entry.name != table:
            (copy / entry.name).symlink_to(entry)
    for seed in range(TRIALS):
        swapped = swap_modalities(Path(data, table), copy / table, seed)
        recipe = clefkit.Recipe(data=copy, taggers=[tagger])
        run = clefkit.build_run(recipe, name="swapped", runs=runs or work / "runs", force=True)
        clefkit.report([run.folder], out=work / "report.html", suspects=work / "suspects.csv")
        found.append(sum(row[0] in swapped for row in rows_of(work / "suspects.csv")[:FIRST]))
    print(f"Of {SWAPPED} swapped, among the first {FIRST} suspects: {found}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), *sys.argv[1:])
