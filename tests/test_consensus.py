"""The ensembler `consensus`, held to a choice made pair by pair."""

import json
import math
import random
from collections import Counter
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clefkit
from captioning_support import Tags
from clefkit import registry
from clefkit.api import (
    ClefkitError,
    Evaluation,
    Example,
    ImageFile,
    Predictions,
    Reporter,
    TrainingData,
    UsageError,
)
from clefkit.store.steps import StepCache
from clefkit_plugins.choosing.mix import parse_mix
from clefkit_plugins.choosing.pool import Pool, thinned
from clefkit_plugins.choosing.splices import splices
from clefkit_plugins.ensemblers.consensus import Consensus
from clefkit_plugins.ensemblers.mentions import cued, learn_cues, mentions
from clefkit_plugins.metrics.rouge import Rouge1
from clefkit_plugins.networks.token_encoder import TokenEncoder
from support import build, rows, write
from tiny_metric_models.bertscore import write_model

WORDS = ["ct", "of", "the", "chest", "mass", "left", "lung", "shows", "3", "cm"]
RETRIEVAL = "retrieval:backbone=test_resnet,weights=none,image_size=32"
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


def image(number):
    return ImageFile(id=f"i{number}", path=Path(), digest=str(number))


def sentence(chance):
    return " ".join(chance.choices(WORDS, k=chance.randint(2, 9)))


def random_members(seed, sizes, images=8):
    chance = random.Random(seed)
    return [[[sentence(chance) for _ in range(size)] for _ in range(images)] for size in sizes]


CORPUS = random_members(0, [30])[0][0]


def choose(options, *members, gold=None):
    """Return the choices and the fit's facts. A member is each image's candidates, or label."""
    plugin = registry.create("ensembler", f"consensus:{options}{',tune_for=none' * (not gold)}")
    images = [image(number) for number in range(len(members[0]))]
    given = [
        Predictions(images=images, labels=one)
        if isinstance(one[0], str)
        else Predictions(images=images, labels=[offer[0] for offer in one], candidates=one)
        for one in members
    ]
    data = TrainingData(
        train=[Example(**vars(image(-1)), caption=caption) for caption in CORPUS],
        tune=[Example(**vars(image(at)), caption=text) for at, text in enumerate(gold or [])],
    )

    def work(folder, context):
        plugin.fit(data, given, folder, context)
        context.record(chosen=list(plugin.combine(given, folder, context)))

    facts = StepCache(Path("cache"), Reporter()).run("fit", {"of": [options, members, gold]}, work)
    return facts.facts["chosen"], facts.facts


def pair_scorer(spec):
    judge = registry.create("metric", spec).judge(CORPUS, Reporter())
    return lambda ours, theirs: next(
        iter(judge(Evaluation(ids=["a"], predicted=[ours], gold=[theirs])))
    )


