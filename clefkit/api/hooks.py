"""The one hook, through which a package announces its plugin classes."""

from collections.abc import Iterable

import pluggy

from clefkit.api.plugin import Plugin

PROJECT = "clefkit"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)
"""Marks a module's function `clefkit_plugins()`, which returns the module's plugin classes.

Name the module in the entry-point group `clefkit.systems`, or for metrics and editions in
`clefkit.scoring`. If two packages claim one name, using that name fails and names both.
"""


@hookspec
def clefkit_plugins() -> Iterable[type[Plugin]]:
    """Return the plugin classes that this module provides."""
    return ()
