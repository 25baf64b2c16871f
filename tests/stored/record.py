"""Stores runs of today's formats for `test_stored.py`. Usage: python record.py NEW_FOLDER

Run it when a format's number rises. Never change a folder that was recorded earlier.
"""

import json
import shutil
import sys
from pathlib import Path

from PIL import Image

import clefkit
from clefkit import Recipe
from clefkit.store.keys import file_digest

RECIPES = {
    "mean": {"taggers": ["frequent", "frequent:min_count=5"], "ensemble": "mean"},
    "nested": {
        "taggers": ["@mean", "frequent:decide=per-label"],
        "ensemble": "union",
        "settings": {"split.final": True},
    },
    "captions": {"captioners": ["constant"], "post": ["dedupe"], "split": {"scheme": "merged"}},
}


def write_data(folder):
    """Twenty flat grey images, which no version of Pillow decodes differently."""
    greys = iter(range(0, 250, 10))
    for split, count in (("train", 14), ("valid", 3), ("test", 3)):
        (folder / split).mkdir(parents=True)
        concepts, captions = ["ID,CUIs"], ["ID,Caption"]
        for number in range(count):
            Image.new("L", (8, 8), next(greys)).save(folder / split / f"{split}_{number}.png")
            concepts.append(f"{split}_{number},C0000001;C000001{number % 2};C000002{number % 5}")
            captions.append(f"{split}_{number},A grey square. It is shade {number % 3}.")
        for name, lines in (("concepts", concepts), ("captions", captions)):
            if split != "test":
                (folder / f"{split}_{name}.csv").write_text("\n".join(lines) + "\n")
    return folder


def build_portable(name, recipe, folder):
    """Build a run on `folder/data`, and leave in it no path that leads to `folder`."""
    run = clefkit.build_run(Recipe(data=folder / "data", **recipe), name=name, runs=folder / "runs")
    return make_portable(run, folder)


def make_portable(run, folder):
    data = folder / "data"
    for file in (run.folder / "recipe.toml", run.folder / "manifest.json"):
        # The data's path counts from the run's folder, and an option's from the working folder.
        text = file.read_text().replace(str(data), "../../data")
        file.write_text(text.replace(f"{folder}/", ""))
    manifest = json.loads((run.folder / "manifest.json").read_text())
    manifest["files"]["recipe.toml"] = file_digest(run.folder / "recipe.toml")
    (run.folder / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
    return run


def keep_fitted(runs, also=()):
    """Empty the cache of all but its fitted models and the steps in `also`, named as KIND/KEY."""
    cache, whole = runs / ".cache", runs / ".whole"
    cache.rename(whole)
    fitted = [f"fit/{step.name}" for step in (whole / "fit").iterdir() if step.is_dir()]
    for step in {*fitted, *also}:
        shutil.copytree(whole / step, cache / step)
    shutil.rmtree(whole)
    for lock in runs.rglob("*.lock"):
        lock.unlink()


def record(folder):
    data, runs = write_data(folder / "data"), folder / "runs"
    for name, recipe in RECIPES.items():
        build_portable(name, recipe, folder)
    clefkit.record_submission("mean", runs=runs, submission_id="17", scores={"f1": 0.5})
    keep_fitted(runs)
    shutil.rmtree(data)


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
