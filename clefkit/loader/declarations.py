"""Checks the methods by which a plugin describes itself, before anything relies on them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from os import PathLike
from typing import Any, NamedTuple

from clefkit.api import (
    Citation,
    Edition,
    Ensembler,
    Layout,
    Metric,
    Plugin,
    PretrainedModel,
    RemoteCaptioner,
    RewardOptions,
    Scoring,
    SubmissionFormat,
)
from clefkit.api.plugin import citations_method
from clefkit.api.returns import authors_classes, described, returned, wrong_return
from clefkit.api.systems import System


class _Rule(NamedTuple):
    base: type[Plugin]
    method: str
    holds: Callable[[Any], bool]
    needed: str
    arguments: tuple[str, ...] = ()


def _is(kind: Any) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kind)


def _list_of(kind: Any) -> Callable[[Any], bool]:
    return lambda value: (
        isinstance(value, Iterable) and not isinstance(value, str) and all(map(_is(kind), value))
    )


def _table_of(kind: Any) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, Mapping) and all(map(_is(kind), value.values()))


_RULES = (
    _Rule(Plugin, "idle_options", _table_of(str), "a dict from each idle option to the reason"),
    _Rule(Plugin, "carried_options", _table_of(object), "a dict of options"),
    _Rule(System, "models", _list_of(PretrainedModel | str), "a list of PretrainedModels or names"),
    _Rule(System, "metrics", _list_of(str | Metric), "a list of the metrics' SPECs"),
    _Rule(System, "stores_captions", _is(Integral | None), "True, False or None"),
    _Rule(Ensembler, "needs_tune", lambda value: value is not None, "True or False"),
    _Rule(RemoteCaptioner, "requests_per_image", _is(Integral), "a whole number"),
    _Rule(RewardOptions, "target_text", _is(str), "the caption as text", ("A caption.",)),
    _Rule(Metric, "settings", _table_of(object), "a dict of JSON values"),
    _Rule(Metric, "model_sources", _table_of(str | PathLike), "a dict of paths or hub names"),
    _Rule(Edition, "scoring", _is(Scoring), "a Scoring", ("concepts",)),
    _Rule(Edition, "scoring", _is(Scoring), "a Scoring", ("captions",)),
)
_OF_AN_EDITION = {
    "layout": Layout,
    "submission": SubmissionFormat,
    "concepts": Scoring,
    "captions": Scoring,
}


def check_declarations(plugin: Plugin) -> None:
    """Call each such method that the plugin's author wrote. Raise `PluginError` if it is wrong."""
    for name, kind in _OF_AN_EDITION.items() if isinstance(plugin, Edition) else ():
        returned(plugin, name, getattr(plugin, name), kind, f"a {kind.__name__}")
    classes = authors_classes(type(plugin))
    own = [cls for cls in classes if not cls.__module__.startswith("clefkit_plugins.")]
    _check_citations(plugin, own)
    for rule in _RULES:
        if not (isinstance(plugin, rule.base) and any(rule.method in vars(cls) for cls in own)):
            continue
        try:
            value = getattr(plugin, rule.method)(*rule.arguments)
        except Exception:  # It may need a model that is missing. Where it is used, that is said.
            continue
        if not rule.holds(value):
            raise wrong_return(plugin, rule.method, described(value), rule.needed)


def _check_citations(plugin: Plugin, own: list[type]) -> None:
    # Nothing else calls it before training, so its exceptions are reported here.
    method, needed = citations_method(plugin), "a list of Citations"
    if not any("citations" in vars(cls) for cls in own):
        return
    try:
        value = method(plugin)
        value = list(value) if isinstance(value, Iterator) else value
    except Exception as error:
        raise wrong_return(plugin, "citations", f"an error ({error})", needed) from error
    if not _list_of(Citation)(value):
        raise wrong_return(plugin, "citations", described(value), needed)
