"""The conformance checks: does a plugin keep the promises on which clefkit relies?"""

import tempfile
from pathlib import Path
from typing import get_args

from clefkit import registry
from clefkit.api import Edition, Metric, Plugin, Task
from clefkit.api.systems import System
from clefkit.testing.assertions import ConformanceError, require
from clefkit.testing.editions import check_edition
from clefkit.testing.imports import check_import
from clefkit.testing.metrics import check_metric
from clefkit.testing.systems import check_system

__all__ = ["ConformanceError", "check_plugin"]


def check_plugin(plugin: Plugin) -> None:
    """Try a plugin on a few dozen synthetic images, and raise `ConformanceError` at a fault.

    A system is fitted three times, so give it options that make it tiny and need no network.
    """
    if not isinstance(plugin, System | Metric | Edition):
        raise TypeError("Pass a plugin made with its options, as in check_plugin(MyTagger()).")
    fault = registry.fault_in(type(plugin), registry.GROUP_OF_KIND[plugin.kind])
    require(fault is None, "can be registered", f"{type(plugin).__name__}: {fault}")
    if not isinstance(plugin, Edition):
        tasks = plugin.tasks if isinstance(plugin, System) else (plugin.task,)
        known = bool(tasks) and set(tasks) <= set(get_args(Task))
        require(known, "can be registered", f"{tasks!r} is not a tuple of 'concepts' or 'captions'")
    check_import(type(plugin).__module__)
    with tempfile.TemporaryDirectory(prefix="clefkit-") as work:
        if isinstance(plugin, System):
            for task in plugin.tasks:
                check_system(plugin, task, Path(work, task))
        elif isinstance(plugin, Metric):
            check_metric(plugin, Path(work))
        else:
            check_edition(plugin, Path(work))
