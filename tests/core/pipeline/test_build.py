"""Building runs: results, reuse, honesty and crashes."""

import json
import random
import shutil
import tomllib
import zipfile
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError
from support import build, rows, toy_plugins, write

pytestmark = pytest.mark.usefixtures("toys")

RUN_FILES = {
    "recipe.toml",
    "manifest.json",
    "images.json",
    "metrics.jsonl",
    "run.csv",
    "run_tune.csv",
    "scores.json",
    "submission.csv",
    "submission.zip",
}


def test_a_build_on_the_built_in_sample_ends_in_a_scored_valid_upload(cli, monkeypatch):
    built = cli("run", "build", "--tagger", "nearest", "--ensemble", "union", "--name", "first")
    assert built.code == 0
    assert "synthetic" in built.err
    for shown in ("nearest #3", "union", "frequent", str(Path("runs/first/submission.zip"))):
        assert shown in built.out
    run = clefkit.open_run("first")
    assert {path.name for path in run.folder.iterdir()} == {*RUN_FILES, "code"}
    assert [stage.options.get("seed") for stage in run.manifest.stages] == [0, 1, 2, None]
    assert run.scores.scores["f1"] > run.scores.baseline.valid["f1"] + 0.3
    with zipfile.ZipFile(run.upload) as upload:
        assert upload.namelist() == ["submission.csv"]
        assert upload.read("submission.csv") == (run.folder / "submission.csv").read_bytes()

    monkeypatch.chdir(run.folder)
    assert cli("score", "run.csv", "--json").json["scores"] == run.scores.scores
    checked = cli("validate", "submission.zip", "--json").json
    assert (checked["valid"], checked["rows"], checked["unchecked"]) == (True, 80, [])
    assert not Path("runs").exists()


def test_only_the_steps_that_a_change_affects_are_redone(sample, toys):
    first = build(sample, "nearest", ensemble="union")
    toys.clear()
    assert build(sample, "nearest", ensemble="union").folder == first.folder
    other_rule = build(sample, "nearest", ensemble="intersection")
    other_threshold = build(sample, "nearest:threshold=0.9", ensemble="union")
    assert toys == []
    assert len({run.scores.scores["f1"] for run in (first, other_rule, other_threshold)}) == 3

    build(sample, "nearest:k=9")
    assert set(toys) == {"score"}
    build(sample, "nearest:share=0.6")
    assert "fit 0" in toys


def test_keys_follow_the_data_and_not_its_place(sample, data, toys):
    build(sample, "nearest")
    toys.clear()
    build(data, "nearest")
    assert toys == []
    table = data / "train_concepts.csv"
    table.write_text(table.read_text().replace("C0000726", "C0000727", 1))
    build(data, "nearest")
    assert "fit 0" in toys


@pytest.mark.parametrize(
    "tagger", ["nearest", "cnn:backbone=test_resnet,weights=none,freeze=true,epochs=2"]
)
def test_scrambled_validation_labels_change_no_prediction(data, tagger, monkeypatch):
    honest = build(data, tagger, ensemble="majority", members=2)
    for table in data.glob("valid_*.csv"):
        header = table.read_text().splitlines()[0]
        ids, labels = map(list, zip(*rows(table).items(), strict=True))
        random.Random(0).shuffle(labels)
        labels[0] = "C9999999"
        table.write_text("\n".join([header, *map(",".join, zip(ids, labels, strict=True))]))
    monkeypatch.setenv("CLEFKIT_RUNS", "empty-cache")
    scrambled = build(data, tagger, ensemble="majority", members=2)
    assert scrambled.scores.scores["f1"] < honest.scores.scores["f1"]
    for name in ("run.csv", "submission.zip"):
        assert (scrambled.folder / name).read_bytes() == (honest.folder / name).read_bytes()


def test_an_interrupted_build_keeps_finished_steps_and_leaves_no_run(cli, toys, monkeypatch):
    command = ("run", "build", "--tagger", "nearest", "--ensemble", "union")
    with monkeypatch.context() as patch:
        patch.setattr(toy_plugins, "INTERRUPTED_SEEDS", {1})
        assert cli(*command).code == 130
    assert [path.name for path in Path("runs").iterdir()] == [".cache"]
    toys.clear()
    assert cli(*command).code == 0
    assert [call for call in toys if call.startswith("fit")] == ["fit 1", "fit 2"]
    assert not list(Path("runs").rglob("half"))


