"""The decision rules, each checked against a brute-force search."""

import json
import math
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clefkit
from clefkit.api import Affects, ConceptScores, DecisionRule, UsageError
from clefkit.api.cutoffs import calibrated, expected_f1, fit_curve, top_columns
from clefkit.api.plugin import options_affecting
from clefkit.loader import registry
from support import build
from support.toy_scores import cuis, draw_scores, mean_f1

CUIS = cuis(6)
RULES = ["threshold", "per-label", "top-k", "expected-f1"]
seeds = st.integers(0, 10_000)


def small_case(seed, images=12):
    rng = np.random.default_rng(seed)
    values = rng.random((images, 5), dtype=np.float32).round(2)
    # The last CUI is in the gold labels only, as one that training never saw.
    gold = [tuple(cui for cui in CUIS if rng.random() < 0.3) for _ in values]
    return ConceptScores(concepts=CUIS[:5], values=values), gold


def decide(scores, gold, on=None, **options):
    rule = DecisionRule(**options)
    tuned = json.loads(json.dumps(rule.tune(scores, gold), allow_nan=False))
    return list(rule.assign(on or scores, tuned))


def matrix(*rows):
    return ConceptScores(concepts=cuis(len(rows[0])), values=np.float32(rows))


@settings(max_examples=40)
@given(seeds, st.integers(0, 2))
def test_the_search_finds_the_best_threshold_of_the_grid(seed, fewest):
    scores, gold = small_case(seed)
    rule = DecisionRule(min_concepts=fewest)
    tried = (rule.assign(scores, {"threshold": step / 100}) for step in range(1, 100))
    best = max(mean_f1(labels, gold) for labels in tried)
    found = decide(scores, gold, decide="threshold", min_concepts=fewest)
    assert mean_f1(found, gold) == pytest.approx(best)


def test_a_threshold_puts_the_highest_score_first():
    decided = registry.create("tagger", "cnn").assign(matrix([0.6, 0.5, 0.9]), {"threshold": 0.5})
    assert list(decided) == [(CUIS[2], CUIS[0])]


@pytest.mark.parametrize(
    "plugin",
    [
        *(("tagger", name) for name in ("cnn", "knn", "frequent", "contrastive", "multitask")),
        ("ensembler", "mean"),
    ],
)
def test_the_default_rule_leaves_no_row_empty_and_beats_a_threshold(plugin):
    tune, unseen = (draw_scores(seed, images=600, concepts=30) for seed in (7, 8))
    rule = registry.create(*plugin)
    labels = list(rule.assign(unseen[0], rule.tune(tune[0], with_a_concept(tune[1]))))
    plain = decide(tune[0], with_a_concept(tune[1]), unseen[0], threshold="auto", min_concepts=0)
    assert all(labels)
    assert not all(plain)
    assert mean_f1(labels, with_a_concept(unseen[1])) > mean_f1(plain, with_a_concept(unseen[1]))


def with_a_concept(gold):
    return [label or ("C9999999",) for label in gold]


@pytest.mark.parametrize("rule", ["threshold", "per-label"])
def test_a_tuned_threshold_leaves_a_row_empty_only_where_gold_labels_can_be(rule):
    scores = matrix(*[[0.9, 0.1], [0.005, 0.002]] * 20)
    assert decide(scores, [CUIS[:1], CUIS[5:]] * 20, decide=rule)[1] == CUIS[:1]
    assert decide(scores, [CUIS[:1], ()] * 20, decide=rule)[1] == ()
    assert decide(scores, [CUIS[:1], CUIS[5:]] * 20, decide=rule, threshold=0.5)[1] == ()


@pytest.mark.parametrize(
    ("kind", "spec", "rule"),
    [
        ("tagger", "cnn:threshold=0.5", "threshold"),
        ("tagger", "cnn:threshold=auto", "threshold"),
        ("tagger", "knn:threshold_range=0.2,0.4", "threshold"),
        ("tagger", "frequent:top_k=2", "top-k"),
        ("tagger", "cnn:threshold=0.3,shrinkage=5", "per-label"),
        ("tagger", "cnn:min_concepts=2", "expected-f1"),
        ("tagger", "contrastive:learn_k=true", "threshold"),
        ("tagger", "contrastive:learn_k=true,top_k=2", "top-k"),
        ("ensembler", "mean:threshold=0.5", "threshold"),
        ("ensembler", "select:top_k=2", "top-k"),
        ("ensembler", "select:threshold_range=0.2,0.4", "auto"),
    ],
)
def test_an_option_of_a_rule_chooses_that_rule(kind, spec, rule):
    assert registry.create(kind, spec).decide == rule


def test_a_subclass_chooses_a_rule_by_its_own_default_or_its_own_tuning():
    class Halved(DecisionRule):
        threshold: float = 0.5

    class SelfTuned(DecisionRule):
        def tune(self, scores, gold):
            return {"threshold": 0.5}

    scores, gold = matrix([0.6, 0.4], [0.2, 0.1]), [CUIS[:2]] * 2
    for rule in (Halved(), SelfTuned(), DecisionRule(threshold=0.5)):
        assert list(rule.assign(scores, rule.tune(scores, gold))) == [CUIS[:1], ()]


