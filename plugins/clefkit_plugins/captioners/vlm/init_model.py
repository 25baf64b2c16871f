"""The fitted model that `init=@RUN` names."""

from pathlib import Path

from clefkit.api import Context, UsageError
from clefkit_plugins.captioners.vlm.options import VlmOptions

_PROMPT = ("prompt", "neighbours", "concepts", "max_side", "tiles")


def init_member(options: VlmOptions) -> tuple[VlmOptions, Path] | None:
    """Return the options and the folder of the run's first `vlm`."""
    for member in options.init.members if options.init else ():
        if isinstance(member.plugin, VlmOptions):
            return member.plugin, member.folder
    return None


def init_folder(options: VlmOptions, context: Context) -> Path:
    """Check that these options can go on from that model, and return its folder."""
    run = options.init
    if (member := init_member(options)) is None:
        raise UsageError(f"init={run} cannot be used: that run has no model like '{options.name}'.")
    earlier, folder = member
    for key in ("model", "weights", *(["lora_rank"] if earlier.finetune == "lora" else [])):
        given, kept = getattr(options, key), getattr(earlier, key)
        if given not in (kept, type(options).model_fields[key].default):
            raise UsageError(
                f"{key}={given} cannot be used with init={run}, whose model has {key}={kept}."
            )
    for key in _PROMPT:
        if (given := str(getattr(options, key))) != (kept := str(getattr(earlier, key))):
            context.warn(f"init={run} was fitted with {key}={kept}, and now gets {key}={given}.")
    context.record(weights=str(run))
    return folder