def test_a_failure_while_replacing_a_run_keeps_the_old_one(sample, monkeypatch):
    old = build(sample, "frequent", name="kept")

    def full_disk(partial, final):
        raise OSError("No space left on device")

    monkeypatch.setattr("clefkit.store.runs.commit_folder", full_disk)
    with pytest.raises(ClefkitError, match="No space"):
        build(sample, "nearest", name="kept", force=True)
    assert clefkit.open_run("kept") == old


def test_a_name_is_not_reused_without_force(sample, toys):
    notes = write(build(sample, "frequent", name="best").folder / "notes/run.csv", "mine")
    with pytest.raises(ClefkitError, match="--force"):
        build(sample, "nearest", name="best")
    assert toys == []
    assert build(sample, "nearest", name="best", force=True).manifest.stages[0].plugin == "nearest"
    assert notes.read_text() == "mine"

    write("runs/thesis/chapter.tex", "years of work")
    with pytest.raises(ClefkitError, match="not a run"):
        build(sample, "frequent", name="thesis", force=True)


def test_a_stored_recipe_rebuilds_the_same_run(sample, cli):
    run = build(sample, "nearest:k=3", ensemble="majority", settings={"split.tune": 0.2})
    recipe = run.folder / "recipe.toml"
    assert tomllib.loads(recipe.read_text())["taggers"][0]["share"] == 0.5
    again = cli("run", "build", "--recipe", recipe, "--runs", "elsewhere", "--json").json
    assert again["name"] == run.name
    assert again["manifest"]["data"]["sizes"]["tune"] == 96
    assert Path(again["upload"]).read_bytes() == run.upload.read_bytes()

    changed = cli("run", "build", "--recipe", recipe, "--set", "threshold=0.3", "--json").json
    assert changed["manifest"]["stages"][0]["tuned"] == {"threshold": 0.3}


def test_flags_change_a_stored_recipe_as_they_would_a_typed_one(data, cli, monkeypatch):
    single = build(None, "nearest").folder
    three = build(None, "nearest", ensemble="union").folder
    monkeypatch.setenv("CLEFKIT_DATA", str(data))
    for arguments, seeds in (
        ([single, "--ensemble", "union"], [0, 1, 2]),
        ([three, "--members", 2, "--set", "seed=7"], [7, 8]),
    ):
        manifest = cli("run", "build", "--json", "--recipe", *arguments).json["manifest"]
        assert [stage["options"]["seed"] for stage in manifest["stages"][:-1]] == seeds
        assert manifest["data"]["sample"]


def test_an_edited_submission_is_not_replaced_without_force(sample):
    edited = write(build(sample, "frequent").folder / "submission.csv", "mended by hand")
    with pytest.raises(ClefkitError, match="has been edited"):
        build(sample, "frequent")
    assert edited.read_text() == "mended by hand"


def test_predict_overwrites_no_labels_and_says_what_it_skips(data, reporter):
    run = build(data, "frequent")
    for out in (data / "valid_concepts.csv", run.upload):
        with pytest.raises(ClefkitError, match="Name another file"):
            clefkit.predict(run, data / "valid", out=out)
    write(data / "valid/scan.dcm", "")
    clefkit.predict(run, data / "valid", out=write("earlier.csv", ""), reporter=reporter)
    assert "scan.dcm" in reporter.warnings[0]


def test_a_dry_run_trains_nothing(sample, cli, toys):
    build(sample, "nearest")
    toys.clear()
    command = ("run", "build", "--data", sample, "--tagger", "nearest", "--ensemble", "union")
    preview = cli(*command, "--dry-run", "--json").json
    assert preview["fitted"] == {"nearest #1": True, "nearest #2": False, "nearest #3": False}
    assert toys == []
    assert not Path(preview["folder"]).exists()
    assert (
        "#2: uses the model of nearest #1"
        in cli(*command, "--tagger", "nearest:k=2", "--dry-run").out
    )


