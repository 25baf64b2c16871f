"""Judges results that are too good, too poor or too alike to be what the user meant.

A member that has seen the gold labels is refused. What may have an honest cause gets a warning.
A leak goes unnoticed if it is small, is on fewer than ten images, or helps tune and valid alike
without copying their labels.
"""

import math
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Any

from clefkit.api import Ensembler, Grammar
from clefkit.api.records import Label
from clefkit.api.systems import Member
from clefkit.data.ids import first_few
from clefkit.errors import ClefkitError
from clefkit.pipeline.advice import Advice
from clefkit.pipeline.job import Job
from clefkit.pipeline.stages.chain import Chain
from clefkit.pipeline.stages.external_members import TUNE_ADVICE, StageOfFiles
from clefkit.pipeline.stages.stage import Stage
from clefkit.pipeline.stored_run import runs_within
from clefkit.scoring.findings import describe
from clefkit.scoring.measure import Scores
from clefkit.scoring.style import is_repetition, words
from clefkit.store.manifest import StageScores
from clefkit.tasks import TASKS

# Fewer images than this can agree, or differ, by chance.
_MIN_IMAGES = 10
# Honest members score up to 0.08 higher on tune than on valid, as they choose thresholds there.
_MAX_TUNE_GAP = 0.1
_STANDARD_ERRORS = 3
_NEARLY_ALL = 0.98
# A GRU that is trained only on cross-entropy has up to 0.07 more than the gold captions.
_MAX_EXTRA_ILL_FORMED = 0.1
_MAX_EXTRA_FINDINGS = 0.1
# As a share of the distinct gold captions. A GRU has 0.8, and under 0.3 once it games ROUGE-1.
_FEWEST_DISTINCT = 0.3


@dataclass(frozen=True, kw_only=True)
class SplitResults:
    """A run's predictions (`rows`) and scores on one split, under each stage's label."""

    split: str
    gold: Mapping[str, Label]
    rows: Mapping[str, Mapping[str, Label]]
    scores: Mapping[str, Scores]

    def values(self, label: str, metric: str) -> list[float]:
        return [
            value for value in self.scores[label].per_image.get(metric, ()) if value is not None
        ]


def refuse_gold_files(job: Job) -> None:
    """Raise, before any training, if a member's file gives the gold labels of tune or valid."""
    splits = {"tune": job.fit_data.training.tune, "valid": job.dataset.valid.examples()}
    for stage in _outside_files(job.predictor.chain):
        for split, examples in splits.items():
            stated = stage.stated_labels(examples)
            labels = job.dataset.valid.labels if split == "valid" else job.dataset.train.labels
            gold = {key: labels[key] for key in stated if labels[key]}
            if _nearly_all(exact := _exact(stated, gold), gold):
                raise _leak(stage.label, split, _gives_gold(exact, gold))


def plausibility_warnings(
    job: Job, grammar: Grammar, tune: SplitResults, valid: SplitResults, metric: str
) -> Iterator[str]:
    """Yield a warning for each suspicious result. Raise for a member that has seen the labels."""
    outcomes = [outcome for outcome in (tune, valid) if outcome.rows]
    if not outcomes:
        return
    stages, baseline = job.predictor.chain.stages, job.predictor.baseline
    members = job.predictor.chain.members
    on_run = Advice.of(job.predictor.chain.stages)
    yield from _judge_leaks(job, members, tune, valid, metric)
    for member in members:
        if baseline and isinstance(member.plugin, Member):
            yield from _ignores_images(member, baseline, outcomes)
    for stage in stages:
        if isinstance(stage.plugin, Ensembler) and len(members) > 1:
            yield from _equals_a_member(stage.label, [member.label for member in members], outcomes)
    if baseline:
        yield from _under_baseline(job.predictor.last, baseline.label, outcomes[-1], metric, on_run)
    yield from _repetitions(job.predictor.last, outcomes[-1], on_run)
    if TASKS[job.task].label_is_text:
        # An ensemble's captions can hide a member whose own have decayed.
        trained = [member for member in members if isinstance(member.plugin, Member)]
        advice = {member.label: Advice.of([member]) for member in trained}
        # Real captions have slips too, and those in another language may break English rules.
        in_gold = sum(grammar.fault(str(gold)) is not None for gold in outcomes[-1].gold.values())
        real = {_normalised(example.caption) for example in job.fit_data.training.train}
        for label, on_it in (advice | {job.predictor.last: on_run}).items():
            yield from _ill_formed(label, outcomes[-1], grammar, in_gold, on_it)
            yield from _nearly_all_alike(label, outcomes[-1], real, on_it)


