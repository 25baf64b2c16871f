"""Records what Python really runs and reads: each module's code, and the files that code opens.

An audit hook does that from the moment that clefkit is imported. It sees every library that opens
files through Python, such as json, NumPy, pandas and torch, and none that opens them in C.
"""

import hashlib
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/")
_MODEL_CACHES = ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "XDG_CACHE_HOME")
_OWN_BUSINESS = ("clefkit.", "linecache.", "importlib.metadata.", "torch._inductor.")
"""What these modules open is not read for their caller."""
_THREAD_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")
_IMPORT_SYSTEM = ("importlib._bootstrap", "_frozen_importlib")


@dataclass(frozen=True)
class Read:
    """A file as it was when some code opened it."""

    path: Path
    name: str
    """As the code gave it, so perhaps relative to the working folder."""
    digest: str | None
    """None if it was missing."""

    @property
    def has_changed(self) -> bool:
        """Say whether anyone but a plugin has changed it since."""
        return self.path not in _outputs and content_hash(self.path) != self.digest


@dataclass(eq=False, kw_only=True)
class Reader:
    """Collects the files that some code reads, less those that it also writes."""

    reads: dict[Path, Read] = field(default_factory=dict)
    written: set[Path] = field(default_factory=set)

    def opened(self, path: Path, name: str, writes: bool) -> None:
        if writes:
            self.written.add(path)
            self.reads.pop(path, None)
            return
        is_new = path not in self.written and not (path in self.reads and self.reads[path].digest)
        if is_new and ((digest := content_hash(path)) or not path.exists()):
            self.reads[path] = Read(path, name, digest)


@dataclass(eq=False, kw_only=True)
class Import(Reader):
    """One execution of a module."""

    code: CodeType | None
    """None if it ended before clefkit was imported."""
    time: int = field(default_factory=time.time_ns)
    """When it began, or when the last of the modules that it imported began."""
    unseen_lines: float = 0
    """How many of its lines ran before clefkit was imported."""
    previous: "Import | None" = None
    is_patched: bool = False
    """Whether IPython's autoreload has brought it up to `code`, without running it again."""

    def changed_since(self, moment: int) -> bool:
        """Say whether the module has been reloaded since then, with other code or files."""
        earlier = self
        while earlier.previous and earlier.time > moment:
            earlier = earlier.previous
        return (earlier.code, earlier.reads) != (self.code, self.reads)


@dataclass(eq=False, kw_only=True)
class StepReader(Reader):
    """Collects what the functions of some modules read during a step."""

    modules: Collection[str]
    """Their top-level names."""
    is_known: Callable[[Path], bool]
    """Says whether the step's key covers a file already."""
    on_read: Callable[[Read], None]
    mixed: set[Path] = field(default_factory=set)
    """The files that it has read in two versions."""
    started: int = field(default_factory=time.time_ns)

    def opened(self, path: Path, name: str, writes: bool) -> None:
        if writes:
            _outputs.add(path)
        elif path not in self.reads and self._has_made(path):
            return
        before = self.reads.get(path)
        if not self.is_known(path):
            super().opened(path, name, writes)
        if (read := self.reads.get(path)) and read != before:
            self.on_read(read)
        elif read and read.has_changed:
            self.mixed.add(path)

    def _has_made(self, path: Path) -> bool:
        """Say whether the file was written during the step, as `torch.save` does unheard, in C."""
        return path.exists() and self.started < path.stat().st_ctime_ns <= time.time_ns()


_imports: dict[str, Import] = {}
_by_code: dict[int, Import] = {}
_steps: list[StepReader] = []
_outputs: set[Path] = set()


@cache
def start() -> None:
    """Install the hook, and record the modules that have run or begun to run without it."""
    for module in list(sys.modules.values()):
        # Not `getattr`, which makes a lazy module load.
        if type(module) is type(sys) and isinstance(file := vars(module).get("__file__"), str):
            _imports[file] = Import(code=None, unseen_lines=float("inf"))
    for frame in _frames(sys._getframe()):
        if frame.f_code.co_name == "<module>" and frame.f_code.co_filename in _imports:
            _imports[frame.f_code.co_filename] = running = follow(frame.f_code)
            running.unseen_lines = frame.f_lineno
    sys.addaudithook(_hear)


def import_of(file: str) -> Import | None:
    """Return the latest execution of the module with this `__file__`."""
    return _imports.get(file)


