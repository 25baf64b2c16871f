"""Explaining a caption: its clinical phrases, their regions, and what supports them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import clefkit
from clefkit.api import FinishedRun
from clefkit.api.phrases import clinical_phrases
from support import build, write
from support.squares import CYST, NODULE, PLACES, Describer, brightness, holds


def explain(run, number=3, **options):
    result = clefkit.explain(run, f"data/test/test_{number}.png", out="page.html", **options)
    return result, {one.text: one for one in result.images[0].phrases}


@pytest.mark.parametrize(
    ("caption", "phrases"),
    [
        (
            "Axial CT scan showing a 3.5 x 2 cm cystic mass (white arrow) in the left lower lobe.",
            ["Axial CT scan", "3.5 x 2 cm", "cystic mass", "left lower lobe"],
        ),
        (
            "(A) T2-weighted image. Figure 2 shows white matter.",
            ["T2-weighted image", "white matter"],
        ),
        ("No effusion or mass, but severe AS.", ["no effusion", "no mass", "severe AS"]),
        ("CT without contrast showed a liver cyst", ["CT", "without contrast", "liver cyst"]),
        ("CT without contrast of the head, edema", ["CT", "without contrast", "head", "edema"]),
        ("MRI without contrast, fluid (F)", ["MRI", "without contrast", "fluid"]),
        ("no air and a large effusion", ["no air", "large effusion"]),
        ("No sign of air, blood or pus in the lung", ["no air", "no blood", "no pus", "lung"]),
        ("The kidney is not enlarged", ["kidney", "not enlarged"]),
        ("Air is not seen in fat", ["Air is not seen", "fat"]),
        ("Image of the patient.", []),
        ("Masses near a mass", ["Masses"]),
    ],
)
def test_a_captions_phrases(caption, phrases):
    assert [one.text for one in clinical_phrases(caption)] == phrases


@pytest.mark.parametrize(
    ("phrase", "caption", "supports"),
    [
        ("left pleural effusion", "Pleural effusions, larger on the left.", True),
        ("left pleural effusion", "A right pleural effusion.", False),
        ("pleural effusion", "There is no evidence of pleural effusion.", False),
        ("pleural effusion", "No mass. A pleural effusion.", True),
        ("pleural effusion", "CT without contrast showing a pleural effusion.", True),
        ("no fracture", "The skull, without fractures.", True),
        ("no fracture", "A fracture.", False),
        ("pneumothorax", "Pneumothorax is not seen", False),
        ("contrast CT", "Non-contrast CT", False),
        ("noncontrast CT", "Non contrast CT", True),
        ("contrast-enhanced CT scan", "CT, contrast enhanced", True),
        ("4 cm", "A 4cm mass", True),
        ("4 cm", "A 4.5 cm mass", False),
    ],
)
def test_what_supports_a_phrase(phrase, caption, supports):
    [found] = clinical_phrases(phrase)
    assert found.is_in(caption) == supports


@given(st.lists(st.sampled_from(["no", "a", "4", "cm", ".", "arrow", "mass", "İ"]) | st.text()))
def test_any_caption_has_its_own_phrases_at_separate_places(words):
    caption = " ".join(words)
    phrases = clinical_phrases(caption)
    assert all(one.is_in(caption) and one.share_in(caption) == 1 for one in phrases)
    edges = [at for span in sorted(s for one in phrases for s in one.spans) for at in span]
    assert edges == sorted(edges)


def test_each_phrase_gets_its_region_and_an_invented_one_is_marked(squares):
    result, phrases = explain(build(squares, captioners=["describer"], post=["inventor"]))
    assert list(phrases) == ["Radiograph", "nodule", "cyst", "fracture"]
    for text, cui in {"nodule": NODULE, "cyst": CYST}.items():
        assert holds(phrases[text].heat_map.box, PLACES[cui])
        assert phrases[text].heat_map.faithfulness.drop == 1
    assert [text for text, one in phrases.items() if one.unsupported] == ["fracture"]
    [image] = result.images
    assert image.other_candidates == 0  # A draft is no evidence for its own revision.
    assert phrases["cyst"].neighbours == [
        one.id for one in image.neighbours if "cyst" in one.caption
    ]
    assert phrases["cyst"].neighbours


def test_another_candidate_supports_a_phrase_and_with_nothing_to_check_by_none_is_marked(squares):
    _, phrases = explain(build(squares, captioners=["describer:also=Cysts"]), neighbours=0)
    assert {text: one.candidates for text, one in phrases.items() if not one.unsupported} == {
        "cyst": 1
    }
    result, phrases = explain(build(squares, captioners=["describer"]), neighbours=0)
    assert not any(one.unsupported for one in phrases.values())
    assert "Support" in result.left_out


def test_an_ensembles_members_share_a_phrase_by_their_candidates(squares):
    members = ["describer", "describer:also=Cysts"]
    _, phrases = explain(build(squares, captioners=members, ensemble="consensus:tune_for=none"))
    assert [round(one.share, 2) for one in phrases["nodule"].members] == [0.67, 0.33]
    assert [one.share for one in phrases["cyst"].members] == [0.5, 0.5]
    assert (phrases["nodule"].candidates, phrases["cyst"].candidates) == (1, 2)


def test_only_a_later_stage_may_read_the_pixels(squares):
    assert explain(build(squares, captioners=["constant"]))[1]["Radiograph"].heat_map is None
    _, phrases = explain(build(squares, captioners=["constant"], post=["inventor:looks=true"]))
    assert holds(phrases["fracture"].heat_map.box, PLACES[CYST])


class Hinted(Describer):
    name = "hinted"
    hints: FinishedRun

    def caption(self, images, folder, context):
        assert self.hints.predict(images).labels == [(CYST,)] * len(images)
        return super().caption(images, folder, context)


def test_a_hint_from_a_file_of_rows_follows_the_hidden_copies(squares):
    ids = [path.stem for path in squares.glob("*/*.png")]
    write("mine.csv", "".join(["ID,CUIs\n", *(f"{key},{CYST}\n" for key in ids)]))
    build(squares, "@mine.csv", name="tags")
    _, phrases = explain(build(squares, captioners=[Hinted(hints="@tags")]))
    assert holds(phrases["nodule"].heat_map.box, PLACES[NODULE])


def test_a_member_that_is_a_run_brings_its_candidates(squares):
    build(squares, captioners=["describer:also=Cysts"], post=["inventor"], name="inner")
    result, phrases = explain(build(squares, captioners=["@inner"]), neighbours=0)
    assert (result.images[0].other_candidates, phrases["cyst"].candidates) == (1, 1)
    assert holds(phrases["nodule"].heat_map.box, PLACES[NODULE])


class Picky(Describer):
    name = "picky"

    def caption(self, images, folder, context):
        values = (brightness(image) for image in images)
        return ["Cyst" if one[CYST] - one[NODULE] > 0.5 else "Normal" for one in values]


def test_a_model_that_treats_one_image_like_any_stand_in_still_reads_pixels(squares):
    files = [f"data/test/test_{number}.png" for number in (0, 2)]
    result = clefkit.explain(build(squares, captioners=[Picky()]), files, out="page.html")
    assert result.left_out == {}
    assert result.images[1].phrases[0].heat_map.box
