"""The source of a local plugin: its module, and the user's own modules that it imports."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import distribution
from importlib.util import resolve_name
from pathlib import Path, PurePosixPath

CODE = "code"
"""The subfolder of a run that holds a copy of each source."""
_PACKAGE = "__init__.py"


@dataclass(frozen=True, kw_only=True)
class Source:
    files: Mapping[str, bytes]
    """By their paths from the folder in which imports start."""
    file: str
    """The one that defines the class."""
    class_name: str
    root: Path | None
    """The folder in which imports start. None if `file` was put together from definitions."""
    warnings: Sequence[str] = ()

    @cached_property
    def digest(self) -> str:
        hashes = {name: hashlib.sha256(text).hexdigest() for name, text in self.files.items()}
        return hashlib.sha256(repr([self.class_name, sorted(hashes.items())]).encode()).hexdigest()

    @property
    def modules(self) -> set[str]:
        """The names of its top-level modules and packages."""
        return {module_name(file).partition(".")[0] for file in self.files}

    @property
    def original(self) -> str | None:
        """The SPEC that names the user's own file, if there is one."""
        return f"{self.root / self.file}:{self.class_name}" if self.root else None

    @property
    def stored(self) -> str:
        """The SPEC that names the copy that `write` makes, relative to its folder."""
        return f"./{self._folder}/{self.file}:{self.class_name}"

    def write(self, folder: Path) -> None:
        for name, text in self.files.items():
            path = folder / self._folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text)

    @property
    def _folder(self) -> str:
        return f"{CODE}/{self.digest[:16]}"


def read_source(path: Path, class_name: str, *, module: str = "", alone: bool = False) -> Source:
    """Read a file, and the modules that it imports. With `alone`, only those of its own folder.

    `module` is the name under which Python has imported the file, if it has.
    """
    root = path.parent
    if module:
        root = path.parents[module.count(".") + (path.name == _PACKAGE)]
    while not module and (root / _PACKAGE).is_file() and root.name.isidentifier():
        root = root.parent
    file = path.relative_to(root).as_posix()
    folders = [root] if alone else own_folders(root)
    files = with_imports(file, path.read_bytes(), folders)
    return Source(files=files, file=file, class_name=class_name, root=root)


def with_imports(file: str, text: bytes, folders: Sequence[Path]) -> dict[str, bytes]:
    """Return this file, and each module in `folders` that it imports, directly or not."""
    files, pending = {file: text}, [file]
    own_package = module_name(file).partition(".")[0]
    while pending:
        importer = pending.pop()
        for module in (module_name(importer), *imports_in(importer, files[importer])):
            top = module.partition(".")[0]
            if top != own_package and top in clefkit_and_stdlib():
                continue
            usable = [one for one in folders if top == own_package or not _has_libraries(one)]
            for name, content in _files_of(module, usable).items():
                if name not in files:
                    files[name] = content
                    pending.append(name)
    return files


def own_folders(first: Path) -> list[Path]:
    """Return `first`, then the rest of the import path that is not the standard library."""
    stdlib = Path(sysconfig.get_path("stdlib"))
    folders = (Path(entry).absolute() for entry in sys.path)
    return [first, *(one for one in folders if not one.is_relative_to(stdlib))]


def module_name(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


@cache
def clefkit_and_stdlib() -> frozenset[str]:
    bundled = {entry.module.partition(".")[0] for entry in distribution("clefkit").entry_points}
    return frozenset({"clefkit", *bundled, *sys.stdlib_module_names} - {"__main__"})


@cache
def _has_libraries(folder: Path) -> bool:
    return any(folder.glob("*.dist-info"))


def _files_of(module: str, folders: Sequence[Path]) -> dict[str, bytes]:
    """Return a module's file, and the `__init__.py` of each package around it."""
    stem = module.replace(".", "/")
    for folder in folders:
        for name in (f"{stem}/{_PACKAGE}", f"{stem}.py"):
            if (folder / name).is_file():
                packages = [f"{parent}/{_PACKAGE}" for parent in PurePosixPath(stem).parents[:-1]]
                # A namespace package gets an empty one, so that a copy has the same root.
                return {
                    one: (folder / one).read_bytes() if (folder / one).is_file() else b""
                    for one in (name, *packages)
                }
    return {}


def imports_in(file: str, text: bytes) -> Iterator[str]:
    """Read from the source, as plugins import their heavy modules only inside methods."""
    package = ".".join(PurePosixPath(file).parent.parts)
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):
        return  # Importing the file reports it.
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # A relative import outside a package.
                parent = resolve_name("." * node.level + (node.module or ""), package)
                yield parent
                yield from (f"{parent}.{alias.name}" for alias in node.names)
