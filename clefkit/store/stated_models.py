"""Asks a plugin which pretrained models it uses, and writes that into a stage's record."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from clefkit.api import Metric, PretrainedModel, backbone_names
from clefkit.api.systems import System, fetched_names, stated_models
from clefkit.loader import registry
from clefkit.loader.origins import origins_of
from clefkit.loader.spec import format_value
from clefkit.store.keys import paths_in
from clefkit.store.manifest import StageRecord

_RANDOM = ("random", "fallback")
_ORIGINS = {"required": "pretrained", "optional": "pretrained", "none": "random"}


def metrics_of(plugin: System) -> list[Metric]:
    return [registry.create("metric", spec, origins_of(plugin)) for spec in plugin.metrics()]


def with_stated_models(
    record: StageRecord, plugin: System, loaded: Mapping[str, str]
) -> StageRecord:
    """Fill in the record's models. `loaded` is what the fit gave to `context.record_model`."""
    facts: dict[str, Any] = {}
    random = []
    models: dict[str, str] = {}
    stated = stated_models(plugin)
    for model in stated:
        names = _names(model)
        origins = [_origin(name, model, loaded) for name in names]
        if model.weights_option != "weights" and len(names) == 1:  # It may have gone unused.
            origins = [record.facts.get(model.weights_option, origins[0])]
        facts[model.weights_option] = "random" if "random" in origins else origins[0]
        for name, origin in zip(names, origins, strict=True):
            if origin == "random":
                random.append(name or record.label)
        if isinstance(model.weights, Path) or model.weights in _ORIGINS:
            models |= {model.name_option: model.name} if model.name else {}
            is_local = isinstance(model.weights, Path)
            path = record.options.get(model.weights_option, model.weights)
            models[model.weights_option] = str(path) if is_local else "+".join(origins)
    known = {without_timm(name) for model in stated for name in _names(model)}
    unnamed = any(model.name is None for model in stated)
    for name, origin in loaded.items():
        if without_timm(name) not in known and not (unnamed and origin == "local"):
            known.add(without_timm(name))
            models[name] = "random" if origin in _RANDOM else origin
            if origin in _RANDOM:
                random.append(name)
    if not stated and (random or record.facts.get("weights") == "random"):
        facts["weights"], random = "random", random or [record.label]
    elif not stated and "init" in record.upstream:
        facts["weights"] = format_value(record.options["init"])
    if others := [name for name in fetched_names(plugin) if without_timm(name) not in known]:
        models["models"] = format_value(others)
    claimed = {model.weights_option for model in stated}
    for key, value in plugin:
        if key in record.upstream or (key not in claimed and paths_in(value)):
            models[key] = format_value(record.options.get(key, value))
    models |= _of_metrics(record, plugin)
    facts |= {name: fact for name, fact in record.facts.items() if name not in facts}
    return record.model_copy(update={"facts": facts, "models": models, "random_weights": random})


def _names(model: PretrainedModel) -> list[str]:
    name = model.name or ""
    return backbone_names(name, model.weights) if model.name_option == "backbone" else [name]


def _origin(name: str, model: PretrainedModel, loaded: Mapping[str, str]) -> str:
    if isinstance(model.weights, Path):
        return "local"
    if model.weights == "optional" and loaded.get(without_timm(name)) in _RANDOM:
        return "random"
    return _ORIGINS.get(str(model.weights), str(model.weights))


def _of_metrics(record: StageRecord, plugin: System) -> dict[str, str]:
    named: dict[str, list[Any]] = {}
    for key, value in _metric_models(record, plugin):
        named.setdefault(key, []).append(value)
    return {key: format_value(values) for key, values in named.items()}


def _metric_models(record: StageRecord, plugin: System) -> Iterator[tuple[str, Any]]:
    for at, metric in enumerate(metrics_of(plugin)):
        settings = record.metrics[at][1] if record.metrics else metric.settings()
        for key in metric.model_sources().keys() & settings.keys():
            yield f"{metric.name}.{key}", settings[key]


def without_timm(name: str) -> str:
    """Return the name without `timm/`, as it is the same model."""
    return name.removeprefix("timm/")
