"""The conformance checks: does a plugin keep the promises on which clefkit relies?"""

import tempfile
from pathlib import Path

from clefkit import registry
from clefkit.api import Edition, Metric, Plugin
from clefkit.api.systems import System
from clefkit.local.classes import register
from clefkit.local.running import running_plugins
from clefkit.tasks import TASKS
from clefkit.testing.assertions import ConformanceError, require
from clefkit.testing.editions import check_edition
from clefkit.testing.imports import check_import
from clefkit.testing.metrics import check_metric
from clefkit.testing.systems import check_system

__all__ = ["ConformanceError", "check_plugin"]


@running_plugins()
def check_plugin(plugin: Plugin) -> None:
    """Run a plugin on a few dozen synthetic images. Raise `ConformanceError` if it breaks a rule.

    A plugin with a `fit` is fitted three times, so give it options that make it tiny and offline.
    """
    if not isinstance(plugin, System | Metric | Edition):
        raise TypeError("Pass a plugin made with its options, as in check_plugin(MyTagger()).")
    if not hasattr(plugin, "name"):
        register(type(plugin))  # A local class is named after itself.
    reason = registry.why_unusable(type(plugin), registry.GROUP_OF_KIND[plugin.kind])
    require(reason is None, "can be registered", f"{type(plugin).__name__}: {reason}")
    if not isinstance(plugin, Edition):
        tasks = plugin.tasks if isinstance(plugin, System) else (plugin.task,)
        known = bool(tasks) and set(tasks) <= set(TASKS)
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
