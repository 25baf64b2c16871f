"""The state of a training run between steps, in one safetensors file. Nothing is pickled.

With AdamW it has 12 bytes for each trained weight, 16 while an earlier epoch is the best, and 4
once training has ended. `ema` adds 4 until then.
"""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from clefkit.api import ClefkitError, Reporter
from clefkit.api.temporary import remove_leftovers
from clefkit.distributed.group import finishing_first
from clefkit.nn.training.schedule import epoch_score
from clefkit.nn.training.trainer import Trainer
from clefkit.store.files import replacing
from clefkit.store.migrations import Format, Stored


def _describe_optimizer(meta: Stored, file: Path) -> None:
    """Add what format 1 lacked. It told the state of AdamW's one group by tensor names alone."""
    with safe_open(file, "np") as checkpoint:
        names = checkpoint.keys()
    moments: dict[int, list[Any]] = {}
    for name in names:
        if name.startswith("optimizer/"):
            _, weight, moment = name.split("/")
            moments.setdefault(int(weight), []).append([moment, {"tensor": name}])
    state = {"dict": [[weight, {"dict": pairs}] for weight, pairs in moments.items()]}
    meta["optimizer"] = {"state": state, "groups": [{"dict": []}]}
    meta |= {"scaler": {}, "micro_batch_limit": None}


CHECKPOINT_FORMAT = Format(_describe_optimizer)


@dataclass
class TrainingState:
    """How far training has come."""

    history: list[dict[str, float]] = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    steps: int = 0  # Done in the current epoch.
    loss: float = 0.0  # Summed over the current epoch's examples so far.
    micro_batch_limit: int | None = None  # Set once the device has run out of memory.

    def end_epoch(self, results: dict[str, float]) -> None:
        self.history.append(results)
        self.steps, self.loss = 0, 0.0

    @property
    def epochs_done(self) -> int:
        return int(self.history[-1]["epoch"]) if self.history else 0

    @property
    def best_epoch(self) -> int:
        """The first epoch with the best result on tune, or the last if none has a result.

        A score that has never left 0, as BLEU's early in training, is no result: it would stop
        the training after `patience` epochs, and keep the first.
        """
        if all(epoch.get("tune_score") == 0 for epoch in self.history):
            return self.epochs_done
        return int(max(self.history, key=epoch_score)["epoch"])


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    """Copy a model's weights in the form that safetensors takes: unshared and contiguous."""
    return {name: _copy(tensor) for name, tensor in model.state_dict().items()}


def distinct_weights(model: nn.Module) -> dict[str, Tensor]:
    """Copy a model's weights as `snapshot` does, but a tied one under its first name only."""
    return {name: _copy(tensor) for name, tensor in _without_tied_repeats(model).items()}


