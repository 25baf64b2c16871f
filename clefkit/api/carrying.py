"""Reads the options that a plugin takes over from the run of `init=@RUN` or `encoder=@RUN`."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from clefkit.api.plugin import Plugin
from clefkit.errors import ClefkitError


def fitted_options(plugin: Plugin, keys: Iterable[str]) -> dict[str, Any]:
    """Return these options of a run's member. Those that it carried over are followed back."""
    values, idle = dict(plugin), plugin.idle_options()
    with suppress(ClefkitError):  # The run that it started from may have been deleted.
        values |= {key: value for key, value in plugin.carried_options().items() if key in idle}
    return {key: values[key] for key in keys if key in values}
