"""The base of every plugin: a frozen set of typed, documented options."""

import inspect
from contextlib import suppress
from enum import IntEnum
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, model_validator


class Affects(IntEnum):
    """Marks the first step that a change of an option redoes: `Annotated[int, Affects.PREDICTION]`.

    An unmarked option affects `FIT`, so changing it trains again. `PREDICTION` keeps the fitted
    model, and `DECISION` also keeps a tagger's scores.
    """

    FIT = 1
    PREDICTION = 2
    DECISION = 3
    NOTHING = 4
    """The option changes only speed or memory use."""


class Plugin(BaseModel):
    """A plugin's fields are its options. Document each with a docstring below it."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )

    kind: ClassVar[str]
    name: ClassVar[str]
    """The name that users type in a SPEC."""
    revision: ClassVar[int] = 1
    """Increase it when the same options should give a new result. Cached steps are then redone."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # pydantic parses a class's source for docstrings, which is slow. Many add no option.
        with suppress(NameError):  # From Python 3.14, an annotation may name a later class.
            origins: set[Any] = set(map(get_origin, inspect.get_annotations(cls).values()))
            cls.model_config["use_attribute_docstrings"] = not origins <= {ClassVar}

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        cls.model_config["use_attribute_docstrings"] = True  # Its subclasses inherit this.
        # A subclass that changes an option's default keeps its description, limits and mark.
        super().__pydantic_init_subclass__(**kwargs)
        for base in cls.__bases__:
            for key, inherited in getattr(base, "model_fields", {}).items():
                if (field := cls.model_fields.get(key)) is None:  # It is now a `ClassVar`.
                    continue
                field.description = field.description or inherited.description
                # Limits such as `ge` belong to a type, so they are kept only with that type.
                same_type = field.annotation == inherited.annotation
                stated = {type(mark) for mark in field.metadata}
                field.metadata = field.metadata + [
                    mark
                    for mark in inherited.metadata
                    if type(mark) not in stated and (same_type or isinstance(mark, Affects))
                ]

    @model_validator(mode="before")
    @classmethod
    def _parse_text_options(cls, options: Any) -> Any:
        """Accept options as the command line gives them: `1024,512` and `none`."""
        if not isinstance(options, dict):
            return options
        fields = cls.model_fields
        return {
            key: _from_text(value, fields[key].annotation) if key in fields else value
            for key, value in options.items()
        }

    def idle_options(self) -> dict[str, str]:
        """Return the options that have no effect given the others, each with the reason.

        Add to `super().idle_options()`. A reason follows the option's name in a message, as in
        `{"focal_gamma": "matters only with loss=focal"}`. A build refuses an idle option that the
        user states, leaves it at its default otherwise, and does not record it.
        """
        return {}

    def carried_options(self) -> dict[str, Any]:
        """Return the options that come with a run, as with `init=@RUN`. Stated ones win."""
        return {}


def options_affecting(plugin: Plugin, step: Affects) -> dict[str, Any]:
    """Return the options that affect this step or an earlier one."""
    fields = type(plugin).model_fields
    return {
        key: value
        for key, value in plugin.model_dump().items()
        if key in fields and first_affected(fields[key].metadata) <= step
    }


def first_affected(marks: list[Any]) -> Affects:
    return next((mark for mark in marks if isinstance(mark, Affects)), Affects.FIT)


def _from_text(value: Any, annotation: Any) -> Any:
    allowed = allowed_types(annotation)
    is_none = isinstance(value, str) and value.strip().lower() == "none"
    if is_none and NoneType in allowed:
        return None
    takes_a_list = allowed - {NoneType} and allowed <= {tuple, list, set, frozenset, NoneType}
    if takes_a_list and isinstance(value, str):
        return [] if is_none or not value.strip() else [part.strip() for part in value.split(",")]
    if takes_a_list and isinstance(value, int | float):
        return [value]
    return value


def allowed_types(annotation: Any) -> set[Any]:
    """Return the types that an annotation allows: `list[int] | None` gives list and NoneType."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return allowed_types(arguments[0])
    if origin in (Union, UnionType):
        return {kind for argument in arguments for kind in allowed_types(argument)}
    return {origin or annotation}
