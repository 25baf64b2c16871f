"""The memory that each stage needs, from its plugin's `models`, and whether it fits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import nn

from clefkit.api import PretrainedModel, TrainingOptions
from clefkit.api.backbones import each_backbone
from clefkit.api.systems import System, stated_models
from clefkit.doctor.configs import HubConfigs
from clefkit.doctor.devices import DeviceCheck
from clefkit.doctor.meta_models import meta_model
from clefkit.doctor.units import GIB, gibibytes
from clefkit.doctor.weight_bytes import weight_bytes
from clefkit.errors import ClefkitError, UnavailableError, brief_cause
from clefkit.nn.precision import precision_for_fitting


@dataclass(frozen=True, kw_only=True)
class StageMemory:
    stage: str
    bytes: int | None
    """A lower bound for each device: weights, gradients and optimiser state, but no activations."""
    why_unknown: str | None = None
    remedy: str | None = None
    """How the stage could take less."""


def stage_memory(plugins: Mapping[str, System]) -> list[StageMemory]:
    """Compute the need of each stage, by its label, that has pretrained models."""
    with TemporaryDirectory() as scratch:
        counter = _Counter(HubConfigs(Path(scratch)))
        return [
            counter.of_stage(label, plugin) for label, plugin in plugins.items() if plugin.models()
        ]


def memory_problems(
    stages: Sequence[StageMemory], devices: Sequence[DeviceCheck], stated_gib: float | None
) -> list[str]:
    """Explain what cannot fit. The recipe's stated figure stands in for unknown ones."""
    # Each process holds a whole copy of the model, so the smallest card decides.
    device = min(devices, key=lambda one: one.memory)
    available = f"and {device.name} has {gibibytes(device.memory)}"
    problems = [
        f"{one.stage} needs at least {gibibytes(one.bytes)} for weights and optimiser state, "
        f"{available}. {one.remedy}"
        for one in stages
        if one.bytes and one.bytes > device.memory
    ]
    is_unknown = any(one.bytes is None for one in stages)
    if is_unknown and not problems and stated_gib and stated_gib * GIB > device.memory:
        return [
            f"The recipe states that it needs at least {stated_gib:g} GiB, {available}. "
            "Choose a smaller recipe: `clefkit plugins list` shows what each needs."
        ]
    return problems


class _Counter:
    """Builds each model once, however many stages use it."""

    def __init__(self, configs: HubConfigs) -> None:
        self._configs = configs
        self._built: dict[str, nn.Module | str] = {}

    def of_stage(self, label: str, plugin: System) -> StageMemory:
        if not (models := stated_models(plugin)):
            reason = f"'{plugin.name}' gives only names in `models`, not `PretrainedModel`s."
            return StageMemory(stage=label, bytes=None, why_unknown=reason)
        together = [model for model in models if not model.alone]
        groups = [together, *([model] for model in models if model.alone)]
        ema = isinstance(plugin, TrainingOptions) and plugin.ema > 0
        try:
            sizes = [
                [(self._bytes(model, ema), model) for model in group] for group in groups if group
            ]
        except ClefkitError as error:
            return StageMemory(stage=label, bytes=None, why_unknown=str(error))
        peak = max(sizes, key=lambda group: sum(size for size, _ in group))
        _, largest = max(peak, key=lambda pair: pair[0])
        return StageMemory(stage=label, bytes=sum(n for n, _ in peak), remedy=_remedy(largest))

    def _bytes(self, loaded: PretrainedModel, ema: bool) -> int:
        # The backbones of A+B are on the device one at a time.
        return max(self._bytes_of_one(part, ema) for part in each_backbone(loaded))

    def _bytes_of_one(self, loaded: PretrainedModel, ema: bool) -> int:
        key = repr((loaded.name, str(loaded.weights), loaded.auto_class, loaded.overrides))
        if key not in self._built:
            try:
                self._built[key] = meta_model(loaded, self._configs)
            except Exception as error:  # The hub and the model libraries raise many types.
                name = loaded.name if isinstance(loaded.weights, str) else loaded.weights
                self._built[key] = f"{name} could not be counted ({brief_cause(error)})."
        if isinstance(model := self._built[key], str):
            raise UnavailableError(model)
        precision: str = loaded.precision
        if precision == "auto":
            precision = precision_for_fitting("model", model, precision)
        return weight_bytes(model, loaded, precision, ema)


def _remedy(loaded: PretrainedModel) -> str:
    smaller = f"Choose a smaller {loaded.name_option} or a larger device"
    if loaded.trained:
        return f"{smaller}, or train less of it: freeze it, or use LoRA if the plugin offers that."
    if loaded.auto_class and loaded.quantize != "4bit":
        return f"{smaller}, or quantize=4bit if the plugin offers that."
    return f"{smaller}."
