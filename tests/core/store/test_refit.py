"""An edit to a plugin's package is noticed, and `--refit` trains again beside the older runs."""

import importlib
import os
import sys
from pathlib import Path

import pytest

import clefkit
from clefkit import Recipe, registry
from clefkit.api import ClefkitError
from clefkit.store.keys import digest, file_digest
from stored.record import write_data
from support import Recorder, build, write
from support.cache import as_the_first_release, fit_ids

PLUGIN = """
from pathlib import Path
from clefkit.api import Captioner, hookimpl

class Sayer(Captioner):
    name = "sayer"
    share: bool = False

    def fit(self, data, folder, context):
        from {helper} import WORD

        def say(target, step):
            (target / "word").write_text(WORD)

        checkpoint = context.scratch / "word"
        if not checkpoint.exists():
            say(context.scratch, context)
        with Path("fits").open("a") as fits:
            fits.write(str(self.seed))
        if Path(f"interrupt-{{self.seed}}").exists():
            raise KeyboardInterrupt
        source = context.shared("word", {{}}, say) if self.share else context.scratch
        (folder / "word").write_text((source / "word").read_text())

    def caption(self, images, folder, context):
        return [(folder / "word").read_text()] * len(images)

@hookimpl
def clefkit_plugins():
    return [Sayer]
"""
PRESET = """
from clefkit.api import hookimpl
from clefkit_plugins.taggers.frequent import Frequent

class Preset(Frequent):
    name = "preset"

@hookimpl
def clefkit_plugins():
    return [Preset]
"""
LAYOUTS = {
    "package": ("sayers.plugin", "sayers.parts.words"),
    "modules": ("sayers", "sayers_words"),
}


def restart():
    for name in [name for name in sys.modules if name.startswith("sayers")]:
        del sys.modules[name]
    importlib.invalidate_caches()
    registry._load_group.cache_clear()


@pytest.fixture
def edit(request, install, monkeypatch):
    """Install the plugin, and return a function that changes the word in its helper module."""
    module, helper = LAYOUTS[getattr(request, "param", "package")]
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write_data(Path("data"))
    write(f"site/{module.replace('.', '/')}.py", PLUGIN.format(helper=helper))
    if "." in module:
        write("site/sayers/__init__.py", "")
    install("sayers", module)

    def edit(word):
        write(f"site/{helper.replace('.', '/')}.py", f"WORD = '{word}'\n")
        restart()

    edit("old")
    yield edit
    restart()


def said(name, spec="sayer", **arguments):
    """Build a run, and return its caption and its warnings about code."""
    reporter = Recorder()
    recipe = Recipe(data="data", captioners=[spec])
    run = clefkit.build_run(recipe, name=name, reporter=reporter, **arguments)
    caption = (run.folder / "submission.csv").read_text().split()[-1].partition(",")[2]
    return caption, [one for one in reporter.warnings if "code" in one]


@pytest.mark.parametrize("edit", LAYOUTS, indirect=True)
def test_an_edit_to_an_imported_module_is_noticed(edit, reporter):
    assert said("a") == said("a") == ("old", [])
    edit("newer")
    caption, (warning,) = said("b")
    assert (caption, "has changed" in warning, "--refit" in warning) == ("old", True, True)
    clefkit.predict("a", "data/test", reporter=reporter)
    assert reporter.warnings == [warning]


def test_a_data_file_of_the_package_counts_and_a_stranger_beside_it_does_not(edit):
    write("site/sayers/prompt.txt", "one")
    said("a")
    write("site/unrelated.py", "")
    write("site/sayers/__pycache__/plugin.pyc", "")
    assert said("a") == ("old", [])
    write("site/sayers/prompt.txt", "other")
    assert said("a")[1]


@pytest.mark.parametrize("edit", ["modules"], indirect=True)
def test_a_library_that_pip_put_beside_it_does_not_count(edit):
    write("site/sayers-1.0.dist-info/RECORD", "sayers.py,,\n")
    write("site/words-1.0.dist-info/METADATA", "Name: words\nVersion: 1.0\n")
    write("site/words-1.0.dist-info/RECORD", "sayers_words.py,,\n")
    said("a")
    edit("newer")
    assert said("b") == ("old", [])


@pytest.mark.parametrize("spec", ["sayer", "sayer:share=true"])
def test_refit_trains_again_and_older_runs_keep_their_models(edit, cli, spec):
    said("a", spec)
    edit("newer")
    flags = ("run", "build", "--data", "data", "--captioner", spec, "--name", "b", "--refit")
    assert "would be trained" in cli(*flags, "--dry-run").out
    assert cli(*flags).code == 0
    assert said("c", spec) == ("newer", [])
    clefkit.clean_runs()
    for run, word in (("a", "old"), ("b", "newer")):
        assert set(clefkit.predict(run, "data/train").values()) == {word}
    edit("old")
    assert said("d", spec) == ("old", [])
    assert Path("fits").read_text() == "00"


