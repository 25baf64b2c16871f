"""Resolves a member that starts with `@`: a finished run, or files of labels or of scores."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from clefkit.api import DecisionRule, FinishedRun, Task
from clefkit.api.decisions import overridden
from clefkit.api.systems import System
from clefkit.data.scores_file import decision_rule_in
from clefkit.data.tables.wide import open_scores
from clefkit.errors import UsageError
from clefkit.loader import registry
from clefkit.loader.spec import parse_spec
from clefkit.pipeline.recipe.options import Settings
from clefkit.pipeline.stages.external_members import FileMember, RunMember, ScoresMember
from clefkit.tasks import TASKS

OpenRun = Callable[[str], FinishedRun]

_ENDINGS = ("csv", "tsv", "txt", "jsonl", "ndjson", "zip", "npz")
_ENDING = rf"\.(?:{'|'.join(_ENDINGS)})"
_FILES = re.compile(rf"@(.*{_ENDING})|@(.*?{_ENDING}):(.*)", re.IGNORECASE | re.DOTALL)
_BETWEEN_FILES = re.compile("|".join(rf"(?<=\.{ending})," for ending in _ENDINGS), re.IGNORECASE)


def external_member(
    entry: str,
    task: Task,
    encoding: str | None,
    open_run: OpenRun,
    layers: Sequence[Settings],
    overrides: Settings,
) -> System:
    """Return the member that an entry with `@` names.

    Scores take a decision rule from their file, `layers`, the entry, and last `overrides`.
    """
    if not (match := _FILES.fullmatch(entry)):
        return _run_member(entry, task, open_run)
    names = match[1] or match[2]
    files = _files(names)
    own = parse_spec(f"@:{match[3] or ''}").options
    has_scores = {_holds_scores(file, task, encoding) for file in files}
    if len(has_scores) > 1:
        raise UsageError(f"Some files of @{names} hold scores, and others labels. Give one kind.")
    if not has_scores.pop():
        if own:
            raise UsageError(
                f"@{names} holds labels, so it takes no options. A decision rule needs scores: an "
                ".npz file, or a table with a column for each CUI."
            )
        return FileMember(files=files, encoding=encoding)
    if task not in ScoresMember.tasks:
        raise UsageError(f"@{names} holds scores of concepts, so it cannot be a member for {task}.")
    inherited = {k: v for layer in layers for k, v in layer.options_for(DecisionRule).items()}
    options = overridden(DecisionRule, inherited | own, overrides.options_for(DecisionRule))
    if options.keys().isdisjoint(("decide", "threshold", "top_k")):
        options = overridden(DecisionRule, _rule_of(files, names), options)
    try:
        return registry.configure(ScoresMember, options | {"files": files, "encoding": encoding})
    except UsageError as error:
        plugin = f"The {ScoresMember.kind} '{ScoresMember.name}'"
        raise UsageError(str(error).replace(plugin, f"The member @{names}")) from None


def _rule_of(files: Sequence[Path], names: str) -> dict[str, Any]:
    """Return the decision rule of the run that wrote the files, so that they repeat its result."""
    rules = [rule for file in files if (rule := decision_rule_in(file))]
    if any(rule != rules[0] for rule in rules):
        raise UsageError(
            f"The files of @{names} come from runs with different decision rules. Choose one, as "
            f"in @{names}:decide=threshold."
        )
    return rules[0] if rules else {}


def _run_member(entry: str, task: Task, open_run: OpenRun) -> RunMember:
    try:
        run = open_run(entry)
    except UsageError:
        if not Path(entry[1:]).expanduser().is_file():
            raise
        raise UsageError(
            f"{entry} cannot be a member. Give a .csv file, or an .npz file with the arrays ids, "
            "concepts and scores."
        ) from None
    if run.task != task:
        raise UsageError(f"{entry} predicts {run.task}, so it cannot be a member for {task}.")
    return RunMember(run=run)


def _files(names: str) -> tuple[Path, ...]:
    def path(name: str) -> Path:
        return Path(name.removeprefix("@")).expanduser().absolute()

    # A folder's or a file's own name may have a comma.
    pieces = [names] if path(names).is_file() else _BETWEEN_FILES.split(names)
    files = [
        path(name)
        for piece in pieces
        for name in ([piece] if path(piece).is_file() else piece.split(","))
    ]
    if missing := [file for file in files if not file.is_file()]:
        raise UsageError(f"The member @{names} cannot be read: {missing[0]} does not exist.")
    return tuple(files)


def _holds_scores(file: Path, task: Task, encoding: str | None) -> bool:
    if file.suffix.lower() == ".npz":
        return True
    return not TASKS[task].label_is_text and open_scores(file, encoding) is not None
