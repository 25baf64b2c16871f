"""The step cache. Each step runs once, and its folder is either complete or absent."""

import re
import shutil
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clefkit.api import ImageFile, Reporter, TemporaryFolder
from clefkit.api.records import ImageChangedError, require_unchanged
from clefkit.api.stopwatch import Stopwatch
from clefkit.distributed.group import current_group
from clefkit.errors import ClefkitError
from clefkit.loader.source import Hashes
from clefkit.store.code import Reading
from clefkit.store.files import commit_folder, explaining_failed_writes
from clefkit.store.keys import digest, paths_in
from clefkit.store.metrics import FitListener
from clefkit.store.reuse import Dependencies, ReusePolicy, next_name
from clefkit.store.step_context import (
    KnownSplits,
    StepContext,
    StillUnavailable,
    Work,
    reads_log,
    remove_scratch,
)
from clefkit.store.step_files import Step, read_step, seal_step

if TYPE_CHECKING:
    from clefkit.store.cleaning import Journal


class OpenStep:
    """A step inside the block of `StepCache.open`. With no `context`, it is already cached."""

    context: StepContext | None = None
    folder: Path
    """Where the block writes the step's files."""
    result: Step
    """Set when the block ends."""


class StepCache:
    """Finds, locks and commits steps. It lends `reporter` and `splits` to their contexts."""

    is_trial = False
    stopwatch: Stopwatch | None = None

    def __init__(
        self,
        root: Path,
        reporter: Reporter,
        *,
        splits: KnownSplits | None = None,
        reuse: ReusePolicy | None = None,
        journal: "Journal | None" = None,
    ) -> None:
        self.root = root
        self.reporter = reporter
        self.splits = self.splits_of_build = KnownSplits() if splits is None else splits
        self.reuse = reuse or ReusePolicy()
        self.listener: FitListener | None = None
        """Gets the metrics of the fits. Only a build's main process has one."""
        self._journal = journal
        self._chosen: dict[Path, str] = {}
        """The step that each key has resolved to, so that one command never uses two."""
        self._file_digests: dict[Path, str] = {}

    def run(
        self, kind: str, key: Mapping[str, Any], work: Work, depends: Dependencies | None = None
    ) -> Step:
        """Return the step with this key. Call `work` only if it is not cached."""
        with self.open(kind, key, depends or Dependencies()) as step:
            if step.context:
                work(step.folder, step.context)
        return step.result

    @contextmanager
    def open(self, kind: str, key: Mapping[str, Any], depends: Dependencies) -> Iterator[OpenStep]:
        """Open the step with this key. If it has a `context`, the block must do its work."""
        if not re.fullmatch(r"[\w-]+", kind):
            raise ClefkitError(f"'{kind}' cannot name a kind of step: use letters, digits and '-'.")
        files = [path for path in paths_in(key) if not path.is_relative_to(self.root)]
        for path in files:
            self._file_digests.setdefault(path, digest(path))
        home, opened = self._home(kind, key, depends), OpenStep()
        with explaining_failed_writes(self.root):
            if self._journal:
                self._journal.protect([])  # From here on, `run clean` sees this command.
            # Only the main process looks: a network disk would cache that the folder was missing.
            name, retry = current_group().from_main(lambda: self._look_up(home, depends))
            if name is None or retry:
                name = yield from self._create(opened, home, depends, files)
            else:
                yield opened
        if (step := self.find(kind, name)) is None:
            raise ClefkitError(
                f"{self.root / kind / name} is missing. It was deleted during the build, or the "
                "processes do not share this folder."
            )
        opened.result, self._chosen[home] = step, name
        if self._journal:
            self._journal.record_use([step.name, *step.uses])
        for message in step.warnings:
            self.reporter.warn(message)

    def reusable(
        self, kind: str, key: Mapping[str, Any], depends: Dependencies | None = None
    ) -> Step | None:
        """Return the cached step with this key, even one that fell back to random weights."""
        return self.reuse.choose(self.root / kind / digest(key), depends or Dependencies())

    def find(self, kind: str, key: str) -> Step | None:
        home = self.root / kind / key
        return read_step(home) if home.is_dir() else None

    def at(self, root: Path) -> "StepCache":
        """Return the cache of another runs folder, for use in the same command."""
        return StepCache(root, self.reporter, splits=self.splits)

    def _home(self, kind: str, key: Mapping[str, Any], depends: Dependencies) -> Path:
        """Return the folder in which the step with this key is looked for, or made."""
        return self.root / kind / digest(key)

    def _look_up(self, home: Path, depends: Dependencies) -> tuple[str | None, set[str]]:
        """Return a cached step's name, and the models whose download should be tried again."""
        if (name := self._chosen.get(home)) and home.with_name(name).is_dir():
            return name, set()
        if (step := self.reuse.choose(home, depends)) is None:
            return None, set()
        stays = depends.fitted or step.fallbacks <= self.reuse.unavailable
        return step.key, set() if stays else step.fallbacks

    def _create(
        self, opened: OpenStep, home: Path, depends: Dependencies, files: Sequence[Path]
    ) -> Generator[OpenStep, None, str]:
        """Do the step in every process. The main one takes the lock, and commits its result."""
        group = current_group()
        with ExitStack() as stack:
            if group.is_main:
                stack.enter_context(self._lock(home))
            cached, retry = group.from_main(lambda: self._look_up(home, depends))
            if cached and not retry:  # Another build made it while this one waited for the lock.
                yield opened
                return cached
            first, home = home, home.with_name(group.from_main(lambda: next_name(home)))
            if self._journal:
                self._journal.protect([f"{home.parent.name}/{home.name}"])
            partial, scratch = home.with_suffix(".partial"), home.with_suffix(".scratch")
            if group.is_main:
                shutil.rmtree(partial, ignore_errors=True)
                stack.callback(shutil.rmtree, partial, ignore_errors=True)
            else:
                partial = stack.enter_context(TemporaryFolder())
                scratch = partial / "scratch"
            opened.folder = partial / "files"
            opened.folder.mkdir(parents=True)
            reader = None if self.is_trial else first
            reading = Reading(depends.code, reader, reads_log(scratch), depends.fitted is not None)
            if not (scratch.is_dir() and reading.resume()):
                remove_scratch(scratch)
            opened.context = context = StepContext(self, scratch, depends, retry, reading)
            known = [self.root, partial, *map(Path, depends.metric_models)]
            known += [depends.fitted.folder] if depends.fitted else []
            started = time.perf_counter()
            try:
                with reading.watch(known, chain(depends.images, *self.splits)):
                    yield opened
            except StillUnavailable as stop:
                if stop.args[0] is not context or cached is None:
                    raise  # It is meant for the step that encloses this one.
                opened.context = None
                return cached
            context.free_trained_models()
            if group.is_main:
                _require_same_images(depends.images, scratch)
                context.note_changes([*filter(self._has_changed, files), *sorted(reading.mixed)])
                outcome = context.outcome(time.perf_counter() - started)
                outcome["reads"] = _reads_of(reading, scratch)
                context.metrics.store(partial)
                seal_step(partial, outcome)
                commit_folder(partial, home)
                remove_scratch(scratch)
                context.metrics.close()
        group.barrier()
        return home.name

    def _has_changed(self, path: Path) -> bool:
        return path.exists() and digest(path) != self._file_digests[path]

    def _lock(self, home: Path) -> AbstractContextManager[object]:
        from filelock import FileLock, Timeout  # Slow to import, and scoring seldom needs it.

        home.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(home.with_suffix(".lock"))
        try:
            return lock.acquire(timeout=0)
        except Timeout:
            self.reporter.note(
                f"Waiting for another process that is doing the same {home.parent.name} step."
            )
            return lock.acquire()


def _reads_of(reading: Reading, scratch: Path) -> Hashes:
    try:
        return reading.finish()
    except ClefkitError:
        remove_scratch(scratch)  # Its checkpoints are not those of the code in its key.
        raise


def _require_same_images(images: Sequence[ImageFile], scratch: Path) -> None:
    """Raise if an image has changed. A plugin may have read it by its path, with no check."""
    try:
        for image in images:
            require_unchanged(image.path, image.digest)
    except ImageChangedError as error:
        if error.rewritten:  # Its checkpoints may have learned from the wrong pixels.
            remove_scratch(scratch)
        raise
