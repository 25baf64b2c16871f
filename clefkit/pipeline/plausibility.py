"""Warns of results that are too good, too poor or too alike to be what the user meant."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Any

from clefkit.api import Ensembler, Grammar
from clefkit.api.records import Label
from clefkit.api.systems import Member
from clefkit.data.ids import first_few
from clefkit.pipeline.job import Job
from clefkit.pipeline.stages.external_members import FileMember, RunMember
from clefkit.pipeline.stages.stage import Stage
from clefkit.scoring.measure import Scores
from clefkit.scoring.style import is_repetition, words
from clefkit.tasks import TASKS

# Fewer images than this can agree, or differ, by chance.
_MIN_IMAGES = 10
# Honest members score up to 0.08 higher on tune than on valid, as they choose thresholds there.
_MAX_TUNE_GAP = 0.1
_STANDARD_ERRORS = 3
_NEARLY_ALL = 0.98
_MAX_EXTRA_ILL_FORMED = 0.05
# As a share of the distinct gold captions. A GRU has 0.8, and under 0.3 once it games ROUGE-1.
_FEWEST_DISTINCT = 0.3
_REWARD_ADVICE = (
    "If the model was trained on a reward, hold it nearer to its start, with a larger KL term or "
    "share of cross-entropy."
)


@dataclass(frozen=True, kw_only=True)
class SplitResults:
    """A run's predictions (`rows`) and scores on one split, under each stage's label."""

    split: str
    gold: Mapping[str, Label]
    rows: Mapping[str, Mapping[str, Label]]
    scores: Mapping[str, Scores]

    def values(self, label: str, metric: str) -> list[float]:
        return [one for one in self.scores[label].per_image.get(metric, ()) if one is not None]


def plausibility_warnings(
    job: Job, grammar: Grammar, tune: SplitResults, valid: SplitResults, metric: str
) -> Iterator[str]:
    """Yield a warning for each suspicious result. None changes a prediction."""
    outcomes = [one for one in (tune, valid) if one.rows]
    if not outcomes:
        return
    stages, baseline = job.predictor.chain.stages, job.predictor.baseline
    members = [one for one in stages if isinstance(one.plugin, Member | RunMember | FileMember)]
    trained_on = {
        _normalised(job.dataset.train.labels.get(one.id, "")) for one in job.fit_data.training.train
    }
    for member in members:
        # One sign of a leak is enough.
        leaks = [_better_on_tune(member.label, tune, valid, metric)]
        leaks += [_copies_gold(member, outcome, trained_on) for outcome in outcomes]
        yield from list(filter(None, leaks))[:1]
        if baseline and isinstance(member.plugin, Member):
            yield from _ignores_images(member, baseline, outcomes)
    for stage in stages:
        if isinstance(stage.plugin, Ensembler) and len(members) > 1:
            yield from _equals_a_member(stage.label, [one.label for one in members], outcomes)
    if baseline:
        yield from _under_baseline(job.predictor.last, baseline.label, outcomes[-1], metric)
    yield from _repetitions(job.predictor.last, outcomes[-1])
    if TASKS[job.task].label_is_text:
        # An ensemble's captions can hide a member whose own have decayed.
        trained = [one.label for one in members if isinstance(one.plugin, Member)]
        # Real captions are ill-formed too, and the more often the smaller the training set is.
        in_gold = sum(grammar.fault(str(one)) is not None for one in outcomes[-1].gold.values())
        for label in dict.fromkeys([*trained, job.predictor.last]):
            yield from _ill_formed(label, outcomes[-1], grammar, in_gold)
            yield from _nearly_all_alike(label, outcomes[-1])


def _better_on_tune(label: str, tune: SplitResults, valid: SplitResults, metric: str) -> str | None:
    samples = [outcome.values(label, metric) for outcome in (tune, valid)]
    if min(map(len, samples)) < _MIN_IMAGES:
        return None
    on_tune, on_valid = map(fmean, samples)
    error = math.sqrt(sum(variance(values) / len(values) for values in samples))
    if on_tune - on_valid <= _MAX_TUNE_GAP + _STANDARD_ERRORS * error:
        return None
    return (
        f"{label} is implausibly good on tune: its {metric} is {on_tune:.4f} there, and "
        f"{on_valid:.4f} on valid. {_leak_advice(tune)}"
    )


def _copies_gold(member: Stage[Any], outcome: SplitResults, trained_on: set[object]) -> str | None:
    """Looks at one split alone, so it also finds a member that has seen both tune and valid."""
    rows = outcome.rows[member.label]
    gold = {key: _normalised(label) for key, label in outcome.gold.items() if label}
    exact = {key for key, label in gold.items() if _normalised(rows[key]) == label}
    # On easy data an honest model can be perfect, but with labels that it met in training.
    new = {key for key, label in gold.items() if label not in trained_on}
    predicts_unseen = len(new) >= _MIN_IMAGES and 2 * len(exact & new) > len(new)
    # A perfect file is far more likely the gold table than a model's work.
    copied = isinstance(member.plugin, FileMember) and len(exact) >= max(
        _NEARLY_ALL * len(gold), _MIN_IMAGES
    )
    if not (predicts_unseen or copied):
        return None
    return (
        f"{member.label} is implausibly good on {outcome.split}: it gives exactly the gold label "
        f"for {len(exact):,} of the {len(gold):,} images. {_leak_advice(outcome)}"
    )


def _leak_advice(outcome: SplitResults) -> str:
    if outcome.split == "tune":
        return (
            "Tune is cut from the training set. If the member has seen those labels, choices made "
            "on tune trust it too much: give it predictions for images that it was not trained "
            "on, or leave it out."
        )
    return "If it has seen those labels, the run's scores are too high: leave it out."


def _ignores_images(
    member: Stage[Any], baseline: Stage[Any], outcomes: Sequence[SplitResults]
) -> Iterator[str]:
    labels = _labels(member.label, outcomes)
    by_design = member.plugin.name == baseline.plugin.name
    if len(labels) >= _MIN_IMAGES and len(set(labels)) == 1 and not by_design:
        yield (
            f"{member.label} predicts the same for all {len(labels):,} images that were scored. "
            "If it is meant to learn from them, check its options, such as the learning rate."
        )


def _equals_a_member(
    ensembler: str, members: Sequence[str], outcomes: Sequence[SplitResults]
) -> Iterator[str]:
    merged = _labels(ensembler, outcomes)
    same = [member for member in members if _labels(member, outcomes) == merged]
    # Correct members always agree, so only shared mistakes are suspicious.
    mistakes = sum(
        _normalised(row) != _normalised(outcome.gold[key])
        for outcome in outcomes
        for key, row in outcome.rows[ensembler].items()
    )
    if same and mistakes >= _MIN_IMAGES:
        yield (
            f"{ensembler} predicts the same as {first_few(same)} for all {len(merged):,} images "
            "that were scored, so the ensemble adds nothing. Try other members or another rule."
        )


def _under_baseline(label: str, baseline: str, outcome: SplitResults, metric: str) -> Iterator[str]:
    # Rounded as printed, so that the warning never calls two equal numbers different.
    own, floor = (round(outcome.scores[one].scores.get(metric, 0), 4) for one in (label, baseline))
    if own < floor:
        yield (
            f"The run is under the baseline: its {metric} on {outcome.split} is {own:.4f}, and "
            f"{baseline} has {floor:.4f}. Check its members and their options, such as the "
            "learning rate."
        )


def _repetitions(label: str, outcome: SplitResults) -> Iterator[str]:
    rows = outcome.rows[label]
    if ids := [key for key, row in rows.items() if isinstance(row, str) and is_repetition(row)]:
        yield (
            f"{len(ids):,} of the {len(rows):,} captions for {outcome.split} repeat one token or "
            f"phrase over and over: {first_few(ids)}. Check the captioner's training and its "
            "decoding options."
        )


def _ill_formed(label: str, outcome: SplitResults, grammar: Grammar, in_gold: int) -> Iterator[str]:
    rows = outcome.rows[label]
    faults = [(row, fault) for row in map(str, rows.values()) if (fault := grammar.fault(row))]
    if len(faults) - in_gold >= max(_MIN_IMAGES, _MAX_EXTRA_ILL_FORMED * len(rows)):
        yield (
            f"{label}: {len(faults):,} of the {len(rows):,} captions for {outcome.split} are "
            f"ill-formed, and only {in_gold:,} of the gold ones. In '{faults[0][0]}', "
            f"{faults[0][1]}. A limit on tokens may cut them short. {_REWARD_ADVICE}"
        )


def _nearly_all_alike(label: str, outcome: SplitResults) -> Iterator[str]:
    distinct = len(set(_labels(label, [outcome])))
    in_gold = len(set(map(_normalised, outcome.gold.values())))
    # One caption for all images is the baseline's design, and has its own warning in other members.
    if 1 < distinct < _FEWEST_DISTINCT * in_gold:
        yield (
            f"{label}: the captions for {outcome.split} are nearly all alike. Its "
            f"{len(outcome.gold):,} images get only {distinct:,} different ones. {_REWARD_ADVICE}"
        )


def _labels(label: str, outcomes: Sequence[SplitResults]) -> list[object]:
    return [_normalised(row) for outcome in outcomes for row in outcome.rows[label].values()]


def _normalised(label: Label) -> object:
    """Ignore the order of concepts, and a caption's case and punctuation."""
    return tuple(words(label)) if isinstance(label, str) else frozenset(label)
