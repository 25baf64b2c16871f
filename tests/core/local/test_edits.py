"""A result belongs to the code that ran, and to the files that this code read."""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import clefkit
from clefkit.api import ClefkitError
from stored.record import write_data
from support import announce, build, python, rows, write
from support.cache import fit_ids
from support.local_plugins import as_in_a_new_process, notebook

MINE = """
import functools, importlib, json
from pathlib import Path
from clefkit.api import Captioner, hookimpl
{top}

class Mine(Captioner):
    name = "mine"

    def fit(self, data, folder, context):
        (folder / "word").write_text({fit})

    def caption(self, images, folder, context):
        return [{caption}] * len(images)

@hookimpl
def clefkit_plugins():
    return [Mine]
"""
BESIDE = "json.loads(Path(__file__).with_name('word.json').read_text())"
HERE = "json.loads(Path('word.json').read_text())"


def mine(top="", fit="WORD", caption="(folder / 'word').read_text()"):
    return MINE.format(top=top, fit=fit, caption=caption)


@pytest.fixture(autouse=True)
def _project(monkeypatch):
    write_data(Path("data"))
    monkeypatch.syspath_prepend(Path.cwd())
    restart()
    yield
    restart()


def restart():
    as_in_a_new_process()
    for name in ("mine", "words", "theirs"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()
    clefkit.registry._load_group.cache_clear()


def built(captioner, name=None):
    return build("data", captioners=[captioner], name=name)


def said(captioner, name=None):
    (word,) = set(rows(built(captioner, name).folder / "submission.csv").values())
    return word


def predicted(run):
    """Predict for images that the build has not cached."""
    (word,) = set(clefkit.predict(run, "data/train").values())
    return word


def previewed(captioner):
    """Return the name of the run, which holds a hash of the code."""
    return clefkit.preview_run(clefkit.Recipe(data="data", captioners=[captioner])).folder.name


def live():
    return importlib.import_module("mine").Mine()


@pytest.mark.parametrize(
    ("top", "fit", "helper"),
    [
        ("WORDS = {'a': 'old'}", "WORDS['a']", ""),
        ("class Words:\n    all = ['old']", "Words.all[0]", ""),
        ("def word(text='old'): return text", "word()", ""),
        ("MAKE = {'a': lambda: 'old'}", "MAKE['a']()", ""),
        ("import words", "words.WORDS['a']", "WORDS = dict(a='old')"),
    ],
)
def test_an_edit_after_the_import_is_refused_until_it_is_reloaded(top, fit, helper):
    files = {write("words.py", helper): helper, write("mine.py", mine(top, fit)): mine(top, fit)}
    made = live()
    for file, text in files.items():
        file.write_text(text.replace("'old'", "'new'"))  # Its cached bytecode still looks right.
    with pytest.raises(ClefkitError, match=r"has changed since Python imported it.*Reload it"):
        built(made)
    for name in ("words", "mine"):
        importlib.reload(importlib.import_module(name))
    assert previewed(live()) == previewed("./mine.py")


def test_a_comment_needs_no_reload_and_a_change_in_memory_is_refused():
    top = "WORDS = {'a': 'old'}\nOWN = [[1]]\nfor row in OWN: row.append(2)"
    write("mine.py", source := mine(top, "WORDS['a']"))
    made = live()
    write("mine.py", source + "# A comment.")
    assert said(made) == "old"
    sys.modules["mine"].WORDS["a"] = "new"
    with pytest.raises(ClefkitError, match=r"but in Python it is \{'a': 'new'"):
        built(made)


@pytest.mark.parametrize(
    "top", ["from words import WORD", "import words\nWORD = words.WORD", "from words import *"]
)
def test_a_value_from_before_a_helpers_reload_is_refused(top):
    write("words.py", "WORD = 'old'")
    write("mine.py", mine(top))
    made = live()
    write("words.py", "WORD = 'newer'")
    importlib.reload(sys.modules["words"])
    with pytest.raises(ClefkitError, match="as it was before words was reloaded"):
        built(made)
    importlib.reload(sys.modules["mine"])
    assert previewed(live()) == previewed("./mine.py")


def test_an_edit_that_autoreload_has_applied_is_used():
    helper = "import os\nclass Words:\n    def one(self): return os.fspath('old')"
    write("words.py", helper)
    write("mine.py", mine("from words import Words", "Words().one()"))
    with notebook() as cell:
        cell("%load_ext autoreload\n%autoreload 2")
        made = cell("from mine import Mine")["Mine"]()
        file = write("words.py", helper.replace("old", "newer"))
        os.utime(file, (later := file.stat().st_mtime + 2, later))
        cell("%autoreload 0")
        assert said(made) == "newer"


def test_a_notebooks_class_that_inherits_from_before_a_reload_is_refused():
    write(
        "mine.py", mine("", "self.word").replace("    name =", "    word: str = 'old'\n    name =")
    )
    with notebook() as cell:
        made = cell("from mine import Mine\nclass Child(Mine):\n    def f(self): ...")["Child"]()
        write("mine.py", Path("mine.py").read_text().replace("'old'", "'newer'"))
        cell("import importlib, mine\nimportlib.reload(mine)\nfrom mine import Mine")
        with pytest.raises(ClefkitError, match="Define or import Child again"):
            built(made)


@pytest.mark.parametrize(
    ("spec", "source", "helper"),
    [
        ("./mine.py", mine(f"WORD = {BESIDE}", caption="WORD"), ""),
        (
            "mine",
            mine("from words import WORD", caption="WORD"),
            f"import json\nfrom pathlib import Path\nWORD = {HERE}",
        ),
        ("mine", mine(fit=BESIDE, caption=BESIDE), ""),
    ],
    ids=["at import", "installed, by a helper, by a relative name", "installed, in its steps"],
)
def test_an_edited_data_file_trains_again_and_the_earlier_run_keeps_its_own(source, helper, spec):
    announce(Path.cwd(), "mine", "mine", "clefkit.systems")
    write("mine.py", source)
    write("words.py", helper)
    for word in ("old", "new"):
        write("word.json", json.dumps(word))
        if spec == "mine":
            restart()
        assert said(spec, word) == word
    restart()
    assert (predicted("old"), predicted("new")) == ("old", "new")
    write("word.json", '"old"')
    restart()
    assert fit_ids(built(spec, "again")) == fit_ids(clefkit.open_run("old"))


def test_a_data_file_that_was_edited_after_the_import_is_refused():
    write("mine.py", mine(f"WORD = {HERE}"))
    write("word.json", '"old"')
    run = built(made := live())
    write("word.json", '"newer"')
    with pytest.raises(ClefkitError, match=r"word\.json has changed since .*mine\.py read it"):
        built(made)
    assert clefkit.preview_run(clefkit.Recipe.load(run.folder)).fitted == {"mine": True}


def test_what_was_read_before_clefkit_was_imported_counts_too():
    write("words.py", f"import json\nfrom pathlib import Path\nWORD = {HERE}")
    write("mine.py", "from words import WORD" + mine("from clefkit import Recipe  # A lazy name."))
    write("word.json", '"old"')
    script = """
from mine import Mine
import clefkit, pathlib
recipe = clefkit.Recipe(data="data", captioners=[Mine()])
print(clefkit.preview_run(recipe).folder.name)
pathlib.Path("word.json").write_text('"new"')
clefkit.preview_run(recipe)
"""
    expected = previewed("./mine.py")
    result = python("-c", script)
    assert result.stdout.strip() == expected
    assert "word.json has changed since" in result.stderr


@pytest.mark.parametrize(
    ("top", "fit", "file", "text"),
    [
        ("def word():\n    import words\n    return words.WORD", "word()", "word.json", '"{}"'),
        ("", "importlib.import_module('wor' + 'ds').WORD", "words.py", "WORD = '{}'"),
    ],
    ids=["by a module that fit imports", "a module with a computed name"],
)
def test_a_file_that_two_fits_read_trains_both_again(top, fit, file, text):
    write("mine.py", mine(top, fit))
    write("words.py", f"import json\nfrom pathlib import Path\nWORD = {HERE}")
    for word in ("old", "newer"):
        write(file, text.format(word))
        restart()
        assert [said(f"./mine.py:Mine:seed={seed}") for seed in (0, 1)] == [word] * 2


def test_weights_that_a_library_reads_in_c_train_again():
    fit = "str(load_file('start.safetensors')['n'][0])"
    write("mine.py", mine("from safetensors.numpy import load_file", fit))
    for number in (1, 2):
        save_file({"n": np.array([number])}, "start.safetensors")
        assert said("./mine.py") == str(number)


def test_a_file_that_the_plugin_keeps_in_memory_is_refused_once_it_has_changed():
    write("mine.py", mine(f"@functools.cache\ndef word(): return {HERE}", "word()"))
    write("word.json", '"old"')
    assert said(live()) == "old"
    write("word.json", '"newer"')
    with pytest.raises(ClefkitError, match="has not read it again"):
        built(live())


def test_a_run_refuses_a_changed_file_only_if_prediction_reads_it():
    write("word.json", '"old"')
    write("mine.py", mine(fit=HERE))
    built("./mine.py", "fit")
    write("mine.py", mine(fit="''", caption=HERE))
    built("./mine.py", "caption")
    write("word.json", '"new"')
    assert predicted("fit") == "old"
    with pytest.raises(ClefkitError, match=r"word\.json has changed since mine was built"):
        predicted("caption")
    assert said("./mine.py", "caption") == "new"


def test_a_sweep_builds_a_finished_run_again_if_a_file_for_prediction_has_changed():
    write("mine.py", mine(fit="''", caption=HERE))
    for word in ("old", "new"):
        write("word.json", json.dumps(word))
        recipe = clefkit.Recipe(data="data", captioners=["./mine.py"])
        (one,) = clefkit.build_sweep(recipe, name="s", grid={"seed": [1]}).runs
        assert set(rows(one.run.folder / "submission.csv").values()) == {word}


def test_a_file_that_the_step_saves_in_c_and_loads_again_does_not_count():
    top = """
import time, uuid, torch
def word():
    time.sleep(0.02)  # The file system's clock is coarse.
    torch.save(uuid.uuid4().hex, "best.pt")
    return "old" if torch.load("best.pt") else ""
"""
    write("mine.py", mine(top, "word()", "word()"))
    first = built("./mine.py", "a")
    built("./mine.py:Mine:seed=1")
    restart()
    assert fit_ids(built("./mine.py")) == fit_ids(first)
    assert predicted("a") == "old"


@pytest.mark.parametrize(
    ("folder", "fit"),
    [
        (".work/src", BESIDE),
        (".", "json.loads(ThreadPoolExecutor().submit(Path('word.json').read_text).result())"),
    ],
    ids=["under a hidden folder", "in a thread"],
)
def test_a_file_counts_wherever_it_is_read(folder, fit):
    write(f"{folder}/mine.py", mine("from concurrent.futures import ThreadPoolExecutor", fit))
    for word in ("old", "new"):
        write(f"{folder}/word.json", json.dumps(word))
        assert said(f"./{folder}/mine.py") == word


def test_prediction_does_not_go_on_without_a_file_that_it_had():
    write("word.json", '"old"')
    write("mine.py", mine(fit="''", caption=f"{HERE} if Path('word.json').exists() else 'none'"))
    built("./mine.py", "a")
    Path("word.json").unlink()
    with pytest.raises(ClefkitError, match=r"word\.json has changed"):
        predicted("a")


@pytest.mark.parametrize("at_import", [True, False])
def test_a_file_that_is_too_large_to_copy_is_read_where_it_was(at_import, monkeypatch):
    monkeypatch.setattr("clefkit.local.source._MOST_COPIED_BYTES", 1)
    source = mine(f"WORD = {BESIDE}", caption="WORD") if at_import else mine("", "''", BESIDE)
    write("mine.py", source)
    write("word.json", '"old"')
    assert not list(built("./mine.py", "a").folder.glob("code/*/word.json"))
    write("mine.py", "edited")
    restart()
    assert predicted("a") == "old"
    write("word.json", '"new"')
    restart()
    with pytest.raises(ClefkitError, match=r"word\.json"):
        predicted("a")


@pytest.mark.parametrize(
    ("helper", "change"),
    [
        ('import json\nCFG = json.loads(\'{"word": "old"}\')', "words.CFG['word'] = 'new'"),
        (
            "class Config:\n    def __init__(self): self.word = 'old'\nCFG = Config()",
            "words.CFG.word = 'new'",
        ),
    ],
    ids=["loaded", "an object"],
)
def test_settings_that_a_script_has_changed_are_refused(helper, change):
    write("words.py", helper)
    write("mine.py", mine("import words\ndef count(): words.CFG.classes = 3", "str(words.CFG)"))
    script = f"""
import clefkit, mine, words
recipe = clefkit.Recipe(data="data", captioners=[mine.Mine()])
print(clefkit.preview_run(recipe).sizes)
{change}
clefkit.preview_run(recipe)
"""
    result = python("-c", script)
    assert "train" in result.stdout
    assert "CFG has been changed since" in result.stderr


def test_a_runs_recipe_has_the_runs_version_of_an_installed_plugin():
    announce(Path.cwd(), "mine", "mine", "clefkit.systems")
    write("mine.py", mine("WORD = 'old'"))
    restart()
    run = built("mine", "a")
    write("mine.py", mine("WORD = 'newer'"))
    restart()
    final = clefkit.build_run(clefkit.Recipe.load(run.folder), overrides={"split.final": True})
    assert (predicted(final), said("mine")) == ("old", "newer")


def test_an_earlier_release_s_run_says_that_its_plugin_was_edited(reporter):
    announce(Path.cwd(), "mine", "mine", "clefkit.systems")
    write("mine.py", mine("WORD = 'old'"))
    restart()
    file = built("mine", "a").folder / "manifest.json"
    manifest = json.loads(file.read_text())
    del manifest["stages"][0]["source"]
    write(file, json.dumps(manifest))
    clefkit.predict("a", "data/test", reporter=reporter)
    assert not reporter.warnings
    write("mine.py", mine("WORD = 'newer'"))
    restart()
    clefkit.predict("a", "data/test", reporter=reporter)
    assert "The code of mine may have changed" in reporter.warnings[0]


def test_a_checkpoint_from_before_a_files_edit_is_not_resumed():
    top = f"""
def word(context):
    if not (checkpoint := context.scratch / "word").exists():
        checkpoint.write_text({HERE})
    if Path("interrupt").exists():
        Path("interrupt").unlink()
        raise KeyboardInterrupt
    return checkpoint.read_text()
"""
    write("mine.py", mine(top, "word(context)"))
    for before, after in (("a", "b"), ("c", "c")):
        write("word.json", json.dumps(before))
        write("interrupt", "")
        with pytest.raises(KeyboardInterrupt):
            built("./mine.py")
        write("word.json", json.dumps(after))
        assert said("./mine.py") == after
    write("word.json", '"d"')
    assert said("./mine.py") == "d"


def test_a_log_and_a_secret_train_nothing_and_stay_out_of_the_run():
    top = """
Path(__file__).with_name(".env").read_text()
Path(__file__).with_name("hf_token.txt").read_text()
def word():
    log = Path("log.txt")
    log.write_text(log.read_text() + ".")
    return "old"
"""
    write("mine.py", mine(top, "word()"))
    for file in ("log.txt", ".env", "hf_token.txt"):
        write(file, "hunter2")
    first = built("./mine.py")
    write(".env", "another")
    restart()
    assert fit_ids(built("./mine.py")) == fit_ids(first)
    assert not any("hunter2" in file.read_text() for file in first.folder.glob("code/*/*"))


def test_an_export_warns_of_training_captions_that_the_code_has_read():
    write("mine.py", mine("Path('data/train_captions.csv').read_text()", "'old'"))
    exported = clefkit.export_run(built("./mine.py", "a"), "a.zip")
    assert exported.contents.training_captions["the code of 'a'"] > 0


def test_a_copy_whose_data_file_was_edited_is_not_run():
    write("mine.py", mine(f"WORD = {BESIDE}"))
    write("word.json", '"old"')
    run = built("./mine.py")
    next(run.folder.glob("code/*/word.json")).write_text('"new"')
    restart()
    with pytest.raises(ClefkitError, match="not as it was when the run was built"):
        predicted(run)


@pytest.mark.parametrize("how", ["from a folder", "editable"])
def test_the_users_installed_package_is_part_of_a_local_class(how, monkeypatch):
    write("site/theirs-1.0.dist-info/METADATA", "Name: theirs\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(Path("site").absolute())
    home = Path("site" if how == "from a folder" else "checkout").absolute()
    if how == "from a folder":
        write("site/theirs-1.0.dist-info/RECORD", "theirs/__init__.py,,\n")
        origin = {"url": Path.cwd().as_uri(), "dir_info": {}}
        write("site/theirs-1.0.dist-info/direct_url.json", json.dumps(origin))
    else:

        class Finder:  # As setuptools installs one.
            def find_spec(self, name, *_):
                folders = [str(home)] if name == "theirs" else []
                return importlib.machinery.PathFinder.find_spec(name, folders)

        monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, Finder()])
    write("mine.py", mine("from theirs import WORD", caption="WORD"))
    for word in ("old", "newer"):
        write(home / "theirs/__init__.py", f"WORD = '{word}'")
        restart()
        assert said("./mine.py", word) == word
    shutil.rmtree(home / "theirs")
    restart()
    assert predicted("old") == "old"


def test_an_edit_during_a_build_spoils_it_only_if_that_code_runs():
    top = """
def word():
    Path("words.py").write_text("WORD = 'newer'")
    import words
    return words.WORD
"""
    write("mine.py", mine(top, "word()"))
    write("words.py", "WORD = 'old'")
    with pytest.raises(ClefkitError, match=r"words\.py has changed"):
        built(live())
    write("words.py", "WORD = 'old'")
    assert said("./mine.py") == "old"
