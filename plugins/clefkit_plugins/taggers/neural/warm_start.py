"""`init=@RUN` for the bundled taggers: which models suit, and what a head takes from one."""

from collections.abc import Mapping

from torch import Tensor

from clefkit.api import Concepts, Context, Plugin, UsageError
from clefkit.nn import Backbone, InitModel, concatenated_widths, kept_encoder
from clefkit_plugins.taggers.neural.heads import Head
from clefkit_plugins.taggers.neural.options import CnnOptions, ContrastiveOptions, MultitaskOptions

_HEAD_KINDS = (MultitaskOptions, ContrastiveOptions, CnnOptions)
_HEAD_OPTIONS = ("pooling", "gem_power", "hidden")


def find_init(options: CnnOptions, context: Context) -> InitModel | None:
    """Return the model that `init` names. Refuse options with which its weights lose their use."""
    if (run := options.init) is None:
        return None
    kind = _head_kind(options)
    start = InitModel.find(run, options, lambda plugin: _head_kind(plugin) is kind, context)
    stored = dict(start.plugin)
    if keys := [key for key in _HEAD_OPTIONS if getattr(options, key) != stored[key]]:
        wanted = ",".join(f"{key}={_as_typed(stored[key])}" for key in keys)
        raise UsageError(
            f"init={run} needs the head that it was trained with: give {wanted}. "
            f"To take only its backbone, use encoder={run}."
        )
    if options.backbone not in (stored["backbone"], CnnOptions.model_fields["backbone"].default):
        raise UsageError(
            f"init={run} brings its own backbone, so it cannot start one of {options.backbone}."
        )
    if options.image_size not in ("auto", stored["image_size"]):
        encoder = kept_encoder(start.folder)
        size = stored["image_size"]
        if not concatenated_widths(encoder):
            size = Backbone.load(encoder).image_size
        if size != options.image_size:
            raise UsageError(
                f"init={run} brings its own image_size, {size}: leave that option out."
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


def _head_kind(plugin: Plugin) -> type[CnnOptions] | None:
    return next((kind for kind in _HEAD_KINDS if isinstance(plugin, kind)), None)


def _as_typed(value: object) -> str:
    return ",".join(map(str, value)) or "none" if isinstance(value, tuple) else str(value)
