"""The ensembler `consensus`, compared with a brute-force choice that scores pair by pair."""

import math
from collections import Counter
from statistics import fmean

import numpy as np
import pytest

from clefkit.api import ClefkitError, Evaluation, Reporter
from clefkit.loader import registry
from clefkit_plugins.ensemblers.pool import Pool, subsample
from clefkit_plugins.metrics.bertscore_network import TokenEncoder
from support.consensus import CORPUS, choose, random_members
from support.tiny_metric_models.bertscore import write_model

METRICS = """
import math
from clefkit.api import Metric, hookimpl

class Sees(Metric):
    name = "sees"
    task = "captions"
    needs_images = True

    def measure(self, evaluation, reporter):
        pairs = zip(evaluation.images, evaluation.predicted)
        return [float(image.id in caption.split()) for image, caption in pairs]

class Same(Metric):
    name = "same"
    task = "captions"

    def measure(self, evaluation, reporter):
        return [float(one == other) for one, other in zip(evaluation.predicted, evaluation.gold)]

class Broken(Metric):
    name = "broken"
    task = "captions"

    def measure(self, evaluation, reporter):
        return [math.nan] * len(evaluation.ids)

@hookimpl
def clefkit_plugins():
    return [Sees, Same, Broken]
"""


def pair_scorer(spec):
    judge = registry.create("metric", spec).judge(CORPUS, Reporter())
    return lambda ours, theirs: next(
        iter(judge(Evaluation(ids=["a"], predicted=[ours], gold=[theirs])))
    )


def brute_force(members, mix, member_weights, length=0.0):
    scorers = [(pair_scorer(spec), weight) for spec, weight in mix.items()]

    def expected_utility(caption, offers):
        expected = sum(
            weight * member_weight * fmean(score(caption, other) for other in offer)
            for score, weight in scorers
            for offer, member_weight in zip(offers, member_weights, strict=True)
        )
        return round(expected / sum(member_weights) + length * math.log(len(caption.split())), 9)

    return [
        max(
            (one for offer in offers for one in offer),
            key=lambda one: expected_utility(one, offers),
        )
        for offers in zip(*members, strict=True)
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("options", "mix", "member_weights", "length"),
    [
        ("weighting=equal", {"rouge1": 1}, (1, 1, 1), 0),
        ("weighting=0,3,1,length=-0.1", {"rouge1": 1}, (0, 3, 1), -0.1),
        ("utility=cider", {"cider": 1}, (1, 1, 1), 0),
        (
            "utility=cider:weight=0.2+rouge1:cleaning=stopwords:weight=2,length=0.05",
            {"cider": 0.2, "rouge1:cleaning=stopwords": 2},
            (1, 1, 1),
            0.05,
        ),
    ],
)
def test_it_makes_the_brute_force_choice(seed, options, mix, member_weights, length):
    members = random_members(seed, [7, 4, 2])
    assert choose(options, *members)[0] == brute_force(members, mix, member_weights, length)


def test_bertscore_makes_the_brute_force_choice_and_encodes_each_caption_once(
    tmp_path, monkeypatch
):
    spec = f"bertscore:model={write_model(tmp_path / 'model')},layer=2"
    members = random_members(1, [4, 3], images=2)
    expected = brute_force(members, {spec: 1}, (1, 1))
    encoded, encode = Counter(), TokenEncoder._encode_batch

    def counting(self, batch):
        encoded.update(batch)
        return encode(self, batch)

    monkeypatch.setattr(TokenEncoder, "_encode_batch", counting)
    assert choose(f"utility={spec.replace(',', ':')}", *members)[0] == expected
    assert list(encoded.values()) == [1] * 14

    # Tuning adds the references and the few captions that it chooses, whatever weights it tries.
    encoded.clear()
    choose(f"utility=rouge1+{spec.replace(',', ':')}", *members, gold=["a cat", "the hen"])
    assert len(encoded) == 14 + 2
    assert encoded.total() <= 2 * 14 + 2 * 14