def overnaming_warnings(run: StageScores) -> Iterator[str]:
    """Warn if the run's captions name a finding for far more images than the references do."""
    if found := [finding for finding in run.overnamed if finding.excess > _MAX_EXTRA_FINDINGS]:
        yield (
            f"{run.label} names findings far more often than the references of valid do, so many "
            f"are probably invented: {describe(found)}. Read its captions before you rely on them."
        )


def _judge_leaks(
    job: Job, members: Sequence[Stage[Any]], tune: SplitResults, valid: SplitResults, metric: str
) -> Iterator[str]:
    """Refuse each member whose scores are too good, or warn where the data may be the cause."""
    labels = job.dataset.train.labels
    known = {_normalised(labels.get(example.id, "")) for example in job.fit_data.training.train}
    gaps = {member.label: _tune_gap(member.label, tune, valid, metric) for member in members}
    files = [member.label for member in members if any(_outside_files(Chain([member])))]
    # Where valid is harder than train, every member has a gap, and a file may have as much. With no
    # other member, nothing tells that from a leak.
    usual = max([0, *(gap for label, (gap, _) in gaps.items() if label not in files)])
    for label, (gap, margin) in gaps.items():
        for outcome in (split for split in (tune, valid) if split.rows and label in files):
            exact = _exact(outcome.rows[label], outcome.gold)
            # On easy data an honest model can be perfect, but with labels that it met in training.
            new = {key for key, gold in outcome.gold.items() if _normalised(gold) not in known}
            if len(new) >= _MIN_IMAGES and 2 * len(exact & new) > len(new):
                raise _leak(label, outcome.split, _gives_gold(exact, outcome.gold))
        if gap <= margin:
            continue
        on_tune, on_valid = (fmean(split.values(label, metric)) for split in (tune, valid))
        sign = f"its {metric} is {on_tune:.4f} there, and {on_valid:.4f} on valid"
        knows_tune = _nearly_all(_exact(tune.rows[label], tune.gold), tune.gold)
        if knows_tune or (label in files and len(members) > 1 and gap > margin + usual):
            raise _leak(label, "tune", sign, is_file=label in files)
        yield (
            f"{label} is implausibly good on tune: {sign}. Either valid is unlike train, or the "
            "member has learned from tune, so do not choose it by its score there."
        )


def _tune_gap(
    label: str, tune: SplitResults, valid: SplitResults, metric: str
) -> tuple[float, float]:
    """Return how much better a member is on tune than on valid, and the most that is plausible."""
    samples = [outcome.values(label, metric) for outcome in (tune, valid)]
    if min(map(len, samples)) < _MIN_IMAGES:
        return 0, _MAX_TUNE_GAP
    error = math.sqrt(sum(variance(values) / len(values) for values in samples))
    return fmean(samples[0]) - fmean(samples[1]), _MAX_TUNE_GAP + _STANDARD_ERRORS * error


def _outside_files(chain: Chain) -> Iterator[StageOfFiles[Any]]:
    """Yield the members, also within runs, that are files of which clefkit knows no origin."""
    for own in (chain, *(run.chain for run in runs_within(chain))):
        yield from (
            member
            for member in own.members
            if isinstance(member, StageOfFiles) and member.is_outside
        )


def _exact(rows: Mapping[str, Label], gold: Mapping[str, Label]) -> set[str]:
    return {key for key, label in gold.items() if _normalised(rows[key]) == _normalised(label)}


