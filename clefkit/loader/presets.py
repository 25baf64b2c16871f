"""Tells a preset, which only gives a plugin other defaults, from a plugin in its own right."""

from collections.abc import Collection

from clefkit.api import Plugin

# What every subclass sets, or gets from pydantic and `abc`.
_BOOKKEEPING = {"name", "revision", "model_config", "_hidden", "_abc_impl"}


def preset_of(cls: type[Plugin], plugins: Collection[type[Plugin]]) -> type[Plugin] | None:
    """Return the one of `plugins` that `cls` is a preset of, directly or through other presets."""
    bases = (base for base in reversed(cls.__mro__[1:]) if issubclass(base, Plugin))
    return next((base for base in bases if base in plugins and _is_preset(cls, base)), None)


def _is_preset(cls: type[Plugin], base: type[Plugin]) -> bool:
    """Say whether a subclass adds no option and no behaviour. It may check its options."""
    between = (vars(own) for own in cls.__mro__ if own not in base.__mro__)
    defined = {key for names in between for key in names if not key.startswith("__")}
    checks = cls.__pydantic_decorators__
    defined -= {*_BOOKKEEPING, *checks.model_validators, *checks.field_validators}
    return not defined and cls.model_fields.keys() == base.model_fields.keys()
