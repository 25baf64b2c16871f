"""The cache keys of a stage's steps. A change to one makes every stored model train again."""

from collections.abc import Sequence
from typing import Any

from clefkit.api import Affects, ImageFile, Metric, Plugin
from clefkit.api.plugin import options_affecting
from clefkit.api.systems import System
from clefkit.pipeline.stages.fit_data import FitData
from clefkit.store.code import Code
from clefkit.store.keys import digest
from clefkit.store.reuse import Dependencies
from clefkit.store.stated_models import metrics_of
from clefkit.store.steps import StepCache

CONCEPT_NAMES = "names.json"


def identity_of(plugin: System, step: Affects) -> dict[str, Any]:
    """Return the plugin's name, revision and the options that affect this step or earlier ones."""
    metrics = metrics_of(plugin)
    return {
        "plugin": [plugin.kind, plugin.name, plugin.revision],
        "options": options_affecting(plugin, step),
        **({"metrics": [[one.revision, one.settings()] for one in metrics]} if metrics else {}),
        **sources_key([plugin, *metrics]),
    }


def sources_key(plugins: Sequence[Plugin]) -> dict[str, list[str]]:
    """Return the hash of each plugin's source. A bundled plugin's `revision` stands for its own."""
    return Code.of(plugins).key


def fit_key(
    plugin: System, data: FitData, inputs: Sequence[str], cache: StepCache, depends: Dependencies
) -> dict[str, Any]:
    """`inputs` are the IDs of the earlier steps whose results the fit reads."""
    key = {**identity_of(plugin, Affects.FIT), "data": data.fingerprint, "inputs": inputs}
    if data.layout_names == data.training.names or cache.reuse.refit:
        return key
    # Release 0.1.0 found fewer concept names. Its fits, which store none, are still reused.
    older = key | {"data": data.with_layout_names().fingerprint}
    step = cache.find("fit", digest(older))
    if step is None or (step.folder / CONCEPT_NAMES).exists():
        return key
    usable = step.fallbacks <= cache.reuse.unavailable and cache.reusable("fit", older, depends)
    superseded = step.name not in cache.reuse.preferred and cache.reusable("fit", key)
    return older if usable and not superseded else key


def metric_models(metrics: Sequence[Metric]) -> list[str]:
    return [str(source) for metric in metrics for source in metric.model_sources().values()]


def images_key(images: Sequence[ImageFile]) -> list[tuple[str, str]]:
    return [(image.id, image.digest) for image in images]
