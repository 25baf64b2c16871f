"""The base of every plugin: a frozen set of typed, documented options."""

import ast
import inspect
import textwrap
import warnings
from collections.abc import Callable
from copy import copy
from enum import IntEnum
from functools import cache
from itertools import pairwise
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator
from pydantic.fields import FieldInfo

from clefkit.api.citations import Citation
from clefkit.api.limits import OPTIONS, check_value

P = TypeVar("P", bound="Plugin")


class Affects(IntEnum):
    """The first step that changing an option redoes: `Annotated[int, Affects.PREDICTION]`."""

    FIT = 1
    """A change trains again. This is the default."""
    PREDICTION = 2
    """A change keeps the fitted model, and predicts again."""
    DECISION = 3
    """A change also keeps a tagger's scores, and only chooses the concepts again."""
    NOTHING = 4
    """The option changes only speed or memory use."""


class Plugin(BaseModel):
    """The base of every plugin. Its fields are its options, each with a docstring below it.

    - A field needs a type, also where it only changes an inherited default. pydantic validates it.
      Give a count an upper limit, as in `Field(default=15, ge=1, le=100_000)`.
    - On the command line, a tuple is written `1024,512` and None is `none`.
    - Cache keys depend on the content of a `Path` option, not on its location. A `FinishedRun`
      option takes `@RUN`.
    - Changing an option trains again, unless `Affects` marks it. Adding one also trains again, and
      finished runs predict with its default.
    - A subclass that only changes `name` and defaults is a preset. It keeps each option's
      description, limits and `Affects` mark, and `clefkit plugins list` shows it under its plugin.
    - If a field has an inherited option's name but a default that the option would refuse, as with
      `crop: int = 224`, it is a separate option of yours. The inherited one stays at its default.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        protected_namespaces=(),
        defer_build=True,
    )

    kind: ClassVar[str]
    """Set by the base class: tagger, captioner, ensembler, post-processor, metric or edition."""
    name: ClassVar[str]
    """The name that users type in a SPEC. A class that is not installed may leave it out."""
    revision: ClassVar[int] = 1
    """Increase it when the same options should give a new result. Cached steps are then redone.

    Only bundled plugins need this. Any other plugin's steps are redone whenever its code changes.
    """
    _hidden: ClassVar[dict[str, Any]] = {}
    """The defaults of the inherited options whose names the class uses for something else."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _allow_option_named_citations(cls)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        # A subclass that changes an option's default keeps its limits and mark.
        super().__pydantic_init_subclass__(**kwargs)
        bases = [base for base in cls.__bases__ if issubclass(base, Plugin)]
        cls._hidden = {key: value for base in bases for key, value in base._hidden.items()}
        for key in (
            inspect.get_annotations(cls).keys() & cls.model_fields.keys() - cls._hidden.keys()
        ):
            same_name = [base.model_fields[key] for base in bases if key in base.model_fields]
            restates = any(_restates(cls.model_fields[key], old) for old in same_name)
            if same_name and (not restates or cls._is_own_option(key)):
                cls._hidden[key] = same_name[0].default
        for base in bases:
            for key, inherited in base.model_fields.items():
                # A `ClassVar` of that name takes the option away.
                if (field := cls.model_fields.get(key)) is None or key in cls._hidden:
                    continue
                # Limits such as `ge` belong to a type, so they are kept only with that type.
                same_type = field.annotation == inherited.annotation
                stated = {type(mark) for mark in field.metadata}
                field.metadata = field.metadata + [
                    mark
                    for mark in inherited.metadata
                    if type(mark) not in stated and (same_type or isinstance(mark, Affects))
                ]

    @classmethod
    def _is_own_option(cls, key: str) -> bool:
        """Say whether a field that looks like an inherited option means something else."""
        return False

    @classmethod
    def _with_synonyms(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Add the other names of what one source of options states, so that it wins as a whole."""
        return options

    @model_validator(mode="before")
    @classmethod
    def _parse_text_options(cls, options: Any) -> Any:
        """Accept options as the command line gives them: `1024,512` and `none`."""
        if not isinstance(options, dict):
            return options
        OPTIONS.check(len(options))
        for key, value in options.items():
            check_value(key, value)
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

        The inherited options do this already. Unless your class defines this method, an inherited
        option that its code reads counts as used.
        """
        return {}

    def carried_options(self) -> dict[str, Any]:
        """Return the options that come with a run, as with `init=@RUN`. Stated ones win.

        `init_member` finds that run's model, and `fitted_options` reads its options.
        """
        return {}

    def citations(self) -> list[Citation]:
        """Return the works that `clefkit paper` should cite, given the options in effect.

        Add to `super().citations()`, which covers options such as `loss=focal`. Well-known models
        in `models` and `model_sources` are cited by their names, so state the paper of any other
        model yourself. A build stores the list in the manifest. A class with an option of this name
        has only the inherited list.
        """
        return []


def _allow_option_named_citations(cls: type[Plugin]) -> None:
    """Keep pydantic from warning of such an option, and from making the method its default."""
    bases = (getattr(base, "model_fields", {}) for base in cls.__bases__)
    inherited = [fields["citations"] for fields in bases if "citations" in fields]
    is_declared = any("citations" in inspect.get_annotations(base) for base in cls.__mro__)
    if is_declared:
        warnings.filterwarnings("ignore", 'Field name "citations" .* shadows an attribute')
    if is_declared and "citations" not in vars(cls):
        if "citations" in inspect.get_annotations(cls):
            cls.citations = FieldInfo()  # type: ignore[assignment, method-assign]
        elif inherited:
            cls.citations = copy(inherited[0])  # type: ignore[method-assign]


def citations_of(plugin: Plugin) -> list[Citation]:
    """Return the plugin's citations, even if it uses that name for something of its own."""
    return list(citations_method(plugin)(plugin))


def citations_method(plugin: Plugin) -> Callable[[Plugin], Any]:
    """Return the nearest `citations` of its classes that is a method without arguments."""
    found = (vars(cls).get("citations") for cls in type(plugin).__mro__)
    methods = filter(inspect.isfunction, found)
    return next(method for method in methods if len(inspect.signature(method).parameters) == 1)


def inherited_options(plugin: P) -> P:
    """Return the options as clefkit's own code reads them.

    A plugin's own field wins over an inherited option of the same name, such as `crop: int = 224`
    over the share of the area. That option then keeps its default.
    """
    return plugin.model_copy(update=plugin._hidden) if plugin._hidden else plugin


def _restates(field: FieldInfo, inherited: FieldInfo) -> bool:
    """Say whether a field only gives an inherited option another default, or more choices."""
    if any(map(inspect.isabstract, allowed_types(inherited.annotation))):
        return False  # It takes a `FinishedRun`, which cannot be a default.
    if field.annotation == inherited.annotation or field.is_required() or inherited.is_required():
        return True
    if get_origin(inherited.annotation) is Literal and all(
        choice in get_args(field.annotation) for choice in get_args(inherited.annotation)
    ):
        return True
    default = field.get_default(call_default_factory=True)
    if isinstance(default, bool) and bool not in allowed_types(inherited.annotation):
        return False
    try:
        adapter = TypeAdapter(inherited.rebuild_annotation())
        adapter.validate_python(_from_text(default, inherited.annotation))
    except ValidationError:
        return False
    return True


def option_description(cls: type[Plugin], key: str) -> str:
    """Return an option's description on one line, from the nearest class that gives one."""
    for owner in cls.__mro__:
        fields = getattr(owner, "model_fields", {})
        if key in fields and key in inspect.get_annotations(owner):
            text = fields[key].description or _field_docstrings(owner).get(key)
            if text or key in getattr(owner, "_hidden", ()):
                return " ".join((text or "").split())
    return ""


@cache
def _field_docstrings(cls: type) -> dict[str, str]:
    """Read the docstring below each field.

    pydantic can do so as each class is made, but that would slow the start of every command.
    """
    try:
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    except (OSError, TypeError, SyntaxError):  # As for a class in a notebook.
        return {}
    found = {}
    for pair in pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(target=ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                found[key] = text
    return found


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
