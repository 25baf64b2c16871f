from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clefkit.nn.text.tokenization import CaptionTokenizer
from support.tiny_text_models import tokenizer_of

FAMILIES = ["gpt2", "bart", "t5", "bert"]
CAPTIONS = [
    "Chest X-ray shows a 3.5 cm mass (arrow), e.g. in the left lung.",
    "T2-weighted MRI of Sjögren's disease. The CT scan is 50% larger: 1,200 mm² and/or more.",
    'A "target" sign of 2 \u00d7 3 ± 1 µm, with p < 0.05 [4].',
]


@cache
def wrapped(family):
    return CaptionTokenizer.wrap(tokenizer_of(family))


def adapted(family, captions=CAPTIONS):
    return wrapped(family).adapted_to(captions)


@pytest.mark.parametrize("family", FAMILIES)
def test_captions_survive_the_round_trip_and_a_reload(family, tmp_path):
    adapted(family).save(tmp_path)
    tokenizer = CaptionTokenizer.load(tmp_path)
    assert [tokenizer.decode(tokenizer.encode(text)) for text in CAPTIONS] == CAPTIONS


@pytest.mark.parametrize("family", ["gpt2", "bart", "t5"])
@given(words=st.lists(st.text(st.characters(categories="LNP"), min_size=1), max_size=4))
def test_any_training_caption_comes_back_exactly(family, words):
    text = " ".join(words)
    tokenizer = wrapped(family).adapted_to([text])
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("family", FAMILIES)
def test_adapting_keeps_the_pretrained_ids(family):
    original = tokenizer_of(family)
    text = "the chest scan 12"
    assert adapted(family).encode(text) == original.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("family", ["bart", "t5", "bert"])
def test_a_source_is_framed_as_the_model_expects_after_cutting(family):
    tokenizer, text = adapted(family), "the chest scan shows the left lung"
    expected = tokenizer_of(family).encode(text, truncation=True, max_length=5)
    assert tokenizer.frame(tokenizer.encode(text), 5) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_no_special_token_is_read_from_text_or_written_to_it(family):
    tokenizer = adapted(family)
    unwanted = [*tokenizer.banned_ids(len(tokenizer) + 2), tokenizer.end_id]
    assert {len(tokenizer) + 1, tokenizer.pad_id, tokenizer.start_id} <= set(unwanted)
    assert tokenizer.end_id not in tokenizer.banned_ids(len(tokenizer))
    assert not set(tokenizer.encode("a </s> [SEP] <|endoftext|> <pad> 肺")) & set(unwanted)
    assert tokenizer.decode(unwanted + tokenizer.encode("Lung") + unwanted) == "Lung"


@pytest.mark.parametrize("family", ["t5", "bert"])
def test_tokens_added_to_a_checkpoint_keep_their_ids(family):
    original = tokenizer_of(family)
    original.add_tokens(["deidentified"])
    tokenizer = CaptionTokenizer.wrap(original).adapted_to(["5 ± 1"])
    assert tokenizer.encode("deidentified") == [len(original) - 1]
    assert tokenizer.decode(tokenizer.encode("5 ± 1")) == "5 ± 1"


def test_half_a_character_and_line_breaks_are_not_written():
    tokenizer = adapted("gpt2")
    assert tokenizer.decode(tokenizer.encode("5\n±")[:-1]) == "5"


def test_a_capital_that_opens_a_sentence_is_not_learned():
    tokenizer = adapted("bert", ["Chest CT. Chest CT.", "CT of the chest."])
    assert tokenizer.decode(tokenizer.encode("left chest ct")) == "Left chest CT"
