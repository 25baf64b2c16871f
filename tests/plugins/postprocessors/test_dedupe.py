import pytest
from hypothesis import given
from hypothesis import strategies as st

from clefkit.api import Predictions
from clefkit.nn.text.sentences import is_finished, split_sentences
from clefkit_plugins.postprocessors.dedupe import Dedupe

WORDS = ["CT", "mass", "mass.", "Mass.", "3.5", "cm.", "Fig.", "2.", "e.g.", "(A).", "?", "..."]
CAPTIONS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map(" ".join)


def dedupe(caption, **options):
    drafts = Predictions(images=[None], labels=[caption])
    (revised,) = Dedupe(**options).revise(drafts, None, None)
    return revised


@pytest.mark.parametrize(
    ("draft", "expected"),
    [
        ("Chest CT. A mass. A mass. Chest CT.", "Chest CT. A mass."),
        ("Chest CT. CHEST  CT!", "Chest CT."),
        ("ct scan. ct scan. a mass in the", "ct scan."),
        ("A mass (arrow.) The lesion is in the", "A mass (arrow.)"),
        ("A mass of 3.5 cm. A mass of 3.5 cm. A mass of 3.5", "A mass of 3.5 cm."),
        ("Chest CT. The mass of Fig. 2 and the", "Chest CT."),
        ("Chest CT. The same as in Fig.", "Chest CT."),
        ("Hepatitis B. Hepatitis B.", "Hepatitis B."),
        ("Is it a mass? Is it a mass?", "Is it a mass?"),
    ],
)
def test_repeats_and_tails_are_dropped(draft, expected):
    assert dedupe(draft) == expected


@pytest.mark.parametrize(
    "caption",
    [
        "Chest X-ray with no full stop",
        "A mass of 3.5 cm in the liver",
        "The lesion of Fig. 2 after surgery",
        "Soft tissue, e.g. Hoffa's fat pad",
        "soft tissue (i.e. fat) vs. bone",
        "Figure 2. Axial CT of the chest",
        "Fig. 2b. Axial CT of the chest",
        "Case 1. Axial CT of the chest",
        "A. Axial CT of the chest",
        "abscess caused by e. coli",
        "A mass 3 cm. in diameter",
        "CT of pt. with a mass",
        "Patient No. 3 of Smith et al. (2010)",
        "A mass of 3.5 cm. A mass of 35 cm.",
        "Size < 5 mm. Size > 5 mm.",
        ".",
    ],
)
def test_sound_captions_are_left_alone(caption):
    assert dedupe(caption) == caption


def test_a_kept_tail_is_still_dropped_if_it_is_a_repeat():
    assert dedupe("Chest CT. A mass", keep_tail=True) == "Chest CT. A mass"
    assert dedupe("Chest CT. Chest CT", keep_tail=True) == "Chest CT."


@given(CAPTIONS)
def test_splitting_loses_nothing_and_the_first_sentence_always_stays(caption):
    sentences = split_sentences(caption)
    assert " ".join(sentences) == caption
    assert sentences[0]
    assert dedupe(caption).startswith(sentences[0])


def test_a_sentence_that_ends_in_an_acronym_is_finished():
    assert is_finished("The tumour shrank after RT.")
    assert not is_finished("A mass in the Rt.")