@given(seeds)
def test_top_k_finds_the_best_number(seed):
    scores, gold = small_case(seed)
    tried = [decide(scores, gold, decide="top-k", top_k=k) for k in range(1, 7)]
    assert [len(labels[0]) for labels in tried] == [1, 2, 3, 4, 5, 5]
    best = max(mean_f1(labels, gold) for labels in tried)
    assert mean_f1(decide(scores, gold, decide="top-k"), gold) == pytest.approx(best)


@given(seeds, st.integers(0, 12))
def test_equal_scores_rank_by_column(seed, count):
    values = np.random.default_rng(seed).choice(np.float32([-0.0, 0, 1e-30, 0.5, 1]), (300, 9))
    expected = np.argsort(-values, axis=1, kind="stable")[:, :count]
    assert top_columns(values, count).tolist() == expected.tolist()


@given(seeds, st.sampled_from([0, 5, 50]), st.integers(0, 1))
def test_each_move_of_per_label_raises_f1_on_tune(seed, shrinkage, fewest):
    scores, gold = small_case(seed, images=30)
    rule = DecisionRule(decide="per-label", shrinkage=shrinkage, min_concepts=fewest)
    tuned = rule.tune(scores, gold)
    moves = list(tuned["per_label"].items())
    steps = [tuned | {"per_label": dict(moves[:made])} for made in range(len(moves) + 1)]
    assert (np.diff([mean_f1(rule.assign(scores, step), gold) for step in steps]) > -1e-12).all()


def test_per_label_corrects_a_concept_whose_scores_are_too_high():
    scores, gold = draw_scores(seed=0, images=1200, concepts=8)
    scores.values[:, 0] **= 0.4
    tune = ConceptScores(concepts=scores.concepts, values=scores.values[:600])
    tuned = DecisionRule(decide="per-label").tune(tune, gold[:600])
    assert tuned["per_label"][CUIS[0]] > tuned["threshold"] + 0.1
    f1 = [mean_f1(decide(tune, gold[:600], scores, decide=r)[600:], gold[600:]) for r in RULES[:2]]
    assert f1[1] > f1[0]


def test_shrinkage_keeps_per_label_from_overfitting():
    tune, unseen = (
        draw_scores(seed=1, images=150, concepts=150),
        draw_scores(seed=2, images=3000, concepts=150),
    )
    shrunk, free = (
        mean_f1(decide(*tune, unseen[0], decide="per-label", **options), unseen[1])
        for options in ({}, {"shrinkage": 0})
    )
    assert shrunk > free + 0.005


def brute_expected_f1(chosen, probs, unlisted):
    total = 0
    for present in product([0, 1], repeat=len(probs)):
        likelihood = math.prod(p if has else 1 - p for p, has in zip(probs, present, strict=True))
        for others in range(20 if unlisted else 1):
            sizes = len(chosen) + sum(present) + others
            f1 = 2 * sum(present[column] for column in chosen) / sizes if sizes else 1
            poisson = math.exp(-unlisted) * unlisted**others / math.factorial(others)
            total += likelihood * poisson * f1
    return total


@settings(max_examples=40)
@given(st.lists(st.floats(0, 1, width=32), min_size=1, max_size=5), st.sampled_from([0, 0.3, 2]))
def test_expected_f1_equals_brute_force_over_every_set_and_every_truth(probs, unlisted):
    columns = range(len(probs))
    prefixes = [brute_expected_f1(range(k), probs, unlisted) for k in range(len(probs) + 1)]
    assert expected_f1(np.array([probs]), unlisted)[0] == pytest.approx(prefixes, abs=1e-9)

    calibration = {"curve": [[0, 0], [1, 1]], "unlisted": unlisted, "may_be_empty": True}
    [label] = DecisionRule(decide="expected-f1").assign(matrix(probs), {"calibration": calibration})
    subsets = (one for size in range(len(probs) + 1) for one in combinations(columns, size))
    best = max(brute_expected_f1(one, probs, unlisted) for one in subsets)
    chosen = [CUIS.index(cui) for cui in label]
    assert brute_expected_f1(chosen, probs, unlisted) == pytest.approx(best, abs=1e-9)


def test_expected_f1_stays_exact_for_a_hundred_certain_concepts():
    counts = np.arange(101)
    assert expected_f1(np.ones((1, 100)), 0)[0] == pytest.approx(2 * counts / (counts + 100))


