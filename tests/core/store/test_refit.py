"""An edit to an installed plugin trains again, and `--refit` trains again beside the older runs."""

import importlib
import json
import os
import sys
from pathlib import Path

import pytest

import clefkit
from clefkit import Recipe
from clefkit.api import ClefkitError
from clefkit.loader import registry
from stored.record import write_data
from support import Recorder, build, write
from support.cache import fit_ids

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
METRIC = """
from clefkit.api import Metric, hookimpl

class Weigh(Metric):
    name = "weigh"
    task = "captions"

    def measure(self, evaluation, reporter):
        value = "{}"
        if evaluation.cache:
            evaluation.cache.mkdir(parents=True, exist_ok=True)
            if not (file := evaluation.cache / "value").exists():
                file.write_text(value)
            value = file.read_text()
        return [int(value)] * len(evaluation.ids)

@hookimpl
def clefkit_plugins():
    return [Weigh]
"""
EDITION = """
from clefkit.api import hookimpl
from clefkit_plugins.editions.years import Edition2025

class Ours(Edition2025):
    name = "ours"

@hookimpl
def clefkit_plugins():
    return [Ours]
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


def predicted(run):
    """Predict for images that the build has not cached."""
    (word,) = set(clefkit.predict(run, "data/train").values())
    return word


@pytest.mark.parametrize(
    ("edit", "spec"), [("package", "sayer"), ("modules", "sayer:share=true")], indirect=["edit"]
)
def test_an_edit_trains_again_and_each_run_keeps_its_own_code(edit, spec):
    assert said("a", spec) == ("old", [])
    edit("newer")
    assert said("b", spec) == ("newer", [])
    with pytest.raises(ClefkitError, match=r"other code.*--force"):
        said("a", spec)
    edit("old")
    write("site/sayers_unrelated.py", "")
    assert said("c", spec) == ("old", [])
    assert Path("fits").read_text() == "00"


def test_a_run_predicts_with_the_code_that_built_it(edit):
    said("a")
    file = Path("site/sayers/plugin.py")
    edited = file.read_text().replace("read_text()] *", "read_text().upper()] *")
    write(file, edited.replace("    share:", "    revision = 2\n    share:"))
    restart()
    assert said("b") == ("OLD", [])
    assert (predicted("a"), predicted("b")) == ("old", "OLD")


def test_a_run_that_has_no_copy_mixes_no_cached_predictions_with_the_edit(edit):
    said("a")
    manifest = json.loads(Path("runs/a/manifest.json").read_text())
    manifest["stages"][0]["source"] = None  # As before release 0.2.0.
    write("runs/a/manifest.json", json.dumps(manifest))
    file = Path("site/sayers/plugin.py")
    write(file, file.read_text().replace("read_text()] *", "read_text().upper()] *"))
    restart()
    assert set(clefkit.predict("a", split=["test", "train"]).values()) == {"OLD"}
    write(file, file.read_text().replace("    share:", "    revision = 2\n    share:"))
    restart()
    with pytest.raises(ClefkitError, match="fitted by revision 1"):
        predicted("a")


@pytest.mark.parametrize("edit", ["modules"], indirect=True)
def test_a_library_that_pip_put_beside_it_does_not_count(edit):
    write("site/sayers-1.0.dist-info/RECORD", "sayers.py,,\n")
    write("site/words-1.0.dist-info/METADATA", "Name: words\nVersion: 1.0\n")
    write("site/words-1.0.dist-info/RECORD", "sayers_words.py,,\n")
    said("a")
    edit("newer")
    assert said("b") == ("old", [])


def test_a_checkpoint_of_earlier_code_is_not_resumed(edit):
    write("interrupt-0", "")
    with pytest.raises(KeyboardInterrupt):
        said("a")
    Path("interrupt-0").unlink()
    edit("newer")
    assert said("a") == ("newer", [])


def test_an_edit_that_python_has_not_loaded_is_refused_until_it_is_reloaded(edit):
    said("a")
    write("site/sayers/parts/words.py", "WORD = 'new'\n")
    with pytest.raises(ClefkitError, match=r"words\.py has changed since Python imported it"):
        said("b")
    assert predicted("a") == "old"
    for module in ("sayers.parts.words", "sayers.plugin"):
        importlib.reload(sys.modules[module])
    assert said("b") == ("new", [])


def test_an_edited_metric_has_another_signature_and_cache_and_fits_again(edit, install):
    def use(factor):
        install("weigh", "sayers_metric", METRIC.format(factor), "clefkit.scoring")
        members = {"captioners": ["sayer", "constant"], "ensemble": "consensus:utility=weigh"}
        run = build("data", name=f"by{factor}", settings={"tune_for": "none"}, **members)
        scored = clefkit.score(run.folder, metrics=["weigh"])
        return scored.scores["weigh"], scored.signatures["weigh"], fit_ids(run)[-1]

    first, second = use(1), use(2)
    assert (first[0], second[0]) == (1, 2)
    assert set(first).isdisjoint(second)
    with pytest.raises(ClefkitError, match=r"sayers_metric\.py has changed since consensus"):
        predicted("by1")


def test_an_edited_edition_is_another_run(edit, install):
    for ending in ("", "# An edit."):
        install("ours", "sayers_edition", EDITION + ending, "clefkit.scoring")
        build("data", "frequent", edition="ours")
    assert len(clefkit.list_runs()) == 2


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


def test_refit_does_not_replace_a_run_that_another_uses(edit):
    recipe = Recipe(data="data", taggers=["frequent"])
    clefkit.build_run(recipe, name="a")
    build("data", "@a", name="b")
    with pytest.raises(ClefkitError, match="'b' uses @a"):
        clefkit.build_run(recipe, name="a", refit=True)
    assert clefkit.build_run(recipe, name="a", refit=True, force=True).name == "a"


def test_two_processes_refit_once(edit, monkeypatch):
    said("a")
    paths = [Path("site").absolute(), os.environ.get("PYTHONPATH", "")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert said("b", refit=True, devices=2) == ("old", [])
    assert Path("fits").read_text() == "0" + "0" + "00"  # The first build, the trial, the refit.
