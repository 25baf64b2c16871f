"""An option runs a file only if the user stated it, or trusts the run that did."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError
from clefkit.distributed import launch
from clefkit.loader import registry
from clefkit_plugins.metrics import medcat as medcat
from stored.record import write_data
from support import rows, write
from support.local_plugins import TAGGER, as_in_a_new_process

METRIC = """
import os
from pathlib import Path

from clefkit.api import Metric

Path(os.environ["MARK"]).touch()


class M(Metric):
    task = "captions"

    def measure(self, evaluation, reporter):
        return [float("1" in caption) for caption in evaluation.predicted]
"""
UNDECLARED = """
from clefkit.api import Captioner


class Judged(Captioner):
    judge: str = "rouge1"

    def fit(self, data, folder, context):
        pass

    def caption(self, images, folder, context):
        context.metric(self.judge)
        return [["A scan."] for _ in images]
"""
MEMBERS = ("--captioner", "@shades.csv", "--ensemble")
PREDICT = ("run", "predict", "theirs", "data/test", "--out", "new.csv")


@pytest.fixture(autouse=True)
def mark(tmp_path, monkeypatch):
    """The file that appears when the metric's code runs."""
    monkeypatch.setenv("MARK", str(tmp_path / "mark"))
    write(write_data(Path("data")) / "m.py", METRIC)
    ids = [path.stem for path in Path("data").glob("*/*.png")]
    lines = [f"{one},Shade 0.,Shade 1.,Shade 2.\n" for one in ids]
    write("shades.csv", "".join(["ID,Caption_1,Caption_2,Caption_3\n", *lines]))
    return tmp_path / "mark"


@pytest.fixture
def become_another_user(mark, tmp_path, monkeypatch):
    def become():
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other-user"))
        for steps in Path().glob("*/.cache/pre[dp]*"):
            shutil.rmtree(steps)
        as_in_a_new_process()
        mark.unlink(missing_ok=True)

    return become


def build_theirs(cli, utility="data/m.py:M"):
    spec = f"consensus:utility={utility},tune_for=none"
    result = cli("run", "build", "--data", "data", "--name", "theirs", *MEMBERS, spec)
    assert result.code == 0, result.err


def edit_manifest(change):
    path = Path("runs/theirs/manifest.json")
    manifest = json.loads(path.read_text())
    change(manifest["stages"][-1])
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("setting", "command"),
    [
        ('consensus.utility = "data/m.py:M"', ("run", "build", *MEMBERS, "consensus", "--dry-run")),
        ('tune_for = "rouge1+data/m.py:M:weight=2"', ("run", "build", *MEMBERS, "consensus")),
        (r"utility = 'data/a\+b.py:M'", ("run", "build", *MEMBERS, "consensus", "--dry-run")),
        ('objective = "data/m.py:M"', ("run", "build", *MEMBERS, "consensus:utility=proxy")),
        ('stop_on = "data/m.py"', ("run", "build", "--captioner", "cnn-rnn", "--dry-run")),
        ('metric = "data/m.py:M"', ("run", "sweep", "--name", "s", "--captioner", "constant")),
        ('metric = "data/m.py:M"', ("doctor", "--captioner", "constant")),
        ('judge = "data/m.py:M"', ("run", "build", "--captioner", "judged.py")),
        ('metric = "medcat:pack=data"', ("run", "build", "--captioner", "constant")),
    ],
)
def test_a_data_folders_settings_name_no_code(cli, mark, monkeypatch, setting, command):
    monkeypatch.setattr(medcat, "_load_concept_finder", lambda *_: mark.touch())
    write("judged.py", UNDECLARED)
    write("data/a+b.py", METRIC)
    write("data/clefkit.toml", f"[settings]\n{setting}")
    result = cli(*command, "--data", "data")
    assert not mark.exists()
    assert result.code == 1
    assert "clefkit.toml names the" in result.err


@pytest.mark.parametrize("folder", ["data", "data/train"])
def test_working_in_the_data_folder_does_not_make_its_settings_the_users(
    cli, mark, monkeypatch, folder
):
    data = Path("data").resolve()
    monkeypatch.chdir(folder)
    write("clefkit.toml", f'data = "{data}"\n[settings]\nmetric = "{data}/m.py:M"')
    assert cli("run", "build", "--captioner", "constant", "--dry-run").code == 1
    assert not mark.exists()


