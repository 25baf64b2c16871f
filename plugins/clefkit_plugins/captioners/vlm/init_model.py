"""The fitted model that `init=@RUN` names."""

import json
from pathlib import Path
from typing import Any

from clefkit.api import Context, FinishedRun, UsageError
from clefkit_plugins.captioners.vlm.options import VlmOptions

_CARRIED = ("finetune", "prompt", "neighbours", "backbone", "hints", "max_side", "tiles")
_ORIGIN = "origin.json"


def init_member(options: VlmOptions) -> tuple[VlmOptions, Path] | None:
    """Return the options and the folder of the run's first `vlm`."""
    for member in options.init.members if isinstance(options.init, FinishedRun) else ():
        if isinstance(member.plugin, VlmOptions):
            file = member.folder / _ORIGIN
            origin = json.loads(file.read_bytes()) if file.exists() else {}
            if origin.get("weights") not in (None, "required", "optional", "none"):
                origin["weights"] = Path(origin["weights"])
            return member.plugin.model_copy(update=origin), member.folder
    return None


def carried_by_init(options: VlmOptions) -> dict[str, Any]:
    """Return the options with which the model of `init` was trained and prompted."""
    if (member := init_member(options)) is None:
        return {}
    earlier = member[0]
    carried = {key: getattr(earlier, key) for key in (*_CARRIED, *_inherited(earlier))}
    if earlier.hints is not None:
        carried["hints"] = str(earlier.hints)  # The build opens it, as if it were stated.
    carried["backbone_weights"] = earlier.retriever().weights
    if options.finetune != "whole":
        carried["quantize"] = earlier.quantize
    return carried


def store_origin(options: VlmOptions, folder: Path) -> None:
    """Keep the options that came with `init`, for a later run that starts from this one."""
    if member := init_member(options):
        origin = {key: getattr(member[0], key) for key in _inherited(member[0])}
        (folder / _ORIGIN).write_text(json.dumps(origin, default=str))


def init_folder(options: VlmOptions, context: Context) -> Path:
    """Check that these options can go on from that model, and return its folder."""
    run = options.init
    if (member := init_member(options)) is None:
        raise UsageError(f"init={run} cannot be used: that run has no model like '{options.name}'.")
    earlier, folder = member
    # An older run's recipe spells out the default rank, whatever that of its adapters was.
    ranks = (earlier.lora_rank, type(options).model_fields["lora_rank"].default)
    if options.finetune == earlier.finetune == "lora" and options.lora_rank not in ranks:
        raise UsageError(
            f"lora_rank={options.lora_rank} cannot be used with init={run}, whose model has "
            f"lora_rank={earlier.lora_rank}."
        )
    return folder


def _inherited(earlier: VlmOptions) -> list[str]:
    return ["model", "weights", *(["lora_rank"] if earlier.finetune == "lora" else [])]
