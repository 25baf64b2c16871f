"""The cache keys of a stage's steps. A change to one makes every stored model train again."""

from collections.abc import Sequence
from typing import Any

from clefkit.api import Affects, ImageFile, Metric, Plugin
from clefkit.api.plugin import options_affecting
from clefkit.api.systems import System
from clefkit.pipeline.stages.fit_data import FitData
from clefkit.store.code import Code
from clefkit.store.stated_models import metrics_of

CONCEPT_NAMES = "names.json"
# Raise this when the same options would train a better model, as after a fix to early stopping.
# Builds then train again. Stored runs still predict, unlike after a change of `revision`.
_TRAINING = 4


def identity_of(plugin: System, step: Affects) -> dict[str, Any]:
    """Return the plugin's name, revision and the options that affect this step or earlier ones."""
    metrics = metrics_of(plugin)
    return {
        "plugin": [plugin.kind, plugin.name, plugin.revision],
        "training": _TRAINING,
        "options": options_affecting(plugin, step),
        "metrics": [[metric.revision, metric.settings()] for metric in metrics],
        **sources_key([plugin, *metrics]),
    }


def sources_key(plugins: Sequence[Plugin]) -> dict[str, list[str]]:
    """Return the hash of each plugin's source. A bundled plugin's `revision` stands for its own."""
    return Code.of(plugins).key


def fit_key(plugin: System, data: FitData, inputs: Sequence[str]) -> dict[str, Any]:
    """Return the key of a fit. `inputs` are the IDs of the earlier steps that it reads."""
    return {**identity_of(plugin, Affects.FIT), "data": data.fingerprint, "inputs": inputs}


def applying_key(plugin: System, fit_id: str, step: Affects, upstream: Any) -> dict[str, Any]:
    """Return the key of a step that applies a fitted model to `upstream`."""
    # The fit's ID replaces its options, as files that they name may be gone.
    of_fit, options = options_affecting(plugin, Affects.FIT), options_affecting(plugin, step)
    return {
        "fit": fit_id,
        "revision": plugin.revision,
        "options": {key: value for key, value in options.items() if key not in of_fit},
        "upstream": upstream,
    }


def metric_models(metrics: Sequence[Metric]) -> list[str]:
    return [str(source) for metric in metrics for source in metric.model_sources().values()]


def images_key(images: Sequence[ImageFile]) -> list[tuple[str, str]]:
    return [(image.id, image.digest) for image in images]
