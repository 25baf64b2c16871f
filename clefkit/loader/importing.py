"""Imports a `Source` as a package of its own.

Two runs in one process may hold two versions of `model.py`, and each must get its own.
"""

import builtins
import hashlib
import importlib
import sys
import traceback
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir, nullcontext
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType

from clefkit.api import TemporaryFolder
from clefkit.errors import ClefkitError, brief_cause
from clefkit.loader.running import describe_exit
from clefkit.loader.source import Source, module_name
from clefkit.loader.watching import Import, absolute, content_hash, follow

PACKAGE_PREFIX = "_clefkit_local_"

CODE_MIGRATIONS: list[Callable[[str], str]] = []
"""What `store.migrations` does to each module of a run's copy, before it runs."""

_importers: dict[str, "_Importer"] = {}


def import_source(source: Source, *, stored: bool = False) -> ModuleType:
    """Run the modules as they were read, whatever is on the disk by now.

    They run again only if a file that they read has changed. `stored` marks a run's copy.
    """
    assert source.root
    parts = (source.files, source.paths, source.data)
    content = repr([source.root, stored, *(sorted(part.items()) for part in parts)])
    key = hashlib.sha256(content.encode()).hexdigest()
    if key not in _importers or not _importers[key].is_current():
        _importers[key] = _Importer(source, stored)
        sys.meta_path.insert(0, _importers[key])
    importer = _importers[key]
    try:
        with chdir(importer.stand_in.path) if importer.stand_in else nullcontext():
            return importlib.import_module(f"{importer.package}.{module_name(source.file)}")
    except (Exception, SystemExit) as error:
        files = set(map(str, source.paths.values()))
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files
        ]
        where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        cause = f"{type(error).__name__}: {brief_cause(error)}{where}"
        if isinstance(error, SystemExit):
            cause = f"it {describe_exit(error)}"
        raise ClefkitError(f"{source.root / source.file} cannot be imported: {cause}.") from error


def imports_behind(module: str) -> dict[str, Import]:
    """For a module that `import_source` gave, return the record of each file that has run."""
    package = sys.modules.get(module.partition(".")[0])
    importer = getattr(package, "__loader__", None)
    return importer.imports if isinstance(importer, _Importer) else {}


class _Importer(MetaPathFinder):
    def __init__(self, source: Source, stored: bool) -> None:
        self._migrations = CODE_MIGRATIONS if stored else []
        self.package = PACKAGE_PREFIX + uuid.uuid4().hex[:16]
        self.imports: dict[str, Import] = {}
        self.stand_in = _working_folder_for(source)
        self._source = source
        self._files = {f"{self.package}.{module_name(file)}": file for file in source.files}
        self._modules = source.modules
        sys.modules[self.package] = package = ModuleType(self.package)
        vars(package).update(__path__=[], __loader__=self)

    def is_current(self) -> bool:
        reads = (read for record in self.imports.values() for read in record.reads.values())
        # A relative name stands for another file in another working folder.
        return self.package in sys.modules and not any(
            read.has_changed or not (self.stand_in or read.path == absolute(read.name))
            for read in reads
        )

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if (file := self._files.get(name)) is None:
            return None
        path = self._source.paths[file]
        spec = ModuleSpec(name, _Loader(name, str(path), self), origin=str(path))
        spec.has_location = True
        if path.name == "__init__.py":
            # No folder to search: a file that is not in the source has not been trusted.
            spec.submodule_search_locations = []
        return spec

    def run(self, module: ModuleType) -> None:
        file = self._files[module.__name__]
        text, path = decode_source(self._source.files[file]), self._source.paths[file]
        for migrate in self._migrations:
            text = migrate(text)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        code = compile(text, path, "exec", dont_inherit=True)
        self.imports[file] = follow(code)
        exec(code, vars(module))

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        """Send `import model` to the source's own `model.py`."""
        top = name.partition(".")[0]
        if level or top not in self._modules:
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.package}.{top}"]


class _Loader(SourceFileLoader):
    """Inherits what `importlib.resources` and `pkgutil` need to find a package's data."""

    def __init__(self, name: str, path: str, importer: _Importer) -> None:
        super().__init__(name, path)
        self._importer = importer

    def exec_module(self, module: ModuleType) -> None:
        self._importer.run(module)


def _working_folder_for(source: Source) -> TemporaryFolder | None:
    """If the working folder lacks files that a run's copy reads by relative names, make one."""
    names = [name for name in source.data if name in source.copies]
    if all(content_hash(Path(name)) == source.data[name] for name in names):
        return None
    folder = TemporaryFolder()
    for name in names:
        (folder.path / name).parent.mkdir(parents=True, exist_ok=True)
        (folder.path / name).write_bytes(source.copies[name])
    return folder
