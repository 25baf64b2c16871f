"""Which words count as findings that a system names too often."""

import pytest

from clefkit.pipeline.plausibility import overnaming_warnings
from clefkit.scoring.findings import Findings, describe
from clefkit.store.manifest import StageScores

TRAINING = ["Axial CT of the chest showing a mass in the lung."] * 2 + ["CT of a cyst"]


def overnamed(captions, references):
    gold = {str(at): text for at, text in enumerate(references)}
    return Findings(gold, TRAINING).overnamed(dict(zip(gold, captions, strict=True)))


@pytest.mark.parametrize(
    ("caption", "words"),
    [
        ("Axial CT of the chest showing a mass in the lung.", ["mass"]),
        ("Masses in the chest", ["masses"]),  # Training tells, wherever the caption has it.
        ("MRI of the knee showing a well-defined tear (white arrow)", ["well-defined", "tear"]),
        ("Coronal T2-weighted MRI of the knee and ankle.", []),
        ("CT showing no mass.", []),
        ("CT showing a 2.5 cm mass.", ["cm", "mass"]),
    ],
)
def test_a_finding_counts_but_no_modality_region_or_denial(caption, words):
    assert [found.word for found in overnamed([caption] * 20, ["Follow-up."] * 20)] == words


def test_a_reference_names_a_finding_in_any_form_but_a_denial():
    references = ["Two masses."] * 4 + ["No mass."] * 36
    found = overnamed(["CT showing a mass."] * 25 + ["CT."] * 15, references)
    assert describe(found) == '"mass": 62% of captions, 10% of references'


@pytest.mark.parametrize(
    ("named", "images", "shown", "warned"),
    [(8, 20, 0, 0), (9, 20, 1, 1), (9, 200, 0, 0), (20, 200, 1, 0), (21, 200, 1, 1)],
)
def test_an_excess_must_be_large_and_beyond_chance(named, images, shown, warned):
    found = overnamed(["A mass."] * named + ["CT."] * (images - named), ["CT."] * images)
    row = StageScores(label="run", tune={}, valid={}, threshold_curve=[], overnamed=found)
    assert (len(found), len([*overnaming_warnings(row)])) == (shown, warned)
