"""`init=@RUN` for the bundled taggers: which models suit, and what a head takes from one."""

from collections.abc import Mapping

from torch import Tensor

from clefkit.api import Concepts, Context, UsageError, fitted_options
from clefkit.nn import InitModel
from clefkit_plugins.taggers.neural.heads import Head
from clefkit_plugins.taggers.neural.options import CnnOptions, head_kind

_HEAD_OPTIONS = ("pooling", "gem_power", "hidden")


def find_init(options: CnnOptions, context: Context) -> InitModel | None:
    """Return the model that `init` names. Refuse options with which its weights lose their use."""
    if (run := options.init) is None:
        return None
    kind = head_kind(options)
    start = InitModel.find(run, options, lambda plugin: head_kind(plugin) is kind, context)
    stored = fitted_options(start.plugin, ("backbone", *_HEAD_OPTIONS))
    used = [key for key in _HEAD_OPTIONS if key not in options.idle_options()]
    if keys := [key for key in used if getattr(options, key) != stored[key]]:
        wanted = ",".join(f"{key}={_as_typed(stored[key])}" for key in keys)
        raise UsageError(
            f"init={run} needs the head that it was trained with: give {wanted}. "
            f"To take only its backbone, use encoder={run}."
        )
    # A preset, such as `effnet`, is named after its backbone.
    if options.backbone not in (stored["backbone"], CnnOptions.model_fields["backbone"].default):
        raise UsageError(
            f"init={run} brings its own backbone, so it cannot start one of {options.backbone}."
        )
    return start


def load_init(
    head: Head, concepts: Concepts, start: InitModel, stored: Mapping[str, Tensor], context: Context
) -> None:
    own = head.state_dict()
    rows, stored_rows = head.concept_rows(own, concepts), head.concept_rows(stored, start.concepts)
    weights = {name: one for name, one in stored.items() if not name.startswith(head.per_fit)}
    weights |= {name: one for name, one in own.items() if name.startswith(head.per_fit)}
    axes = {name: (0, rows[name], stored_rows[name]) for name in rows}
    start.load_into(head, weights, axes, context)


def _as_typed(value: object) -> str:
    return ",".join(map(str, value)) or "none" if isinstance(value, tuple) else str(value)
