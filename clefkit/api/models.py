"""How a plugin states its pretrained models, for `doctor`, `run show` and the manifest."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

from pydantic import AfterValidator

from clefkit.api.runs import FinishedRun
from clefkit.errors import UnavailableError

Precision: TypeAlias = Literal["auto", "fp32", "bf16", "fp16"]

AbsolutePath: TypeAlias = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]

Weights: TypeAlias = Literal["required", "optional", "none"] | AbsolutePath
"""Where a model's starting weights come from. `required` and `optional` download them; if that
fails, `required` stops and `optional` uses random weights. `none` is random. A path is local."""

IN_THE_FOLDER = "has no effect with a folder of weights, which holds its own configuration"
"""The reason to give in `idle_options` for a transformers model's name, if `weights` is a path."""


@dataclass(frozen=True, kw_only=True)
class PretrainedModel:
    """A model from which a plugin starts, and the options that choose it. Return it from `models`.

    For example, `PretrainedModel(name=self.model, weights=self.weights, auto_class="AutoModel")`.
    """

    name: str | None
    weights: Weights | FinishedRun = "required"
    """Where the weights come from: a `Weights` value, or a finished run."""
    name_option: str = "model"
    """The option that chooses the model."""
    weights_option: str = "weights"
    """Under this name, the manifest records `pretrained`, `local`, `random` or `@RUN`."""
    auto_class: str | None = None
    """The transformers class that loads it, such as `AutoModel`. None for a backbone."""

    def __post_init__(self) -> None:
        if self.auto_class and isinstance(self.weights, Path):  # The folder has its own config.
            object.__setattr__(self, "name", None)


def require_peft(user: str = "finetune=lora") -> None:
    """Raise `UnavailableError`, which names this `user` of peft, unless that is installed."""
    if find_spec("peft") is None:
        raise UnavailableError(f"{user} needs peft, clefkit's extra `lora`: pip install peft")
