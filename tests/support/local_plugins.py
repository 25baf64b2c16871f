"""The texts of local plugins, and a notebook in which to define them."""

import sys
from contextlib import contextmanager
from pathlib import Path

from clefkit.loader import classes, importing
from support import Recorder, build, rows

TAGGER = """
from pathlib import Path

import numpy as np
from clefkit.api import Tagger

Path("imported").touch()


class Mine(Tagger):
    column: int = 0
    '''The concept that every image gets.'''
    threshold: float = 0.5

    def fit(self, data, folder, context):
        np.save(folder / "row.npy", np.arange(len(data.concepts)) == self.column)

    def score(self, images, folder, context):
        return [np.roll(np.load(folder / "row.npy"), 0) for _ in images]
"""


def tags(run):
    """The one set of concepts that a constant tagger gives."""
    (found,) = set(rows(run.folder / "run.csv").values())
    return found


def build_and_count(data, *taggers, **recipe):
    """Build, and return the run with whether its own tagger was fitted."""
    reporter = Recorder()
    run = build(data, *taggers, reporter=reporter, **recipe)
    return run, "mine: fitting" in reporter.notes, reporter.warnings


def as_in_a_new_process():
    classes._sources.clear()
    for name in [name for name in sys.modules if name.startswith(importing.PACKAGE_PREFIX)]:
        del sys.modules[name]
    Path("imported").unlink(missing_ok=True)


@contextmanager
def notebook():
    """Yield a function that runs a cell in IPython, and returns the notebook's variables."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    main = sys.modules["__main__"]
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}), ipython_dir=".")

    def cell(code):
        shell.run_cell(code, store_history=True).raise_error()
        return shell.user_ns

    try:
        yield cell
    finally:
        sys.modules["__main__"] = main
