"""The cost of a token in `cnn-rnn` does not grow with the number of words in the data."""

import pytest

from support.neural_captioners import CaptionerHarness

SMALL = {"embedding": 8, "hidden": 8}


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    return CaptionerHarness(tmp_path_factory.mktemp("vocabulary"))


def wordy(harness, words):
    """Each caption is `Chest`, and then this many words of its own, four times over."""
    return harness.relabelled(
        lambda one: "Chest " + "".join(f"w{one.id}x{at} " for at in range(words)) * 4
    )


def tokens(run):
    return run.model().decoder.vocabulary.tokens


def test_ten_times_the_words_give_no_more_weights_by_default(harness):
    runs = [harness.fit("gru", wordy(harness, words), **SMALL) for words in (130, 1300)]
    few, many = (sum(weight.numel() for weight in run.model().parameters()) for run in runs)
    assert many == few


@pytest.mark.parametrize("decoding", [{"beams": 4}, {"top_p": 1}])
def test_words_outside_the_limit_leave_no_mark_in_a_caption(harness, decoding):
    run = harness.fit("gru", wordy(harness, 20), "limited", max_vocabulary=10, epochs=2, **SMALL)
    decoder = run.model().decoder
    assert decoder.network.word_bias.argmax() == decoder.vocabulary.unknown
    found = harness.caption(run, candidates=4, min_tokens=5, max_tokens=5, **decoding)
    for caption in (caption for candidates in found for caption in candidates):
        assert len(caption.split()) == 5
        assert set(caption.split()) <= set(tokens(run)[3:])


def test_init_keeps_every_word_of_its_run_and_carries_its_limit(harness):
    data = wordy(harness, 130)
    start = harness.fit("gru", data, max_vocabulary=None, **SMALL)
    assert len(tokens(start)) == 3 + 1 + 24 * 130
    further = harness.fit("gru", data, init=start, max_vocabulary=10)
    assert tokens(further) == tokens(start)
    assert further.plugin.carried_options()["max_vocabulary"] is None