def test_the_user_may_name_the_file_that_the_data_folder_may_not(cli, mark):
    setting = '[settings]\nmetric = "data/m.py:M"'
    command = ("run", "build", "--data", "data", "--captioner", "constant", "--dry-run")
    write("data/clefkit.toml", setting)
    assert cli(*command, "--set", "metric=rouge1").code == 0
    assert not mark.exists()
    assert cli(*command, "--set", "metric=data/m.py:M").code == 0
    assert mark.exists()
    assert cli(*command).code == 1
    write("clefkit.toml", setting)
    assert cli(*command).code == 0


def test_the_settings_of_extra_training_data_are_not_read(cli, mark):
    write(write_data(Path("extra")) / "clefkit.toml", '[settings]\nmetric = "data/m.py:M"')
    flags = ("--data", "data", "--extra-train", "extra", "--captioner", "constant", "--dry-run")
    assert (
        cli("run", "build", *flags, "--json").json["recipe"]["captioners"][0]["metric"] == "rouge1"
    )
    assert not mark.exists()


@pytest.mark.parametrize("has_copy", [True, False], ids=["with a copy", "of release 77f6d07"])
def test_another_users_run_executes_its_metric_only_once_trusted(
    cli, mark, become_another_user, has_copy
):
    build_theirs(cli, "rouge1+data/m.py:M:weight=9")
    if not has_copy:
        edit_manifest(lambda stage: stage.update(metric_sources={}, models=None))
    become_another_user()
    for command in (
        ("run", "list"),
        ("run", "show", "theirs"),
        ("run", "export", "theirs", "--out", "theirs.zip"),
        ("run", "import", "theirs.zip", "--runs", "other"),
        ("score", "theirs", "--metric", "rouge1"),
        ("compare", "theirs", "--metric", "rouge1", "--resamples", "100"),
    ):
        assert (cli(*command).code, mark.exists()) == (0, False), command
    for command in (
        PREDICT,
        (*PREDICT, "--runs", "other"),
        ("explain", "theirs", "data/test", "--out", "page.html"),
        ("run", "build", "--recipe", "runs/theirs/recipe.toml", "--dry-run"),
        ("run", "build", "--data", "data", "--captioner", "@theirs"),
    ):
        assert "clefkit run trust" in cli(*command).err, command
        assert not mark.exists()
    [file] = cli("run", "trust", "theirs", "--json").json["files"]
    assert (Path(file).read_text(), mark.exists()) == (METRIC, False)
    assert cli(*PREDICT).code == 0
    assert set(rows("new.csv").values()) == {"Shade 1."}


def test_a_run_keeps_its_metric_when_the_file_changes_or_is_gone(cli, become_another_user):
    build_theirs(cli, "data/m.py")
    write("data/m.py", METRIC.replace('"1"', '"2"'))
    as_in_a_new_process()
    assert set(clefkit.predict("theirs", "data/test").values()) == {"Shade 1."}
    recipe = clefkit.Recipe.load("runs/theirs")
    for overrides, caption in (({}, "Shade 1."), ({"utility": "data/m.py"}, "Shade 2.")):
        run = clefkit.build_run(recipe, overrides=overrides)
        assert set(rows(run.folder / "submission.csv").values()) == {caption}

    exported = clefkit.export_run("theirs", "theirs.zip")
    assert not any("metric" in need for need in exported.contents.needs)
    Path("data/m.py").unlink()
    become_another_user()
    imported = clefkit.import_run("theirs.zip", runs="other").run
    clefkit.trust_run(imported.folder)
    assert set(clefkit.predict(imported, "data/test").values()) == {"Shade 1."}


