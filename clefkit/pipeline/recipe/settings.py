"""Settings: options given once for all of a run's plugins, by `--set` or `clefkit.toml`."""

from collections.abc import Iterable, Mapping
from typing import Any

from clefkit.api import Plugin
from clefkit.errors import did_you_mean
from clefkit.local.origins import Origin


class Settings:
    """Keys are `option`, or `plugin.option` for one plugin and its presets."""

    def __init__(self, stated: Mapping[str, Any], origin: Origin | None = None) -> None:
        self.origin = origin
        """Set for a data folder's settings."""
        self._values: dict[str, Any] = {}
        for key, value in stated.items():
            if isinstance(value, Mapping):  # TOML reads a dotted key as a table.
                self._values |= {f"{key}.{inner}": item for inner, item in value.items()}
            else:
                self._values[key] = value

    def each(self) -> dict[str, "Settings"]:
        """Return each setting by itself, under its key."""
        return {key: Settings({key: value}) for key, value in self._values.items()}

    def scoped(self, scope: str) -> dict[str, Any]:
        prefix = f"{scope}."
        return {k[len(prefix) :]: v for k, v in self._values.items() if k.startswith(prefix)}

    def options_for(self, cls: type[Plugin]) -> dict[str, Any]:
        """Return what applies to a plugin. The narrower scope wins."""
        options = dict(self._values)
        for scope in _inherited_names(cls):
            options |= self.scoped(scope)
        return {key: value for key, value in options.items() if key in cls.model_fields}

    def unknown_keys(self, classes: Iterable[type[Plugin]], also: Iterable[str] = ()) -> list[str]:
        """Describe each key that none of these plugins has."""
        known = set(also)
        for cls in classes:
            prefixes = ["", *(f"{scope}." for scope in _inherited_names(cls))]
            known |= {prefix + option for prefix in prefixes for option in cls.model_fields}
        return [
            f"'{key}'. {did_you_mean(key, (one for one in known if ('.' in one) == ('.' in key)))}"
            for key in self._values
            if key not in known
        ]


def _inherited_names(cls: type[Plugin]) -> list[str]:
    return [vars(base)["name"] for base in reversed(cls.__mro__) if "name" in vars(base)]
