"""The source of a plugin: its module, the user's modules that it imports, and what they read."""

import ast
import hashlib
import json
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib.util import resolve_name
from pathlib import Path, PurePosixPath
from typing import Self, TypeAlias

from clefkit.api.limits import read_json
from clefkit.loader.libraries import (
    clefkit_and_stdlib,
    has_libraries,
    installed_folder,
    is_in_library,
)
from clefkit.loader.watching import Read, content_hash

Hashes: TypeAlias = Mapping[str, str | None]
"""For each data file, by the name that `Source.name_of` gives it, its hash. None if missing."""

CODE = "code"
"""The subfolder of a run that holds a copy of each source."""
_PACKAGE = "__init__.py"
DATA_LIST, _DATA_LIST_FORMAT = "clefkit-data.json", 1
_MOST_COPIED_BYTES = 2**24
_SECRET_FILE = re.compile(r"(?<![a-z])(token|((api)?key|secret|credential)s?|passw[a-z]*)(?![a-z])")
_READ_IN_C = (".safetensors", ".h5", ".hdf5", ".parquet", ".feather", ".onnx", ".faiss", ".sqlite")
_FINDS_OWN_FOLDER = re.compile(rb"__file__|__path__|resources|pkgutil")


@dataclass(frozen=True, kw_only=True)
class Source:
    files: Mapping[str, bytes]
    """The modules, by their paths from the folder in which imports start."""
    paths: Mapping[str, Path]
    """Where each module is. One that was put together from definitions is nowhere."""
    file: str
    """The one that defines the class."""
    class_name: str
    root: Path | None
    """The folder in which imports start. None if `file` was put together from definitions."""
    data: Hashes = field(default_factory=dict)
    """The files that importing it reads."""
    copies: Mapping[str, bytes] = field(default_factory=dict)
    """The content of those that a run keeps, by their paths in its copy."""
    warnings: Sequence[str] = ()

    @cached_property
    def digest(self) -> str:
        hashes = {name: hashlib.sha256(text).hexdigest() for name, text in self.files.items()}
        data = sorted(
            (PurePosixPath(name).name, hashed or "") for name, hashed in self.data.items()
        )
        parts = [self.class_name, sorted(hashes.items()), *data]
        return hashlib.sha256(repr(parts).encode()).hexdigest()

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

    @cached_property
    def eager_files(self) -> list[str]:
        """The modules that run when `file` is imported, without those that functions import."""
        by_module, found = {module_name(file): file for file in self.files}, [self.file]
        for file in found:
            for module in (module_name(file), *imports_in(file, self.files[file], eager=True)):
                parts = module.split(".")
                names = (".".join(parts[: end + 1]) for end in range(len(parts)))
                found += [
                    imported
                    for imported in map(by_module.get, names)
                    if imported and imported not in found
                ]
        return found

    def module_reads(self) -> Iterator[Read]:
        """Describe its modules as files that were read."""
        for file, path in self.paths.items():
            if path.is_file():
                yield Read(path, str(path), hashlib.sha256(self.files[file]).hexdigest())

    def files_read_in_c(self) -> Iterator[str]:
        """Yield the files that its strings name, if Python does not see their format being read."""
        for file, text in self.files.items():
            folders = [Path(), *([self.paths[file].parent] if file in self.paths else [])]
            for node in ast.walk(parsed(text)):
                if isinstance(node, ast.Constant) and str(node.value).endswith(_READ_IN_C):
                    yield from (str(folder / str(node.value)) for folder in folders)

    def name_of(self, read: Read) -> str:
        """Name a data file so that the same code, run elsewhere, finds its own counterpart.

        One that the code finds from its own location is `<FILE.py>/PATH`. Others keep their names.
        """
        finds_own_folder = read.path.suffix == ".py" or self._finds_own_folder
        for root in self._roots if finds_own_folder and Path(read.name).is_absolute() else ():
            if read.path.is_relative_to(root):
                return self._prefix + read.path.relative_to(root).as_posix()
        return Path(read.name).as_posix()

    def path_of(self, name: str) -> Path | None:
        """Return the file beside this code that a name stands for, if it is such a name."""
        if not name.startswith(self._prefix):
            return None
        paths = [root / name.removeprefix(self._prefix) for root in self._roots]
        return next(filter(Path.exists, paths), paths[0] if paths else None)

    def with_data(self, reads: Iterable[Read]) -> Self:
        """Add the files that were read when it was imported."""
        own = set(self.paths.values())
        named = {
            self.name_of(read): read
            for read in reads
            if read.path not in own and not is_in_library(read.path)
        }
        copies = self._small_copies((name, read.path, read.digest) for name, read in named.items())
        return replace(
            self, data={name: read.digest for name, read in named.items()}, copies=copies
        )

    def with_listed_data(self) -> Self:
        """Add the data files that a copy lists. Raise ValueError if one of them is damaged."""
        assert self.root
        if not (self.root / DATA_LIST).is_file():
            return self
        match read_json(self.root / DATA_LIST):
            case {"format": 1, "files": dict(data), "copied": list(copied)} if all(
                isinstance(hashed, str | None) for hashed in data.values()
            ):
                places = ((name, self._place_of(name)) for name in data)
                copies = self._small_copies(
                    (name, self.root / place, data[name]) for name, place in places if place
                )
                if sorted(copies) == copied:
                    return replace(self, data=data, copies=copies)
        raise ValueError(DATA_LIST)

    def write(self, folder: Path, read_later: Hashes | None = None) -> None:
        """Copy it into a run. Of the files that steps have read, those beside the code go too."""
        later = ((name, self.path_of(name), hashed) for name, hashed in (read_later or {}).items())
        beside = self._small_copies((name, path, hashed) for name, path, hashed in later if path)
        contents = {**beside, **self.copies, **self.files}
        lacking = self._lacking(read_later or {}, contents.__contains__)
        if self.data or lacking:
            listed = {
                "format": _DATA_LIST_FORMAT,
                "files": self.data,
                "copied": sorted(self.copies),
                "originals": {file: str(path) for file, path in self.paths.items() if lacking},
            }
            contents[DATA_LIST] = json.dumps(listed, indent=2, sort_keys=True).encode()
        for name, content in contents.items():
            path = folder / self._folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    def beside_originals(self, read_later: Hashes) -> Self:
        """Let a copy that lacks data files find them where it was made, if they are unchanged."""
        root = self.root
        if not root or not (root / DATA_LIST).is_file():
            return self
        if not self._lacking(read_later, lambda place: (root / place).is_file()):
            return self
        listed = read_json(root / DATA_LIST).get("originals", {})
        paths = {file: Path(listed.get(file, path)) for file, path in self.paths.items()}
        there = replace(self, paths=paths)
        found = (
            (there.path_of(name), hashed) for name, hashed in {**read_later, **self.data}.items()
        )
        return (
            there if all(content_hash(path) == hashed for path, hashed in found if path) else self
        )

    def _lacking(self, read_later: Hashes, has: Callable[[str], bool]) -> bool:
        """Say whether it has read a file from beside its code that a copy does not have."""
        names = (name for name, digest in {**read_later, **self.data}.items() if digest)
        beside = (name for name in names if name.startswith(self._prefix))
        return not all(has(name.removeprefix(self._prefix)) for name in beside)

    def _small_copies(self, files: Iterable[tuple[str, Path, str | None]]) -> dict[str, bytes]:
        """Read those that are unchanged and fit in a run, and whose names suggest no secret."""
        copies, room = {}, _MOST_COPIED_BYTES
        for name, path, digest in sorted(files, key=lambda file: file[0]):
            place = self._place_of(name)
            if not place or not digest or _SECRET_FILE.search(path.name.lower()):
                continue
            if content_hash(path) == digest and path.stat().st_size <= room:
                copies[place] = path.read_bytes()
                room -= len(copies[place])
        return copies

    def _place_of(self, name: str) -> str | None:
        """Return a data file's path in a copy. None if that would be outside the copy."""
        place = Path(name.removeprefix(self._prefix))
        return None if place.anchor or ".." in place.parts else place.as_posix()

    @property
    def _folder(self) -> str:
        return f"{CODE}/{self.digest[:16]}"

    @property
    def _prefix(self) -> str:
        return f"<{self.file}>/"

    @cached_property
    def _roots(self) -> list[Path]:
        roots = (path.parents[file.count("/")] for file, path in self.paths.items())
        return sorted(set(roots), key=lambda root: (-len(root.parts), root))

    @cached_property
    def _finds_own_folder(self) -> bool:
        return any(map(_FINDS_OWN_FOLDER.search, self.files.values()))


