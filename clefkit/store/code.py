"""Hashes the source code of third-party plugins, so that an edit to it is noticed.

Bundled plugins are left out: their `revision` says when results change. So are local plugins,
whose source is in their keys.
"""

import inspect
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import distributions
from pathlib import Path
from types import ModuleType

from clefkit.api import Plugin, Reporter
from clefkit.api.systems import System
from clefkit.local.classes import local_packages
from clefkit.local.source import clefkit_and_stdlib, imports_in
from clefkit.store.keys import content_of, digest
from clefkit.store.step_files import Step
from clefkit.store.versions import untouched_since

_MAX_HASHED_BYTES = 2**24
"""A larger file in a package, such as weights, counts by its size."""

_last_read: dict[str, str] = {}
_imported: dict[str, tuple[object, str]] = {}


@dataclass(frozen=True)
class Code:
    name: str
    digest: str
    classes: Sequence[Path] = ()
    """The files of a plugin's classes, which are all that release 0.1.0 hashed."""
    files: Sequence[Path] = ()

    def made(self, step: Step) -> bool:
        """Say whether this code made the step, as far as the step's record can tell."""
        if not step.from_first_release:
            return step.code in (None, self.digest)
        own = [file for file in self.classes if file in self.files]
        if step.kind != "fit" or not own:
            return True
        if not untouched_since(own, step.record):  # Edited, or only copied or installed again.
            return step.facts.get("source") == digest(self.classes)
        # The hash also held the files of bundled base classes, which every release changes.
        is_same = len(own) < len(self.classes) or step.facts.get("source") == digest(self.classes)
        return is_same and untouched_since(self.files, step.record)

    @property
    def warning(self) -> str:
        return (
            f"The code of '{self.name}' has changed since its cached results were made, and they "
            "are used as they are. If the change alters results, build with --refit, or raise the "
            "plugin's `revision`."
        )


class CodeReader:
    """Hashes each package once for a build, since an edit does not change the running code."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._digests: dict[str, str] = {}
        self._files: dict[str, Collection[Path]] = {}

    def of_plugin(self, plugin: System, metrics: Sequence[Plugin]) -> Code | None:
        """Return the code of a plugin, of the plugins that it inherits from, and of its metrics."""
        classes = [cls for one in (plugin, *metrics) for cls in type(one).__mro__]
        modules = (one.__module__ for one in classes if issubclass(one, Plugin))
        local = {name for one in (plugin, *metrics) for name in local_packages(one)}
        if not (packages := [name for name in _third_party(modules) if name not in local]):
            return None
        whole = digest(list(map(self._digest, packages)))
        files = [file for package in packages for file in self._files[package]]
        return Code(plugin.name, whole, _class_files(plugin), files)

    def of_function(self, function: object) -> Code | None:
        """Return the code of a function, and of any that a `partial` hands to it."""
        packages = _third_party(_modules(function))
        return Code(packages[0], digest(list(map(self._digest, packages)))) if packages else None

    def _digest(self, package: str) -> str:
        if package not in self._digests:
            self._files[package] = files = _read(package)
            self._digests[package] = digest(sorted(self._as_imported(files)))
        return self._digests[package]

    def _as_imported(self, files: Mapping[Path, tuple[str, str]]) -> Iterator[tuple[str, str]]:
        """Yield each file's name and hash. For an imported module, the hash is from its import."""
        _last_read.update({str(file): content for file, (_, content) in files.items()})
        imported = note_imports()
        for file, (name, content) in files.items():
            if (running := imported.get(str(file), content)) != content:
                self._reporter.warn(
                    f"{file} has changed since Python imported it, so its earlier code still "
                    "runs. Restart Python to use the edit."
                )
            yield name, running


def note_imports() -> dict[str, str]:
    """Record the hashes of newly imported files, and return those recorded earlier."""
    found = {}
    for module in list(sys.modules.values()) if _last_read else ():
        if type(module) is ModuleType and (file := vars(module).get("__file__")) in _last_read:
            # A reload keeps the module, and gives it a new spec.
            if file in _imported and _imported[file][0] is module.__spec__:
                found[file] = _imported[file][1]
            elif Path(file).is_file() and content_of(Path(file)) == _last_read[file]:
                _imported[file] = module.__spec__, _last_read[file]
    return found


def _modules(function: object) -> Iterator[str]:
    if isinstance(function, partial):
        for part in (function.func, *function.args, *function.keywords.values()):
            yield from _modules(part)
    elif callable(function):
        yield getattr(function, "__module__", None) or "builtins"


def _third_party(modules: Iterable[str]) -> list[str]:
    return sorted({module.partition(".")[0] for module in modules} - clefkit_and_stdlib())


def _read(package: str) -> dict[Path, tuple[str, str]]:
    """Return the name and hash of each file of a package, and of the siblings that it imports."""
    pending = _roots(package)
    roots, contents = set(pending), {}
    while pending:
        root = pending.pop()
        for file in _files(root):
            size = file.stat().st_size
            content = content_of(file) if size <= _MAX_HASHED_BYTES else str(size)
            contents[file] = file.relative_to(root.parent).as_posix(), content
            names = _imports(file, content) if file.suffix == ".py" else ()
            found = {
                one for name in _third_party(names) for one in _sibling_modules(root, name)
            } - roots
            roots |= found
            pending += found
    return contents


def _roots(package: str) -> list[Path]:
    module = sys.modules.get(package)
    places = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
    return [Path(place) for place in places if place]


def _files(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
    # A folder with no __init__.py may be a whole project, with its data.
    is_package = (root / "__init__.py").is_file()
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if _may_hold_code(Path(folder, name))]
        files = (Path(folder, name) for name in names if name[0] != "." and name[-1] != "~")
        yield from (one for one in files if (is_package or one.suffix == ".py") and one.is_file())


def _may_hold_code(folder: Path) -> bool:
    is_runs_folder = (folder / ".cache").is_dir()
    return folder.name[0] != "." and folder.name != "__pycache__" and not is_runs_folder


@cache
def _imports(file: Path, content: str) -> list[str]:
    return list(imports_in(file.name, file.read_bytes()))


def _sibling_modules(root: Path, name: str) -> list[Path]:
    found = [one for one in (root.with_name(name), root.with_name(f"{name}.py")) if one.exists()]
    if not found:
        return []
    # In site-packages most siblings are libraries, so only the same distribution's count.
    owners = _installed_in(root.parent)
    return [one for one in found if owners.get(one.name) == owners.get(root.name)]


@cache
def _installed_in(folder: Path) -> dict[str, int]:
    """Return, for each name in the folder that pip put there, the number of its distribution."""
    return {
        line.partition(",")[0].partition("/")[0]: number
        for number, installed in enumerate(distributions(path=[str(folder)]))
        for line in (installed.read_text("RECORD") or "").splitlines()
    }


def _class_files(plugin: System) -> list[Path]:
    classes = [cls for cls in type(plugin).__mro__ if issubclass(cls, System)]
    own = [cls for cls in classes if not cls.__module__.startswith("clefkit.")]
    try:
        files = [Path(inspect.getfile(cls)) for cls in own]
    except (OSError, TypeError):  # A class from a notebook has no file.
        return []
    return [file for file in files if file.is_file()]
