"""The state of a training run between steps, in one safetensors file. Nothing is pickled."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from clefkit.api import ClefkitError
from clefkit.store.files import check_format, replacing

_FORMAT = 1


@dataclass
class TrainingState:
    history: list[dict[str, float]] = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    steps: int = 0  # Done in the current epoch.
    loss: float = 0.0  # Summed over the current epoch's examples so far.

    def end_epoch(self, results: dict[str, float]) -> None:
        self.history.append(results)
        self.steps, self.loss = 0, 0.0

    @property
    def epochs_done(self) -> int:
        return int(self.history[-1]["epoch"]) if self.history else 0

    @property
    def best_epoch(self) -> int:
        """The first epoch with the best result on tune, or the last if none was evaluated."""
        return int(max(self.history, key=_epoch_score)["epoch"]) if self.history else 0


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    """Copy a model's weights in the form that safetensors takes: unshared and contiguous."""
    return {name: _copy(tensor) for name, tensor in model.state_dict().items()}


def save_checkpoint(
    path: Path, model: nn.Module, optimizer: Optimizer, state: TrainingState
) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in snapshot(model).items()}
    tensors |= {f"best/{name}": tensor for name, tensor in state.best_weights.items()}
    for index, moments in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{name}": _copy(value) for name, value in moments.items()}
    meta = {"format": _FORMAT, "history": state.history, "steps": state.steps, "loss": state.loss}
    with replacing(path) as temporary:
        save_file(tensors, temporary, metadata={"place": json.dumps(meta)})


def load_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer) -> TrainingState:
    """Restore the model and optimiser, if there is a checkpoint."""
    if not path.exists():
        return TrainingState()
    try:
        with safe_open(path, "pt") as file:
            meta = json.loads(file.metadata()["place"])
        check_format(path, meta["format"], _FORMAT)
        tensors = load_file(path)
        model.load_state_dict(_section(tensors, "model/"))
    except (SafetensorError, RuntimeError, KeyError, ValueError) as error:
        raise ClefkitError(
            f"The checkpoint {path} is damaged, or is of another model. Delete it to start again."
        ) from error
    moments: dict[int, dict[str, Tensor]] = {}
    for key, tensor in _section(tensors, "optimizer/").items():
        index, name = key.split("/")
        moments.setdefault(int(index), {})[name] = tensor
    optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
    for parameter, restored in optimizer.state.items():
        # Fused AdamW ignores strides, so moments must have their parameter's memory layout.
        for name, tensor in restored.items():
            if tensor.dim():
                restored[name] = torch.empty_like(parameter).copy_(tensor)
    return TrainingState(meta["history"], _section(tensors, "best/"), meta["steps"], meta["loss"])


def _epoch_score(epoch: dict[str, float]) -> float:
    return -epoch["tune_loss"] if "tune_loss" in epoch else epoch.get("tune_score", epoch["epoch"])


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()


def _section(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key[len(prefix) :]: value for key, value in tensors.items() if key.startswith(prefix)}