def restore_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load what `distinct_weights` returned."""
    repeats = {name: weights[first] for name, first in _first_names(model).items()}
    model.load_state_dict({**weights, **repeats})


@finishing_first()
def save_checkpoint(path: Path, trainer: Trainer, state: TrainingState) -> None:
    """Write a checkpoint, if the disk has room. Best weights equal to the current are left out."""
    weights = distinct_weights(trainer.model) | trainer.average.set_aside
    tensors = {f"model/{name}": tensor for name, tensor in weights.items()}
    for name, best in state.best_weights.items():
        if not torch.equal(best, weights[name]):
            tensors[f"best/{name}"] = best
    for name, average in trainer.average.tensors.items():
        tensors[f"average/{name}"] = average.cpu().contiguous()
    optimizer = _pack_optimizer(trainer.optimizer, tensors)
    if not _make_room(path, sum(tensor.nbytes for tensor in tensors.values()), trainer.context):
        return
    meta = {
        "format": CHECKPOINT_FORMAT.number,
        "history": state.history,
        "steps": state.steps,
        "loss": state.loss,
        "micro_batch_limit": trainer.splitter.limit,
        "optimizer": optimizer,
        "scaler": trainer.scaler.state_dict(),
    }
    with replacing(path) as temporary:
        save_file(tensors, temporary, metadata={"place": json.dumps(meta)})


def load_checkpoint(path: Path, trainer: Trainer) -> TrainingState:
    """Restore the model, its average, the optimiser and the loss scale, if there is a checkpoint.

    Every tensor is copied out of the memory-mapped file, as Windows cannot replace a mapped one.
    """
    if not path.exists():
        return TrainingState()
    try:
        with safe_open(path, "pt") as file:
            meta = CHECKPOINT_FORMAT.migrated(json.loads(file.metadata()["place"]), path)
        tensors = load_file(path)
        weights = _section(tensors, "model/")
        restore_weights(trainer.model, weights)
        _restore_optimizer(trainer.optimizer, meta["optimizer"], tensors)
        for name, average in _section(tensors, "average/").items():
            trainer.average.tensors[name].copy_(average)
    except (SafetensorError, RuntimeError, KeyError, ValueError) as error:
        raise ClefkitError(
            f"The checkpoint {path} is damaged, or is of another model. Delete it to start again."
        ) from error
    if meta["scaler"]:
        trainer.scaler.load_state_dict(meta["scaler"])
    best = weights | _section(tensors, "best/")
    names = _without_tied_repeats(trainer.model) if meta["history"] else {}
    return TrainingState(
        history=meta["history"],
        best_weights={name: _copy(best[name]) for name in names},
        steps=meta["steps"],
        loss=meta["loss"],
        micro_batch_limit=meta["micro_batch_limit"],
    )


def _make_room(path: Path, size: int, reporter: Reporter) -> bool:
    """Free the disk for a checkpoint of `size` bytes. If it cannot fit, warn and return False."""
    remove_leftovers(path.parent)  # That of a killed save may take the room.
    disk = shutil.disk_usage(path.parent)
    if size < disk.free or not disk.total:  # Some network disks report no size.
        return True
    if path.exists() and size < disk.free + path.stat().st_size:
        reporter.warn(
            "The disk of the runs folder has room for only one checkpoint, so each is deleted "
            "before the next is written. A crash in between would restart the training."
        )
        path.unlink()
        return True
    reporter.warn(
        "The disk of the runs folder has no room for a checkpoint, so training goes on without "
        "saving. Free some space, or keep the runs folder on another disk."
    )
    return False


def _first_names(model: nn.Module) -> dict[str, str]:
    """Map each name in the state dict to the first name of the same tensor."""
    first: dict[int, str] = {}
    tensors = model.state_dict(keep_vars=True)
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}


def _without_tied_repeats(model: nn.Module) -> dict[str, Tensor]:
    first = _first_names(model)
    return {name: tensor for name, tensor in model.state_dict().items() if first[name] == name}


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()


def _section(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key[len(prefix) :]: value for key, value in tensors.items() if key.startswith(prefix)}


def _pack_optimizer(optimizer: Optimizer, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Add the optimiser's tensors to `tensors`, and return the rest of its state as JSON."""
    stored = optimizer.state_dict()
    # Some optimisers, such as Prodigy, keep running estimates in their groups.
    groups = [
        {key: value for key, value in group.items() if isinstance(value, Tensor | int | float)}
        for group in stored["param_groups"]
    ]
    return {
        "state": _pack(stored["state"], "optimizer", tensors),
        "groups": _pack(groups, "groups", tensors),
    }


def _restore_optimizer(
    optimizer: Optimizer, packed: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Load what `_pack_optimizer` gave."""
    stored: dict[str, Any] = optimizer.state_dict() | {"state": _unpack(packed["state"], tensors)}
    for group, numbers in zip(stored["param_groups"], packed["groups"], strict=True):
        group.update(_unpack(numbers, tensors))
    optimizer.load_state_dict(stored)
    for weight, state in optimizer.state.items():
        for name, value in state.items() if isinstance(weight, Tensor) else ():
            # Fused kernels ignore strides, so moments must have their weight's memory layout.
            if isinstance(value, Tensor) and value.dim() and value.shape == weight.shape:
                state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)


def _pack(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[name] = value.detach().cpu().contiguous()
        return {"tensor": name}
    if isinstance(value, dict):  # As pairs, since JSON's keys can only be text.
        pairs = [[key, _pack(item, f"{name}/{key}", tensors)] for key, item in value.items()]
        return {"dict": pairs}
    if isinstance(value, list | tuple):
        return [_pack(item, f"{name}/{at}", tensors) for at, item in enumerate(value)]
    if isinstance(value, int | float | str | None):
        return value
    raise ClefkitError(
        f"The optimiser's state has a {type(value).__name__} at {name}, and a checkpoint holds "
        "only tensors, numbers, text, lists and dicts."
    )


def _unpack(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_unpack(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors[value["tensor"]].clone()
    return {key: _unpack(item, tensors) for key, item in value["dict"]}
