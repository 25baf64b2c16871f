"""A finished run as the value of an option, and the model that `init=@RUN` takes from one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import CoreSchema, core_schema

from clefkit.api.plugin import Affects, Plugin, inherited_options, options_affecting
from clefkit.api.records import ImageFile, Predictions, Task, TrainingData
from clefkit.api.reporter import Reporter
from clefkit.errors import ClefkitError, UsageError


@dataclass(frozen=True, kw_only=True)
class FittedModel:
    """A plugin with its options, and the folder that its `fit` wrote. The folder is read-only."""

    plugin: Plugin
    folder: Path


class FinishedRun(ABC):
    """The type of an option that takes `@RUN`. clefkit opens the run that the user names.

    Cache keys depend on the run's fitted models, not its name. In `fit`, copy what prediction
    needs into your own folder, as the run may be deleted later.
    """

    @property
    @abstractmethod
    def task(self) -> Task:
        """The run's task."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash that changes whenever the run's predictions could."""

    @property
    @abstractmethod
    def members(self) -> Sequence[FittedModel]:
        """The run's taggers or captioners, in order."""

    @property
    def stages(self) -> Sequence[FittedModel]:
        """Every fitted plugin of the run: its members, its ensembler and its post-processors."""
        return self.members

    @property
    @abstractmethod
    def data(self) -> TrainingData:
        """The run's training data, read again from its data folder. Save what you need of it."""

    @abstractmethod
    def predict_unseen(self, images: Sequence[ImageFile]) -> Predictions[Any]:
        """Return predictions as `predict` does, but cross-fitted ones for the run's train split.

        Each comes from a refit without that image, so a model that learns from these predictions
        sees the errors that it will meet on new images.
        """

    @abstractmethod
    def predict(self, images: Sequence[ImageFile]) -> Predictions[Any]:
        """Return the predictions of the run's last stage."""

    @abstractmethod
    def __str__(self) -> str:
        """Return `@RUN`, as a user would type it."""

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> CoreSchema:
        def check(value: object) -> FinishedRun | str:
            # An instance in a recipe holds the text, and the build opens the run.
            if isinstance(value, FinishedRun) or (isinstance(value, str) and value.startswith("@")):
                return value
            raise ValueError("should name a finished run, as @RUN")

        as_text = core_schema.to_string_ser_schema(when_used="json-unless-none")
        return core_schema.no_info_plain_validator_function(check, serialization=as_text)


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


def authors_options(plugin: Plugin, base: type[Plugin]) -> dict[str, Any]:
    """Return the options that a run's member adds to those of `base`, if they shaped its fit."""
    added = options_affecting(plugin, Affects.FIT).keys() - base.model_fields.keys()
    fitted = fitted_options(plugin, sorted(added | plugin._hidden.keys()))
    return {key: value for key, value in fitted.items() if not isinstance(value, FinishedRun)}


def _init_run(plugin: Plugin) -> FinishedRun | None:
    run = dict(inherited_options(plugin)).get("init")
    return run if isinstance(run, FinishedRun) else None


def _closest(plugin: Plugin, suits: Callable[[Plugin], bool]) -> list[FittedModel]:
    run, seed = _init_run(plugin), dict(plugin).get("seed")
    models = [stage for stage in (run.stages if run else ()) if suits(stage.plugin)]
    models = [model for model in models if model.plugin.name == plugin.name] or models
    return [model for model in models if dict(model.plugin).get("seed") == seed] or models
