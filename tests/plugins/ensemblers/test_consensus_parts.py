"""The parts of `consensus`: the ROUGE table, subsampling, splices, concept terms and mixes."""

import json
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clefkit.api import Evaluation, Example, Predictions, Reporter, TrainingData, parse_mix
from clefkit.store.steps import StepCache
from clefkit_plugins.ensemblers.consensus import (
    Consensus,
    by_keywords,
    by_names,
    learn_keywords,
)
from clefkit_plugins.ensemblers.pool import splices, subsample
from clefkit_plugins.metrics.overlap import Rouge1
from support import write
from support.captioning import FakeTaggerRun
from support.consensus import CORPUS, WORDS, choose, image

TEXTS = st.lists(st.sampled_from([*WORDS, "T2", "x-ray", ".", "é"]), max_size=6).map(" ".join)


@given(st.lists(TEXTS, min_size=1), st.lists(TEXTS, min_size=1), st.booleans())
def test_the_table_of_rouge_holds_what_it_measures(captions, references, old):
    rouge = Rouge1(cleaning="stopwords" if old else "numbers")
    ours = [caption for caption in captions for _ in references]
    pairs = Evaluation(ids=ours, predicted=ours, gold=references * len(captions))
    assert rouge.table(captions, references).ravel().tolist() == rouge.measure(pairs, Reporter())


def test_subsampled_references_keep_their_proportions():
    references = {"heavy": 0.5} | {str(number): 0.01 for number in range(50)}
    sample = subsample(references, 10)
    assert sample.pop("heavy") == 0.5
    assert list(sample.values()) == [0.1] * 5


def test_a_splice_can_beat_every_caption_that_was_offered():
    offers = [["chest ct left large shows a dog", "one cat shows a mass"]]
    references = [["mass large left ct chest" + f" {'z' * size}" * 9 for size in range(1, 31)]]
    spliced, _ = choose("weighting=0,1,splices=2", offers, references)
    assert spliced == ["chest ct left large shows a mass"]
    assert choose("weighting=0,1", offers, references)[0] == offers[0][:1]


PHRASES = st.lists(st.sampled_from(["a", "b", "c", "(d", "e)"]), min_size=3, max_size=12)


@given(PHRASES, PHRASES, PHRASES)
def test_a_splice_has_only_trigrams_of_its_two_captions(start, shared, end):
    def trigrams(words):
        padded = ["^", *words, "$"]
        return Counter(zip(padded, padded[1:], padded[2:], strict=False))

    first, second = [*start, *shared[:2], "x"], ["y", *shared[:2], *end]
    for text in splices(" ".join(first), " ".join(second)):
        assert trigrams(text.split()).keys() <= (trigrams(first) | trigrams(second)).keys()
        assert max(trigrams(text.split()).values()) == 1
        assert text.count("(") == text.count(")")


def test_matching_by_names_counts_the_words_of_each_concepts_name():
    names = {"C1": "Plain x-ray", "C2": "Lobe of the lung"}
    captions = ["X-Ray, plain: lung lobe.", "of the", "left lung"]
    assert by_names(captions, ("C1", "C2", "C3"), names).tolist() == [1, 0, 0.25]


def test_a_concept_is_known_by_the_words_of_its_captions_and_not_by_its_name():
    def examples(label, values):
        return [Example(**vars(image(at)), **{label: one}) for at, one in enumerate(values)]

    captioned = examples("caption", ["CT of a lung"] * 15 + ["X-ray of a lung"] * 15 + ["Rare"])
    keywords = learn_keywords(
        captioned, examples("concepts", [("CT",)] * 15 + [("XR",)] * 15 + [("CT",)])
    )
    captions = ["Lung CT", "X-ray computed tomography", "lung", "rare"]
    assert by_keywords(captions, ("CT", "new"), keywords).tolist() == [15 / 20, 0, 15 / 35, 1 / 6]
    assert by_keywords(captions[:1], ("CT", "XR"), keywords) == pytest.approx(
        (15 / 20 + 15 / 35) / 2
    )
    assert learn_keywords(captioned, []) == {}


def test_a_model_that_was_stored_without_keywords_matches_by_the_names(tmp_path):
    model = {"corpus": CORPUS, "names": {"C1": "Mass"}, "votes": None, "weights": [1, 0, 9]}
    write(tmp_path / "consensus.json", json.dumps(model))
    tags = FakeTaggerRun(TrainingData(train=[], tune=[]), [("C1",), ()], {})
    members = [Predictions(images=[image(0), image(1)], labels=[one] * 2) for one in ("ct", "mass")]

    def work(_, context):
        plugin = Consensus(utility="rouge1", concepts=tags)
        context.record(chosen=list(plugin.combine(members, tmp_path, context)))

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
