"""Imports a `Source` as a package of its own.

Two runs in one process may hold two versions of `model.py`, and each must get its own.
"""

import builtins
import hashlib
import importlib
import sys
import traceback
from collections.abc import Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from clefkit.errors import ClefkitError, brief_cause
from clefkit.local.source import Source, module_name

PACKAGE_PREFIX = "_clefkit_local_"


def import_source(source: Source) -> ModuleType:
    """Run the files as they were read, whatever is on the disk by now."""
    assert source.root
    content = repr([source.root, sorted(source.files.items())]).encode()
    package = PACKAGE_PREFIX + hashlib.sha256(content).hexdigest()[:16]
    if package not in sys.modules:
        sys.meta_path.insert(0, _Importer(package, source, source.root))
    try:
        return importlib.import_module(f"{package}.{module_name(source.file)}")
    except (Exception, SystemExit) as error:
        files = {str(source.root / file) for file in source.files}
        frames = [one for one in traceback.extract_tb(error.__traceback__) if one.filename in files]
        where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        raise ClefkitError(
            f"{source.root / source.file} cannot be imported: "
            f"{type(error).__name__}: {brief_cause(error)}{where}."
        ) from error


class _Importer(MetaPathFinder, Loader):
    def __init__(self, package: str, source: Source, root: Path) -> None:
        self._package, self._source, self._root = package, source, root
        self._files = {f"{package}.{module_name(file)}": file for file in source.files}
        self._modules = source.modules

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name == self._package:
            return ModuleSpec(name, self, is_package=True)
        if (file := self._files.get(name)) is None:
            return None
        is_package = file.endswith("__init__.py")
        spec = ModuleSpec(name, self, origin=str(self._root / file), is_package=is_package)
        spec.has_location = True
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if file := self._files.get(module.__name__):
            text, path = self._source.files[file], self._root / file
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
            exec(compile(text, path, "exec", dont_inherit=True), vars(module))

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
        module = __import__(f"{self._package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self._package}.{top}"]
