"""Votes, the mean of scores, and the search over both members and rules."""

import json
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest

import clefkit
from clefkit.api import (
    ClefkitError,
    ConceptScores,
    Example,
    Predictions,
    TrainingData,
    UsageError,
    clear_winner,
)
from clefkit.loader import registry
from support import build, rows
from support.toy_scores import cuis, draw_scores, mean_f1

A, B, C, D = cuis(4)


def member(values, concepts=None, name=""):
    values = np.float32(values)
    scores = ConceptScores(concepts=concepts or cuis(values.shape[1]), values=values)
    return Predictions(name=name, images=[], labels=[()] * len(values), scores=scores)


def noisy_member(scores, noise, seed, name=""):
    factors = np.exp(noise * np.random.default_rng(seed).normal(size=scores.values.shape))
    odds = scores.values / (1 - scores.values) * factors
    return member(odds / (1 + odds), name=name)


class Fitted:
    def __init__(self, spec, members, gold, concepts=(A,)):
        self.plugin, self.context = registry.create("ensembler", spec), MagicMock()
        tune = [Example(id="", path=Path(), digest="", concepts=label) for label in gold]
        data = TrainingData(train=[], tune=tune, concepts=concepts)
        self.plugin.fit(data, members, Path(), self.context)
        self.facts = {k: v for call in self.context.record.mock_calls for k, v in call[2].items()}
        self.weights = self.facts["member_weights"]

    def merge(self, members):
        return self.plugin.merge(members, Path(), self.context)


@pytest.mark.parametrize(
    ("rule", "ballots", "expected"),
    [
        ("union", ["ab", "cb", "b"], "bac"),
        ("intersection", ["ab", "cb", "b"], "b"),
        ("intersection", ["ab", ""], ""),
        ("majority", ["ab", "ac", "cd"], "ac"),
        ("majority", ["ab", "ab", "a", "c"], "a"),
        ("at-least", ["ab", "ab", "a", "c"], "ab"),
        ("at-least:votes=3", ["ab", "ab", "a", "c", "d", "e"], "a"),
    ],
)
def test_votes(rule, ballots, expected):
    members = [Predictions(images=[], labels=[tuple(ballot)]) for ballot in ballots]
    assert list(registry.create("ensembler", rule).combine(members, None, None)) == [(*expected,)]


def test_the_mean_joins_columns_by_concept_and_counts_a_bare_label_as_1():
    members = [
        member([[0.8, 0.4]], (C, A)),
        member([[0.2, 0.6]], (A, B)),
        Predictions(images=[], labels=[(D, A)]),
    ]
    merged = Fitted("mean:weighting=2,1,1", members, [(A,)]).merge(members)
    assert merged.concepts == (A, B, C, D)
    assert merged.values[0] == pytest.approx([0.5, 0.15, 0.4, 0.25])


def test_a_mean_of_ones_does_not_pass_1():
    for count in range(1, 14):
        members = [member([[1]])] * count
        assert 0.999 < Fitted("mean:weighting=equal", members, [(A,)]).merge(members).values <= 1


def test_a_label_without_a_column_is_left_out_with_a_warning():
    fitted = Fitted("mean", [Predictions(images=[], labels=[(A,)])], [(A,)])
    merged = fitted.merge([Predictions(name="@theirs.csv", images=[], labels=[(A, D)])])
    assert merged.concepts == (A,)
    assert f"@theirs.csv, such as {D}" in fitted.context.warn.call_args[0][0]


def test_learned_weights_follow_skill_and_are_shared_by_identical_members():
    truth, gold = draw_scores(seed=0, images=600, concepts=30)
    good, poor = noisy_member(truth, 0.3, seed=1), noisy_member(truth, 1.5, seed=2)
    useless = [member(np.random.default_rng(3).random((600, 30))), member(np.zeros((600, 30)))]
    twin, other_twin, weak, *rest = Fitted("mean", [good, good, poor, *useless], gold).weights
    assert twin == pytest.approx(other_twin)
    assert twin > 0.4 > weak
    assert sum(rest) < 0.03


def test_members_that_know_nothing_weigh_the_same():
    assert Fitted("mean", [member([[0, 1], [1, 0]])] * 2, [(A,), (B,)]).weights == [0.5, 0.5]