def changed_files(then: Hashes, now: Hashes) -> list[str]:
    """Return the files of `now` that `then` has with other content."""
    # An absolute path in the code was taken for one beside it, and a copy reads it as written.
    beside = {
        name.partition(">")[2]: hashed for name, hashed in then.items() if name.startswith("<")
    }

    def earlier(name: str) -> str | None:
        tails = (name[found.start() :] for found in re.finditer("/", name))
        return then.get(name) or next(filter(None, map(beside.get, tails)), None)

    changed = (name for name, hashed in now.items() if earlier(name) not in (None, hashed))
    return [re.sub(r"^<.*?>/", "", name) for name in changed]


def read_source(path: Path, class_name: str, *, module: str = "", alone: bool = False) -> Source:
    """Read a file, and the modules that it imports. With `alone`, it is a copy that has them all.

    `module` is the name under which Python has imported the file, if it has.
    """
    root = path.parent
    if module:
        root = path.parents[module.count(".") + (path.name == _PACKAGE)]
    while not module and (root / _PACKAGE).is_file() and root.name.isidentifier():
        root = root.parent
    file = path.relative_to(root).as_posix()
    files, paths = with_imports(file, path.read_bytes(), root, alone=alone)
    paths[file] = path
    source = Source(files=files, paths=paths, file=file, class_name=class_name, root=root)
    return source.with_listed_data() if alone else source


