"""Which of the steps that share a key may be used again.

A step that is done again is stored beside the first, as KEY-2, so that other runs keep theirs.
"""

import os
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clefkit.api import ImageFile, Reporter
from clefkit.distributed.group import current_group
from clefkit.loader.classes import refuse_changed_files
from clefkit.loader.origins import Origin
from clefkit.store.code import Code
from clefkit.store.files import write_bytes
from clefkit.store.keys import digest, local_path, version_of
from clefkit.store.step_files import Step, read_record


@dataclass(frozen=True, kw_only=True)
class Dependencies:
    """What a step depends on that its key cannot hold."""

    code: Code = field(default_factory=Code)
    """The user's code that the step runs. The files that it reads must not change."""
    caller: Code = field(default_factory=Code)
    """For clefkit's own shared work, the code that asked for it."""
    origins: Sequence[Origin] = ()
    """Those of the plugin's options, which decide whether a file that one names may run."""
    metric_models: Sequence[str] = ()
    """The folders and hub names of the models of the plugin's metrics."""
    images: Sequence[ImageFile] = ()
    """The images that the step may read. Their files must not change while it runs."""
    refits: bool = False
    """Whether `--refit` runs the step again."""
    fitted: Step | None = None
    """For a step that applies a fitted model, the step that fitted it."""
    rehearsal: Step | None = None
    """For a final fit on all labelled data, the first fit."""
    precision: str | None = None
    """The plugin's option, if it has it. What `auto` gives depends on the device."""
    loaded: dict[str, Any] = field(default_factory=dict)
    """What `Context.load_once` keeps. The parts of a split share it."""


@dataclass(kw_only=True)
class ReusePolicy:
    """How one command chooses among the steps that share a key."""

    refit: str | None = None
    """Under `--refit`, the ID that marks the new steps."""
    preferred: Collection[str] = ()
    """The steps of the run that is being rebuilt, as `kind/key`. They win a tie."""
    unavailable: set[str] = field(default_factory=set)
    """The models that this command has failed to download, and does not ask for again."""

    def choose(self, home: Path, depends: Dependencies) -> Step | None:
        """Return the best step with this folder's key that is still up to date."""
        steps = [read_record(home.with_name(name)) for name in reversed(names_under(home))]
        for step in steps:
            if depends.fitted and step.name in depends.fitted.uses:
                return step  # A model must predict with the backbone that it was fitted on.

        if self.refit and depends.refits:
            steps = [step for step in steps if step.refit == self.refit]
        return max(
            (step for step in steps if _is_up_to_date(step, depends)),
            key=lambda step: (-len(step.fallbacks), step.name in self.preferred),
            default=None,
        )


def names_under(home: Path) -> list[str]:
    """Return the names of the finished steps with this folder's key, oldest first."""
    try:
        names = os.listdir(home.parent)  # noqa: PTH208  (Far quicker, among thousands.)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(
        (name for name in names if name.startswith(home.name) and "." not in name),
        key=_suffix_number,
    )


def next_name(home: Path) -> str:
    names = names_under(home)
    return f"{home.name}-{_suffix_number(names[-1]) + 1}" if names else home.name


def changed_models(step: Step) -> list[str]:
    """Return the models that changed since the step ran. Missing ones count as unchanged."""
    known = {source: version for source, version in step.versions.items() if version}
    return [source for source in known if version_of(source) not in (None, known[source])]


def check_same_models(label: str, fitted: Step, step: Step, reporter: Reporter) -> None:
    """Refuse a local model that has changed since the fit. A hub's cannot be put back, so warns."""
    local = {source: version for source, version in step.versions.items() if local_path(source)}
    refuse_changed_files(label, fitted.versions, local)
    for source, version in step.versions.items():
        if version and fitted.versions.get(source) not in (None, version):
            reporter.warn(
                f"{source} has changed since {label} was fitted with it, and these "
                "predictions use it as it is now. Build the run again to fit with it too."
            )


def _is_up_to_date(step: Step, depends: Dependencies) -> bool:
    if not (step.reusable and depends.code.still_reads(step.reads)):
        return False
    covered = depends.fitted or step.versions.keys() >= set(depends.metric_models)
    return bool(covered) and not changed_models(step)


def _suffix_number(name: str) -> int:
    number = name.partition("-")[2]
    return int(number) if number.isdecimal() else 1


@contextmanager
def refitting(cache: Path, command: str) -> Iterator[str]:
    """Yield the refit's ID. Until the command succeeds, repeating it gives the same ID."""
    file, group = cache / "refits" / digest(command), current_group()
    yield group.from_main(lambda: _id_in(file))
    if group.is_main:
        file.unlink(missing_ok=True)


def _id_in(file: Path) -> str:
    if not file.is_file():
        write_bytes(file, uuid.uuid4().hex.encode())
    return file.read_text(encoding="ascii")