def brute_force(members, mix, votes, length=0.0):
    scorers = [(pair_scorer(spec), weight) for spec, weight in mix.items()]

    def merit(caption, offers):
        expected = sum(
            weight * vote * fmean(score(caption, other) for other in offer)
            for score, weight in scorers
            for offer, vote in zip(offers, votes, strict=True)
        )
        return round(expected / sum(votes) + length * math.log(len(caption.split())), 9)

    return [
        max((one for offer in offers for one in offer), key=lambda one: merit(one, offers))
        for offers in zip(*members, strict=True)
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("options", "mix", "votes", "length"),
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
def test_it_makes_the_brute_force_choice(seed, options, mix, votes, length):
    members = random_members(seed, [7, 4, 2])
    assert choose(options, *members)[0] == brute_force(members, mix, votes, length)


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

    # Tuning adds the references, and encodes nothing again however many weights it tries.
    encoded.clear()
    choose(f"utility=rouge1+{spec.replace(',', ':')}", *members, gold=["a cat", "the hen"])
    assert sorted(encoded.values()) == [1] * 2 + [2] * 14


TEXTS = st.lists(st.sampled_from([*WORDS, "T2", "x-ray", ".", "é"]), max_size=6).map(" ".join)


@given(st.lists(TEXTS, min_size=1), st.lists(TEXTS, min_size=1), st.booleans())
def test_the_table_of_rouge_holds_what_it_measures(captions, references, old):
    rouge = Rouge1(cleaning="stopwords" if old else "numbers")
    ours = [caption for caption in captions for _ in references]
    pairs = Evaluation(ids=ours, predicted=ours, gold=references * len(captions))
    assert rouge.table(captions, references).ravel().tolist() == rouge.measure(pairs, Reporter())


def test_a_caption_offered_twice_has_two_votes():
    assert choose("length=0", [["left lung", "ct", "ct"]])[0] == ["ct"]


def test_members_with_only_labels_vote_and_the_first_wins_a_tie():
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


def test_a_candidate_gains_nothing_by_being_drawn_as_a_voter(install):
    install("metrics", "consensus_metrics", METRICS, "clefkit.scoring")
    offers = [["a b", "a b", "a c", "a c", "a c", "d", "e", "f"]]
    assert set(thinned(Pool(offers).votes([1]), 2)) == {"a b", "d"}
    assert choose("utility=same,shortlist=2", offers)[0] == ["a c"]


def test_thinned_votes_keep_their_proportions():
    votes = {"heavy": 0.5} | {str(number): 0.01 for number in range(50)}
    few = thinned(votes, 10)
    assert few.pop("heavy") == 0.5
    assert list(few.values()) == [0.1] * 5


def test_tuning_learns_whose_votes_to_trust():
    gold = [f"mass in lobe {'x' * number}" for number in range(1, 21)]
    good = [[caption] for caption in gold]
    stubborn = [["normal chest"]] * 20
    chosen, facts = choose("length=0", stubborn, stubborn, good, gold=gold)
    assert chosen == gold
    assert facts["member_weights"][2] > sum(facts["member_weights"][:2])
    assert choose("length=0,weighting=equal", stubborn, stubborn, good, gold=gold)[0] != gold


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
    with pytest.raises(ClefkitError, match="'broken' did not give a number"):
        choose("utility=broken", offers)


def test_a_splice_can_beat_every_caption_that_was_offered():
    offers = [["chest ct left large shows a dog", "one cat shows a mass"]]
    voters = [["mass large left ct chest" + f" {'z' * size}" * 9 for size in range(1, 31)]]
    spliced, _ = choose("weighting=0,1,splices=2", offers, voters)
    assert spliced == ["chest ct left large shows a mass"]
    assert choose("weighting=0,1", offers, voters)[0] == offers[0][:1]


PHRASES = st.lists(st.sampled_from(["a", "b", "c", "(d", "e)"]), min_size=3, max_size=12)


@given(PHRASES, PHRASES, PHRASES)
def test_a_splice_has_only_runs_of_three_words_that_were_written(start, shared, end):
    def runs(words):
        padded = ["^", *words, "$"]
        return Counter(zip(padded, padded[1:], padded[2:], strict=False))

    first, second = [*start, *shared[:2], "x"], ["y", *shared[:2], *end]
    for text in splices(" ".join(first), " ".join(second)):
        assert runs(text.split()).keys() <= (runs(first) | runs(second)).keys()
        assert max(runs(text.split()).values()) == 1
        assert text.count("(") == text.count(")")


def test_mentions_count_the_words_of_each_named_concept():
    names = {"C1": "Plain x-ray", "C2": "Lobe of the lung"}
    captions = ["X-Ray, plain: lung lobe.", "of the", "left lung"]
    assert mentions(captions, ("C1", "C2", "C3"), names).tolist() == [1, 0, 0.25]


def test_a_concept_is_known_by_the_words_of_its_captions_and_not_by_its_name():
    def examples(label, values):
        return [Example(**vars(image(at)), **{label: one}) for at, one in enumerate(values)]

    captioned = examples("caption", ["CT of a lung"] * 15 + ["X-ray of a lung"] * 15 + ["Rare"])
    cues = learn_cues(captioned, examples("concepts", [("CT",)] * 15 + [("XR",)] * 15 + [("CT",)]))
    captions = ["Lung CT", "X-ray computed tomography", "lung", "rare"]
    assert cued(captions, ("CT", "new"), cues).tolist() == [15 / 20, 0, 15 / 35, 1 / 6]
    assert cued(captions[:1], ("CT", "XR"), cues) == pytest.approx((15 / 20 + 15 / 35) / 2)
    assert learn_cues(captioned, []) == {}


def test_a_model_that_was_stored_without_cues_goes_by_the_names(tmp_path):
    model = {"corpus": CORPUS, "names": {"C1": "Mass"}, "votes": None, "weights": [1, 0, 9]}
    write(tmp_path / "consensus.json", json.dumps(model))
    tags = Tags(TrainingData(train=[], tune=[]), [("C1",), ()], {})
    members = [Predictions(images=[image(0), image(1)], labels=[one] * 2) for one in ("ct", "mass")]

    def work(_, context):
        context.record(chosen=list(Consensus(concepts=tags).combine(members, tmp_path, context)))

    assert StepCache(Path("cache"), Reporter()).run("fit", {}, work).facts["chosen"] == [
        "mass",
        "ct",
    ]


@pytest.mark.parametrize(
    ("text", "mix"),
    [
        ("rouge1 + bleu:weight=1e+1", {"rouge1": 1, "bleu": 10}),
        ("a:model=C:/m:weight=3:idf=false", {"a:model=C:/m,idf=false": 3}),
        ("a:model=m,layers=1,2,weight=.5+a", {"a:model=m,layers=1,2": 0.5, "a": 1}),
    ],
)
def test_a_mix_is_read(text, mix):
    assert parse_mix(text) == mix


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("utility=rouge1+", "joined by"),
        ("utility=rouge1+rouge1", "more than one weight"),
        ("utility=rouge1:weight=nan", "number above 0"),
        ("utility=rogue1", "rouge1"),
        ("tune_for=f1", "does not score captions"),
        ("weighting=0,0", "above 0"),
        ("weighting=1,2,3", "3 weights for 2 members"),
        ("concept_weight=1", "needs a tagger"),
    ],
)
def test_a_mistake_stops_the_build_before_any_training(options, message, sample, toys):
    with pytest.raises(UsageError, match=message):
        build(sample, captioners=["parrot", "memory"], ensemble=f"consensus:{options}")
    assert not list(Path("runs/.cache").glob("fit/*/step.json"))


