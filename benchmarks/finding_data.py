"""How long it takes to find the files of a 2026 folder with both tracks, and how that grows.

Usage: python benchmarks/finding_data.py [--images 130000]

The image files are empty, as finding them opens none. The tables have the real ones' size.
"""

import argparse
import csv
import random
import shutil
import tempfile
import time
from pathlib import Path

from clefkit.api import Reporter
from clefkit.data.discovery.sources import other_track_note, require_training_files, sources_of
from clefkit.scoring.editions import open_data, with_edition
from clefkit.store.steps import StepCache

SHARES = {"train": 0.74, "valid": 0.145, "test": 0.115}
WORDS = ["axial", "CT", "of", "the", "chest,", "showing", "a", "mass", "(arrow)", "left", "lobe"]


def write_table(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def write_folder(root, images):
    rng = random.Random(0)

    def concepts():
        return ";".join(f"C{number:07}" for number in rng.sample(range(2600), 3))

    for suffix, digits in (("", 1), ("_synth", 6)):
        ids = {
            split: [
                f"ImageCLEFmedical_Caption_2026{suffix}_{split}_{number:0{digits}}"
                for number in range(round(share * images))
            ]
            for split, share in SHARES.items()
        }
        dev = ids["train"] + ids["valid"]
        for name, some in (("dev_concept", dev), ("dev_caption", dev), ("test", ids["test"])):
            folder = root / f"{name}{suffix}/images"
            folder.mkdir(parents=True)
            for image_id in some:
                (folder / f"{image_id}.jpg").touch()
        tables = {
            f"dev_concept{suffix}/concepts.csv": ("CUIs", concepts),
            f"dev_concept{suffix}/attribution.csv": ("Attribution", lambda: "CC BY [A et al.]"),
            f"dev_caption{suffix}/captions.csv": (
                "Caption",
                lambda: " ".join(rng.choices(WORDS, k=21)),
            ),
        }
        for name, (heading, make) in tables.items():
            write_table(root / name, ("ID", heading), ((one, make()) for one in dev))


def seconds_to_find(root, task, track):
    """Do what a build does before it opens an image, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        folder = open_data(root, task, StepCache(Path(cache), Reporter()), track=track)
        folder, _ = with_edition(folder, None)
        require_training_files(folder)
        found = sum(one.count for one in sources_of(folder) if one.content == "images")
        other_track_note(folder)
        return time.perf_counter() - started, found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=130_000, help="In each track.")
    full = parser.parse_args().images
    times = {}
    for images in (full // 10, full):
        with tempfile.TemporaryDirectory() as work:
            unpacked, zipped = Path(work, "unpacked"), Path(work, "zipped")
            write_folder(unpacked, images)
            for folder in unpacked.iterdir():
                shutil.make_archive(zipped / folder.name, "zip", unpacked, folder.name)
            for root in (unpacked, zipped):
                for task, track in (("concepts", None), ("captions", None), ("captions", "both")):
                    case = f"{root.name}, {task}, --track {track or 'not given'}"
                    times.setdefault(case, []).append(seconds_to_find(root, task, track))
    for case, ((few_seconds, few), (seconds, found)) in times.items():
        print(
            f"{case}: {found:,} images in {seconds:.1f} s, which is {seconds / few_seconds:.1f} "
            f"times as long as {few:,}"
        )


if __name__ == "__main__":
    main()
