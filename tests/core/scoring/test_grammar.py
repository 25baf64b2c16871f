"""Which captions count as ill-formed."""

import pytest

from clefkit.api import Grammar
from clefkit.scoring.style import measure_style, style_cells, style_headings
from support import build, rows, write

GRAMMAR = Grammar([])


@pytest.mark.parametrize(
    ("caption", "fault"),
    [
        ("Ultrasound showing a mass in the left lobe and", "it ends in 'and'"),
        ("CT of the.", "it ends in 'the'"),
        ("A mass (arrow) with a", "it ends in 'a'"),
        ("A mass measuring.", "it ends in 'measuring'"),
        ("A mass (arrow", "it leaves a bracket open"),
        ("Radiograph and spleen)", "it closes a bracket that is not open"),
        ("B-year-old woman", "'B-year-old' lacks a number"),
        ("CT showing a small bowel loops", "'a small bowel loops' has the wrong article"),
        ("Ultrasound image of the showing a mass", "'the showing' cannot be said"),
        ("A mass of in the lung", "'of in' cannot be said"),
        ("Axial CT scan of the left.", "'the left' lacks a noun"),
        ("A mass in the left (arrow).", "'the left' lacks a noun"),
        ("A mass in left lower", "'in left lower' lacks a noun"),
        ("CT showing a 4 cm in the left lower lobe", "'a 4 cm' lacks a noun"),
        ("CT showing a 4.5 x 3cm in the liver", "'a 4.5 x 3cm' lacks a noun"),
        ("CT showing a well-defined in the liver", "'a well-defined' lacks a noun"),
        ("CT showing a large, hypodense.", "'a large , hypodense' lacks a noun"),
        ("Axial contrast-enhanced.", "'axial contrast-enhanced' lacks a noun"),
        ("Coronal T2 weighted", "'coronal t2-weighted' lacks a noun"),
        ("CT showing an well-defined mass", "'an well' has the wrong article"),
        ("A mass in the liver in the liver", "'in the liver in the liver' repeats itself"),
        ("Chest X-ray of the chest", "'chest x-ray of the chest' repeats itself"),
        ("CT of the abdomen and abdomen", "'abdomen and abdomen' repeats itself"),
        ("CT of the computed tomography", "'ct of the computed tomography' repeats itself"),
        ("The right side of the left side", "'right side of the left side' contradicts itself"),
        ("Right lobe of the left lung", "'right lobe of the left lung' contradicts itself"),
        ("Bilateral fluid in left lung", "'bilateral fluid in left lung' contradicts itself"),
    ],
)
def test_a_fault_is_named_with_no_training_captions(caption, fault):
    assert GRAMMAR.fault(caption) == fault


@pytest.mark.parametrize(
    "caption",
    [
        "Axial CT scan of the abdomen.",
        "Chest X-ray.",
        "MRI OF THE LIVER. A mass in the liver (arrow).",
        "The same lung as seen in panel A",
        "A and B show a mass (a)",
        "Severe AS.",
        "a) CT of a large series of a calcified pancreas",
        "The mass on the left has moved toward the right",
        "An MRI of a one-year-old boy, with an hourglass stomach",
        "Image of in-phase MRI",
        "A mass on the left, and a shift to the right.",
        "A mass located in the spinal canal is demonstrated.",
        "It appears to be mild to moderate in size, measuring 4 cm.",
        "A 4 cm mass in the right and left lobes",
        "Bilateral nodules in the right upper and left lower lobes",
        "The left atrium and the right atrium",
        "The right lobe of the right lung",
        "",
    ],
)
def test_a_sound_caption_passes(caption):
    assert GRAMMAR.fault(caption) is None


def test_a_common_word_that_never_ends_a_phrase_in_training_is_no_noun():
    grammar = Grammar(["CT showing a lymph node."] * 30 + ["CT of the bile duct."])
    assert grammar.fault("CT showing a lymph.") == "'a lymph' lacks a noun"
    assert grammar.fault("CT showing a node.") is grammar.fault("CT of the bile.") is None


def test_as_a_utility_it_keeps_consensus_from_an_ill_formed_caption(sample):
    write(
        "fixed.py",
        "from clefkit.api import Captioner\n"
        "class Fixed(Captioner):\n"
        "    def fit(self, *_): pass\n"
        "    def caption(self, images, *_):\n"
        "        return [['A mass in the', 'A mass in the', 'A mass.'] for _ in images]\n",
    )
    for utility, expected in (("rouge1", "A mass in the"), ("rouge1+well_formed", "A mass.")):
        ensemble = f"consensus:utility={utility},tune_for=none"
        run = build(sample, captioners=["./fixed.py:Fixed"], members=1, ensemble=ensemble)
        assert {*rows(run.folder / "submission.csv").values()} == {expected}


def test_the_share_is_a_column_that_older_runs_lack():
    style = measure_style(["CT of the", "CT", "CT", "CT of the lung"], GRAMMAR)
    assert (style_headings(style)[-1], style_cells(style)[-1]) == ("ill-formed", "25.0%")
    del style["ill_formed"]
    assert len(style_headings(style)) == len(style_cells(style)) == 3
