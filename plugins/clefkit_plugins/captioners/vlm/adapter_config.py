"""Reads what a folder that peft saved says about its LoRA adapter, without importing torch."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from clefkit.api import ClefkitError, Weights, brief_cause

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def is_adapter(weights: Weights) -> bool:
    """Say whether `weights` is a folder with an adapter, and with no whole model beside it."""
    if not isinstance(weights, Path) or not (weights / CONFIG).is_file():
        return False
    return not any(any(weights.glob(name)) for name in ("model*.safetensors", "pytorch_model*.bin"))


@dataclass(frozen=True)
class AdapterConfig:
    values: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            values = json.loads((folder / CONFIG).read_bytes())
            kind = values["peft_type"]
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise ClefkitError(
                f"{folder / CONFIG} is not an adapter's config as peft saves it "
                f"({type(error).__name__}: {brief_cause(error)}). Copy the folder again."
            ) from error
        if kind != "LORA":
            raise ClefkitError(
                f"The adapter in {folder} is of the kind {kind}, and only LoRA can be applied. If "
                "peft can merge it, save what merge_and_unload() returns, and give that folder."
            )
        return cls(values)

    @property
    def rank(self) -> Any:
        return self.values.get("r", 8)  # peft's default.

    @property
    def base(self) -> str:
        """The model that it was trained on: a name on the hub, or its author's path."""
        return str(self.values.get("base_model_name_or_path") or "")

    @property
    def hub_base(self) -> str | None:
        return self.base if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.base) else None
