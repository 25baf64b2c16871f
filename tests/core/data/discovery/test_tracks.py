"""The original and the synthetic track, and scoring against tables that pool them and splits."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError, UsageError
from support import rows
from support.data_sets import (
    ORIGINAL,
    SYNTHETIC,
    baseline,
    by_split,
    download_2026,
    hashes,
    ids,
    items,
    of,
    table,
    zip_up,
)

BOTH = ORIGINAL + SYNTHETIC


def predictions(name, *tracks, split="valid"):
    """Right for the original track. For the synthetic one, one concept of two: F1 is 2/3."""
    some = [item for track in tracks for item in of(track, split)]
    return table(name, [replace(i, concepts="C0000001") if i in SYNTHETIC else i for i in some])


def test_original_is_the_default_and_the_other_track_is_mentioned(reporter):
    assert baseline(download_2026(), reporter=reporter).manifest.data.sizes["valid"] == 4
    assert "also has the synthetic one" in " ".join(reporter.notes)


def test_the_synthetic_track_is_taken_when_asked_for_or_alone():
    expected = hashes(by_split("clean", SYNTHETIC))
    assert hashes(download_2026(), track="synthetic") == expected
    for name in ("dev_concept", "test"):
        shutil.rmtree(Path("d") / name)
    assert hashes("d") == expected
    for track in ("original", "both"):
        with pytest.raises(ClefkitError, match="no original track of concepts"):
            baseline("d", track=track)


def test_folders_tell_the_track_where_the_ids_do_not():
    made = items("generated_{split}_{number}", seed=1)
    by_split("d/real")
    by_split("d/synthetic", made)
    assert hashes("d") == hashes("d/real")
    assert hashes("d", track="synthetic") == hashes("d/synthetic")
    run = baseline("d", track="both")
    assert clefkit.score(run.folder).tracks == run.scores.stages[0].tracks != {}


def test_a_layouts_table_with_both_tracks_is_taken_whole_unless_one_is_asked_for():
    root = by_split("d", BOTH)
    assert baseline(root).manifest.data.sizes == {"train": 22, "tune": 2, "valid": 8, "test": 22}
    assert hashes(root, track="original") == hashes(by_split("clean"))


def test_both_tracks_are_trained_on_submitted_and_scored_apart(cli):
    download_2026(zipped=True)
    command = ("run", "build", "--data", "d", "--tagger", "frequent", "--name", "both")
    shown = cli(*command, "--track", "both").out
    assert "original f1" in shown
    run = clefkit.open_run("both")
    assert sorted(rows(run.folder / "submission.csv")) == sorted(ids(BOTH, "test"))
    assert "in both tracks" in cli("validate", run.upload).out
    scored = cli("score", "both", "--json")
    assert (scored.json["tracks"], scored.err) == (run.scores.stages[0].tracks, "")
    for track, scores in scored.json["tracks"].items():
        alone = cli("score", "both", "--track", track, "--json")
        assert (alone.json["images"], alone.json["scores"], alone.err) == (4, scores, "")
    assert clefkit.build_run(clefkit.Recipe.load(run.folder)).scores == run.scores


def test_runs_of_other_tracks_compare_on_one_that_both_have(cli):
    download_2026()
    baseline("d", name="a")
    baseline("d", name="b", track="both")
    assert "--track" in cli("compare", "a", "b").err
    assert cli("compare", "a", "b", "--track", "original", "--json").json["images"] == 4
    assert cli("report", "b", "a", "--track", "original", "--out", "r.html").code == 0
    assert "no row of the synthetic track" in cli("score", "a", "--track", "synthetic").err


def test_a_merged_split_keeps_its_tracks():
    run = baseline(download_2026(), track="both", split={"scheme": "merged", "seed": 1})
    assert clefkit.score(run.folder).tracks == run.scores.stages[0].tracks != {}


def test_check_and_merge_take_a_track(cli):
    download_2026()
    assert cli("data", "check", "d", "--track", "both", "--json").json["images"]["test"] == 22
    merged = cli("data", "merge", "d", by_split("e"), "--track", "both", "--out", "m", "--json")
    assert [one["images"] for one in merged.json["sets"]] == [24, 12]
    with pytest.raises(UsageError, match="no track 'real'"):
        clefkit.check_data("d", track="real")


SOURCES = {
    "table": lambda: table("pooled.csv", of(BOTH, "train", "valid")),
    "folder": download_2026,
    "folder of zips": lambda: download_2026(zipped=True),
    "zip": lambda: zip_up(download_2026()),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_pooled_gold_labels_give_the_rows_that_the_file_is_for(source):
    gold = source()
    for tracks, f1 in (([ORIGINAL], 1), ([SYNTHETIC], 2 / 3), ([ORIGINAL, SYNTHETIC], 5 / 6)):
        file = predictions("run.csv", *tracks)
        result = clefkit.score(file, gold=gold)
        assert (result.images, result.scores["f1"]) == (4 * len(tracks), pytest.approx(f1))
        checked = clefkit.validate(file, ids=gold)
        assert (checked.valid, checked.split, len(checked.tracks)) == (True, "valid", len(tracks))
    expected = {"original": {"f1": 1}, "synthetic": {"f1": pytest.approx(2 / 3)}}
    compared = clefkit.compare([file, shutil.copy(file, "b.csv")], gold=gold, resamples=99)
    assert compared.systems[1].tracks == result.tracks == expected
    assert clefkit.score(predictions("run.csv", ORIGINAL, split="train"), gold=gold).images == 12


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_pooling_excuses_no_missing_or_foreign_row(source):
    gold, valid = source(), of(ORIGINAL, "valid")
    for some, fault in (
        (valid[1:], "missing IDs"),
        ([*valid, ORIGINAL[0]], "unknown IDs"),
        ([*valid, of(SYNTHETIC, "valid")[0]], "missing IDs"),
    ):
        with pytest.raises(ClefkitError, match=fault):
            clefkit.score(table("run.csv", some), gold=gold)
        assert not clefkit.validate("run.csv", ids=gold).valid
    assert not clefkit.validate(table("run.csv", valid), ids=gold, track="both").valid


def test_a_table_that_is_named_for_one_split_is_never_narrowed():
    gold = table("valid_concepts.csv", of(ORIGINAL, "train", "valid"))
    with pytest.raises(ClefkitError, match="missing IDs"):
        clefkit.score(predictions("run.csv", ORIGINAL), gold=gold)


def test_a_table_can_be_named_through_its_zip(reporter):
    gold = download_2026(zipped=True) / "dev_concept.zip/dev_concept/concepts.csv"
    assert clefkit.score(predictions("run.csv", ORIGINAL), gold=gold, reporter=reporter).images == 4
    assert "4 of the 16 rows" in reporter.notes[0]
    assert clefkit.validate(predictions("s.csv", ORIGINAL, split="test"), ids="d/test.zip").valid


def test_a_pooled_folder_of_images_gives_the_ids():
    folder = download_2026() / "dev_caption/images"
    assert clefkit.validate(predictions("run.csv", ORIGINAL), ids=folder).valid
    assert not clefkit.validate(table("run.csv", of(ORIGINAL, "valid")[1:]), ids=folder).valid


def test_a_submission_of_2027_holds_both_tracks_whichever_was_trained_on():
    run = baseline(download_2026(), edition="2027")
    assert run.manifest.data.sizes == {"train": 11, "tune": 1, "valid": 4, "test": 22}
    assert clefkit.validate(run.upload).valid
    one_track = predictions("s.csv", ORIGINAL, split="test")
    assert [clefkit.validate(one_track, ids="d", edition=y).valid for y in (2026, 2027)] == [
        True,
        False,
    ]


def test_the_other_tracks_images_never_stand_in_for_their_namesakes():
    for track in ("real", "synthetic"):
        by_split(f"d/{track}")
    shutil.rmtree("d/synthetic/train")
    with pytest.raises(ClefkitError, match="no train images"):
        baseline("d", track="synthetic")


def test_a_submission_against_a_pooled_table_is_said_to_be_for_the_test_split():
    with pytest.raises(ClefkitError, match="about the test split"):
        clefkit.score(predictions("s.csv", ORIGINAL, split="test"), gold=SOURCES["table"]())


def test_a_submission_is_validated_though_two_tables_could_be_train():
    table(download_2026() / "concepts_v2.csv", ORIGINAL[:3])
    assert clefkit.validate(predictions("s.csv", ORIGINAL, split="test"), ids="d").split == "test"