def test_a_new_revision_of_a_metric_fits_the_plugins_that_use_it_again(sample, monkeypatch):
    before = build(sample, captioners=["constant:sample=9"])
    monkeypatch.setattr("clefkit_plugins.metrics.overlap.Rouge1.revision", 99)
    after = build(sample, captioners=["constant:sample=9"])
    assert after.manifest.stages[0].fit_key != before.manifest.stages[0].fit_key


def test_predict_repeats_the_submission_from_a_moved_folder_without_the_data(data, cli):
    run = build(data, "nearest", ensemble="union", name="mine")
    expected = run.upload.read_bytes()
    shutil.move(data / "test", "new images")
    shutil.rmtree(data)
    for kind in ("score", "predict"):
        shutil.rmtree(Path("runs/.cache") / kind)
    shutil.move("runs", "moved")
    assert cli("run", "predict", "moved/mine", "new images", "--out", "out.zip").code == 0
    assert Path("out.zip").read_bytes() == expected


def test_predict_refuses_a_model_that_was_fitted_again(sample):
    build(sample, "nearest", name="old")
    shutil.rmtree("runs/.cache/fit")
    build(sample, "nearest", name="new")
    with pytest.raises(ClefkitError, match="build it again"):
        clefkit.predict("old", sample / "test")


def test_list_and_show(sample, cli):
    assert "No runs yet" in cli("run", "list").out
    run = build(sample, "nearest", name="good")
    write(build(sample, "frequent", name="bad").folder / "manifest.json", "{")
    listed = cli("run", "list")
    assert f"{run.scores.scores['f1']:.4f}" in listed.out
    assert "manifest.json cannot be read" in listed.err
    assert "share=0.5" in cli("run", "show", "good").out
    missing = cli("run", "show", "goood")
    assert (missing.code, "Did you mean 'good'" in missing.err) == (1, True)


def test_a_run_of_a_newer_format_is_refused(sample):
    manifest = build(sample, "frequent", name="future").folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(ClefkitError, match="Upgrade clefkit"):
        clefkit.open_run("future")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("few", "47 results for 48 images"),
        ("many", "more results"),
        ("width", "for 16 concepts"),
        ("nan", "not numbers from 0 to 1"),
        ("names", "'liver', which is not a CUI"),
    ],
)
def test_a_plugins_wrong_output_is_named(sample, fault, message):
    with pytest.raises(ClefkitError, match=f"'faulty' gave .*{message}"):
        build(sample, f"faulty:fault={fault}")


def test_a_row_keeps_its_surest_hundred_concepts_with_a_warning(sample):
    run = build(sample, "faulty:fault=verbose")
    first = next(iter(rows(run.folder / "submission.csv").values())).split(";")
    assert (len(first), first[0]) == (100, "C0000150")
    assert any("more than 100 concepts" in warning for warning in run.manifest.warnings)


def test_a_plugin_that_prints_does_not_spoil_the_json(cli):
    result = cli("run", "build", "--tagger", "faulty:fault=prints", "--json")
    assert result.json["task"] == "concepts"
    assert "chatter" in result.err


def test_captioners_ensemblers_and_post_processors_chain(sample, cli):
    result = cli(
        *("run", "build", "--data", sample, "--name", "words"),
        *("--captioner", "parrot", "--ensemble", "last", "--post", "shout"),
    )
    run = clefkit.open_run("words")
    assert set(rows(run.folder / "submission.csv").values()) == {'"SECOND, ""CHOICE"" | 2"'}
    assert run.manifest.stages[-1].facts["drafts"] is True
    assert list(run.scores.scores) == ["rouge1", "concept_f1"]
    assert run.scores.stages[-1].style == {
        "mean_words": 3,
        "distinct": 1 / 120,
        "repeated_words": 0,
        "ill_formed": 0,
    }
    assert "0.8%" in result.out
    assert f"{run.scores.reference_style['mean_words']:.1f}" in result.out.split("(gold")[1]
    assert run.scores.stages[0].valid["rouge1"] > run.scores.scores["rouge1"]
    assert f"clefkit score {Path('runs/words')}" in result.out
