"""Finished runs and CSV files as members and as values."""

import shutil
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError, UsageError
from support import build, rows, write

pytestmark = pytest.mark.usefixtures("toys")


def sets(path):
    return {key: set(cell.split(";")) - {""} for key, cell in rows(path).items()}


def files_of(run):
    return f"@{run.folder / 'run.csv'},{run.folder / 'submission.csv'}"


def test_a_union_of_intersections_trains_nothing_more(sample, toys, cli):
    first = build(sample, "nearest", ensemble="intersection", name="a")
    second = build(sample, "nearest:k=1,seed=5", ensemble="intersection", name="b")
    toys.clear()
    command = ("run", "build", "--data", sample, "--name", "both", "--ensemble", "union")
    assert "@b" in cli(*command, "--tagger", "@a", "--tagger", "@b").out
    assert toys == []
    for name in ("run.csv", "submission.csv"):
        one, other = sets(first.folder / name), sets(second.folder / name)
        assert sets(f"runs/both/{name}") == {key: one[key] | other[key] for key in one} != one


def test_a_run_of_runs_predicts_and_rebuilds_after_a_move(sample, cli):
    build(sample, "nearest", name="a")
    run = build(sample, "@a", "frequent", ensemble="union", name="both")
    expected = run.upload.read_bytes()
    shutil.move("runs", "moved")
    assert cli("run", "predict", "moved/both", sample / "test", "--out", "out.zip").code == 0
    assert Path("out.zip").read_bytes() == expected
    again = cli("run", "build", "--recipe", "moved/both", "--runs", "moved", "--json").json
    assert again["manifest"]["identity"] == run.manifest.identity


def test_a_run_in_another_runs_folder_can_be_a_member(sample):
    other = clefkit.build_run(clefkit.Recipe(data=sample, taggers=["nearest"]), runs="theirs")
    run = build(sample, f"@{other.folder}")
    assert run.upload.read_bytes() == other.upload.read_bytes()
    assert clefkit.predict(run, sample / "test") == clefkit.predict(other, sample / "test")


def test_a_member_that_was_replaced_or_deleted_is_named(sample):
    member = build(sample, "nearest", name="a")
    run = build(sample, "@a", name="b")
    build(sample, "frequent", name="a", force=True)
    with pytest.raises(ClefkitError, match="@a has changed"):
        clefkit.predict(run, sample / "test")
    shutil.rmtree(member.folder)
    with pytest.raises(ClefkitError, match="@a, which is no longer"):
        clefkit.predict(run, sample / "test")


def test_a_run_outlives_the_run_that_it_started_from(sample):
    first = build(sample, captioners=["memory"], name="first")
    second = build(sample, captioners=["memory:init=@first"])
    shutil.rmtree(first.folder)
    assert len(clefkit.predict(second, sample / "train")) == 480


def test_files_are_members_and_the_run_outlives_them(sample):
    source = build(sample, "nearest")
    run = build(sample, files_of(source), "frequent", ensemble="intersection")
    theirs, common = (
        sets(source.folder / "run.csv"),
        sets(build(sample, "frequent").folder / "run.csv"),
    )
    assert sets(run.folder / "run.csv") == {key: theirs[key] & common[key] for key in theirs}
    assert run.scores.stages[-1].tune == {}
    shutil.rmtree(source.folder)
    predicted = clefkit.predict(run, sample / "test")
    assert {key: set(row) for key, row in predicted.items()} == sets(run.folder / "submission.csv")
    with pytest.raises(ClefkitError, match="has no row for these images: synthetic_train"):
        clefkit.predict(run, sample / "train")


def test_a_file_of_one_split_gives_a_run_of_that_split(sample):
    source = build(sample, "nearest")
    scored = build(sample, f"@{source.folder / 'run.csv'}")
    assert (scored.upload, scored.scores.scores) == (None, source.scores.scores)
    assert any("no submission" in warning for warning in scored.manifest.warnings)
    assert build(sample, f"@{source.upload}").upload.read_bytes() == source.upload.read_bytes()


def test_a_faulty_file_stops_the_build_before_training(sample, toys):
    source = build(sample, "frequent")
    lines = (source.folder / "run.csv").read_text().splitlines()
    write("short.csv", "\n".join(lines[:-1]))
    write("other.csv", "ID,CUIs\nsynthetic_valid_000001,C0000001\n")
    write("words.csv", "ID,Caption\nsynthetic_valid_000001,A chest film.\n")
    write("strange.csv", "ID,CUIs\nx,C0000001\n")
    for member, rule, message in (
        ("@short.csv", "union", "no row for these images: synthetic_valid_000120"),
        ("@short.csv,other.csv", "union", "differ on synthetic_valid_000001"),
        ("@words.csv", "union", "holds captions"),
        ("@strange.csv", "union", "No split"),
        ("@absent.csv", "union", "does not exist"),
        (files_of(source), "mean", "learns on the tune split"),
    ):
        with pytest.raises(ClefkitError, match=message):
            build(sample, "nearest", member, ensemble=rule)
    assert toys == []


def test_a_run_that_cannot_be_used_is_refused(sample):
    build(sample, captioners=["memory"], name="words")
    with pytest.raises(UsageError, match="predicts captions"):
        build(sample, "@words")
    with pytest.raises(UsageError, match="Did you mean 'words'"):
        build(sample, captioners=["memory:init=@wrods"])
    with pytest.raises(UsageError, match="as @RUN"):
        build(sample, captioners=["memory:init=words"])
    build(sample, captioners=["@words"], name="later")
    for member in ("memory:init=@words", "@later"):
        with pytest.raises(UsageError, match="which it uses"):
            build(sample, captioners=[member], name="words", force=True)


def test_an_installed_recipe_is_found_by_name(sample, cli):
    assert clefkit.Recipe.load("aueb-2023-concepts").ensemble == "union"
    result = cli("run", "build", "--recipe", "aueb-2023-concept")
    assert (result.code, "Did you mean 'aueb-2023-concepts'" in result.err) == (2, True)