def follow(code: CodeType) -> Import:
    """Return a record that gets the reads of a module's code, which is about to run."""
    _by_code[id(code)] = record = Import(code=code)
    return record


@contextmanager
def watching(step: StepReader) -> Iterator[None]:
    _steps.append(step)
    try:
        yield
    finally:
        _steps.remove(step)


def absolute(name: str | Path) -> Path:
    return Path(os.path.abspath(name))  # noqa: PTH100  (It also removes `..`.)


def content_hash(path: Path) -> str | None:
    """Return a file's SHA-256, or None if there is no such file to read."""
    try:
        status = path.stat()
        version = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return _remembered_hash(path.absolute(), version) if path.is_file() else None
    except (OSError, ValueError):
        return None


@cache
def _remembered_hash(path: Path, version: object) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "exec", "os.rename"):
        return
    with suppress(Exception):  # An error here would break whichever call is being audited.
        caller = sys._getframe(1)
        if event == "exec":
            _note_code(arguments[0], caller)
        elif event == "os.rename":
            _note_file(arguments[1], caller, writes=True)
        else:
            _note_file(arguments[0], caller, writes=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))


def _note_code(code: CodeType, caller: FrameType) -> None:
    if str(caller.f_globals.get("__name__")).startswith("IPython.extensions.deduperreload"):
        file = caller.f_locals["ns"].__file__
        _imports[file].code = compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)
        _imports[file].is_patched = True
    is_import = caller.f_globals.get("__name__") in _IMPORT_SYSTEM
    if not is_import and caller.f_code.co_name != "exec_module":  # As in other loaders.
        return
    if code.co_name != "<module>" or code.co_filename.startswith("<") or id(code) in _by_code:
        return
    record = follow(code)
    record.previous, _imports[code.co_filename] = _imports.get(code.co_filename), record
    frames = list(_frames(caller))
    for frame in frames:
        if importer := _by_code.get(id(frame.f_code)):
            importer.time = record.time
    # A module that the user's own code imports by a computed name is in no source, so it counts as
    # a file. A library's lazy imports do not.
    for inner, outer in pairwise(frames):
        if not str(outer.f_globals.get("__name__")).startswith(("importlib", "_frozen_importlib")):
            if inner.f_code.co_name in ("import_module", "exec_module"):
                _note_file(code.co_filename, outer, writes=False, directly=True)
            break


def _note_file(file: Any, caller: FrameType, *, writes: bool, directly: bool = False) -> None:
    if not isinstance(file, int) and (found := _reader_behind(caller, directly)):
        (reader, frame), name = found, os.fsdecode(file)
        path = absolute(name)
        if not _is_incidental(path, absolute(frame.f_code.co_filename)):
            reader.opened(path, name, writes)


def _reader_behind(caller: FrameType, directly: bool) -> tuple[Reader, FrameType] | None:
    """Return the import or step that a file is opened for, and its frame.

    `directly` means by its own code. A pool's thread has no frame of the code that gave it work.
    """
    step, first = None, str(caller.f_globals.get("__name__")).partition(".")[0]
    modules = _steps[-1].modules if _steps else ()
    for frame in _frames(caller):
        module = str(frame.f_globals.get("__name__"))
        top = module.partition(".")[0]
        if f"{module}.".startswith(_OWN_BUSINESS) or module in _IMPORT_SYSTEM:
            break
        if directly and top != first and first not in modules:
            break
        if module != "__main__" and (running := _by_code.get(id(frame.f_code))):
            return running, frame
        if top in modules or (modules and module in _THREAD_POOLS and not step):
            step = _steps[-1], frame
    return step


def _is_incidental(path: Path, code: Path) -> bool:
    """Say whether a file is the system's, a cache's or hidden, as credentials usually are."""
    if "__pycache__" in path.parts or str(path).startswith(_SYSTEM_FOLDERS):
        return True
    if any(
        path.is_relative_to(cache) for cache in filter(None, map(os.environ.get, _MODEL_CACHES))
    ):
        return True
    # The working folder, the code and the environment may themselves be inside a hidden folder.
    own = {Path.cwd(), *Path.cwd().parents, *code.parents}
    homes = (folder for folder in path.parents if folder.name == "site-packages" or folder in own)
    return any(part[0] == "." for part in path.relative_to(next(homes, path.anchor)).parts)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