def test_gold_concepts_outside_the_vocabulary_favour_longer_sets():
    scores, gold = draw_scores(seed=3, images=400, concepts=10)
    padded = [(*label, "C9999997", "C9999998", "C9999999") for label in gold]
    assert DecisionRule(decide="expected-f1").tune(scores, padded)["calibration"]["unlisted"] == 3
    plain, longer = (decide(scores, one, decide="expected-f1") for one in (gold, padded))
    assert mean_f1(longer, padded) > mean_f1(plain, padded)
    assert sum(map(len, longer)) > sum(map(len, plain))


def test_expected_f1_is_empty_only_where_gold_labels_can_be():
    scores = matrix(*[[0.9, 0.1], [0.01, 0.02]] * 20)
    assert decide(scores, [CUIS[:1], ()] * 20, decide="expected-f1")[1] == ()
    assert all(decide(scores, [CUIS[:1], CUIS[5:]] * 20, decide="expected-f1"))


@pytest.mark.parametrize("distort", [np.sqrt, np.square, lambda p: 0.4 + p / 10])
def test_calibration_undoes_a_distortion_of_the_scores(distort):
    tune, unseen = (
        draw_scores(seed=4, images=1000, concepts=30),
        draw_scores(seed=5, images=2000, concepts=30),
    )
    undistorted = mean_f1(decide(*tune, unseen[0], decide="expected-f1"), unseen[1])
    assert undistorted > mean_f1(decide(*tune, unseen[0], decide="threshold"), unseen[1])
    for scores, _ in (tune, unseen):
        scores.values[:] = distort(scores.values)
    labels = decide(*tune, unseen[0], decide="expected-f1")
    assert mean_f1(labels, unseen[1]) == pytest.approx(undistorted, abs=0.005)


@given(seeds)
def test_the_calibration_curve_rises_within_0_and_1(seed):
    rng = np.random.default_rng(seed)
    values = rng.random((20, 4), dtype=np.float32).round(1)
    curve = fit_curve(values, rng.random((20, 4)) < rng.random())
    probs = calibrated(np.linspace(0, 1, 50), curve)
    assert (np.diff([0, *probs, 1]) >= 0).all()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("value", [0, 0.5, 1])
@pytest.mark.parametrize("gold", [(), CUIS[:1], CUIS[5:]])
def test_every_rule_keeps_the_minimum_even_on_one_flat_row(rule, value, gold):
    scores = matrix([value] * 3)
    assert decide(scores, [gold], decide=rule, min_concepts=2)[0][:2] == CUIS[:2]
    assert decide(scores, [gold], decide=rule, min_concepts=9) == [CUIS[:3]]


@pytest.mark.parametrize("rule", RULES)
def test_an_images_concepts_do_not_depend_on_the_other_images(rule):
    scores, gold = draw_scores(seed=6, images=300, concepts=120)
    last = ConceptScores(concepts=scores.concepts, values=scores.values[-3:])
    assert decide(scores, gold, last, decide=rule) == decide(scores, gold, decide=rule)[-3:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("decide=expected-f1,threshold=0.3", "give decide=threshold"),
        ("decide=threshold,top_k=3", "give decide=top-k"),
        ("decide=top-k,threshold_range=0.2,0.3", "give decide=threshold"),
        ("decide=threshold,shrinkage=5", "give decide=per-label"),
        ("threshold=0.3,threshold_range=0.2,0.3", "only with threshold=auto"),
        ("threshold=0.3,top_k=2", "threshold has no effect with decide=top-k"),
        ("decide=top-k,top_k=1,min_concepts=2", "less than min_concepts"),
        ("decide=expected_f1", "expected-f1"),
    ],
)
def test_options_that_would_be_ignored_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        registry.create("tagger", f"cnn:{options}")


@pytest.mark.parametrize(
    "plugin", [("tagger", "frequent"), ("ensembler", "mean"), ("ensembler", "select")]
)
def test_no_option_of_a_rule_is_in_the_keys_of_earlier_steps(plugin):
    earlier = options_affecting(registry.create(*plugin), Affects.PREDICTION)
    assert not set(earlier) & set(DecisionRule.model_fields)


def test_a_setting_replaces_a_recorded_rule_but_not_a_typed_one(sample):
    recipe = clefkit.Recipe.load(build(sample, "frequent").folder)
    run = clefkit.build_run(recipe, overrides={"threshold": 0.3})
    assert run.manifest.stages[0].tuned == {"threshold": 0.3}
    run = clefkit.build_run(clefkit.Recipe.load(run.folder), overrides={"decide": "top-k"})
    assert list(run.manifest.stages[0].tuned) == ["top_k"]
    typed = clefkit.Recipe(data=sample, taggers=["frequent:decide=expected-f1"])
    with pytest.raises(UsageError, match="give decide=threshold"):
        clefkit.build_run(typed, overrides={"threshold": 0.3})


def test_another_rule_neither_trains_nor_scores(sample, toys):
    build(sample, "nearest:decide=threshold")
    toys.clear()
    runs = [build(sample, f"nearest:decide={rule}") for rule in RULES[1:]]
    assert toys == []
    assert len({(run.folder / "run.csv").read_text() for run in runs}) == 3
