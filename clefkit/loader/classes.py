"""Gives each plugin class its `Source`, from a live class, a file or a trusted run's copy."""

import hashlib
import inspect
import re
import shlex
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias
from weakref import WeakKeyDictionary

from platformdirs import user_state_path

from clefkit.api import Plugin
from clefkit.errors import ClefkitError, UsageError, did_you_mean
from clefkit.loader.extraction import extract_source
from clefkit.loader.importing import PACKAGE_PREFIX, import_source, imports_behind
from clefkit.loader.libraries import clefkit_and_stdlib
from clefkit.loader.running import pinned
from clefkit.loader.source import Hashes, Source, changed_files, module_name, read_source
from clefkit.loader.spec import split_file_name
from clefkit.loader.stale import live_imports, refuse_if_stale
from clefkit.loader.watching import Import, content_hash

_sources: WeakKeyDictionary[type[Plugin], Source] = WeakKeyDictionary()

Subject: TypeAlias = Source | Path | str
"""Python files as they are now, the path of a file with pickles, or a server's URL."""


def source_of(plugin: Plugin) -> Source | None:
    """Return None for an installed plugin."""
    return _sources.get(type(plugin))


def code_of(plugin: Plugin) -> Source | None:
    """Return the source of any plugin but a bundled one, whose `revision` stands for its code."""
    cls = type(plugin)
    if cls.__module__.partition(".")[0] in clefkit_and_stdlib() and cls not in _sources:
        return None
    return _sources.get(cls) or _read_live(cls)


def imports_of(cls: type[Plugin], source: Source) -> dict[str, Import]:
    """Return the record of each of a class's modules that has run so far."""
    return imports_behind(cls.__module__) or live_imports(source, cls)


def is_superseded(cls: type[Plugin]) -> bool:
    """Say whether the class's module has been reloaded since it made the class."""
    module = sys.modules.get(cls.__module__)
    return getattr(module, cls.__qualname__, cls) is not cls


def spec_name(plugin: Plugin) -> str:
    """Return what names a plugin in a recipe: its name, its file, or else the run's copy."""
    source = source_of(plugin)
    return source.original or source.stored if source else plugin.name


def register(cls: type[Plugin], source: Source | None = None) -> type[Plugin]:
    """Read a class's source as it is now. With no `name`, `MyTagger` is called `my-tagger`."""
    _sources[cls] = source or _read_live(cls)
    if "name" not in vars(cls) and "name" not in cls.model_fields:
        cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", cls.__name__.strip("_")).lower()
    return cls


def from_file(name: str, kind: str | None = None) -> type[Plugin]:
    """Import `FILE.py:CLASS`. The class can be left out if the file has only one of this kind."""
    return pinned((name, kind, Path.cwd()), lambda: _import_class(name, kind))


def _import_class(name: str, kind: str | None) -> type[Plugin]:
    file, class_name = split_file_name(name)
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"The {kind or 'plugin'} {name} cannot be read: {path} does not exist.")
    stored_in = next(filter(_is_written_by_clefkit, path.parents), None)
    source = _read(path, class_name, alone=stored_in is not None)
    if stored_in:
        _require_trust(source, stored_in)
    module = import_source(source, stored=stored_in is not None)
    if not stored_in and (more := _read(path, class_name, alone=False)).modules > source.modules:
        # The file has added a folder to `sys.path`, and imports from it.
        source, module = more, import_source(more)
    classes = {
        key: cls
        for key, cls in vars(module).items()
        if inspect.isclass(cls)
        and issubclass(cls, Plugin)
        and cls.__module__.startswith(PACKAGE_PREFIX)
    }
    fitting = [key for key, cls in classes.items() if kind in (None, getattr(cls, "kind", None))]
    if not class_name and len(fitting) == 1:
        class_name = fitting[0]
    if class_name not in classes:
        fault = f"has no plugin class {class_name}" if class_name else "needs :CLASS after it"
        raise UsageError(f"{file} {fault}. {did_you_mean(class_name, fitting)}")
    source = _with_data(replace(source, class_name=class_name), imports_behind(module.__name__))
    return register(classes[class_name], source)


