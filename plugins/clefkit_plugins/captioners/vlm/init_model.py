"""The fitted model that `init=@RUN` names."""

import json
from pathlib import Path

from clefkit.api import Context, UsageError
from clefkit_plugins.captioners.vlm.options import VlmOptions

_PROMPT = ("prompt", "neighbours", "concepts", "max_side", "tiles")
_ORIGIN = "origin.json"


def init_member(options: VlmOptions) -> tuple[VlmOptions, Path] | None:
    """Return the options and the folder of the run's first `vlm`."""
    for member in options.init.members if options.init else ():
        if isinstance(member.plugin, VlmOptions):
            file = member.folder / _ORIGIN
            origin = json.loads(file.read_bytes()) if file.exists() else {}
            return member.plugin.model_copy(update=origin), member.folder
    return None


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
    for key in _inherited(earlier):
        given, kept = str(getattr(options, key)), str(getattr(earlier, key))
        if given not in (kept, str(type(options).model_fields[key].default)):
            raise UsageError(
                f"{key}={given} cannot be used with init={run}, whose model has {key}={kept}."
            )
    for key in _PROMPT:
        if (given := str(getattr(options, key))) != (kept := str(getattr(earlier, key))):
            context.warn(f"init={run} was fitted with {key}={kept}, and now gets {key}={given}.")
    context.record(weights=str(run))
    return folder


def _inherited(earlier: VlmOptions) -> list[str]:
    return ["model", "weights", *(["lora_rank"] if earlier.finetune == "lora" else [])]
