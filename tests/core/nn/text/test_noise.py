from itertools import pairwise, permutations

import numpy as np
import pytest

from clefkit.nn.text import noise

TOKENS = list(range(10_000))
MASK = -1


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_token_masking_replaces_some_tokens_in_place(rng):
    noisy = noise.mask_tokens(TOKENS, MASK, rng)
    assert all(new in (old, MASK) for old, new in zip(TOKENS, noisy, strict=True))
    assert noisy.count(MASK) == pytest.approx(1500, rel=0.1)


def test_deletion_drops_some_tokens_without_a_trace_but_never_all(rng):
    noisy = noise.delete_tokens(TOKENS, rng)
    assert noisy == sorted(set(noisy) & set(TOKENS))
    assert len(TOKENS) - len(noisy) == pytest.approx(1500, rel=0.1)
    assert all(noise.delete_tokens([7], rng) == [7] for _ in range(50))


def test_span_masking_puts_one_mask_for_about_three_tokens(rng):
    noisy = noise.mask_spans(TOKENS, MASK, rng)
    kept = [token for token in noisy if token != MASK]
    assert kept == sorted(set(kept))
    assert len(kept) == 7000
    assert 3000 / noisy.count(MASK) == pytest.approx(3, rel=0.1)
    assert all(b == a + 1 for a, b in pairwise(noisy) if MASK not in (a, b))
    assert sum(token < 5000 for token in kept) == pytest.approx(3500, rel=0.05)


def test_permutation_gives_every_order_of_whole_sentences(rng):
    sentences = ["A mass of 3.5 cm.", "See Fig. 2.", "No effusion."]
    seen = {noise.permute_sentences(" ".join(sentences), rng) for _ in range(100)}
    assert seen == {" ".join(order) for order in permutations(sentences)}


def test_rotation_starts_at_any_other_word(rng):
    assert {noise.rotate("a b c", rng) for _ in range(50)} == {"b c a", "c a b"}


def test_each_noise_is_used_about_half_the_time_and_one_always(rng, monkeypatch):
    names = ["mask_tokens", "delete_tokens", "mask_spans", "permute_sentences", "rotate"]
    for name in names:
        monkeypatch.setattr(noise, name, lambda marks, *_, name=name: [*marks, name])
    drawn = [noise.corrupt("", list, MASK, rng) for _ in range(1000)]
    assert all(drawn)
    for name in names:
        assert sum(name in marks for marks in drawn) == pytest.approx(516, rel=0.1)


@pytest.mark.parametrize("caption", ["", "a", "a b"])
def test_the_shortest_captions_survive(caption, rng):
    for _ in range(100):
        assert bool(noise.corrupt(caption, str.split, MASK, rng)) == bool(caption)
