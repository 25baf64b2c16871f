"""Which of the steps that share a key may be used again.

A step that is done again is stored beside the first, as KEY-2, so that older runs keep theirs.
"""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from clefkit.api import ImageFile
from clefkit.store.code import Code
from clefkit.store.step_files import Step, read_record
from clefkit.store.versions import untouched_since, version_of


@dataclass(frozen=True, kw_only=True)
class Basis:
    """What a step rests on besides its key."""

    code: Code | None = None
    metric_models: Sequence[str] = ()
    """The folders and hub names of the models of the plugin's metrics."""
    images: Sequence[ImageFile] = ()
    """Those that the work may read. Their files must stay as they were checked."""
    refits: bool = False
    """Whether `--refit` does it again."""
    fitted: Step | None = None
    """For a step that applies a fitted model, that model's step."""


def names_under(home: Path) -> list[str]:
    """Return the names of the finished steps with this folder's key, oldest first."""
    try:
        names = os.listdir(home.parent)  # noqa: PTH208  (Far quicker, among thousands.)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted((one for one in names if one.startswith(home.name) and "." not in one), key=_turn)


def next_name(home: Path) -> str:
    names = names_under(home)
    return f"{home.name}-{_turn(names[-1]) + 1}" if names else home.name


def choose(home: Path, basis: Basis, refit: str | None, preferred: Collection[str]) -> Step | None:
    """Return the best step with this folder's key that is still right.

    `refit` is the ID of the refit under way. `preferred` steps, as `kind/key`, win a tie.
    """
    steps = [read_record(home.with_name(name)) for name in reversed(names_under(home))]
    for step in steps:
        if basis.fitted and step.name in basis.fitted.uses:
            return step  # A model must meet the backbone that it was fitted on.

    def same_code(step: Step) -> bool:
        return basis.code is None or basis.code.made(step)

    if refit and basis.refits:
        steps = [step for step in steps if step.refit == refit and same_code(step)]
    return max(
        (step for step in steps if step.reusable and _has_same_models(step, basis)),
        key=lambda step: (-len(step.fallbacks), same_code(step), step.name in preferred),
        default=None,
    )


def changed_models(step: Step) -> list[str]:
    """A model that is no longer on this machine has not changed."""
    known = {source: version for source, version in step.versions.items() if version}
    return [source for source in known if version_of(source) not in (None, known[source])]


def _has_same_models(step: Step, basis: Basis) -> bool:
    if step.from_first_release:
        return untouched_since(basis.metric_models, step.record)
    covered = basis.fitted or step.versions.keys() >= set(basis.metric_models)
    return bool(covered) and not changed_models(step)


def _turn(name: str) -> int:
    number = name.partition("-")[2]
    return int(number) if number.isdecimal() else 1