def with_imports(
    file: str, text: bytes, root: Path, *, alone: bool = False
) -> tuple[dict[str, bytes], dict[str, Path]]:
    """Return this file and the user's modules that it imports, directly or not, and their paths."""
    files, paths, pending = {file: text}, {}, [file]
    folders = [root] if alone else _own_folders(root)
    plain = [folder for folder in folders if not has_libraries(folder)]

    @cache
    def folders_of(top: str) -> list[Path]:
        if top == module_name(file).partition(".")[0]:
            return folders
        if top in clefkit_and_stdlib():
            return []
        return plain if alone else [*plain, *filter(None, [installed_folder(top)])]

    while pending:
        importer = pending.pop()
        for module in (module_name(importer), *imports_in(importer, files[importer])):
            for name, path in _files_of(module, folders_of(module.partition(".")[0])).items():
                if name not in files:
                    # A namespace package gets an empty file, so that a copy has the same root.
                    files[name], paths[name] = path.read_bytes() if path.is_file() else b"", path
                    pending.append(name)
    return files, paths


def module_name(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


@cache
def imports_in(file: str, text: bytes, *, eager: bool = False) -> tuple[str, ...]:
    """Read from the source, as plugins import their heavy modules only inside methods."""
    found: list[str] = []
    for node in run_at_import(parsed(text)) if eager else ast.walk(parsed(text)):
        if isinstance(node, ast.Import):
            found += (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (parent := imported_from(node, file)):
            found += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    return tuple(found)


def imported_from(node: ast.ImportFrom, file: str) -> str | None:
    with suppress(ImportError):  # A relative import outside a package.
        package = ".".join(PurePosixPath(file).parent.parts)
        return resolve_name("." * node.level + (node.module or ""), package)
    return None


def run_at_import(parent: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes that are outside the bodies of functions."""
    is_function = isinstance(parent, ast.FunctionDef | ast.AsyncFunctionDef)
    for node in ast.iter_child_nodes(parent):
        if not (is_function and isinstance(node, ast.stmt)):
            yield node
            yield from run_at_import(node)


@cache
def parsed(text: bytes) -> ast.Module:
    with suppress(SyntaxError, ValueError):  # Importing the file reports it.
        return ast.parse(text)
    return ast.Module([], [])


def _own_folders(first: Path) -> list[Path]:
    """Return `first`, then the rest of the import path that is not the standard library."""
    stdlib = Path(sysconfig.get_path("stdlib"))
    folders = (Path(entry).absolute() for entry in sys.path)
    return [first, *(folder for folder in folders if not folder.is_relative_to(stdlib))]


def _files_of(module: str, folders: Sequence[Path]) -> dict[str, Path]:
    """Return a module's file, and the `__init__.py` of each package around it."""
    stem = module.replace(".", "/")
    for folder in folders:
        for name in (f"{stem}/{_PACKAGE}", f"{stem}.py"):
            if (folder / name).is_file():
                packages = [f"{parent}/{_PACKAGE}" for parent in PurePosixPath(stem).parents[:-1]]
                return {part: folder / part for part in (name, *packages)}
    return {}
