"""A result belongs to the code that ran."""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError
from support import announce, python, write
from support.edited_plugins import (
    built,
    in_a_project,
    live,
    mine,
    predicted,
    previewed,
    restart,
    said,
)
from support.local_plugins import notebook


@pytest.fixture(autouse=True)
def _project(monkeypatch):
    yield from in_a_project(monkeypatch)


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
