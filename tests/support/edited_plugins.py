"""A captioner that says one word, which tests edit, reload and build."""

import importlib
import sys
from pathlib import Path

import clefkit
from stored.record import write_data
from support import build, rows
from support.local_plugins import as_in_a_new_process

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


def in_a_project(monkeypatch):
    """For a fixture: give a test some data, and let it import from the working folder."""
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
    clefkit.loader.registry._load_group.cache_clear()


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
