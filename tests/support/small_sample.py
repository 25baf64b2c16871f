"""A few images of the built-in sample, for tests that build many runs."""

import shutil

from support import write


def small_sample(sample, folder):
    for split, size in {"train": 50, "valid": 16}.items():
        (folder / split).mkdir()
        for task in ("concepts", "concepts_manual", "captions"):
            lines = (sample / f"{split}_{task}.csv").read_text().splitlines(keepends=True)
            write(folder / f"{split}_{task}.csv", "".join(lines[: size + 1]))
        for line in lines[1 : size + 1]:
            shutil.copy(sample / split / f"{line.partition(',')[0]}.jpg", folder / split)
    return folder
