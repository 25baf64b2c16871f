"""Code that came with a run is executed only once its user trusts it."""

import json
import shutil
from pathlib import Path

import pytest

from support import build, rows, write
from support.local_plugins import TAGGER, as_in_a_new_process


@pytest.fixture
def received(sample, monkeypatch, tmp_path):
    """A run that someone else built."""
    write("mine.py", TAGGER)
    run = build(sample, "./mine.py:Mine", name="theirs")
    Path("mine.py").unlink()
    monkeypatch.setattr("clefkit.loader.classes.user_state_path", lambda _: tmp_path / "other-user")
    as_in_a_new_process()
    return run


def test_looking_at_a_run_executes_none_of_its_code(received, cli):
    for command in (
        ["run", "list"],
        ["run", "show", "theirs"],
        ["score", "theirs"],
        ["validate", "theirs"],
        ["compare", "theirs", "--resamples", "100"],
        ["run", "clean"],
    ):
        assert cli(*command).code == 0, command
    assert not Path("imported").exists()


def test_it_predicts_only_once_it_is_trusted(received, sample, cli):
    predict = ["run", "predict", "theirs", sample / "valid", "--out", "new.csv"]
    for command in (
        predict,
        ["run", "build", "--recipe", "runs/theirs", "--dry-run"],
        ["run", "build", "--data", sample, "--tagger", "@theirs"],
    ):
        refused = cli(*command)
        assert refused.code == 1
        assert "clefkit run trust" in refused.err
    trusted = cli("run", "trust", "theirs", "--json").json["files"]
    assert [Path(file).read_text() for file in trusted] == [TAGGER]
    assert not Path("imported").exists()

    assert cli(*predict).code == 0
    assert rows("new.csv") == rows(received.folder / "run.csv")


def test_its_code_travels_in_an_export_and_is_not_executed(received, sample, cli):
    assert cli("run", "export", "theirs", "--out", "theirs.zip").code == 0
    shutil.move("runs", "earlier")
    imported = cli("run", "import", "theirs.zip")
    assert "clefkit run trust" in imported.err
    assert "not installed" not in imported.err
    predict = ["run", "predict", "theirs", sample / "valid", "--out", "new.csv"]
    assert cli(*predict).code == 1
    assert not Path("imported").exists()

    cli("run", "trust", "theirs")
    assert cli(*predict).code == 0
    assert rows("new.csv") == rows("earlier/theirs/run.csv")


def test_trust_does_not_cover_an_edited_copy(received, sample, cli):
    cli("run", "trust", "theirs")
    (copy,) = received.folder.glob("code/*/mine.py")
    copy.write_text(TAGGER + "# edited")
    refused = cli("run", "predict", "theirs", sample / "valid", "--out", "new.csv")
    assert "is not as it was" in refused.err
    assert not Path("imported").exists()


def test_a_manifest_cannot_name_a_file_as_its_edition_or_plugin(received, sample, cli):
    shutil.copy(next(received.folder.glob("code/*/mine.py")), "beside.py")
    path = received.folder / "manifest.json"
    manifest = json.loads(path.read_text()) | {"edition": "./beside.py:Mine"}
    manifest["stages"][0] |= {"plugin": "./beside.py:Mine", "source": None, "models": None}
    path.write_text(json.dumps(manifest))

    cli("run", "show", "theirs")
    assert cli("score", "theirs").code == 2
    assert cli("run", "predict", "theirs", sample / "valid", "--out", "new.csv").code == 2
    assert not Path("imported").exists()
