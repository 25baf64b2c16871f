"""What the reference shows of a function, class or attribute that griffe has read."""

from collections.abc import Iterable, Iterator
from importlib import import_module

import griffe

from clefkit.api import Plugin

_WIDTH = 100
_STARS: dict[griffe.ParameterKind | None, str] = {
    griffe.ParameterKind.var_positional: "*",
    griffe.ParameterKind.var_keyword: "**",
}
_SHOWN_DUNDERS = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__")
_SHOWN_DECORATORS = ("abstractmethod", "classmethod", "staticmethod", "contextmanager", "final")


def docstring(definition: griffe.Object) -> str:
    return definition.docstring.value if definition.docstring else ""


def plugin_class(definition: griffe.Object) -> type[Plugin] | None:
    """Return the class itself if it is a plugin's, whose options only pydantic can resolve."""
    if not isinstance(definition, griffe.Class):
        return None
    if all(base.path != "clefkit.api.plugin.Plugin" for base in [definition, *definition.mro()]):
        return None
    cls: type[Plugin] = getattr(import_module(definition.module.path), definition.name)
    return cls


def members(cls: griffe.Class) -> list[griffe.Object]:
    """Return a class's public members, without its options and its undocumented overrides."""
    plugin = plugin_class(cls)
    skipped = {"model_config", *(plugin.model_fields if plugin else ())}
    inherited = {name for base in cls.mro() for name in base.members}
    return [
        member
        for name, member in cls.members.items()
        if isinstance(member, griffe.Object)
        and (name in _SHOWN_DUNDERS or not name.startswith("_"))
        and name not in skipped
        and (member.docstring or not member.is_function or name not in inherited)
    ]


def constructor(cls: griffe.Class) -> griffe.Function | None:
    """Return the `__init__` that the class's source has. A dataclass's is its attributes."""
    init = cls.members.get("__init__")
    return init if isinstance(init, griffe.Function) and init.lineno else None


def signature(definition: griffe.Object) -> str:
    if isinstance(definition, griffe.Class):
        bases = ", ".join(map(str, definition.bases))
        head = f"class {definition.name}" + (f"({bases})" if bases else "")
        decorators = [f"@{decorator.value}" for decorator in definition.decorators]
        init = constructor(definition)
        call = ["", _call(definition.name, init, "")] if init else []
        return "\n".join([*decorators, head, *call])
    if isinstance(definition, griffe.Function):
        return _function(definition)
    assert isinstance(definition, griffe.Attribute)
    text = definition.name + (f": {definition.annotation}" if definition.annotation else "")
    # What `__init__` assigns is no default.
    has_value = definition.value and definition.labels & {"class-attribute", "module-attribute"}
    return f"{text} = {definition.value}" if has_value else text


def types_named(definition: griffe.Object) -> Iterator[str]:
    """Yield the dotted path of each name in the definition's bases and annotations."""
    if isinstance(definition, griffe.Class):
        yield from _paths(definition.bases)
        for member in [constructor(definition), *members(definition)]:
            if member:
                yield from types_named(member)
    elif isinstance(definition, griffe.Function):
        yield from _paths(parameter.annotation for parameter in definition.parameters)
        yield from _paths([definition.returns])
    elif isinstance(definition, griffe.Attribute):
        is_alias = "module-attribute" in definition.labels
        yield from _paths([definition.value if is_alias else definition.annotation])


def _paths(expressions: Iterable[str | griffe.Expr | None]) -> Iterator[str]:
    for expression in expressions:
        for part in expression.iterate() if isinstance(expression, griffe.Expr) else ():
            if isinstance(part, griffe.ExprName):
                yield part.canonical_path


def _function(function: griffe.Function) -> str:
    names = [str(decorator.value) for decorator in function.decorators]
    returns = f" -> {function.returns}" if function.returns else ""
    call = _call(f"def {function.name}", function, returns)
    return "\n".join([*(f"@{name}" for name in names if name in _SHOWN_DECORATORS), call])


def _call(head: str, function: griffe.Function, tail: str) -> str:
    parts: list[str] = []
    for parameter in list(function.parameters)[function.name == "__init__" :]:
        stars = _STARS.get(parameter.kind, "")
        is_keyword_only = parameter.kind is griffe.ParameterKind.keyword_only
        if is_keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        text = f"{stars}{parameter.name}"
        text += f": {parameter.annotation}" if parameter.annotation else ""
        parts.append(text if stars or parameter.required else f"{text} = {parameter.default}")
    line = f"{head}({', '.join(parts)}){tail}"
    if len(line) <= _WIDTH:
        return line
    return "\n".join([f"{head}(", *(f"    {part}," for part in parts), f"){tail}"])
