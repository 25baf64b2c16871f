"""Explaining concepts: maps, confidence, members' shares and neighbours."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import clefkit
from clefkit.api import ClefkitError, ConceptGradients
from support import build, write
from support.squares import CYST, NODULE, PLACES, SCAN, Places, holds

WITH_NODULE, BOTH = "data/test/test_1.png", "data/test/test_3.png"


def explain(run, image=BOTH, **options):
    result = clefkit.explain(run, image, out="page.html", **options)
    return result, {one.cui: one for one in result.images[0].concepts}


def shares(concept):
    return [round(one.share, 2) for one in concept.members]


def test_a_plugin_with_no_help_is_explained_by_occlusion(squares):
    _, concepts = explain(build(squares, "places:threshold=0.5"))
    for cui, place in PLACES.items():
        found = concepts[cui].heat_map
        assert found.methods == ("occlusion",)
        assert holds(found.box, place)
        assert not any(holds(found.box, other) for other in PLACES.values() if other != place)
        assert found.faithfulness.drop > 0.9
        assert found.faithfulness.random_drop < 0.3
        assert found.faithfulness.better_than_chance
    assert concepts[SCAN].heat_map.box is None  # Its score is always 1.
    assert not concepts[SCAN].heat_map.values.any()
    assert "no single region stands out" in Path("page.html").read_text()


class Misleading(Places, ConceptGradients):
    """Its maps all point at the cyst's place."""

    name = "misleading"
    shape: tuple[int, ...] = (8, 8)

    def score(self, images, folder, context):
        return super().score(images, folder, context)

    def concept_maps(self, image, columns, folder, context):
        maps = np.zeros((len(columns), *self.shape))
        maps[:, 5, ..., 6] = 1
        return maps


class ScoresDifferently(Misleading):
    name = "different"

    def score(self, images, folder, context):
        return super().score(images, folder, context)


def test_a_plugins_own_maps_are_used_and_a_wrong_one_is_labelled(squares):
    _, concepts = explain(build(squares, Misleading(threshold=0.5)))
    assert concepts[NODULE].heat_map.methods == ("gradients",)
    assert concepts[CYST].heat_map.faithfulness.better_than_chance
    assert not concepts[NODULE].heat_map.faithfulness.better_than_chance
    assert Path("page.html").read_text().count("no better than chance") == 2  # And `Scan`.


def test_a_subclass_with_its_own_scores_does_not_get_its_bases_maps(squares):
    _, concepts = explain(build(squares, ScoresDifferently()))
    assert holds(concepts[NODULE].heat_map.box, PLACES[NODULE])


def test_maps_of_the_wrong_shape_are_the_plugins_fault(squares):
    with pytest.raises(ClefkitError, match=r"`concept_maps` \(\S+.py, line .* 3-D array"):
        explain(build(squares, Misleading(shape=(8, 2, 8))))


def test_near_misses_and_requested_concepts(squares, cli):
    run = build(squares, "places:threshold=0.5")
    statuses = {SCAN: "predicted", NODULE: "predicted", CYST: "near miss"}
    assert {cui: one.status for cui, one in explain(run, WITH_NODULE)[1].items()} == statuses
    asked = explain(run, WITH_NODULE, concepts=f"{CYST.lower()}, {SCAN}")[1]
    assert {cui: one.status for cui, one in asked.items()} == statuses | {CYST: "requested"}
    assert CYST not in explain(build(squares, f"places:ignores={CYST}"), heat_maps=False)[1]
    by_name = cli("explain", run.name, BOTH, "--out", "other.html", "--concept", "cyst")
    assert by_name.code == 2
    assert f"Did you mean {CYST} (Cyst)?" in by_name.err


class Timid(Places):
    name = "timid"

    def score(self, images, folder, context):
        return np.array(list(super().score(images, folder, context))) / 4


def test_confidence_is_calibrated_also_after_a_final_fit_and_without_the_data(squares):
    run = build(squares, Timid(), split={"tune": 0.5, "final": True})
    shutil.copy(WITH_NODULE, "a.png")
    shutil.rmtree(squares)
    result, concepts = explain(run, "a.png", concepts=CYST)
    assert concepts[NODULE].name == "Nodule"
    assert concepts[NODULE].score == 0.25
    assert concepts[NODULE].confidence > 0.95
    assert concepts[CYST].confidence < 0.05
    assert list(result.left_out) == ["Similar training images", "Gold labels"]
    assert "--data DIR" in result.left_out["Similar training images"]