def test_select_drops_noise_and_beats_each_member_on_unseen_images():
    def members_for(truth, seed):
        noise = np.random.default_rng(seed).random((4, *truth.values.shape))
        skilled = [noisy_member(truth, 1, seed + at, f"skilled #{at}") for at in (1, 2, 3)]
        return skilled + [member(values, name="noise") for values in noise]

    (tune, gold), (unseen, unseen_gold) = draw_scores(1, 400, 30), draw_scores(2, 1500, 30)
    fitted = Fitted("select", members_for(tune, 10), gold)
    assert sum(fitted.weights[3:]) < 0.05
    assert "skilled #2" in fitted.context.note.call_args[0][0]
    tried = fitted.facts["cross_validated"]
    assert tried[fitted.facts["chosen"]] > tried["equal weights"] + 0.03

    def unseen_f1(rule, on_tune, on_unseen):
        tuned = json.loads(json.dumps(rule.tune(on_tune, gold)))
        return mean_f1(rule.assign(on_unseen, tuned), unseen_gold)

    ours = unseen_f1(
        fitted.plugin, fitted.merge(members_for(tune, 10)), fitted.merge(members_for(unseen, 20))
    )
    for alone, later in zip(members_for(tune, 10)[:3], members_for(unseen, 20), strict=False):
        assert ours > unseen_f1(fitted.plugin, alone.scores, later.scores) + 0.02


def test_select_finds_no_skill_in_noise_although_weights_can_be_fitted_to_it():
    rng = np.random.default_rng(0)
    gold = [(cuis(10)[column],) for column in rng.integers(10, size=30)]
    members = [member(values) for values in rng.random((150, 30, 10))]
    fitted = Fitted("select", members, gold)
    merged = fitted.merge(members)
    in_sample = mean_f1(fitted.plugin.assign(merged, fitted.plugin.tune(merged, gold)), gold)
    assert max(fitted.facts["cross_validated"].values()) < 0.3 < in_sample


def test_select_leaves_its_usual_rule_for_a_clearly_better_one():
    # Each concept is certain above its own threshold, which no shared curve can express.
    values = np.random.default_rng(0).random((400, 2))
    gold = [(A,) * (a > 0.2) + (B,) * (b > 0.6) for a, b in values.tolist()]
    scores, select = member(values).scores, registry.create("ensembler", "select")
    tuned = select.tune(scores, gold)
    assert tuned["decide"] == "per-label"
    assert mean_f1(select.assign(scores, tuned), gold) > 0.95
    assert list(registry.create("ensembler", "select:decide=top-k").tune(scores, gold)) == ["top_k"]


def test_a_gain_within_the_noise_does_not_win():
    usual = np.full(100, 0.5)
    lucky, steady = usual + np.tile([0.42, -0.38], 50), usual + 0.01
    assert clear_winner({"usual": usual, "lucky": lucky}) == "usual"
    assert clear_winner({"usual": usual, "lucky": lucky, "steady": steady}) == "steady"


def test_select_refuses_a_tune_split_too_small_to_fold():
    with pytest.raises(ClefkitError, match=r"Raise split\.tune"):
        Fitted("select", [member([[1]] * 4)], [(A,)] * 4)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("at-least:votes=4", "4 votes"),
        ("mean:weighting=2,1", "2 weights for 3 members"),
        ("mean:weighting=0,0,0", "above 0"),
        ("mean:weighting=1,-1,1", "weighting"),
        ("mean:weighting=lerned", "learned"),
    ],
)
def test_options_that_do_not_suit_the_members_are_refused(sample, toys, spec, message):
    with pytest.raises(UsageError, match=message):
        build(sample, "nearest", ensemble=spec)
    assert toys == []


def test_select_says_what_it_chose_and_predicts_again_from_the_run(sample, toys, cli):
    build(sample, "nearest:seed=7", ensemble="majority", name="vote")
    members = ["--tagger", "nearest", "--tagger", "frequent", "--tagger", "@vote"]
    built = cli("run", "build", "--data", sample, *members, "--ensemble", "select", "--name", "s")
    assert "select: chose" in built.err
    assert "decide=" in built.out
    run = clefkit.open_run("s")
    assert run.manifest.stages[-1].facts["mix"] in " ".join(cli("run", "show", "s").out.split())
    assert cli("run", "predict", "s", sample / "test", "--out", "again.csv").code == 0
    assert rows("again.csv") == rows(run.folder / "submission.csv")


def test_a_union_of_intersections_of_runs_and_files(sample, toys):
    one, two, three = (build(sample, f"nearest:seed={s}", name=f"n{s}").folder for s in range(3))
    files = f"@{three / 'run.csv'},{three / 'submission.csv'}"
    build(sample, "@n0", "@n1", ensemble="intersection", name="both")
    union = build(sample, "@both", files, ensemble="union")
    for file in ("run.csv", "submission.csv"):
        a, b, c, made = (
            {key: set(cell.split(";")) - {""} for key, cell in rows(folder / file).items()}
            for folder in (one, two, three, union.folder)
        )
        assert made == {key: a[key] & b[key] | c[key] for key in a}
