"""For the tests of what is reused from the cache."""

import json
from pathlib import Path

from huggingface_hub import constants

from support import write


def fit_ids(run):
    return [stage.fit_id for stage in run.manifest.stages]


def as_the_first_release(**facts):
    """Take from the runs folder all that release 0.1.0 did not record."""
    for file in Path("runs/.cache").glob("*/*/step.json"):
        stored = json.loads(file.read_text())
        first = ("id", "seconds", "facts", "warnings", "uses")
        stored |= {"format": 1, "step": {key: stored["step"][key] for key in first}}
        if file.parents[1].name == "fit":
            stored["step"]["facts"] |= facts
        file.write_text(json.dumps(stored))
    for file in Path("runs").glob("*/manifest.json"):
        stored = json.loads(file.read_text()) | {"format": 1}
        for stage in stored["stages"]:
            stage["facts"] |= facts
            for key in ("models", "random_weights", "versions", "device", "precision"):
                stage.pop(key, None)
        file.write_text(json.dumps(stored))


def use_hub_cache(tmp_path, monkeypatch):
    """Return a function that leaves a revision in the hub's cache, and gives its folder."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def downloaded(repository, commit):
        home = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        write(home / "refs" / "main", commit)
        (home / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
        return home / "snapshots" / commit

    return downloaded