def test_a_caption_given_twice_counts_twice():
    assert choose("length=0", [["left lung", "ct", "ct"]])[0] == ["ct"]


def test_members_with_only_labels_count_and_the_first_wins_a_tie():
    members = [["ct", "ct"], ["left lung", "mass"], ["left lung mass", "chest"]]
    assert choose("length=0", *members)[0] == ["left lung", "ct"]
    assert choose("weighting=1,1,3", *members)[0] == ["left lung mass", "chest"]


def test_a_blank_is_chosen_only_when_there_is_nothing_else():
    members = [["", " "], ["", ""], ["a mass", ""]]
    assert choose("weighting=1,1,0,length=-1", *members)[0] == ["a mass", ""]


def test_the_shortlist_bounds_the_pairs_that_a_metric_sees(monkeypatch):
    cider, seen = type(registry.create("metric", "cider")), []
    monkeypatch.setattr(
        cider, "judge", lambda *_: lambda one: seen.append(one) or [0] * len(one.ids)
    )
    members = random_members(2, [30], images=1)
    chosen, _ = choose("utility=cider,shortlist=5", *members)
    assert [(len(set(one.predicted)), len(one.ids)) for one in seen] == [(5, 5 * (5 + 1))]
    assert chosen == brute_force(members, {"rouge1": 1}, [1])


def test_a_candidate_gains_nothing_by_being_sampled_as_a_pseudo_reference(install):
    install("metrics", "consensus_metrics", METRICS, "clefkit.scoring")
    offers = [["a b", "a b", "a c", "a c", "a c", "d", "e", "f"]]
    assert set(subsample(Pool(offers).pseudo_references([1]), 2)) == {"a b", "d"}
    assert choose("utility=same,shortlist=2", offers)[0] == ["a c"]


def test_tuning_learns_which_member_to_trust():
    gold = [f"mass in lobe {'x' * number}" for number in range(1, 21)]
    good = [[caption] for caption in gold]
    constant = [["normal chest"]] * 20
    chosen, facts = choose("length=0", constant, constant, good, gold=gold)
    assert chosen == gold
    assert facts["member_weights"][2] > sum(facts["member_weights"][:2])
    assert choose("length=0,weighting=equal", constant, constant, good, gold=gold)[0] != gold


@pytest.mark.parametrize(("best", "sign"), [("ct", -1), ("ct of the left lung shows a mass", 1)])
def test_tuning_learns_the_length_unless_it_is_given(best, sign):
    offers = [["ct", "ct of the", "ct of the left lung shows a mass"]] * 10
    chosen, facts = choose("length=auto", offers, gold=[best] * 10)
    assert chosen == [best] * 10
    assert np.sign(facts["term_weights"]["length"]) == sign
    assert facts["goal_on_tune"]["as_given"] < facts["goal_on_tune"]["tuned"] == 1
    assert choose("length=0", offers, gold=[best] * 10)[0] == ["ct of the"] * 10


def test_a_gain_within_the_noise_moves_no_weight():
    offers = [["ct", "ct of the", "ct of the left lung shows a mass"]] * 9
    _, facts = choose("length=auto", offers, gold=["ct"] * 5 + ["ct of the"] * 4)
    assert facts["term_weights"]["length"] == 0


def test_a_metric_of_the_image_reranks_and_its_weight_is_tuned(install):
    install("metrics", "consensus_metrics", METRICS, "clefkit.scoring")
    gold = [f"i{number} lung" for number in range(10)]
    offers = [["ct chest", "ct chest", caption] for caption in gold]
    options = "utility=rouge1+sees:weight=0.01,length=0"
    assert choose(options, offers)[0] == ["ct chest"] * 10
    assert choose(f"{options},tune_for=rouge1", offers, gold=gold)[0] == gold
    with pytest.raises(ClefkitError, match=r"'broken' gave .* a finite number"):
        choose("utility=broken", offers)
