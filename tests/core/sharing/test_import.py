"""An imported run predicts as the original did, and disturbs nothing."""

import json
import shutil
import socket
import zipfile
import zlib
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError
from clefkit.loader import registry
from stored import weights_data
from stored.record import RECIPES, write_data
from support import build, write
from support.exports import copy_stored, edit_json, entries_of, put, snapshot, write_zip


@pytest.fixture
def data():
    return write_data(Path("data"))


def leave_only_images(*others):
    shutil.move("data/test", "images")
    for folder in ("data", "runs", *others):
        shutil.rmtree(folder)


def assert_predicts_its_submission(run):
    clefkit.predict(run, "images", out="again.csv")
    assert Path("again.csv").read_bytes() == (run.folder / "submission.csv").read_bytes()


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_of_the_first_release_predicts_elsewhere(data, name):
    copy_stored("format-1")
    clefkit.export_run(name, "run.zip")
    leave_only_images()
    assert_predicts_its_submission(clefkit.import_run("run.zip", runs="there").run)


def test_networks_predict_offline_with_their_data_and_starting_weights_gone(monkeypatch):
    copy_stored("weights-0.1.0")
    weights_data.write_data(Path("data"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("It went online."))
    # Guided decoding reads a shared step that is made from the data, and was not recorded.
    assert "training data" in clefkit.export_run("cnn-rnn-guided", "early.zip").contents.needs[0]
    clefkit.predict("cnn-rnn-guided", "data/test")
    names = ["cnn-borrowed", "cnn-rnn-guided", "retrieval"]
    exports = [clefkit.export_run(name, f"{name}.zip") for name in names]
    assert [one.contents.needs for one in exports] == [[], [], []]
    assert exports[2].contents.training_captions == ["retrieval of 'retrieval'"]
    assert sum(name.endswith("backbone.safetensors") for name in entries_of(exports[0].file)) == 1
    leave_only_images("models")
    for name in names:  # Twice, as an imported run is exported like any other.
        clefkit.import_run(f"{name}.zip", runs="between")
        again = clefkit.export_run(name, f"{name}.zip", runs="between")
        run = clefkit.import_run(again.file, runs="there").run
        assert clefkit.clean_runs(runs="there").done
        assert_predicts_its_submission(run)
    assert again.contents.training_captions == ["retrieval of 'retrieval'"]
    assert again.contents.unchecked == []


def test_runs_of_two_folders_with_one_name_both_come_along(data, toys):
    clefkit.build_run(clefkit.Recipe(data=data, taggers=["nearest:k=1"]), name="a", runs="far")
    build(data, "nearest:seed=1", name="a")
    build(data, "@a", "@far/a", ensemble="mean", name="top")
    assert clefkit.export_run("top", "top.zip").runs == ["a", "a-2", "top"]
    assert clefkit.import_run("top.zip").added == []
    leave_only_images("far")
    assert_predicts_its_submission(clefkit.import_run("top.zip", runs="there").run)


def test_a_deleted_run_that_was_only_copied_from_is_named(data, toys):
    build(data, captioners=["memory"], name="first")
    build(data, captioners=["memory:init=@first"], post=["shout"], name="second")
    shutil.rmtree("runs/first")
    assert "init=@first" in clefkit.export_run("second", "run.zip").contents.needs[-1]
    leave_only_images()
    assert_predicts_its_submission(clefkit.import_run("run.zip").run)


def test_the_other_commands_take_an_imported_run(data, toys, cli):
    original = build(data, "nearest", name="theirs")
    clefkit.export_run(original, "run.zip")
    shutil.rmtree("runs")
    data = data.rename("moved")
    assert cli("run", "import", "run.zip", "--name", "got", "--json").json["added"] == ["got"]
    assert clefkit.clean_runs().steps == 0
    assert "Imported from run.zip" in cli("run", "show", "got").out
    assert "got" in cli("run", "list").out
    assert "no longer at" in cli("score", "got").err
    assert clefkit.score("got", data=data).scores["f1"] == original.scores.scores["f1"]
    toys.clear()
    assert build(data, "@got", name="mine").scores.scores == original.scores.scores
    assert "fit 0" not in toys
    assert cli("compare", "got", "mine").code == 0


def test_a_name_that_is_taken_is_never_replaced(data, toys, cli):
    build(data, "nearest", name="used")
    build(data, "@used", name="top")
    clefkit.export_run("top", "run.zip")
    shutil.rmtree("runs")
    build(data, "frequent", name="used")
    build(data, "frequent", name="top")
    before = snapshot("runs")
    refused = cli("run", "import", "run.zip")
    assert (refused.code, "--name" in refused.err) == (1, True)
    assert snapshot("runs") == before
    assert "'used' is taken" in cli("run", "import", "run.zip", "--name", "new").err
    after = snapshot("runs")
    assert before.items() <= after.items()
    assert "already this run" in cli("run", "import", "run.zip", "--name", "new").out
    assert snapshot("runs") == after
    shutil.copytree("data/test", "images")
    assert_predicts_its_submission(clefkit.open_run("new"))


def test_importing_again_restores_a_run_that_it_uses(data):
    build(data, "frequent", name="used")
    clefkit.export_run(build(data, "@used", name="top"), "run.zip")
    shutil.rmtree("runs/used")
    assert clefkit.import_run("run.zip").added == ["used"]
    shutil.copytree("data/test", "images")
    assert_predicts_its_submission(clefkit.open_run("top"))


@pytest.mark.parametrize("is_own", [False, True], ids=["imported", "built-here"])
@pytest.mark.parametrize("lost", [".cache", ".cache/fit/*/files"])
def test_importing_again_restores_models_that_were_deleted(data, toys, cli, is_own, lost):
    build(data, "nearest", name="used")
    clefkit.export_run(build(data, "@used", "frequent", ensemble="mean", name="top"), "run.zip")
    shutil.copytree("data/test", "images")
    if not is_own:
        shutil.rmtree("runs")
        clefkit.import_run("run.zip")
    notes, before = write("runs/top/notes.txt", "mine"), snapshot("runs/top")
    for folder in list(Path("runs").glob(lost)):
        shutil.rmtree(folder)
    assert "Restored the models of used, top" in cli("run", "import", "run.zip").out
    assert clefkit.clean_runs().done
    for name in ("top", "used"):
        assert_predicts_its_submission(clefkit.open_run(name))
    assert notes.read_text() == "mine"
    assert is_own or snapshot("runs/top") == before
    assert (clefkit.open_run("top").manifest.imported is None) == is_own
    again = clefkit.import_run("run.zip")
    assert again.added == again.restored == []


def test_a_build_never_takes_an_imported_model_for_its_own(data, toys):
    theirs = build(data, "nearest", name="theirs")
    clefkit.export_run(theirs, "run.zip")
    shutil.rmtree("runs")
    imported = clefkit.import_run("run.zip").run
    toys.clear()
    mine = build(data, "nearest", name="mine")
    assert "fit 0" in toys
    assert mine.manifest.stages[0].fit_id != theirs.manifest.stages[0].fit_id
    shutil.copytree("data/test", "images")
    assert_predicts_its_submission(imported)


def test_a_model_cannot_take_the_id_under_which_another_ones_predictions_are_cached(data, toys):
    clefkit.export_run(build(data, captioners=["parrot:seed=1"]), "run.zip")
    entries = entries_of("run.zip")
    (name,) = (one for one in entries if one.endswith("model/caption"))
    put(entries, name, entries[name].upper())
    checksum = {"model/caption": zlib.crc32(entries[name])}
    record = name.replace("files/model/caption", "step.json")
    edit_json(entries, record, lambda step: step["crc32"].update(checksum))
    with pytest.raises(ClefkitError, match="has the ID of"):
        clefkit.import_run(write_zip("edited.zip", entries), name="edited")


def test_subfolders_and_unknown_fields_come_along_and_no_plugin_is_needed(data, toys, reporter):
    run = build(data, "nearest")
    write(run.folder / "code/mine.py", "raise SystemExit")
    manifest = json.loads((run.folder / "manifest.json").read_text())
    manifest["files"]["code/mine.py"] = "0" * 64
    manifest["later"] = manifest["stages"][0]["later"] = [1]
    del manifest["stages"][0]["source"]  # As before runs had copies of installed plugins.
    write(run.folder / "manifest.json", json.dumps(manifest))
    shutil.rmtree("site/toys-1.0.dist-info")
    registry._load_group.cache_clear()
    clefkit.export_run(run.folder, "run.zip")
    folder = clefkit.import_run("run.zip", runs="there", reporter=reporter).run.folder
    assert (folder / "code/mine.py").read_text() == "raise SystemExit"
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["later"] == manifest["stages"][0]["later"] == [1]
    assert "'nearest' of toys 1.0, which is not installed here" in reporter.warnings[-1]


def test_a_zip_that_a_desktop_unpacked_and_packed_again_is_read(data):
    run = build(data, "frequent")
    clefkit.export_run(run, "run.zip")
    entries = {f"run/{name}": content for name, content in entries_of("run.zip").items()}
    entries |= {"run/": b"", "run/runs/.DS_Store": b"x", "__MACOSX/run/._runs": b"x"}
    leave_only_images()
    file = write_zip("run (1).zip", entries, zipfile.ZIP_DEFLATED)
    assert_predicts_its_submission(clefkit.import_run(file).run)
