"""`concept_f1`: which names it finds, and how the data's names reach it in each of its uses."""

import shutil

import pytest

import clefkit
from clefkit.api import ClefkitError, Evaluation, Reporter
from clefkit_plugins.metrics.concept_f1 import ConceptF1, NameFinder
from support import build

NAMES = ["Pleural effusion", "Effusion (substance)", "Liver", "Arteries", "Mass", "Abscess"]


def value(predicted, gold, names=NAMES):
    by_cui = {f"C{number}": name for number, name in enumerate(names)}
    evaluation = Evaluation(ids=["1"], predicted=[predicted], gold=[gold], names=by_cui)
    (found,) = ConceptF1().measure(evaluation, Reporter())
    return found


@pytest.mark.parametrize(
    ("predicted", "gold", "expected"),
    [
        ("A mass in the liver.", "LIVER, with an abscess and a pleural effusion", 2 / 5),
        ("Liver liver liver", "The liver", 1),
        ("Two masses, abscesses and an artery", "A mass, an abscess, arteries", 1),
        ("Delivery of a massive dose", "A mass in the liver", 0),
        ("An effusion", "A pleural effusion", 0),
        ("", "The liver", 0),
        ("The liver", "Before treatment", None),
        ("", "", None),
    ],
)
def test_it_is_the_f1_of_the_names_in_the_two_captions(predicted, gold, expected):
    assert value(predicted, gold) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "caption"),
    [
        ("Structure of left lower lobe of lung", "left lower lobe of the lung"),
        ("Bone structure of proximal radius", "proximal radius"),
        ("Colon structure (body structure)", "colon"),
        ("Entire distal phalanx (body structure)", "distal phalanx"),
        ("Acute appendicitis NOS (disorder)", "acute appendicitis"),
        ("Hernia, Inguinal", "inguinal hernia"),
        ("Stent, device", "stent"),
        ("Transverse - anatomical location", "transverse"),
        ("Chest, abdomen, and pelvis", "chest, abdomen and pelvis"),
        ("X-Ray Computed Tomography", "x ray computed tomography"),
    ],
)
def test_a_name_is_found_as_a_caption_says_it(name, caption):
    assert value(caption, f"Image of the {caption}.", [name]) == 1


@pytest.mark.parametrize(
    ("caption", "present", "absent"),
    [
        ("No pleural effusion", "", "pleural effusion"),
        ("No effusion or pneumothorax. A mass.", "mass", "effusion, pneumothorax"),
        ("Liver without mass, effusion, or any cyst", "liver", "mass, effusion, cyst"),
        ("Effusion is not seen", "", "effusion"),
        ("The mass in the liver is no longer visible", "liver", "mass"),
        ("Effusion and pneumothorax were not detected", "", "effusion, pneumothorax"),
        ("A mass is seen and effusion cannot be seen", "mass", "effusion"),
        ("CT without contrast shows a mass", "mass", "contrast"),
        ("Non-contrast CT of a mass", "mass", "contrast"),
        ("CT with and without contrast", "contrast", ""),
        ("No change in the effusion", "effusion", ""),
        ("Not only effusion but also a mass", "effusion, mass", ""),
        ("A mass (not shown), and a cyst cannot be excluded", "mass, cyst", ""),
        ("CT cannot exclude pneumothorax", "pneumothorax", ""),
        ("Case no. 9, mass", "mass", ""),
        ("CT did not reveal any mass in the liver", "liver", "mass"),
        ("No radiographic evidence of a cyst", "", "cyst"),
        ("Absence of the liver, with lack of contrast", "", "liver, contrast"),
        ("Free air, negative for pneumothorax", "free air", "pneumothorax"),
        ("A fracture of the femur", "fracture of femur", ""),
        ("No fracture of the femur", "", "fracture of femur"),
        ("Fracture of the femur is not seen", "", "fracture of femur"),
        ("Migraine without aura and no-reflow", "migraine without aura, no reflow", ""),
        ("İİİİ: no mass but a cyst", "cyst", "mass"),
    ],
)
def test_a_name_is_found_with_its_negation(caption, present, absent):
    names = "pneumothorax, cyst, contrast, free air, fracture of femur, migraine without aura"
    found = NameFinder([*NAMES, *names.split(", "), "No reflow"]).names_in(caption)
    assert {(" ".join(name), negated) for name, negated in found} == {
        (name, negated)
        for negated, listed in ((False, present), (True, absent))
        for name in filter(None, listed.split(", "))
    }


def test_a_negated_name_matches_only_a_negated_one():
    assert value("no pleural effusion", "pleural effusion") == 0
    assert value("no pleural effusion", "without pleural effusion") == 1


def test_a_build_shows_it_as_unofficial_and_score_agrees(sample, cli):
    result = cli("run", "build", "--data", sample, "--captioner", "constant", "--name", "one")
    assert "Unofficial: concept_f1." in result.out
    run = clefkit.open_run("one")
    assert 0 < run.scores.scores["concept_f1"] < 1
    assert "concept_f1" in run.scores.stages[0].tune
    for gold in (None, sample / "valid_captions.csv"):
        scored = clefkit.score(run.folder, metrics=["concept_f1"], gold=gold)
        assert scored.scores["concept_f1"] == run.scores.scores["concept_f1"]
        assert scored.signatures["concept_f1"] == run.scores.signatures["concept_f1"]


def test_it_is_a_utility_whose_names_stay_with_the_run(sample, tmp_path):
    data = shutil.copytree(sample, tmp_path / "data")
    members = ["constant:metric=concept_f1", "constant:sample=3", "constant:sample=3,seed=1"]
    ensemble = "consensus:utility=rouge1+concept_f1"
    run = build(data, captioners=members, ensemble=ensemble, name="named")
    (data / "cui_mapping.csv").unlink()
    assert len(clefkit.predict(run.folder, min((data / "train").iterdir()))) == 1
    with pytest.raises(ClefkitError, match="consensus cannot use the metric 'concept_f1'"):
        build(data, captioners=members[1:], ensemble=ensemble)
    without = build(data, captioners=members[1:], ensemble=f"{ensemble}:optional=true")
    assert not any("concept_f1" in one for one in without.manifest.warnings)
    plain = build(data, captioners=members[1:2], name="plain")
    assert "cui_mapping.csv" in plain.scores.unavailable["concept_f1"]
