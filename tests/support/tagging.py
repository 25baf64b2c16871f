"""Runs a plugin's methods as the core would, for tests that look at its scores."""

import tempfile
from pathlib import Path

from clefkit.store.steps import StepCache
from support import Recorder


def in_step(work, reporter=None):
    """Return what `work(folder, context)` returns, in a cache of its own."""
    results = []
    cache = StepCache(Path(tempfile.mkdtemp(dir=".")).resolve(), reporter or Recorder())
    cache.run("test", {}, lambda folder, step: results.append(work(folder, step)))
    return results[0]
