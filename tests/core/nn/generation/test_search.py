"""Beam search and sampling, on toy models whose every probability can be looked up."""

import math
import random
from collections import Counter
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from clefkit.api import ClefkitError, DecodingOptions
from clefkit.nn import VocabularyInfo, WordVocabulary, beam_search, sample, uncached_step
from clefkit.nn.generation.search import Hypotheses

START, END, A, B, STOP = range(5)
VOCABULARY = VocabularyInfo.of(["", "", "a", "b", "."], start=START, end=END, banned=[START])


def random_logits(image, caption):
    rng = random.Random(repr((image, caption)))
    return [rng.gauss(0, 1.5) for _ in range(5)]


def always(*probabilities):
    return lambda image, caption: torch.tensor(probabilities).log().tolist()


def stepper(images, logits=random_logits):
    rows = [(image, None) for image in images]

    def step(parents, tokens):
        nonlocal rows
        pairs = zip((rows[at] for at in parents), tokens.tolist(), strict=True)
        rows = [(image, () if past is None else (*past, token)) for (image, past), token in pairs]
        return torch.tensor([logits(*row) for row in rows])

    return step


def best(logits, **options):
    return beam_search(stepper([0], logits), 1, VOCABULARY, DecodingOptions(**options))[0][0].tokens


def exhaustive(image, options, term=lambda caption: 0):
    """Score every caption that the options allow, with none of the code under test."""
    scored = []
    for length in range(options.min_tokens, options.max_tokens + 1):
        for words in product((A, B, STOP), repeat=length):
            size = options.no_repeat_ngram
            ngrams = [words[at : at + size] for at in range(length - size + 1)] if size else []
            if set(words) == {STOP} or len(set(ngrams)) < len(ngrams):
                continue
            caption = words if length == options.max_tokens else (*words, END)
            total = sum(
                torch.tensor(random_logits(image, caption[:at])).log_softmax(0)[token].item()
                * (options.repetition_penalty if token in caption[:at] else 1)
                for at, token in enumerate(caption)
            )
            score = total / len(caption) ** options.length_penalty + term(caption)
            scored.append((score, list(caption)))
    return sorted(scored, reverse=True)


@settings(max_examples=25)
@given(
    images=st.lists(st.integers(0, 99), min_size=1, max_size=3),
    length_penalty=st.sampled_from([0, 0.7, 1]),
    repetition_penalty=st.sampled_from([1, 1.5]),
    no_repeat_ngram=st.sampled_from([0, 2, 3]),
    min_tokens=st.integers(1, 3),
)
def test_a_wide_beam_equals_exhaustive_search(images, **rules):
    options = DecodingOptions(beams=200, max_tokens=4, **rules)
    found = beam_search(stepper(images), len(images), VOCABULARY, options)
    for image, captions in zip(images, found, strict=True):
        scores, tokens = zip(*exhaustive(image, options), strict=True)
        assert [one.tokens for one in captions] == list(tokens)
        assert [one.score for one in captions] == pytest.approx(scores, abs=1e-4)


def test_one_beam_takes_the_likeliest_token_each_time():
    for image in range(20):
        (greedy,) = beam_search(stepper([image]), 1, VOCABULARY, DecodingOptions(max_tokens=30))[0]
        for at, token in enumerate(greedy.tokens):
            past = tuple(greedy.tokens[:at])
            allowed = (A, B, STOP, END) if {A, B} & set(past) else (A, B, STOP)
            assert token == max(allowed, key=random_logits(image, past).__getitem__)


def test_a_narrow_search_gives_the_same_captions_alone_and_in_a_batch():
    options = DecodingOptions(beams=3, max_tokens=12)
    together = beam_search(stepper(range(9)), 9, VOCABULARY, options)
    assert together == [
        beam_search(stepper([image]), 1, VOCABULARY, options)[0] for image in range(9)
    ]
    assert {len(captions) for captions in together} == {3}


@pytest.mark.parametrize(("decode", "batch"), [(beam_search, 3), (sample, [[0, 1], [2], [3, 4]])])
def test_a_function_of_the_whole_caption_gives_what_a_step_with_state_gives(decode, batch):
    def next_logits(images, tokens):
        assert (tokens[:, 0] == START).all()
        rows = zip(images.tolist(), tokens[:, 1:].tolist(), strict=True)
        return torch.tensor([random_logits(image, tuple(caption)) for image, caption in rows])

    rest = (batch, VOCABULARY, DecodingOptions(beams=3, max_tokens=12))
    assert decode(uncached_step(next_logits), *rest) == decode(stepper(range(3)), *rest)


@pytest.mark.parametrize("shape", [(2, 1, 5), (2, 4), (1, 5)])
def test_logits_of_another_shape_are_refused(shape):
    with pytest.raises(ClefkitError, match=r"must have the shape \(2, 5\)"):
        beam_search(lambda *_: torch.zeros(shape), 2, VOCABULARY, DecodingOptions())


def test_a_guide_adds_its_term_once_and_steers_a_narrow_search():
    def guide(images, captions):
        return 10.0 * (captions == torch.tensor([A, B])[images, None]).sum(dim=1)

    options = DecodingOptions(beams=200, max_tokens=3)
    wide = beam_search(stepper([0, 1]), 2, VOCABULARY, options, guide)[1]
    expected = exhaustive(1, options, lambda caption: 10 * caption.count(B))
    assert [one.score for one in wide] == pytest.approx([score for score, _ in expected], abs=1e-4)
    model = stepper([0, 1], always(0, 0.2, 0.4, 0.3, 0.1))
    narrow = beam_search(model, 2, VOCABULARY, DecodingOptions(beams=2, max_tokens=3), guide)
    assert [captions[0].tokens for captions in narrow] == [[A, A, A], [B, B, B]]