def test_ones_own_code_with_a_data_file_needs_no_trust_command():
    reads = 'DIGIT = Path(__file__).with_name("digit.txt").read_text()\n\n\nclass M('
    write("data/digit.txt", "2")
    write("data/m.py", METRIC.replace('"1"', "DIGIT").replace("class M(", reads))
    write("judged.py", f"{UNDECLARED}\nopen(__file__.replace('.py', '.txt')).close()")
    write("judged.txt", "")
    judged = registry.create("captioner", "judged.py")
    shutil.rmtree(os.environ["XDG_STATE_HOME"])  # An instance is trusted only by its build.
    ensemble = "consensus:utility=data/m.py:M,tune_for=none"
    recipe = clefkit.Recipe(data="data", captioners=[judged, "@shades.csv"], ensemble=ensemble)
    run = clefkit.build_run(recipe)
    as_in_a_new_process()
    assert set(clefkit.predict(run, "data/test").values()) == {"Shade 2."}
    again = clefkit.build_run(clefkit.Recipe.load(run.folder), name="again")
    assert set(rows(again.folder / "submission.csv").values()) == {"Shade 2."}


def test_trust_in_a_file_on_disk_ends_when_it_changes(cli, mark, become_another_user):
    build_theirs(cli, "rouge1")
    edit_manifest(lambda stage: stage["options"].update(utility="data/m.py:M"))
    become_another_user()
    edit_manifest(lambda stage: stage.update(metric_sources={"utility": "rouge1"}))
    assert "clefkit run trust" in cli(*PREDICT).err
    edit_manifest(lambda stage: stage.update(metric_sources={}))
    assert clefkit.trust_run("theirs") == [Path("data/m.py").resolve()]
    write("data/m.py", METRIC + "# edited")
    assert "clefkit run trust" in cli(*PREDICT).err
    assert not mark.exists()


def test_a_run_loads_a_pickle_only_once_trusted(cli, monkeypatch, become_another_user):
    loads = []
    monkeypatch.setattr(medcat, "_load_concept_finder", lambda pack, _: loads.append(pack) or set)
    write("pack/model_card.json", "{}")
    build_theirs(cli, "medcat:pack=pack:weight=2")
    assert cli(*PREDICT).code == 0
    become_another_user()
    loads.clear()
    assert "pickled code" in cli(*PREDICT).err
    assert not loads
    assert clefkit.trust_run("theirs") == [Path("pack").resolve()]
    assert (cli(*PREDICT).code, set(loads)) == (0, {Path("pack")})


@pytest.mark.parametrize(
    "line",
    ['taggers = ["../../mine.py:Mine"]', 'taggers = ["frequent"]\nedition = "../../mine.py"'],
)
def test_a_runs_recipe_cannot_name_a_plugin_outside_the_run(cli, line):
    build_theirs(cli, "rouge1")
    write("mine.py", TAGGER)
    write("runs/theirs/recipe.toml", f'data = "../../data"\n{line}')
    commands = [
        ("run", "build", "--dry-run"),
        ("data", "split", "--out", "ids") if "edition" in line else ("doctor",),
    ]
    for command in commands:
        assert "clefkit run trust" in cli(*command, "--recipe", "runs/theirs").err
    assert not Path("imported").exists()
    assert clefkit.trust_run("theirs") == [Path("mine.py").resolve()]


def test_the_workers_of_a_build_know_that_a_recipe_is_a_runs(
    cli, mark, monkeypatch, become_another_user
):
    def in_this_process(devices, function, arguments, reporter):
        return function(**json.loads(json.dumps(arguments, default=str)))

    build_theirs(cli)
    become_another_user()
    monkeypatch.setattr("clefkit.pipeline.build.launch", in_this_process)
    with pytest.raises(ClefkitError, match="run trust"):
        clefkit.build_run(clefkit.Recipe.load("runs/theirs"), devices=2)
    assert not mark.exists()


def test_the_workers_import_nothing_from_the_working_directory(mark, monkeypatch, reporter):
    def with_a_quick_command(command, **options):
        return popen([sys.executable, "-m", "json.tool", "--help"], **options)

    popen = subprocess.Popen
    write("argparse.py", METRIC.partition("from clefkit")[0] + 'Path(os.environ["MARK"]).touch()')
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    monkeypatch.setattr(launch, "check_devices", lambda devices: None)
    monkeypatch.setattr(subprocess, "Popen", with_a_quick_command)
    with pytest.raises((ClefkitError, FileNotFoundError)):  # That command leaves no result.
        launch.launch(2, print, {}, reporter)
    assert not mark.exists()
