"""Which captions count as ill-formed."""

import pytest

from clefkit.api import Grammar
from clefkit.scoring.style import measure_style, style_cells, style_headings
from support import build, rows, write

GRAMMAR = Grammar(["CT of the chest showing a mass in the lung.", "It is of note. The end"])


@pytest.mark.parametrize(
    ("caption", "fault"),
    [
        ("Ultrasound showing a mass in the left and", "it ends in 'and'"),
        ("CT of the.", "it ends in 'the'"),
        ("A mass (arrow) with a", "it ends in 'a'"),
        ("Ultrasound image of the showing a mass", "no training caption has 'the showing'"),
        ("A mass of in the lung", "no training caption has 'of in'"),
        ("It is of the lung", "no training caption has 'is of the'"),
        ("A mass (arrow", "it leaves a bracket open"),
        ("MRI OF THE LIVER. A mass in the liver (arrow).", None),
        ("A mass is seen, as. In the lung", None),
        ("The same lung as seen in panel A", None),
        ("A mass (a)", None),
        ("Severe AS.", None),
        ("Image of in-phase MRI", None),
        ("", None),
    ],
)
def test_a_fault_is_named(caption, fault):
    assert GRAMMAR.fault(caption) == fault


@pytest.mark.parametrize(
    ("caption", "fault"),
    [
        ("A mass in the left", "it ends in 'left'"),
        ("A mass in the left (arrow).", "it ends in 'left'"),
        ("A mass in the large.", "it ends in 'large'"),
        ("A mass in the left lung (left)", None),
        ("A mass on the left.", None),
        ("A mass in the hilar", None),  # Too rare to judge.
    ],
)
def test_a_common_word_that_seldom_ends_a_sentence_dangles(caption, fault):
    usual = ["Chest film: a large mass in the left lung (arrow)."] * 60
    rare = ["A mass on the left.", "A mass in the hilar region."]
    assert Grammar(usual + rare).fault(caption) == fault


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
