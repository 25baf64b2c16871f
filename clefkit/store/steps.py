"""The step cache: each piece of work is done once, and is there whole or not at all."""

import re
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from clefkit.api import ImageFile, Reporter
from clefkit.api.stamps import ImageChangedError, require_unchanged
from clefkit.errors import ClefkitError
from clefkit.store.code import CodeReader, note_imports
from clefkit.store.files import commit_folder, explaining_full_disk
from clefkit.store.keys import digest, paths_in
from clefkit.store.reuse import Basis, choose, next_name
from clefkit.store.scratch import remove_scratch
from clefkit.store.step_context import StepContext, StillUnavailable
from clefkit.store.step_context import Work as Work
from clefkit.store.step_files import Step, read_step, seal_step
from clefkit.store.team import current_team

_KEY_ALONE = Basis()


class StepCache(Reporter):
    """Also the build's reporter, so that it can keep each warning for the manifest."""

    def __init__(self, root: Path, reporter: Reporter) -> None:
        self.root = root
        self._reporter = reporter
        self.touched: dict[str, None] = {}
        """Every step used so far, as `kind/key`, in order."""
        self.warnings: dict[str, None] = {}
        """Every warning so far, in order, each said once."""
        self.splits: list[Sequence[ImageFile]] = []
        """The data set's splits, once it is loaded."""
        self.journal: Callable[[Sequence[str]], None] | None = None
        """Is told the name of each step before its work begins."""
        self.refit: str | None = None
        """Under `--refit`, the ID that tells its steps from those which it does again."""
        self.preferred: Collection[str] = ()
        """The steps of the run that is built again, which keeps them where a key has several."""
        self.unavailable: set[str] = set()
        """The models that this build has failed to get from the hub."""
        self.code = CodeReader(self)
        self._settled: dict[Path, str] = {}
        self._contents: dict[Path, str] = {}

    def run(
        self,
        kind: str,
        key: Mapping[str, Any],
        work: Work,
        rehearsal: Step | None = None,
        basis: Basis = _KEY_ALONE,
    ) -> Step:
        """Return the step with this key, doing the work only if nobody has."""
        if not re.fullmatch(r"[\w-]+", kind):
            raise ClefkitError(f"'{kind}' cannot name a kind of step: use letters, digits and '-'.")
        files = [path for path in paths_in(key) if not path.is_relative_to(self.root)]
        for path in files:
            self._contents.setdefault(path, digest(path))
        home = self.root / kind / digest(key)
        with explaining_full_disk(self.root):
            if self.journal:
                self.journal([])  # From here on, nothing is cleaned away.
            # Only the leader looks: a network disk would remember that the folder was missing.
            name, lacking = current_team().from_leader(lambda: self._look(home, basis))
            if name is None or lacking:
                name = self._make(home, work, rehearsal, basis, files)
        if (step := self.find(kind, name)) is None:
            raise ClefkitError(
                f"{self.root / kind / name} is missing. It was deleted during the build, or the "
                "processes do not share this folder."
            )
        self._settled[home] = name
        self._enter([step.name, *step.uses])
        for message in step.warnings:
            self.warn(message)
        if basis.code and not basis.code.made(step):
            self.warn(basis.code.warning)
        return step

    def reusable(self, kind: str, key: Mapping[str, Any], basis: Basis = _KEY_ALONE) -> Step | None:
        """Return the step that `run` would find, were the hub as it was."""
        return choose(self.root / kind / digest(key), basis, self.refit, self.preferred)

    def find(self, kind: str, key: str) -> Step | None:
        home = self.root / kind / key
        return read_step(home) if home.is_dir() else None

    def note(self, message: str) -> None:
        self._reporter.note(message)

    def progress(
        self, description: str, total: int
    ) -> AbstractContextManager[Callable[[int], None]]:
        return self._reporter.progress(description, total)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings[message] = None
            self._reporter.warn(message)

    def _enter(self, steps: Sequence[str]) -> None:
        new = [step for step in steps if step not in self.touched]
        self.touched.update(dict.fromkeys(new))
        if new and self.journal:
            self.journal(new)

    def _look(self, home: Path, basis: Basis) -> tuple[str | None, set[str]]:
        """Return the name of a step to reuse, and the models for which to try the hub first."""
        if (name := self._settled.get(home)) and home.with_name(name).is_dir():
            return name, set()
        if (step := choose(home, basis, self.refit, self.preferred)) is None:
            return None, set()
        stays = basis.fitted or step.fallbacks <= self.unavailable
        return step.key, set() if stays else step.fallbacks

    def _make(
        self, home: Path, work: Work, rehearsal: Step | None, basis: Basis, files: Sequence[Path]
    ) -> str:
        """Every process of a team does the work. The leader locks, and commits its own result."""
        team = current_team()
        with ExitStack() as stack:
            if team.leads:
                stack.enter_context(self._lock(home))
            earlier, lacking = team.from_leader(lambda: self._look(home, basis))
            if earlier and not lacking:
                return earlier
            home = home.with_name(team.from_leader(lambda: next_name(home)))
            if self.journal:
                self.journal([f"{home.parent.name}/{home.name}"])
            partial, scratch = home.with_suffix(".partial"), home.with_suffix(".scratch")
            if team.leads:
                shutil.rmtree(partial, ignore_errors=True)
                stack.callback(shutil.rmtree, partial, ignore_errors=True)
            else:
                partial = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                scratch = partial / "scratch"
            (partial / "files").mkdir(parents=True)
            facts = rehearsal.facts if rehearsal else {}
            context = StepContext(self, scratch, facts, basis, lacking)
            started = time.perf_counter()
            try:
                work(partial / "files", context)
            except StillUnavailable as stop:
                if stop.args[0] is not context or earlier is None:
                    raise  # It ends the step around this one.
                return earlier
            finally:
                note_imports()
            if team.leads:
                _require_same_images(basis.images, scratch)
                context.note_changes(path for path in files if self._has_changed(path))
                seal_step(partial, context.outcome(time.perf_counter() - started), context.basis())
                commit_folder(partial, home)
                remove_scratch(scratch)
        team.meet()
        return home.name

    def _has_changed(self, path: Path) -> bool:
        return path.exists() and digest(path) != self._contents[path]

    def _lock(self, home: Path) -> AbstractContextManager[object]:
        from filelock import FileLock, Timeout  # Slow to import, and scoring seldom needs it.

        home.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(home.with_suffix(".lock"))
        try:
            return lock.acquire(timeout=0)
        except Timeout:
            self.note(
                f"Waiting for another process that is doing the same {home.parent.name} step."
            )
            return lock.acquire()


def _require_same_images(images: Sequence[ImageFile], scratch: Path) -> None:
    """`ImageFile.open` checks too, but a plugin may read the file by its path."""
    try:
        for image in images:
            require_unchanged(image.path, image.digest)
    except ImageChangedError as error:
        if error.rewritten:  # Its checkpoints may have learned from the wrong pixels.
            remove_scratch(scratch)
        raise