@pytest.mark.parametrize("final", [False, True])
def test_an_older_run_is_calibrated_now_unless_it_was_trained_on_tune(squares, final):
    run = build(squares, Timid(), split={"tune": 0.5, "final": final})
    expected = explain(run, heat_maps=False)[1][CYST].confidence
    scores = json.loads((run.folder / "scores.json").read_text())
    del scores["calibration"]
    write(run.folder / "scores.json", json.dumps(scores))
    result, concepts = explain(run.folder, heat_maps=False)
    assert concepts[CYST].confidence == (None if final else expected)
    assert ("Calibrated confidence" in result.left_out) == final
    assert ("uncalibrated score 0.25" in Path("page.html").read_text()) == final


def test_under_a_mean_a_share_is_weight_times_score(squares):
    members = ("places", f"places:ignores={CYST}", "frequent")
    run = build(squares, *members, ensemble="mean:weighting=2,1,1")
    result, concepts = explain(run)
    assert shares(concepts[SCAN]) == [0.5, 0.25, 0.25]
    rate = concepts[CYST].members[2].score
    assert shares(concepts[CYST]) == [round(2 / (2 + rate), 2), 0, round(rate / (2 + rate), 2)]
    assert holds(concepts[CYST].heat_map.box, PLACES[CYST])
    assert concepts[CYST].heat_map.faithfulness.drop == pytest.approx(0.5, abs=0.04)
    assert list(result.left_out) == ["Heat maps of frequent"]


def test_under_a_vote_a_share_is_a_vote_and_a_member_may_be_a_run(squares):
    build(squares, f"places:ignores={NODULE},threshold=0.5", name="cysts")
    run = build(squares, "@cysts", f"places:ignores={CYST},threshold=0.5", ensemble="union")
    _, concepts = explain(run)
    assert [shares(concepts[cui]) for cui in (CYST, NODULE, SCAN)] == [[1, 0], [0, 1], [0.5, 0.5]]
    assert [one.predicted for one in concepts[CYST].members] == [True, False]
    for cui, place in PLACES.items():
        assert holds(concepts[cui].heat_map.box, place)


def test_a_file_of_predictions_reads_no_pixels_alone_or_beside_a_model(squares):
    rows = [f"{split}_{n},{CYST}\n" for split in ("valid", "test") for n in range(4)]
    write("mine.csv", "".join(["ID,CUIs\n", *rows]))
    result, concepts = explain(build(squares, "@mine.csv", name="alone"))
    assert concepts[CYST].heat_map is None
    assert any("reads no pixels" in reason for reason in result.left_out.values())
    assert "no rows for the tune split" in result.left_out["Calibrated confidence"]

    run = build(squares, "@mine.csv", "places:threshold=0.5", ensemble="union")
    _, concepts = explain(run, WITH_NODULE)
    assert concepts[CYST].heat_map is None  # Only the file votes for it.
    assert holds(concepts[NODULE].heat_map.box, PLACES[NODULE])


def test_neighbours_are_alike_and_never_the_image_itself(squares):
    run = build(squares, "places")
    [image] = explain(run, "data/train/train_1.png", heat_maps=False, neighbours=3)[0].images
    assert image.trained_on
    assert [set(one.concepts) for one in image.neighbours] == [{SCAN, NODULE}] * 3
    assert "train_1" not in [one.id for one in image.neighbours]
    similarities = [one.similarity for one in image.neighbours]
    assert similarities == sorted(similarities, reverse=True)


def test_moved_data_is_used_and_changed_data_is_not(squares):
    run = build(squares, "places")
    moved = squares.rename("moved")
    image = moved / "test/test_3.png"
    assert len(explain(run, image, data=moved, heat_maps=False)[0].images[0].neighbours) == 8
    table = moved / "train_concepts.csv"
    write(table, table.read_text().replace(f";{CYST}", ""))
    result, _ = explain(run, image, data=moved, heat_maps=False)
    assert "has changed" in result.left_out["Similar training images"]
    assert result.images[0].attribution == "CC BY [Author of test_3]"


def test_a_voting_run_keeps_its_scores_as_a_member(squares):
    members = ("places:threshold=0.5", f"places:ignores={NODULE},threshold=0.5")
    inner = explain(build(squares, *members, ensemble="intersection", name="inner"))[1]
    outer = explain(build(squares, "@inner"), concepts=NODULE)[1]
    assert (outer[NODULE].score, outer[NODULE].confidence) == (0.5, inner[NODULE].confidence)
    assert outer[NODULE].heat_map.faithfulness == inner[NODULE].heat_map.faithfulness


def test_a_final_member_is_calibrated_by_its_first_fit(squares):
    final = build(squares, "places", split={"final": True}, name="final")
    concepts = explain(build(squares, "@final"), heat_maps=False)[1]
    assert concepts[CYST].confidence == explain(final, heat_maps=False)[1][CYST].confidence > 0
