"""The checks of editions."""

from collections.abc import Mapping
from pathlib import Path

from clefkit import registry
from clefkit.api import Edition, Label, Layout, Task
from clefkit.data.tables.reader import read_table
from clefkit.data.tables.writer import as_written, write_table
from clefkit.scoring.format_check import check_table
from clefkit.scoring.suite import MetricSuite
from clefkit.tasks import TASKS
from clefkit.testing.assertions import checking, require

_AWKWARD_LABELS: Mapping[Task, Mapping[str, Label]] = {
    "concepts": {"image_1": ("C0040405", "C0000726"), "image_2": (), "image_10": ("C0041618",)},
    "captions": {"image_1": 'CT, "axial"; 5 µm | left', "image_2": "Two\nlines\tand a tab."},
}


def check_edition(edition: Edition, work: Path) -> None:
    _check_layout(edition.layout, work)
    for task in TASKS:
        _check_scoring(edition, task)
        _check_submission(edition, task, work)


def _check_layout(layout: Layout, work: Path) -> None:
    rule = "has a usable layout"
    require(bool(layout.images), rule, "it has no pattern for images")
    require(bool(layout.concepts or layout.captions), rule, "it has no pattern for labels")
    for name, patterns in vars(layout).items():
        require(not isinstance(patterns, str), rule, f"`{name}` must be a tuple: add a comma")
        if name in ("split_names", "concept_names"):
            continue
        for pattern in patterns:
            # One pattern for all splits would train on the validation labels.
            require("{split}" in pattern, rule, f"'{pattern}' does not hold {{split}}")
            with checking(rule, f"with the pattern '{pattern}'"):
                list(work.glob(pattern.format(split="train")))


def _check_scoring(edition: Edition, task: Task) -> None:
    rule, scoring = "names what is installed", edition.scoring(task)
    require(bool(scoring.metrics), rule, f"it has no metric for {task}")
    with checking(rule, f"for {task}"):
        known = {metric.name for metric in MetricSuite.choose(edition, task).metrics}
        if scoring.baseline:
            registry.create(TASKS[task].member_kind, scoring.baseline)
    for name, parts in scoring.aggregates.items():
        unknown = ", ".join(sorted(set(parts) - known))
        require(not unknown, rule, f"'{name}' needs {unknown}, which must come before it")
        known.add(name)


def _check_submission(edition: Edition, task: Task, work: Path) -> None:
    rule, form, labels = "accepts what it writes", edition.submission, _AWKWARD_LABELS[task]
    path = work / f"{task}.{'zip' if form.zip_member else 'csv'}"
    with checking(rule, f"for {task}"):
        write_table(path, task, labels, form)
        table = read_table(path, task)
    findings = "; ".join(map(str, check_table(table, form, list(labels))))
    require(not findings, rule, f"`validate` says of its {task}: {findings}")
    written = {image_id: as_written(label, form) for image_id, label in labels.items()}
    require(table.labels == written, rule, f"{written} was read back as {table.labels}")