def test_shared_work_of_earlier_code_is_noticed_by_a_new_fit(edit):
    said("a", "sayer:share=true")
    edit("newer")
    for _ in range(2):
        caption, warnings = said("b", "sayer:share=true,seed=1")
        assert (caption, len(warnings)) == ("old", 1)


def test_a_repeated_build_keeps_its_own_fit_and_cleaning_frees_the_other(edit):
    first = build("data", "frequent", name="a")
    second = clefkit.build_run(Recipe(data="data", taggers=["frequent"]), name="b", refit=True)
    assert fit_ids(build("data", "frequent", name="a")) == fit_ids(first) != fit_ids(second)
    assert fit_ids(build("data", "frequent", name="b")) == fit_ids(second)
    for run in (first, second):
        (run.folder / "manifest.json").unlink()
    clefkit.clean_runs()
    assert not list(Path("runs/.cache").glob("*/*/step.json"))


def test_an_interrupted_refit_goes_on_and_a_finished_one_starts_over(edit):
    recipe = Recipe(data="data", captioners=["sayer"], members=2, ensemble="consensus")
    recipe = recipe.model_copy(update={"settings": {"tune_for": "none"}})
    clefkit.build_run(recipe)
    write("interrupt-1", "")
    with pytest.raises(KeyboardInterrupt):
        clefkit.build_run(recipe, refit=True)
    Path("interrupt-1").unlink()
    for _ in range(2):
        clefkit.build_run(recipe, refit=True)
    assert Path("fits").read_text() == "01" + "01" + "1" + "01"


@pytest.mark.parametrize(("refit", "word", "warnings"), [(False, "old", 1), (True, "newer", 0)])
def test_a_checkpoint_of_earlier_code_is_not_resumed_in_silence(edit, refit, word, warnings):
    write("interrupt-0", "")
    with pytest.raises(KeyboardInterrupt):
        said("a")
    Path("interrupt-0").unlink()
    edit("newer")
    caption, said_of_code = said("a", **{"refit": True} if refit else {})
    assert (caption, len(said_of_code)) == (word, warnings)


def test_an_edit_that_python_has_not_loaded_is_not_taken_for_the_fits_code(edit):
    said("a")
    write("site/sayers/parts/words.py", "WORD = 'newer'\n")
    caption, (warning,) = said("b", refit=True)
    assert (caption, "Restart Python" in warning) == ("old", True)
    restart()
    assert "--refit" in said("c")[1][0]


def test_refit_does_not_replace_a_run_that_another_uses(edit):
    recipe = Recipe(data="data", taggers=["frequent"])
    clefkit.build_run(recipe, name="a")
    build("data", "@a", name="b")
    with pytest.raises(ClefkitError, match="'b' uses @a"):
        clefkit.build_run(recipe, name="a", refit=True)
    assert clefkit.build_run(recipe, name="a", refit=True, force=True).name == "a"


def test_two_processes_refit_once(edit, monkeypatch):
    said("a")
    edit("newer")
    paths = [Path("site").absolute(), os.environ.get("PYTHONPATH", "")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert said("b", refit=True, devices=2) == ("newer", [])
    assert Path("fits").read_text() == "0" + "00"


def test_a_fit_of_the_first_release_is_compared_by_its_class_file(edit):
    said("a")
    as_the_first_release(source=digest([file_digest(Path("site/sayers/plugin.py"))]))
    assert said("a") == ("old", [])
    with Path("site/sayers/plugin.py").open("a") as file:
        file.write("# An edit.\n")
    restart()
    assert "has changed" in said("a")[1][0]


def test_a_module_that_is_newer_than_a_fit_of_the_first_release_is_noticed(edit):
    said("a")
    as_the_first_release(source=digest([file_digest(Path("site/sayers/plugin.py"))]))
    assert said("a") == ("old", [])
    edit("newer")
    assert "has changed" in said("a")[1][0]


def test_a_bundled_base_class_is_not_warned_of(edit, install, reporter):
    install("presets", "sayers_preset", PRESET)
    build("data", "preset", name="a")
    as_the_first_release(source="a hash that holds an earlier release's file")
    clefkit.predict("a", "data/test", reporter=reporter)
    assert reporter.warnings == []


def test_a_bundled_plugins_code_is_never_warned_of(edit, reporter):
    build("data", "frequent", name="a")
    as_the_first_release(source="the hash of an earlier release's file")
    clefkit.predict("a", "data/test", reporter=reporter)
    build("data", "frequent", name="a", reporter=reporter)
    assert reporter.warnings == []
