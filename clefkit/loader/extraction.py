"""Puts a class from a script or notebook into a module, with just the definitions that it uses.

The rest is left out, so that other edits train nothing, and importing the module builds nothing.
"""

import ast
import hashlib
import inspect
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from clefkit.api import Plugin
from clefkit.loader.history import (
    Definition,
    bindings_of,
    changed_names,
    definition_of,
    fingerprint,
    first_line,
    functions_of,
    global_names,
    history_of,
)
from clefkit.loader.source import Source, with_imports

_PUBLIC_MODULES = ("clefkit", "clefkit.api", "clefkit.nn", "clefkit.testing")
_FILE = "definitions.py"

SECRET = re.compile(r"token|key|secret|passw", re.IGNORECASE)
_NAMESPACES = ("types.SimpleNamespace", "argparse.Namespace")
_MOST_ELEMENTS = 10_000
_DEEPEST = 8


def extract_source(cls: type) -> Source:
    module = _Extractor(cls)
    module.add(cls.__name__)
    text = module.text().encode()
    script = module.namespace.get("__file__")
    files, paths = with_imports(_FILE, text, Path(script or _FILE).absolute().parent)
    return Source(
        files=files,
        paths=paths,
        file=_FILE,
        class_name=cls.__name__,
        root=None,
        warnings=module.warnings(),
    )


