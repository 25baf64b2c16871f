"""A plugin class's options as rows of a table, with what `clefkit plugins show` says of them."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from clefkit.api import Affects, FinishedRun, Plugin
from clefkit.api.plugin import first_affected, option_description
from clefkit.cli.bounds import describe_bounds
from clefkit.loader.spec import format_value
from generator.markup import code, prose, table

_NAME_OF_TYPE: Mapping[Any, str] = {
    bool: "`true`, `false`",
    int: "integer",
    float: "number",
    str: "text",
    Path: "path",
    FinishedRun: "`@RUN`",
    NoneType: "`none`",
}


class Option(NamedTuple):
    default: str
    values: str
    meaning: str


def options_of(cls: type[Plugin]) -> dict[str, Option]:
    return {
        key: Option(_default(field), _values(field), _meaning(cls, key))
        for key, field in cls.model_fields.items()
    }


def declared_by(cls: type[Plugin]) -> dict[str, Option]:
    """Return the options that the class's own body states."""
    options = options_of(cls)
    return {key: options[key] for key in inspect.get_annotations(cls) if key in options}


def option_table(options: Mapping[str, Option]) -> str:
    rows = [(code(key), *option) for key, option in options.items()]
    return table(("Option", "Default", "Values", "Meaning"), rows)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    text = format_value(to_jsonable_python(field.get_default(call_default_factory=True)))
    return code(text) if text else "empty"


def _values(field: FieldInfo) -> str:
    return "; ".join(filter(None, [_type_name(field.annotation), describe_bounds(field)]))


def _type_name(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type_name(arguments[0])
    if origin is Literal:
        return ", ".join(code(format_value(choice)) for choice in arguments)
    if origin in (Union, UnionType):
        # Sorted, as typing's cache may return an equal union that has another order.
        return ", ".join(sorted(map(_type_name, arguments)))
    if origin is tuple:
        count = "" if ... in arguments else f"{len(arguments)} "
        item = _type_name(arguments[0])
        return f"list of {count}{item}" + ("s" if item.isalpha() else "")
    return _NAME_OF_TYPE.get(annotation) or str(annotation.__name__)


def _meaning(cls: type[Plugin], key: str) -> str:
    step = first_affected(cls.model_fields[key].metadata)
    redone = "" if step is Affects.FIT else f" *Redoes: {step.name.lower()}.*"
    return prose(option_description(cls, key)) + redone
