"""The concept metrics: F1, precision and recall between each image's predicted and gold sets."""

from collections.abc import Iterable

from clefkit.api import Concepts, Evaluation, LeaderboardColumn, Metric, Reporter, f1_from_sets

_MANUAL_CONCEPTS = {
    "C0002978": "angiogram",
    "C0040405": "CT",
    "C0024485": "MRI",
    "C0032743": "PET",
    "C0041618": "ultrasound",
    "C1306645": "X-ray",
    "C1140618": "upper limb",
    "C0037949": "spine",
    "C0030797": "pelvis",
    "C0023216": "lower limb",
    "C0037303": "cranium",
    "C0817096": "chest",
    "C0006141": "breast",
    "C0000726": "abdomen",
}
_OCT = "C0920367"


class F1(Metric):
    """F1 of the predicted concepts against the gold ones. Two empty sets score 1.

    An image's value is 2 x shared concepts / (predicted + gold). It matches values from the
    organisers' evaluators of 2024 and 2026 to 1e-12.
    """

    name = "f1"
    leaderboard_column = LeaderboardColumn("F1")
    task = "concepts"

    skip_empty_gold: bool = False
    """Leave out the images that have no gold concept, as the organisers did in 2021."""

    def measure(self, evaluation: Evaluation[Concepts], reporter: Reporter) -> list[float | None]:
        predicted, gold = map(set, evaluation.predicted), map(set, evaluation.gold)
        return _per_image(predicted, gold, self.skip_empty_gold)


class ManualF1(Metric):
    """F1 on the manually curated modalities and regions, over the images that have any.

    It counts 14 concepts, or 15 with OCT, against the table of manual labels. It matches values
    from the organisers' evaluators of 2024 and 2026 to 1e-12.
    """

    name = "f1_manual"
    leaderboard_column = LeaderboardColumn("F1 manual", aliases=("F1 secondary",))
    task = "concepts"
    manual_gold = True

    oct: bool = True
    """Count optical coherence tomography, as the organisers do from 2025."""

    def measure(self, evaluation: Evaluation[Concepts], reporter: Reporter) -> list[float | None]:
        keep = {*_MANUAL_CONCEPTS, *([_OCT] if self.oct else [])}.intersection
        predicted, gold = map(keep, evaluation.predicted), map(keep, evaluation.gold)
        return _per_image(predicted, gold, skip_empty_gold=True)


class Precision(Metric):
    """The share of the predicted concepts that are right. Two empty sets score 1.

    If only one set is empty, the image scores 0. The organisers name this metric for 2027 without
    defining it.
    """

    name = "precision"
    leaderboard_column = LeaderboardColumn("Precision")
    task = "concepts"

    def measure(self, evaluation: Evaluation[Concepts], reporter: Reporter) -> Iterable[float]:
        return map(_share_found, evaluation.predicted, evaluation.gold)


class Recall(Metric):
    """The share of the gold concepts that are predicted. Two empty sets score 1.

    If only one set is empty, the image scores 0. The organisers name this metric for 2027 without
    defining it.
    """

    name = "recall"
    leaderboard_column = LeaderboardColumn("Recall")
    task = "concepts"

    def measure(self, evaluation: Evaluation[Concepts], reporter: Reporter) -> Iterable[float]:
        return map(_share_found, evaluation.gold, evaluation.predicted)


def _share_found(concepts: Concepts, among: Concepts) -> float:
    """Return the share of `concepts` that are in `among`.

    An empty set scores as in F1, so that F1 stays the harmonic mean of precision and recall.
    """
    if not concepts:
        return float(not among)
    return len(set(concepts).intersection(among)) / len(set(concepts))


def _per_image(
    predicted: Iterable[set[str]], gold: Iterable[set[str]], skip_empty_gold: bool
) -> list[float | None]:
    return [
        None if skip_empty_gold and not true else f1_from_sets(found, true)
        for found, true in zip(predicted, gold, strict=True)
    ]