def from_run(
    folder: Path, stored: str, reads: Hashes | None = None, installed: Iterable[type[Plugin]] = ()
) -> type[Plugin]:
    """Return the class that built a run: from this process if it is here, else from the copy.

    `reads` are the files that its steps read, and `installed` the classes that have its name.
    """
    known = [cls for cls, source in list(_sources.items()) if source.stored == stored]
    for cls in (*installed, *known):
        with suppress(ClefkitError):  # What it calls may have been defined again since.
            source = _read_live(cls)
            beside = {source.path_of(name): hashed for name, hashed in (reads or {}).items()}
            is_same = all(content_hash(path) == hashed for path, hashed in beside.items() if path)
            if is_same and source.stored == stored:
                return cls
    source = stored_source(folder, stored)
    _require_trust(source, folder)
    source = source.beside_originals(reads or {})
    module = import_source(source, stored=True)
    now = _with_data(source, imports_behind(module.__name__))
    refuse_changed_files(source.class_name, source.data, now.data)
    if source.class_name not in vars(module):
        raise ClefkitError(
            f"The copy of {source.class_name} in {folder} lacks that class, which a function must "
            "have made. Install the version that built the run, or build the run again."
        )
    return register(getattr(module, source.class_name), source)


def refuse_changed_files(label: str, then: Hashes, now: Hashes) -> None:
    """Refuse to let a model predict with other files than those that it was built with."""
    if changed := changed_files(then, now):
        raise ClefkitError(
            f"{changed[0]} has changed since {label} was built with it, and would change its "
            "predictions. Put the earlier version back, or build the run again. If it is the "
            "plugin's own cache, start its name with a dot: hidden files do not count."
        )


def stored_source(folder: Path, stored: str) -> Source:
    """Read a run's copy of a source, without running it."""
    file, class_name = split_file_name(stored)
    source = _read(folder / file, class_name, alone=True) if (folder / file).is_file() else None
    if source is None or source.stored != stored:
        raise ClefkitError(
            f"{folder / file} or a file beside it is not as it was when the run was built. "
            "Undo the change, or build the run again."
        )
    return source


def _read(path: Path, class_name: str, *, alone: bool) -> Source:
    try:
        return read_source(path, class_name, alone=alone)
    except OSError as error:
        raise ClefkitError(f"{error.filename} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise ClefkitError(
            f"A data file beside {path} is not as it was when the run was built. "
            "Undo the change, or build the run again."
        ) from error


def _with_data(source: Source, imports: Mapping[str, Import]) -> Source:
    # What a function imports has not run before the first fit, so the steps record its reads.
    eager = (imports[file] for file in source.eager_files if file in imports)
    return source.with_data(read for record in eager for read in record.reads.values())


def _read_live(cls: type[Plugin]) -> Source:
    if cls.__module__.startswith(PACKAGE_PREFIX) and cls in _sources:
        return _sources[cls]
    return pinned(cls, lambda: _read_current(cls))


def _read_current(cls: type[Plugin]) -> Source:
    module = sys.modules.get(cls.__module__)
    path = Path(getattr(module, "__file__", None) or "").absolute()
    is_importable = cls.__module__ != "__main__" and path.suffix == ".py" and path.is_file()
    if is_importable and cls.__qualname__ == cls.__name__:
        if is_superseded(cls):
            raise ClefkitError(
                f"{path} was reloaded after this {cls.__name__} was made. Import the class again, "
                "or restart Python."
            )
        is_own_name = module_name(path.as_posix()).endswith(f".{cls.__module__}")
        source = read_source(path, cls.__name__, module=cls.__module__ if is_own_name else "")
    else:
        source = extract_source(cls)
    refuse_if_stale(source, cls)
    return _with_data(source, live_imports(source, cls))


def _is_written_by_clefkit(folder: Path) -> bool:
    """Say whether this is a run or a cache of steps, either of which may be a stranger's."""
    is_run = (folder / "manifest.json").is_file() and (folder / "scores.json").is_file()
    return is_run or (folder.name == ".cache" and (folder / "fit").is_dir())


def _require_trust(source: Source, folder: Path) -> None:
    if not is_trusted(source):
        assert source.root
        raise ClefkitError(
            f"{source.class_name or source.file} is Python code that came with a run, and has not "
            f"been run here. Read the files in {source.root}. If you trust them, say so with: "
            f"clefkit run trust {shlex.quote(str(folder))}"
        )


def is_trusted(subject: Subject) -> bool:
    return _trust_record(subject).is_file()


def trust(subject: Subject) -> None:
    """Record that this user has named or trusted some code or a server."""
    record = _trust_record(subject)
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()
    except OSError as error:
        what = f"The code of {subject.class_name}" if isinstance(subject, Source) else subject
        raise ClefkitError(
            f"{what} cannot be marked as trusted in {record.parent} "
            f"({error.strerror}), so its runs will not predict in another process. "
            "On Linux, set XDG_STATE_HOME to a folder that you can write."
        ) from error


def _trust_record(subject: Subject) -> Path:
    """Return the file that marks a subject as trusted. It is outside the runs, which may lie."""
    if isinstance(subject, Source):
        name = subject.digest
    else:
        name = hashlib.sha256(ascii(str(subject)).encode()).hexdigest()
    return user_state_path("clefkit") / "trusted" / name