def test_a_pool_too_small_to_vote_is_warned_of(sample, toys, reporter):
    build(sample, captioners=["parrot"], members=2, ensemble="consensus", reporter=reporter)
    assert not any("too few" in warning for warning in reporter.warnings)
    build(sample, captioners=["parrot"], members=1, ensemble="consensus", reporter=reporter)
    assert any("too few" in warning for warning in reporter.warnings)


def test_members_that_all_agree_are_warned_of():
    choose("length=0", *[["ct", "mass"]] * 3)
    (step,) = Path("cache").glob("fit/*/step.json")
    assert "has no choice" in step.read_text()


def test_files_of_captions_vote_without_rows_for_tune(sample, toys, reporter):
    ids = [*rows(sample / "valid_captions.csv"), *(one.stem for one in (sample / "test").iterdir())]
    files = [
        "@" + str(write(f"{at}.csv", "ID,Caption\n" + "".join(f"{one},{text}\n" for one in ids)))
        for at, text in enumerate(["Left knee", "Chest CT", "A chest CT"])
    ]
    with pytest.raises(ClefkitError, match="such as consensus:tune_for=none"):
        build(sample, captioners=files, ensemble="consensus")
    run = build(sample, captioners=files, ensemble="consensus:tune_for=none", reporter=reporter)
    assert set(rows(run.folder / "submission.csv").values()) == {"Chest CT"}
    mixed = [files[1], "parrot"]
    run = build(sample, captioners=mixed, ensemble="consensus:tune_for=none", reporter=reporter)
    assert clefkit.validate(run.upload).valid
    assert not any("consensus" in warning for warning in reporter.warnings)


def test_a_taggers_concepts_sway_a_build(sample, toys):
    def score(ensemble, name):
        members = [f"parrot:seed={seed}" for seed in range(8)]
        run = build(sample, captioners=members, ensemble=ensemble, name=name)
        return run, clefkit.score(run.folder, metrics=["rouge1"]).scores["rouge1"]

    build(sample, "nearest", name="tagger")
    _, plain = score("consensus", "plain")
    run, guided = score("consensus:concepts=@tagger", "guided")
    assert guided > plain + 0.05
    assert "concepts" in run.manifest.stages[-1].facts["mix"]
    predicted = clefkit.predict(run, sample / "valid")
    assert predicted == {key: text.strip('"') for key, text in rows(run.folder / "run.csv").items()}
    with pytest.raises(UsageError, match="a run of taggers"):
        score("consensus:concepts=@plain", "wrong")


def test_retrieval_makes_the_same_choice_as_the_ensembler(sample):
    member = f"{RETRIEVAL},neighbours=9"
    own = build(sample, captioners=[f"{member},consensus=rouge1+cider"], name="own")
    nearest = build(sample, captioners=[member], name="nearest")
    ensemble = "consensus:utility=rouge1+cider,tune_for=none"
    pooled = build(sample, captioners=["@nearest"], ensemble=ensemble, members=1)
    assert rows(own.folder / "run.csv") == rows(pooled.folder / "run.csv")
    assert rows(own.folder / "run.csv") != rows(nearest.folder / "run.csv")
    with pytest.raises(UsageError, match="three neighbours or more"):
        registry.create("captioner", "retrieval:consensus=rouge1")
