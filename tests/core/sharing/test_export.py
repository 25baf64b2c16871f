"""What an export holds, and what it says of that."""

import errno
import json
import shutil
import zipfile
from pathlib import Path

import pytest

import clefkit
from clefkit.api import Captioner, ClefkitError, hookimpl
from clefkit.sharing import exporting
from stored.record import write_data
from support import build, write
from support.exports import INDEX, entries_of, snapshot


class Silent(Captioner):
    name = "silent"

    def fit(self, data, folder, context):
        pass

    def caption(self, images, folder, context):
        return ["An image."] * len(images)


class Keeper(Silent):
    name = "keeper"
    keeps: bool

    def stores_captions(self):
        Path("asked").touch()
        return self.keeps


@hookimpl
def clefkit_plugins():
    return [Silent, Keeper]


@pytest.fixture
def data():
    return write_data(Path("data"))


@pytest.fixture
def keeper(install, data):
    install("keepers", __name__)
    return lambda spec: build(data, captioners=[spec], name="kept")


def test_the_zip_has_only_the_models_of_the_run_and_of_those_that_it_uses(data, toys, cli):
    used = build(data, "nearest", name="used")
    other = build(data, "nearest:seed=5", name="other")
    run = build(data, "@used", "nearest:seed=1", ensemble="mean", name="top")
    write(run.folder / "private.txt", "notes")
    before = snapshot("runs")
    result = cli("run", "export", "top", "--out", "top.zip", "--json")
    assert result.json["runs"] == ["used", "top"]
    assert result.json["size"] == Path("top.zip").stat().st_size
    listed = json.loads(entries_of("top.zip")[INDEX])["files"]
    steps = {tuple(name.split("/")[2:4]) for name in listed if name.startswith("steps/")}
    records = [*used.manifest.stages, *run.manifest.stages, run.manifest.baseline]
    assert steps == {("fit", record.fit_key) for record in records}
    assert ("fit", other.manifest.stages[0].fit_key) not in steps
    assert "runs/top/run.csv" in listed
    assert "runs/top/private.txt" not in listed
    assert snapshot("runs") == before


def test_a_run_gives_the_same_zip_every_time(data):
    run = build(data, "frequent")
    first = clefkit.export_run(run, "run.zip").file.read_bytes()
    assert clefkit.export_run(run, "run.zip").file.read_bytes() == first


def test_files_over_the_plain_zip_formats_limit_use_zip64(data, monkeypatch):
    run = build(data, "frequent")
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 100)
        clefkit.export_run(run, "run.zip")
    assert b"PK\x06\x06" in Path("run.zip").read_bytes()
    assert clefkit.import_run("run.zip", runs="there").added == [run.name]


@pytest.mark.parametrize(
    "out", ["mine.zip", "folder.zip", "runs/r/submission.zip", "data/train_concepts.csv", "r.tar"]
)
def test_no_other_file_is_written_over(data, cli, out):
    build(data, "frequent", name="r")
    shutil.copy("runs/r/submission.zip", "mine.zip")
    Path("folder.zip").mkdir()
    before = snapshot()
    assert cli("run", "export", "r", "--out", out).code == 2
    assert snapshot() == before


def test_a_full_disk_leaves_the_earlier_export(data, monkeypatch):
    run = build(data, "frequent")
    clefkit.export_run(run, "run.zip")
    before = snapshot()

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(exporting, "copy_hashing", fail)
    with pytest.raises(ClefkitError, match="No space is left"):
        clefkit.export_run(run, "run.zip")
    assert snapshot() == before


def test_a_run_that_cannot_predict_is_not_exported(data):
    used = build(data, "frequent", name="used")
    build(data, "@used", name="top")
    shutil.rmtree(f"runs/.cache/fit/{used.manifest.stages[0].fit_key}")
    with pytest.raises(ClefkitError, match="fitted model of frequent is not in"):
        clefkit.export_run("top", "top.zip")
    shutil.rmtree(used.folder)
    with pytest.raises(ClefkitError, match="used, which is no longer at"):
        clefkit.export_run("top", "top.zip")
    assert not Path("top.zip").exists()


def test_a_plugin_declares_its_captions_at_the_build_and_is_not_asked_again(keeper, reporter):
    run = keeper("keeper:keeps=true")
    Path("asked").unlink()
    contents = clefkit.export_run(run, "run.zip", reporter=reporter).contents
    assert (contents.training_captions, contents.unchecked) == (["keeper of 'kept'"], [])
    assert "holds training captions" in reporter.warnings[0]
    assert not Path("asked").exists()


def test_it_says_when_a_plugin_declares_nothing(keeper, reporter):
    clefkit.export_run(keeper("silent"), "run.zip", reporter=reporter)
    assert "not certain" in reporter.warnings[0]
    assert "silent of 'kept'" in reporter.warnings[0]
    assert "stores_captions()" in reporter.warnings[0]


def test_the_baselines_one_caption_gets_only_a_note(keeper, reporter):
    run = keeper("keeper:keeps=false")
    contents = clefkit.export_run(run, "run.zip", reporter=reporter).contents
    assert contents.training_captions == []
    assert contents.baseline_captions == ["constant (baseline) of 'kept'"]
    assert "The baseline's caption" in reporter.notes[0]
    assert not any("captions" in warning for warning in reporter.warnings)


def test_both_commands_name_gold_labels_and_what_is_not_in_the_zip(data, toys, cli):
    rows = [f"{path.stem},C0000001" for path in data.glob("*/*.png")]
    write("theirs.csv", "\n".join(["ID,CUIs", *rows]))
    split = {"scheme": "merged"}
    build(data, "nearest", "@theirs.csv", ensemble="union", split=split, name="r")
    exported = cli("run", "export", "r", "--out", "r.zip")
    assert "toy_plugins.py" in exported.err.partition("for secrets")[2]
    for said in (exported.err, cli("run", "import", "r.zip", "--runs", "there").err):
        assert "gold labels: r/gold.csv" in said
        assert "large files that the tagger 'nearest' uses" in said
        assert "theirs.csv has only those of its files" in said
        assert "caption" not in said


def test_a_metrics_model_is_named(data):
    run = build(data, captioners=["constant"])
    manifest = json.loads((run.folder / "manifest.json").read_text())
    manifest["stages"][0]["metrics"] = [["bertscore", {"model": "roberta-base"}]]
    write(run.folder / "manifest.json", json.dumps(manifest))
    assert clefkit.export_run(run.folder, "run.zip").contents.needs == [
        "the model of the metric 'bertscore' (roberta-base), which constant uses"
    ]


def test_a_file_named_as_the_manifests_edition_is_not_executed(data):
    run = build(data, captioners=["retrieval:backbone=test_resnet,weights=none,image_size=16"])
    write("edition.py", "open('executed', 'w').close()")
    manifest = json.loads((run.folder / "manifest.json").read_text())
    write(run.folder / "manifest.json", json.dumps(manifest | {"edition": "./edition.py:Ours"}))
    clefkit.export_run(run.folder, "run.zip")
    assert not Path("executed").exists()