def _nearly_all(exact: Sized, gold: Sized) -> bool:
    return len(exact) >= max(_NEARLY_ALL * len(gold), _MIN_IMAGES)


def _gives_gold(exact: Sized, gold: Sized) -> str:
    return f"it gives exactly the gold label for {len(exact):,} of the {len(gold):,} images"


def _leak(label: str, split: str, sign: str, is_file: bool = True) -> ClefkitError:
    remedy = "Leave it out, or give it a model's predictions for images that it has not seen."
    if not is_file:
        remedy = "Its plugin must learn its weights from `data.train` alone."
    elif split == "tune":
        remedy = f"{TUNE_ADVICE} Or delete its rows for the training set, and use a fixed rule."
    return ClefkitError(f"{label} has seen the labels of {split}: {sign}. {remedy}")


def _ignores_images(
    member: Stage[Any], baseline: Stage[Any], outcomes: Sequence[SplitResults]
) -> Iterator[str]:
    labels = _labels(member.label, outcomes)
    by_design = member.plugin.name == baseline.plugin.name
    if len(labels) >= _MIN_IMAGES and len(set(labels)) == 1 and not by_design:
        yield (
            f"{member.label} predicts the same for all {len(labels):,} images that were scored. "
            f"If it is meant to learn from them, check its {Advice.of([member]).options}."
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


def _under_baseline(
    label: str, baseline: str, outcome: SplitResults, metric: str, advice: Advice
) -> Iterator[str]:
    # Rounded as printed, so that the warning never calls two equal numbers different.
    own, floor = (
        round(outcome.scores[name].scores.get(metric, 0), 4) for name in (label, baseline)
    )
    if own < floor:
        yield (
            f"The run is under the baseline: its {metric} on {outcome.split} is {own:.4f}, and "
            f"{baseline} has {floor:.4f}. Check its members and their {advice.options}."
        )


def _repetitions(label: str, outcome: SplitResults, advice: Advice) -> Iterator[str]:
    rows = outcome.rows[label]
    if ids := [key for key, row in rows.items() if isinstance(row, str) and is_repetition(row)]:
        yield (
            f"{len(ids):,} of the {len(rows):,} captions for {outcome.split} repeat one token or "
            f"phrase over and over: {first_few(ids)}.{advice.on_repetition}"
        )


def _ill_formed(
    label: str, outcome: SplitResults, grammar: Grammar, in_gold: int, advice: Advice
) -> Iterator[str]:
    rows = outcome.rows[label]
    faults = [(row, fault) for row in map(str, rows.values()) if (fault := grammar.fault(row))]
    if len(faults) - in_gold >= max(_MIN_IMAGES, _MAX_EXTRA_ILL_FORMED * len(rows)):
        yield (
            f"{label}: {len(faults):,} of the {len(rows):,} captions for {outcome.split} are "
            f"ill-formed, and only {in_gold:,} of the gold ones. In '{faults[0][0]}', "
            f"{faults[0][1]}.{advice.on_length}{advice.on_rewards}"
        )


def _nearly_all_alike(
    label: str, outcome: SplitResults, real: set[object], advice: Advice
) -> Iterator[str]:
    """Warn if few captions differ, unless they were chosen among the `real` ones of train."""
    captions = set(_labels(label, [outcome]))
    distinct = len(captions)
    in_gold = len(set(map(_normalised, outcome.gold.values())))
    # One caption for all images is the baseline's design, and has its own warning in other members.
    if 1 < distinct < _FEWEST_DISTINCT * in_gold and not captions <= real:
        yield (
            f"{label}: the captions for {outcome.split} are nearly all alike. Its "
            f"{len(outcome.gold):,} images get only {distinct:,} different ones."
            + advice.on_rewards
        )


def _labels(label: str, outcomes: Sequence[SplitResults]) -> list[object]:
    return [_normalised(row) for outcome in outcomes for row in outcome.rows[label].values()]


def _normalised(label: Label) -> object:
    """Ignore the order of concepts, and a caption's case and punctuation."""
    return tuple(words(label)) if isinstance(label, str) else frozenset(label)
