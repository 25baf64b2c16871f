"""Times consensus by ROUGE-1 on pools of 100 real captions. Usage: consensus.py CAPTIONS.csv"""

import csv
import random
import sys
import tempfile
import time
from pathlib import Path

from clefkit.api import Context, ImageFile, Predictions, Reporter, TrainingData
from clefkit.loader import registry
from clefkit.store.steps import StepCache

IMAGES, POOL, FULL_SIZE = 500, 100, 19_000


def main(table: Path, cache: Path) -> None:
    with table.open(encoding="utf-8", newline="") as file:
        captions = [row[1] for row in csv.reader(file)][1:]
    rng = random.Random(0)
    pools = [rng.sample(captions, POOL) for _ in range(IMAGES)]
    images = [ImageFile(id=str(number), path=Path(), digest="") for number in range(IMAGES)]
    members = [Predictions(images=images, labels=[one[0] for one in pools], candidates=pools)]

    def work(folder: Path, context: Context) -> None:
        for splices in (0, 2):
            plugin = registry.create(
                "ensembler", f"consensus:utility=rouge1,tune_for=none,splices={splices}"
            )
            plugin.fit(TrainingData(train=[], tune=[]), members, folder, context)
            started = time.process_time()
            list(plugin.combine(members, folder, context))
            seconds = (time.process_time() - started) / IMAGES
            print(
                f"splices={splices}: {seconds * 1000:.1f} ms of CPU for an image, "
                f"so {seconds * FULL_SIZE:.0f} s for {FULL_SIZE:,}"
            )

    StepCache(cache, Reporter()).run("benchmark", {}, work)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