class _Extractor:
    def __init__(self, cls: type) -> None:
        self._cls = cls
        methods = functions_of(cls)
        module = sys.modules.get(cls.__module__)
        self.namespace = methods[0].__globals__ if methods else vars(module) if module else {}
        self._history = history_of(cls, self.namespace)
        self._changed_anywhere = changed_names(*self._history)
        # A base class may have been defined again since.
        bases = {base.__name__: base for base in reversed(cls.__mro__) if self._is_own(base)}
        self._values = self.namespace | bases
        self._seen: set[str] = set()
        self._imports: set[str] = set()
        self._parts: list[str] = []
        self._variables: list[str] = []
        self._lost: list[str] = []

    def add(self, name: str, used_in: str = "") -> None:
        """Add what defines `name`. `used_in` is the text that refers to it."""
        if name not in self._values or name.startswith("__"):
            return
        value, bindings = self._values[name], list(bindings_of(name, self._history))
        if isinstance(value, ModuleType):  # `import a.b` and `import a.c` both bind `a`.
            dotted = (binding for binding in bindings if isinstance(binding, ast.Import))
            used = (statement for statement in dotted if f"{statement.names[0].name}." in used_in)
            self._imports.update(
                ast.unparse(statement) for statement in used if not statement.names[0].asname
            )
        if name in self._seen:
            return
        self._seen.add(name)
        latest = bindings[0] if bindings else None
        if self._is_own(value) and value.__name__ == name:
            self._add_definition(name, value, used_in)
        elif isinstance(latest, ast.Import | ast.ImportFrom) and not is_literal(value):
            is_dotted = isinstance(latest, ast.Import) and not latest.names[0].asname
            self._imports.add(f"import {name}" if is_dotted else ast.unparse(latest))
        elif statement := _import_of(name, value) or self._star_import_of(name, value):
            self._imports.add(statement)
        else:
            self._add_variable(name, value, latest, used_in)

    def text(self) -> str:
        futures = [
            statement
            for statement in self._history
            if getattr(statement, "module", None) == "__future__"
        ]
        imports = [*sorted(set(map(ast.unparse, futures))), *sorted(self._imports)]
        return "\n\n\n".join(filter(None, ["\n".join(imports), *self._parts])) + "\n"

    def warnings(self) -> list[str]:
        name, found = self._cls.__name__, []
        if self._variables:
            found.append(
                f"{name} uses {', '.join(self._variables)} from outside the class. The run keeps "
                "only the statement that makes such a value, and may miss a later change to it. "
                "Make it inside a method, or pass a file as an option of type Path."
            )
        if self._lost:
            found.append(
                f"The source of {', '.join(self._lost)} cannot be found, so a run of {name} "
                "predicts only in this Python process. Define it in a file or a notebook cell."
            )
        return found

    def _star_import_of(self, name: str, value: Any) -> str | None:
        """Find a value that knows no name of its own, such as a type alias."""
        for statement in () if is_literal(value) else self._history:
            if isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*":
                module = sys.modules.get(statement.module or "")
                if getattr(module, name, None) is value:
                    return f"from {statement.module} import {name}"
        return None

    def _is_own(self, value: Any) -> bool:
        is_definition = inspect.isclass(value) or bool(functions_of(value))
        return is_definition and value.__module__ == self._cls.__module__

    def _add_definition(self, name: str, value: Any, used_in: str) -> None:
        functions = functions_of(value)
        for function in functions:
            for free, cell in zip(
                function.__code__.co_freevars, function.__closure__ or (), strict=True
            ):
                with suppress(ValueError):  # The enclosing function has not set it yet.
                    self._values[free] = cell.cell_contents
        if node := definition_of(value, self._history):
            _write_defaults_into(node, functions)
            with suppress(SyntaxError):  # `nonlocal` means nothing in a module.
                return self._add_statement(node, self._attributes_of(value, node, used_in))
        # The bytecode stands in, so that an edit still changes the key.
        hashes = [fingerprint(function.__code__) for function in functions]
        attributes = vars(value).items() if inspect.isclass(value) else ()
        constants = {key: item for key, item in attributes if key.isupper() and is_literal(item)}
        self._add_lost(name, [hashes, constants])
        for base in getattr(value, "__bases__", ()):
            self.add(base.__name__)
        for function in functions:
            self._add_globals(function.__code__, "LOAD_GLOBAL", "")
            for free in function.__code__.co_freevars:
                self.add(free)
        return None

    def _attributes_of(self, cls: Any, node: Definition, used_in: str) -> list[str]:
        """Return assignments for a class's attributes that differ from its statement's.

        Notebooks often keep their settings in a class, and change them as in `CFG.width = 32`.
        """
        if not inspect.isclass(cls):
            return []
        name, lines = cls.__name__, []
        changed_by_plugin = changed_names(ast.parse(used_in), node)
        # Of a plugin, only the class variables: its fields are options, and clefkit sets `name`.
        own = getattr(cls, "__class_vars__", vars(cls).keys())
        for key, value in vars(cls).items():
            path = f"{name}.{key}"
            if key.startswith("_") or key not in own or (key == "name" and issubclass(cls, Plugin)):
                continue
            written = next(bindings_of(key, node.body), None)
            if not is_literal(value) or _is_secret(key, value, written):
                if path in self._changed_anywhere:
                    self._variables.append(path)
                is_data = not (callable(value) or hasattr(value, "__get__") or is_literal(value))
                if is_data and changed_by_plugin.isdisjoint([path, f"cls.{key}", f"self.{key}"]):
                    lines.append(f"# {path}: {state_hash(value)}")
            elif literal(value) != written_literal(written):
                if changed_by_plugin.isdisjoint([path, f"cls.{key}"]):
                    lines.append(f"{path} = {literal(value)}")
                else:
                    self._variables.append(path)
        return lines

    def _add_variable(
        self, name: str, value: Any, assignment: ast.stmt | None, used_in: str
    ) -> None:
        # A list that `fit` appends to must stay out of the key, or each build would train again.
        changed = {dotted.partition(".")[0] for dotted in changed_names(ast.parse(used_in))}
        as_written = _is_secret(name, value, assignment) or name in changed
        if is_literal(value) and not as_written:
            self._parts.append(f"{name} = {literal(value)}")
        elif not assignment:
            self._add_lost(name, value)
        elif self._is_own(value) or isinstance(assignment, Definition):
            self._add_statement(assignment)
        elif self._is_own(type(value)) and has_plain_attributes(value) and not as_written:
            self._add_statement(assignment, [f"vars({name}).update({literal(vars(value))})"])
        else:
            self._add_statement(assignment, [] if as_written else [f"# {state_hash(value)}"])
            self._variables.append(name)

    def _add_statement(self, node: ast.stmt, after: Sequence[str] = ()) -> None:
        text = "\n".join([ast.unparse(node), *after])
        code = compile(text, _FILE, "exec", dont_inherit=True)
        self._add_globals(code, "LOAD_NAME", text)
        self._parts.append(text)
        self._add_globals(code, "LOAD_GLOBAL", text)

    def _add_globals(self, code: CodeType, operation: str, used_in: str) -> None:
        for name in global_names(code, operation):
            self.add(name, used_in)

    def _add_lost(self, name: str, stand_in: object) -> None:
        self._lost.append(name)
        version = hashlib.sha256(repr(stand_in).encode()).hexdigest()
        message = f"the source of {name} was not available when the run was built"
        self._parts.append(f"raise RuntimeError({message!r})  # {version}")


def _is_secret(name: str, value: Any, assignment: ast.stmt | None) -> bool:
    """Say whether this may be a password, which must not reach a run that is shared."""
    was_read = assignment is not None and written_literal(assignment) is None
    return was_read and isinstance(value, str) and bool(SECRET.search(name))


def _write_defaults_into(node: Definition, functions: Sequence[FunctionType]) -> None:
    """Write each default into a function as its value at the definition, as for `drop=DROP`."""

    def live(written: Any, value: Any) -> Any:
        is_computed = written and written_literal(written) is None and is_literal(value)
        return ast.parse(literal(value), mode="eval").body if is_computed else written

    by_line = {function.__code__.co_firstlineno: function for function in functions}
    for inner in (child for child in ast.walk(node) if isinstance(child, ast.FunctionDef)):
        if function := by_line.get(first_line(inner)):
            arguments, named = inner.args, function.__kwdefaults__ or {}
            arguments.defaults = list(map(live, arguments.defaults, function.__defaults__ or ()))
            values = [named.get(argument.arg) for argument in arguments.kwonlyargs]
            arguments.kw_defaults = list(map(live, arguments.kw_defaults, values))


