"""`init=@RUN` and `encoder=@RUN`: finds the model to start from, and the options it brings."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from clefkit.api.plugin import Plugin
from clefkit.api.reporter import Reporter
from clefkit.api.runs import FinishedRun, FittedModel
from clefkit.errors import ClefkitError, UsageError


def init_member(plugin: Plugin, suits: Callable[[Plugin], bool]) -> FittedModel | None:
    """Return the model of the plugin's `init` run that `suits` accepts, or None.

    Among several, it prefers the plugin's own name, and then its seed. Folds have consecutive
    seeds, so each starts from the model of the same fold.
    """
    return next(iter(_closest(plugin, suits)), None)


def require_init(
    plugin: Plugin, suits: Callable[[Plugin], bool], reporter: Reporter
) -> FittedModel | None:
    """Return `init_member`, but raise `UsageError` if `init` names a run with no such model."""
    if (run := _init_run(plugin)) is None:
        return None
    if not (closest := _closest(plugin, suits)):
        names = ", ".join(dict.fromkeys(stage.plugin.name for stage in run.stages))
        raise UsageError(
            f"init={run} cannot be used: that run has no model like '{plugin.name}'. "
            f"It has {names or 'none'}."
        )
    if len(closest) > 1:
        reporter.warn(f"init={run} has {len(closest)} such models, and its first is used.")
    return closest[0]


def fitted_options(plugin: Plugin, keys: Iterable[str]) -> dict[str, Any]:
    """Return these options of a run's member. Those that it carried over are followed back."""
    values, idle = dict(plugin), plugin.idle_options()
    with suppress(ClefkitError):  # The run that it started from may have been deleted.
        values |= {key: value for key, value in plugin.carried_options().items() if key in idle}
    return {key: values[key] for key in keys if key in values}


def _init_run(plugin: Plugin) -> FinishedRun | None:
    run = dict(plugin).get("init")
    return run if isinstance(run, FinishedRun) else None


def _closest(plugin: Plugin, suits: Callable[[Plugin], bool]) -> list[FittedModel]:
    run, seed = _init_run(plugin), dict(plugin).get("seed")
    models = [stage for stage in (run.stages if run else ()) if suits(stage.plugin)]
    models = [model for model in models if model.plugin.name == plugin.name] or models
    return [model for model in models if dict(model.plugin).get("seed") == seed] or models
