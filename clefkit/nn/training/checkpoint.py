"""The state of a training run between steps, in one safetensors file. Nothing is pickled."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from clefkit.api import ClefkitError, Reporter
from clefkit.nn.training.optimizer import pack_state, restore_state
from clefkit.nn.training.schedule import epoch_score
from clefkit.nn.training.trainer import Trainer
from clefkit.store.files import check_format, replacing

# Format 1 stored a tied weight under each of its names, and every one of the best weights. It reads
# as format 2, which leaves out the repeats, and the best weights that equal the current ones.
_FORMAT = 2


@dataclass
class TrainingState:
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
    """Like `snapshot`, but with a tied weight under its first name only."""
    return {name: _copy(tensor) for name, tensor in _without_tied_repeats(model).items()}


def restore_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load what `distinct_weights` returned."""
    repeats = {name: weights[first] for name, first in _first_names(model).items()}
    model.load_state_dict({**weights, **repeats})


def save_checkpoint(path: Path, trainer: Trainer, state: TrainingState) -> None:
    weights = distinct_weights(trainer.model) | trainer.average.set_aside
    tensors = {f"model/{name}": tensor for name, tensor in weights.items()}
    for name, best in state.best_weights.items():
        if not torch.equal(best, weights[name]):
            tensors[f"best/{name}"] = best
    for name, average in trainer.average.tensors.items():
        tensors[f"average/{name}"] = average.cpu().contiguous()
    optimizer = pack_state(trainer.optimizer, tensors)
    if not _make_room(path, sum(tensor.nbytes for tensor in tensors.values()), trainer.context):
        return
    meta = {
        "format": _FORMAT,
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
            meta = json.loads(file.metadata()["place"])
        check_format(path, meta["format"], _FORMAT)
        tensors = load_file(path)
        weights = _section(tensors, "model/")
        restore_weights(trainer.model, weights)
        restore_state(trainer.optimizer, meta.get("optimizer"), tensors)
        for name, average in _section(tensors, "average/").items():
            trainer.average.tensors[name].copy_(average)
    except (SafetensorError, RuntimeError, KeyError, ValueError) as error:
        raise ClefkitError(
            f"The checkpoint {path} is damaged, or is of another model. Delete it to start again."
        ) from error
    if meta.get("scaler"):
        trainer.scaler.load_state_dict(meta["scaler"])
    best = weights | _section(tensors, "best/")
    names = _without_tied_repeats(trainer.model) if meta["history"] else {}
    return TrainingState(
        history=meta["history"],
        best_weights={name: _copy(best[name]) for name in names},
        steps=meta["steps"],
        loss=meta["loss"],
        micro_batch_limit=meta.get("micro_batch_limit"),
    )


def _make_room(path: Path, size: int, reporter: Reporter) -> bool:
    """Say whether a checkpoint of `size` bytes can be written. Lack of room stops no training."""
    # A save that was killed leaves a file behind: `replacing`'s, or that of safetensors itself.
    for pattern in (f".{path.name}.*.partial", ".tmp??????"):
        for leftover in filter(Path.is_file, path.parent.glob(pattern)):
            leftover.unlink()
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