def test_a_caption_has_a_word_and_no_banned_symbol_whatever_the_model_prefers():
    assert best(always(0.5, 0.4, 0.06, 0.03, 0.01)) == [A, END]
    assert best(always(0.4, 0.2, 0.04, 0.06, 0.3), max_tokens=3) == [STOP, STOP, B]


def test_a_caption_ends_when_blocking_leaves_nothing_else():
    assert best(always(0, 0.1, 0.4, 0.3, 0.2), no_repeat_ngram=1, min_tokens=9) == [A, B, STOP, END]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"top_p": 1}, (5, 3, 2)),
        ({"top_p": 0.7}, (5, 3, 0)),
        ({"top_p": 0.01}, (1, 0, 0)),
        ({"top_k": 2}, (5, 3, 0)),
        ({"top_k": 99, "temperature": 0.5}, (25, 9, 4)),
    ],
)
def test_samples_follow_the_distribution(options, weights):
    model = stepper([0], always(0.5, 0, 0.25, 0.15, 0.1))
    (found,) = sample(model, [range(1500)], VOCABULARY, DecodingOptions(max_tokens=2, **options))
    counts = Counter(one.tokens[0] for one in found)
    for token, weight in zip((A, B, STOP), weights, strict=True):
        assert counts[token] / 1500 == pytest.approx(weight / sum(weights), abs=0.04 * bool(weight))
    assert found == sorted(found, reverse=True)


def test_a_sample_depends_only_on_its_image_and_seed():
    options = DecodingOptions(top_p=0.95, max_tokens=10)

    def draw(images):
        seeds = [[image, image + 50] for image in images]
        return dict(zip(images, sample(stepper(images), seeds, VOCABULARY, options), strict=True))

    assert draw([0, 1, 2, 3, 4]) == draw([4, 2]) | draw([3]) | draw([1, 0])


@pytest.mark.parametrize("fault", [math.nan, math.inf])
@pytest.mark.parametrize("token", [START, END, A])
@pytest.mark.parametrize("options", [{}, {"beams": 3}, {"top_k": 2}, {"top_p": 0.5}])
def test_one_logit_that_is_not_finite_stops_the_decoding(fault, token, options):
    def logits(image, caption):
        return [fault if (image, len(caption), at) == (1, 2, token) else 0.0 for at in range(5)]

    options = DecodingOptions(min_tokens=4, max_tokens=4, **options)
    decode, batch = (sample, [[0], [1]]) if options.samples else (beam_search, 2)
    with pytest.raises(ClefkitError, match=r"not finite.*precision=fp32"):
        decode(stepper([0, 1], logits), batch, VOCABULARY, options)


def test_penalties_and_bans_never_make_the_cpu_wait_for_a_device():
    options = DecodingOptions(repetition_penalty=2, no_repeat_ngram=2, max_tokens=4)
    beams, waits = Hypotheses([1], VOCABULARY, options), []
    for token in (A, B, A):
        beams.extend(torch.tensor([0]), torch.tensor([token]), torch.zeros(1))

    class Waits(TorchDispatchMode):
        """Notes the operations whose result's shape, or Python value, depends on the data."""

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            name = operation.__name__.split(".")[0]
            indices = args[1] if name in ("index", "index_put_") else ()
            by_mask = any(getattr(one, "dtype", None) == torch.bool for one in indices)
            if by_mask or name in ("nonzero", "_local_scalar_dense", "equal"):
                waits.append(name)
            return operation(*args, **kwargs or {})

    with Waits():
        scores = beams.next_log_probs(lambda *_: torch.zeros(1, 5))
    assert waits == []
    assert scores[0].isfinite().tolist() == [False, True, True, False, True]


@given(st.text())
def test_words_come_back_as_they_were_written(text):
    text = f"T2-weighted (3.5 × 2 cm², p < 0.05), Sjögren's <end> {text}"  # noqa: RUF001
    vocabulary = WordVocabulary().extended([text], min_count=1)
    assert vocabulary.decode(vocabulary.encode(text)) == " ".join(text.split())


def test_a_rare_spelling_takes_the_common_one_and_a_rare_word_is_never_written():
    vocabulary = WordVocabulary().extended(["CT Axial axial", "CT ct Axial axial rare"], 2)
    tokens = vocabulary.encode("ct rare Axial axial")
    assert (tokens[1], vocabulary.decode(tokens)) == (vocabulary.unknown, "CT Axial axial")


def test_a_limit_keeps_the_commonest_words_counting_all_their_spellings():
    captions = ["rare mass mass mass Left left LEFT lEFT", "CT CT CT CT CT ct ct"]
    vocabulary = WordVocabulary().extended(captions, 1, limit=2)
    assert vocabulary.tokens[3:] == ["CT", "Left"]
    assert vocabulary.decode(vocabulary.encode("left mass ct")) == "Left CT"
    assert vocabulary.extended(captions, 1, limit=1).tokens == vocabulary.tokens
    assert vocabulary.extended(["new new CT other"], 1, limit=2).tokens[3:] == ["CT", "Left", "new"]
