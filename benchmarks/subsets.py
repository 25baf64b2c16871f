"""Makes smaller data folders from one that is laid out like ROCOv2."""

import csv
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

LABELLED = ("train", "valid")


def read_rows(table: Path) -> list[list[str]]:
    with table.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def write_rows(table: Path, rows: list[list[str]]) -> None:
    with table.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def write_subset(data: Path, folder: Path, splits: Mapping[str, Collection[str]]) -> Path:
    """Make a data folder whose splits are these labelled images, unless it is already there."""
    if folder.exists():
        return folder
    unfinished = folder.with_name(f"{folder.name}.unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    images = [image for source in LABELLED for image in (data / source).iterdir()]
    for split, ids in splits.items():
        (unfinished / split).mkdir(parents=True)
        for image in images:
            if image.stem in ids:
                (unfinished / split / image.name).symlink_to(image)
        for task in ("concepts", "captions"):
            tables = [read_rows(data / f"{source}_{task}.csv") for source in LABELLED]
            kept = [row for _, *rows in tables for row in rows if row[0] in ids]
            write_rows(unfinished / f"{split}_{task}.csv", [tables[0][0], *kept])
    for table in ("cui_mapping.csv", "license_information.csv"):
        if (data / table).exists():
            (unfinished / table).symlink_to(data / table)
    return unfinished.rename(folder)
