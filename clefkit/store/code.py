"""What a step owes to plugins that are not bundled: their source, and the files that they read.

The source is in the step's key. The files are known only once the step has run, so its record has
their hashes, which are checked on reuse.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from clefkit.api import ImageFile, Plugin
from clefkit.errors import ClefkitError
from clefkit.loader.classes import code_of, imports_of
from clefkit.loader.importing import PACKAGE_PREFIX
from clefkit.loader.libraries import clefkit_and_stdlib, is_in_library
from clefkit.loader.source import Hashes, Source
from clefkit.loader.stale import refuse_other_code
from clefkit.loader.watching import Read, StepReader, absolute, content_hash, watching
from clefkit.store.keys import paths_in


class _Earlier(NamedTuple):
    read: Read
    step: Path | None
    key: Mapping[str, Any]


_read_by: dict[object, dict[Path, _Earlier]] = {}
"""What each plugin has read in this process. It may have kept that, as `functools.cache` does."""


@dataclass(frozen=True)
class Code:
    """The sources of a plugin and of its metrics. It is empty if all are bundled."""

    sources: Sequence[tuple[type[Plugin], Source]] = ()
    stated_paths: Sequence[Path] = ()
    """The files and folders that their options name, which keys cover by their content."""

    @classmethod
    def of(cls, plugins: Sequence[Plugin]) -> Self:
        sources = [(type(plugin), source) for plugin in plugins if (source := code_of(plugin))]
        return cls(
            sources, [absolute(path) for plugin in plugins for path in paths_in(dict(plugin))]
        )

    def __bool__(self) -> bool:
        return bool(self.sources)

    @property
    def key(self) -> dict[str, list[str]]:
        """Its part of a key."""
        return {"sources": [source.digest for _, source in self.sources]} if self else {}

    def still_reads(self, reads: Hashes) -> bool:
        """Say whether the files that a step has read are unchanged."""
        return all(content_hash(self._path_of(name)) == hashed for name, hashed in reads.items())

    def missing(self, reads: Hashes) -> Hashes:
        """Return those of these files that have gone, as far as the code spells out their names.

        Others may have been read for one image each, and would not be needed for other images.
        """
        text = b"".join(text for _, source in self.sources for text in source.files.values())
        gone = (name for name in reads if not self._path_of(name).exists())
        return {name: None for name in gone if os.fsencode(Path(name).name) in text}

    def name_of(self, read: Read) -> str:
        names = [source.name_of(read) for _, source in self.sources]
        return next((name for name in names if name[0] == "<"), Path(read.name).as_posix())

    def _path_of(self, name: str) -> Path:
        paths = (source.path_of(name) for _, source in self.sources)
        return next(filter(None, paths), Path(name))


@dataclass
class Reading:
    """Gathers the files that one running step reads."""

    code: Code
    step: Path | None
    """The folder of the step's key. None in the trial, which reads on behalf of a later step."""
    log: Path
    """Lists them as they are read, for whichever build resumes from this one's checkpoints."""
    predicts: bool = True
    reads: dict[Path, Read] = field(default_factory=dict)
    inherited: dict[str, str | None] = field(default_factory=dict)
    """What its shared steps have read, and the attempt that it resumes."""
    _reader: StepReader | None = None

    @property
    def mixed(self) -> set[Path]:
        return self._reader.mixed if self._reader else set()

    def resume(self) -> bool:
        """Take over what an interrupted attempt has read. Return False if any of it has changed."""
        try:
            reads = dict(map(json.loads, self.log.read_bytes().splitlines()))
        except FileNotFoundError:
            return True
        except ValueError:  # The attempt was killed while it wrote a line.
            return False
        if can_resume := self.code.still_reads(reads):
            self.inherited |= reads
        return can_resume

    @contextmanager
    def watch(self, known: Iterable[Path], images: Iterable[ImageFile]) -> Iterator[None]:
        """Record what the plugin reads, apart from these files, folders and images."""
        if not self.code:
            yield
            return
        places = {*map(absolute, known), *self.code.stated_paths}
        places |= {path for _, source in self.code.sources for path in source.paths.values()}
        image_paths = cache(lambda: {absolute(image.path) for image in images})

        def is_known(path: Path) -> bool:
            is_inside = not places.isdisjoint([path, *path.parents])
            return is_inside or is_in_library(path) or path in image_paths()

        modules = {name for _, source in self.code.sources for name in source.modules}
        modules |= {cls.__module__.partition(".")[0] for cls, _ in self.code.sources}
        self._reader = StepReader(modules=modules, is_known=is_known, on_read=self._write_down)
        # Prediction may not need these, and a run must not stop predicting because one changed.
        for _, source in () if self.predicts else self.code.sources:
            for name in filter(os.path.isfile, source.files_read_in_c()):
                self._reader.opened(absolute(name), name, writes=False)
        try:
            with watching(self._reader):
                yield
        finally:
            self._collect(self._reader)

    def add_code(self, plugin: Plugin) -> None:
        """Count the modules of a metric that the step has asked for as files that it reads."""
        if source := code_of(plugin):
            self.reads |= {read.path: read for read in source.module_reads()}

    def finish(self) -> dict[str, str | None]:
        """Return the step's files. Refuse its result if other code than its key's has run."""
        for cls, source in self.code.sources:
            if not cls.__module__.startswith(PACKAGE_PREFIX):
                refuse_other_code(source, cls)  # A method may have imported an edited module.
        if self._reader:
            self._add_earlier(self._reader)
        in_key = {name for _, source in self.code.sources for name in source.data}
        named = self.inherited | {
            self.code.name_of(read): read.digest for read in self.reads.values()
        }
        return {name: hashed for name, hashed in sorted(named.items()) if name not in in_key}

    def _collect(self, reader: StepReader) -> None:
        """Gather what the step and the plugin's modules have read, even if the step has failed."""
        for cls, source in self.code.sources:
            for record in imports_of(cls, source).values():
                for path, read in record.reads.items():
                    if not reader.is_known(path):
                        self.reads[path] = read
                        if source.name_of(read) not in source.data:
                            self._write_down(read)
        # A file that has gone was a temporary one, such as another program's output.
        own = reader.reads.items()
        self.reads |= {path: read for path, read in own if not read.digest or path.exists()}
        for path, read in self.reads.items():
            self._earlier[path] = _Earlier(read, self.step, self.code.key)

    @property
    def _earlier(self) -> dict[Path, _Earlier]:
        """Fitting and predicting are kept apart, so that a file for one does not redo the other."""
        classes = ((cls.__name__, source.root) for cls, source in self.code.sources)
        return _read_by.setdefault((self.predicts, *classes), {})

    def _add_earlier(self, reader: StepReader) -> None:
        """Add what the plugin's earlier steps have read, which this one may use from memory."""
        for path, earlier in list(self._earlier.items()):
            is_counted = path in self.reads or self.code.name_of(earlier.read) in self.inherited
            if is_counted or reader.is_known(path):
                continue
            changed = content_hash(path) != earlier.read.digest
            if changed and not (earlier.read.digest and path.exists() and earlier.read.has_changed):
                del self._earlier[path]
            elif changed and ((self.step and earlier.step == self.step) or path.suffix == ".py"):
                raise ClefkitError(
                    f"{path} has changed, but the plugin has not read it again, so it still uses "
                    "the earlier content. Restart Python."
                )
            elif not changed or earlier.key == self.code.key:
                self.reads[path] = earlier.read
                self._earlier[path] = _Earlier(earlier.read, earlier.step or self.step, earlier.key)

    def _write_down(self, read: Read) -> None:
        with self.log.open("a", encoding="ascii") as log:
            log.write(json.dumps([self.code.name_of(read), read.digest]) + "\n")


def is_bundled(function: object) -> bool:
    """Say whether a function is clefkit's own, and so is any that a `partial` hands to it."""
    if isinstance(function, partial):
        return all(map(is_bundled, (function.func, *function.args, *function.keywords.values())))
    module = getattr(function, "__module__", None) if callable(function) else None
    return (module or "builtins").partition(".")[0] in clefkit_and_stdlib()
