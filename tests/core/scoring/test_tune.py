"""Scores for choosing: `--split tune`, and out of fold."""

import shlex
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError
from support import build, rows, write
from support.reports import browsed, report


@pytest.mark.parametrize("split", [{}, {"scheme": "merged"}, {"final": True}, {"tune": 0.6}])
@pytest.mark.parametrize("system", [{"taggers": ["frequent"]}, {"captioners": ["constant"]}])
def test_a_run_scores_on_tune_what_its_build_did(sample, system, split, reporter):
    run = clefkit.build_run(clefkit.Recipe(data=sample, split=split, **system), name="a")
    scored = clefkit.score("a", split="tune", metrics=list(run.tune_scores), reporter=reporter)
    assert scored.scores == pytest.approx(run.tune_scores)
    assert (scored.images, reporter.warnings) == (run.manifest.data.sizes["tune"], [])


def test_the_commands_take_the_split(sample, cli):
    first = build(sample, "frequent", name="a")
    second = build(sample, "frequent:threshold=0.05", name="b")
    count = first.manifest.data.sizes["tune"]
    assert f"{count} tune images" in cli("score", "a", "--split", "tune").out
    assert cli("score", "runs/a/run_tune.csv").out == cli("score", "a", "--split", "tune").out
    assert cli("score", "a", "--split", "valid").out == cli("score", "a").out
    compared = cli("compare", "a", "b", "--split", "tune", "--json").json
    gain = second.tune_scores["f1"] - first.tune_scores["f1"]
    assert compared["systems"][1]["estimates"]["f1"]["difference"] == pytest.approx(gain)
    assert not {"By modality", "Predictions"} & set(report("a", "b", split="tune").left_out)
    assert {row["id"] for row in browsed()["rows"]} == set(rows("runs/a/run_tune.csv"))
    assert cli("score", "runs/a/run.csv", "--split", "tune").code == 2
    assert cli("score", "a", "--split", "test").code == 2
    assert cli("compare", "a", "runs/b/run_tune.csv").code == 2


def test_a_file_of_several_splits_is_scored_on_its_rows_of_tune(sample, cli):
    expected = build(sample, "frequent", name="a").tune_scores["f1"]
    clefkit.predict("a", split=["tune", "valid", "test"], out="all.csv")
    for labels in ({"data": sample}, {"gold": sample}, {"gold": sample / "train_concepts.csv"}):
        scored = clefkit.score("all.csv", split="tune", **labels)
        assert scored.scores["f1"] == pytest.approx(expected)
    assert clefkit.compare(["a", "all.csv"], split="tune").systems[1].estimates["f1"].p_value == 1
    clefkit.predict("a", split="tune", out="tune.csv")
    assert "pass --split tune" in cli("score", "tune.csv", "--data", sample).err
    write("less.csv", "".join(Path("tune.csv").read_text().splitlines(keepends=True)[:-1]))
    assert "missing IDs" in cli("compare", "a", "less.csv", "--split", "tune").err


@pytest.mark.parametrize(("split", "cause"), [("train", "most of the"), ("valid", "none for tune")])
def test_a_file_of_another_split_is_refused(sample, split, cause):
    build(sample, "frequent", name="a")
    clefkit.predict("a", split=split, out="other.csv")
    for labels in ({"data": sample}, {"gold": sample / "train_concepts.csv"}):
        with pytest.raises(ClefkitError, match=cause):
            clefkit.score("other.csv", split="tune", **labels)


def test_runs_of_other_tune_images_or_labels_are_not_compared(data, cli):
    build(data, "frequent", name="a")
    build(data, "frequent", name="b", split={"seed": 1})
    assert "different tune splits" in cli("compare", "a", "b", "--split", "tune").err
    train, key = data / "train_concepts.csv", next(iter(rows("runs/a/run_tune.csv")))
    write(train, train.read_text().replace(f"{key},", f"{key},C0000001;"))
    build(data, "frequent", name="c")
    assert "different gold labels" in cli("compare", "a", "c", "--split", "tune").err
    assert "differs from the labels" in cli("score", "a", "--split", "tune").err


def test_a_run_without_its_file_for_tune_says_how_to_write_it(sample, cli):
    run = build(sample, "frequent", name="a")
    (run.folder / "run_tune.csv").unlink()
    command = cli("score", "a", "--split", "tune").err.partition(": clefkit ")[2]
    assert cli(*shlex.split(command)).code == 0
    assert clefkit.score("a", split="tune").scores["f1"] == pytest.approx(run.tune_scores["f1"])


def test_out_of_fold_scores_come_from_members_that_did_not_see_the_image(data):
    """Each image has a concept of its own, which only a member that saw it could predict."""
    train = data / "train_concepts.csv"
    ids = list(rows(train))
    write(train, "ID,CUIs\n" + "".join(f"{key},C0000001;C1{at:06}\n" for at, key in enumerate(ids)))
    taggers = ["frequent:top_k=1", "frequent:threshold=0"]
    run = build(data, *taggers, ensemble="union", split={"folds": 3}, name="folds")
    one, everything = run.scores.out_of_fold.values()
    assert list(run.scores.out_of_fold) == [
        "frequent #1 to frequent #3",
        "frequent #4 to frequent #6",
    ]
    assert one["f1"] == pytest.approx(2 / 3)
    size = run.manifest.data.sizes["train"]
    assert everything["f1"] == pytest.approx(2 / (3 + size * 2 / 3), rel=0.05)
    assert build(data, "frequent", name="plain").scores.out_of_fold == {}


def test_captioners_have_out_of_fold_scores_too(data):
    train, letters = data / "train_captions.csv", str.maketrans("_0123456789", "xbcdfghjkmp")
    captions = "".join(f"{key},scan {key.translate(letters)}\n" for key in rows(train))
    write(train, f"ID,Caption\n{captions}")
    split = {"folds": 2}
    recipe = clefkit.Recipe(data=data, captioners=["constant"], ensemble="consensus", split=split)
    assert clefkit.build_run(recipe).scores.out_of_fold["constant"]["rouge1"] == 0.5


def test_a_damaged_id_is_not_dropped_like_a_row_of_another_split(sample):
    build(sample, "frequent", name="a")
    write("tune.csv", Path("runs/a/run_tune.csv").read_text().replace("train_", "trian_", 1))
    for labels in ({"data": sample}, {"gold": sample / "train_concepts.csv"}):
        with pytest.raises(ClefkitError, match=r"has IDs that .* does not: synthetic_trian"):
            clefkit.score("tune.csv", split="tune", **labels)
