"""Times the decision rules and the score ensemblers at the challenge's size.

Each case runs in a process of its own, on memory-mapped scores as in a build. Its peak memory
counts the mapped pages too. The plain reference implementations run on the first 200 images, and
their times are scaled up.

Usage: python benchmarks/decisions.py [IMAGES]
"""

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np

from clefkit.api import ConceptScores, DecisionRule, Example, Predictions, TrainingData
from clefkit.api.cutoffs import calibrated
from clefkit_plugins.ensemblers.mean import Mean
from clefkit_plugins.ensemblers.selection import Select

CONCEPTS = tuple(f"C{number:07}" for number in range(2600))
MEMBERS = 10
PLAIN_IMAGES = 200


def draw_scores(folder: Path, images: int) -> None:
    """Draw about five Zipf-distributed concepts per image, and members of increasing noise."""
    rng = np.random.default_rng(0)
    shape = (images, len(CONCEPTS))
    prior = np.log(0.08 / np.arange(1, len(CONCEPTS) + 1) ** 1.1).astype(np.float32)
    logits = prior + 2.5 * rng.standard_normal(shape, dtype=np.float32)
    truth = rng.random(shape, dtype=np.float32) < 1 / (1 + np.exp(-logits))
    gold = [[CONCEPTS[column] for column in np.flatnonzero(row)] for row in truth]
    (folder / "gold.json").write_text(json.dumps(gold))
    for member, noise in enumerate(np.linspace(0.5, 1.5, MEMBERS).tolist()):
        noisy = logits + noise * rng.standard_normal(shape, dtype=np.float32)
        np.save(folder / f"{member}.npy", 1 / (1 + np.exp(-noisy)))


def load(folder: Path, member: int, rows: int | None = None) -> ConceptScores:
    values = np.asarray(np.load(folder / f"{member}.npy", mmap_mode="r"))
    return ConceptScores(concepts=CONCEPTS, values=values[:rows])


def load_gold(folder: Path) -> list[tuple[str, ...]]:
    return [tuple(label) for label in json.loads((folder / "gold.json").read_text())]


def f1(label: set[str], gold: tuple[str, ...]) -> float:
    return 2 * len(label & set(gold)) / (len(label) + len(gold)) if label or gold else 1.0


def measure(folder: Path, case: str) -> tuple[float, float, float]:
    """Return the seconds to fit, tune and assign; the peak memory in GB; and the F1 reached."""
    gold = load_gold(folder)
    examples = [Example(id="", path=folder, digest="", concepts=label) for label in gold]
    data = TrainingData(train=[], tune=examples, concepts=CONCEPTS)
    members = [
        Predictions(images=examples, labels=[()] * len(gold), scores=load(folder, member))
        for member in range(MEMBERS)
    ]
    started = time.perf_counter()
    if case in ("mean", "select"):
        rule = Mean() if case == "mean" else Select()
        rule.fit(data, members, folder, MagicMock())
        scores = rule.merge(members, folder, MagicMock())
    else:
        rule, scores = DecisionRule(decide=case), load(folder, 0)
    labels = list(rule.assign(scores, rule.tune(scores, gold)))
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gigabytes = peak / 1e9 * (1 if sys.platform == "darwin" else 1024)
    return seconds, gigabytes, np.mean(list(map(f1, map(set, labels), gold)))


def plain_threshold(scores: ConceptScores, gold: list, tuned: dict) -> list[set[str]]:
    """Build every image's set at every threshold."""

    def sets(threshold: float) -> list[set[str]]:
        return [{CONCEPTS[c] for c in np.flatnonzero(row > threshold)} for row in scores.values]

    grid = np.arange(10, 71, dtype=np.float32) / 100
    return sets(max(grid, key=lambda threshold: sum(map(f1, sets(threshold), gold))))


def plain_expected_f1(scores: ConceptScores, gold: list, tuned: dict) -> list[set[str]]:
    """Sum over the numbers of gold concepts inside and outside each top k, by convolution."""
    calibration, labels = tuned["calibration"], []
    mean = calibration["unlisted"]
    poisson = np.exp(-mean) * np.cumprod([1, *(mean / np.arange(1, 20))])
    for row in scores.values:
        columns = np.argsort(-row, kind="stable")[:100]
        probs = calibrated(row[columns], calibration["curve"])
        outside = [poisson]
        for p in probs[::-1]:
            outside.insert(0, np.convolve(outside[0], [1 - p, p]))
        inside, expected = np.ones(1), [outside[0][0] * calibration["may_be_empty"]]
        for k, p in enumerate(probs, start=1):
            inside = np.convolve(inside, [1 - p, p])
            hits, misses = np.arange(k + 1)[:, None], np.arange(len(outside[k]))
            expected.append(inside @ (2 * hits / (k + hits + misses)) @ outside[k])
        labels.append({CONCEPTS[column] for column in columns[: np.argmax(expected)]})
    return labels


def compare(folder: Path, case: str, seconds: float) -> str:
    plain = {"threshold": plain_threshold, "expected-f1": plain_expected_f1}[case]
    all_gold = load_gold(folder)
    scores, gold = load(folder, 0, PLAIN_IMAGES), all_gold[:PLAIN_IMAGES]
    rule = DecisionRule(decide=case)
    tuned = dict(rule.tune(scores, gold))
    started = time.perf_counter()
    reference = plain(scores, gold, tuned)
    scaled = (time.perf_counter() - started) * len(all_gold) / len(gold)
    same = sum(set(a) == b for a, b in zip(rule.assign(scores, tuned), reference, strict=True))
    return f"plain {scaled:.1f} s, ratio {scaled / seconds:.0f}, same sets for {same}/{len(gold)}"


def main(images: int) -> None:
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        folder = Path(name)
        pool.submit(draw_scores, folder, images).result()
        per_image = np.mean([len(label) for label in load_gold(folder)])
        print(f"{images:,} images, {len(CONCEPTS):,} concepts, {per_image:.1f} an image")
        for case in ("threshold", "per-label", "top-k", "expected-f1", "mean", "select"):
            seconds, peak, reached = pool.submit(measure, folder, case).result()
            versus = compare(folder, case, seconds) if case in ("threshold", "expected-f1") else ""
            print(f"{case:12}{seconds:6.1f} s {peak:5.2f} GB  F1 {reached:.4f}  {versus}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 19_000)