def _import_of(name: str, value: Any) -> str | None:
    """Return an import that gives this value, from the shortest and so the most public path."""
    if isinstance(value, ModuleType):
        return f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}"
    parts = str(getattr(value, "__module__", "")).split(".")
    own = getattr(value, "__name__", name)
    # A stored run must not name one of clefkit's private modules, which a later release may move.
    public = _PUBLIC_MODULES if parts[0] == "clefkit" else ()
    for path in (*public, *(".".join(parts[: end + 1]) for end in range(len(parts)))):
        module = sys.modules.get(path)
        # Lazy names are only in `__all__`. Any other name could set off a library's deprecations.
        has_it = module and (own in vars(module) or own in vars(module).get("__all__", ()))
        if path != "__main__" and has_it and getattr(module, own, None) is value:
            return f"from {path} import {own}" + ("" if own == name else f" as {name}")
    return None


def is_literal(value: Any) -> bool:
    value = _without_numpy(value)
    if type(value) is dict:
        return is_literal(list(value.items()))
    if type(value) in (list, tuple, set):
        return all(map(is_literal, value))
    if _type_name(value) in _NAMESPACES:
        return has_plain_attributes(value)
    if _type_name(value) == "numpy.ndarray":
        return value.dtype.kind in "biufU" and 0 < value.size <= _MOST_ELEMENTS
    plain = (type(None), bool, int, float, str, bytes)
    return type(value) in plain or isinstance(value, PurePath)


def has_plain_attributes(value: Any) -> bool:
    """Say whether an object holds only plain values, of which none may be a password."""
    attributes = getattr(value, "__dict__", None)
    if not attributes or not is_literal(attributes):
        return False
    return not any(isinstance(item, str) and SECRET.search(key) for key, item in attributes.items())


def literal(value: Any) -> str:
    """Return the value as source. Unlike in `repr`, a set has one order, and infinity is valid."""
    if type(value) is dict:
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if type(value) is set:
        return f"set([{', '.join(sorted(map(literal, value)))}])"
    if type(value) in (list, tuple):
        items = "".join(f"{literal(item)}, " for item in value).rstrip()
        return f"[{items}]" if type(value) is list else f"({items})"
    if isinstance(value, PurePath):
        return _call("pathlib.Path", repr(str(value)))
    if _type_name(value) in _NAMESPACES:
        return _call(_type_name(value), f"**{literal(vars(value))}")
    if _type_name(value) == "numpy.ndarray":
        return _call("numpy.array", f"{literal(value.tolist())}, {value.dtype.str!r}")
    return ast.unparse(ast.Constant(_without_numpy(value)))


def written_literal(node: ast.AST | None) -> str | None:
    """Return `literal` of an expression, or of what a statement assigns, if it is a plain value."""
    if isinstance(node, ast.Assign | ast.AnnAssign):
        node = node.value
    try:
        value = ast.literal_eval(node) if node else ...
    except (ValueError, TypeError):
        return None
    return literal(value) if is_literal(value) else None


def state_hash(value: Any) -> str:
    """Hash the arrays, containers and settings in a value that is not plain."""
    return hashlib.sha256(repr(_state(value, _DEEPEST)).encode()).hexdigest()


def _state(value: Any, depth: int) -> object:
    # A network starts at random and is changed by training, so no build would find its own fit.
    if not depth or hasattr(type(value), "state_dict"):
        return None
    if hasattr(type(value), "__array__"):
        with suppress(TypeError, ValueError, RuntimeError):  # A tensor on a GPU.
            array = value.__array__()
            has_objects = array.dtype.hasobject  # Their bytes are addresses.
            content = state_hash(array.tolist()).encode() if has_objects else array.tobytes()
            return array.shape, hashlib.sha256(content).hexdigest()
    if isinstance(value, dict):
        return [_state(item, depth - 1) for item in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        items = [repr(_state(item, depth - 1)) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items)
    if is_literal(value):
        return literal(value)
    # A library's object, such as a logger, changes as it is used.
    is_settings = is_dataclass(type(value)) or _type_name(value).startswith(
        ("__main__", *_NAMESPACES)
    )
    attributes = getattr(value, "__dict__", {}).items() if is_settings else ()
    public = {key: item for key, item in attributes if key[0] != "_" and not SECRET.search(key)}
    return type(value).__name__, _state(public, depth - 1)


def _call(function: str, arguments: str) -> str:
    """Write a call that needs no import, as the user's variables may have any name."""
    module, _, name = function.partition(".")
    return f"__import__({module!r}).{name}({arguments})"


def _type_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def _without_numpy(value: Any) -> Any:
    numpy = sys.modules.get("numpy")  # Importing it would slow down `--help`.
    return value.item() if numpy and isinstance(value, numpy.generic) else value
