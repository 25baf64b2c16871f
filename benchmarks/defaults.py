"""Scores each default beside its alternatives. Usage: defaults.py DATA_FOLDER WORK_FOLDER

The data folder is laid out like ROCOv2. A fifth of its training set stands in for valid, so that no
default is chosen on the real one. Models learn from the rest, or from 400 images of it.
Repeat the command to resume.
"""

import random
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from subsets import write_subset

import clefkit
from clefkit.output import SilentReporter

SEEDS, SMALL = range(3), 400
DINO = "backbone=facebook/dinov2-small,freeze=true"
PAPERS_RULE = "threshold_range=0.1,0.7,min_concepts=0"


def tagger(name: str, options: str = "", **recipe: Any) -> dict[str, Any]:
    options = ",".join(filter(None, ["" if name == "knn" else DINO, options]))
    return {"taggers": [f"{name}:{options}" if options else name], **recipe}


def consensus(options: str) -> dict[str, Any]:
    return {"captioners": ["retrieval"], "members": 1, "ensemble": options}


FOLDS: dict[str, Any] = {"ensemble": "mean", "split": {"folds": 5}}
SYSTEMS = {
    "cnn": tagger("cnn"),
    "  decide=threshold": tagger("cnn", "decide=threshold"),
    f"  {PAPERS_RULE}": tagger("cnn", PAPERS_RULE),
    "  decide=per-label": tagger("cnn", "decide=per-label"),
    "  decide=top-k": tagger("cnn", "decide=top-k"),
    "  stop_on=f1": tagger("cnn", "stop_on=f1"),
    "  pooling=mean": tagger("cnn", "pooling=mean"),
    "  loss=asymmetric": tagger("cnn", "loss=asymmetric"),
    "  loss=focal": tagger("cnn", "loss=focal"),
    "three seeds, mean": tagger("cnn", ensemble="mean"),
    "  union": tagger("cnn", ensemble="union"),
    "  majority": tagger("cnn", ensemble="majority"),
    "five folds, mean": tagger("cnn", **FOLDS),
    "  folds, stop_on=f1": tagger("cnn", "stop_on=f1", **FOLDS),
    "contrastive": tagger("contrastive"),
    "  mixed=false,learn_k=true": tagger("contrastive", "mixed=false,learn_k=true"),
    "knn": tagger("knn"),
    "  similarity_power=1": tagger("knn", "similarity_power=1"),
    "  similarity_power=8": tagger("knn", "similarity_power=8"),
    "  vote=rank": tagger("knn", "vote=rank"),
    "constant": {"captioners": ["constant"]},
    "retrieval": {"captioners": ["retrieval"]},
    "  neighbours=1": {"captioners": ["retrieval:neighbours=1"]},
    "consensus over retrieval": consensus("consensus"),
    "  utility=rouge1": consensus("consensus:utility=rouge1"),
}


def mean_scores(system: dict[str, Any], data: Path, runs: Path) -> list[float]:
    """Return F1, or ROUGE-1 and `concept_f1`. Each seed has its own tune split and weights."""
    metrics = ["f1"] if "taggers" in system else ["rouge1", "concept_f1"]
    scores = []
    for seed in SEEDS:
        run = clefkit.build_run(
            clefkit.Recipe(data=data, **system),
            runs=runs,
            overrides={"split.seed": seed, "seed": 10 * seed},
            reporter=SilentReporter(),
        )
        scores.append(clefkit.score(run.folder, metrics=metrics, reporter=SilentReporter()).scores)
    return [fmean(score[metric] for score in scores) for metric in metrics]


def main(data: Path, work: Path) -> None:
    runs = work / "runs"
    split = clefkit.split_data(data, settings={"split.tune": 0.2}, runs=runs)
    folders = [
        write_subset(data, work / str(len(train)), {"train": set(train), "valid": set(split.tune)})
        for train in (random.Random(0).sample(split.train, SMALL), split.train)
    ]
    print(f"Scored on {len(split.tune)} images; trained on {SMALL} | {len(split.train)}.")
    for title, system in SYSTEMS.items():
        cells = [mean_scores(system, folder, runs) for folder in folders]
        shown = (", ".join(f"{score:.3f}" for score in cell) for cell in cells)
        print(f"{title:<44}{' | '.join(shown)}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
