"""Reads a member's table of labels. A table of captions may offer several for an image."""

from pathlib import Path

from clefkit.api import Label, Reporter, Task
from clefkit.data.tables.columns import AMBIGUOUS_COLUMNS, EXTRA_COLUMNS, RIVAL_COLUMNS
from clefkit.data.tables.findings import bullets
from clefkit.data.tables.labels import parse_caption
from clefkit.data.tables.reader import CONFLICTING_ROWS, gold_doubts, read_table
from clefkit.data.tables.wide import candidate_columns, open_wide
from clefkit.errors import ClefkitError
from clefkit.tasks import TASKS


def read_candidates(
    path: Path, task: Task, encoding: str | None, reporter: Reporter
) -> dict[str, list[Label]]:
    """Return each image's labels, best first: its rows from the top, and its numbered columns."""
    if not TASKS[task].label_is_text:
        return {key: row[:1] for key, row in _one_column(path, task, encoding, reporter).items()}
    found: dict[str, list[Label]] = {}
    if table := open_wide(path, encoding, candidate_columns):
        for line, key, cells in table.rows(reporter):
            found.setdefault(key, []).extend(parse_caption(c, line, table.findings) for c in cells)
    else:
        found = _one_column(path, task, encoding, reporter)
    return {key: [one for one in row if str(one).strip()] or row[:1] for key, row in found.items()}


def _one_column(
    path: Path, task: Task, encoding: str | None, reporter: Reporter
) -> dict[str, list[Label]]:
    table, is_text = read_table(path, task, encoding=encoding), TASKS[task].label_is_text
    if faults := [
        one for one in table.findings.fatal if one.cause != CONFLICTING_ROWS or not is_text
    ]:
        advice = ""
        if is_text and any(one.cause in (AMBIGUOUS_COLUMNS, RIVAL_COLUMNS) for one in faults):
            advice = "\nIf they are all candidates, name them caption_1, caption_2 and so on."
        raise ClefkitError(f"{path} cannot be a member:{bullets(faults)}{advice}")
    for doubt in gold_doubts(table):
        reporter.warn(doubt)
    for finding in table.findings:
        if finding.cause == EXTRA_COLUMNS and finding.places[0].detail:
            reporter.warn(
                f"{path}: a member gives only its labels, so these columns are not used: "
                f"{finding.places[0].detail}."
            )
    return {key: [label, *table.repeats.get(key, ())] for key, label in table.labels.items()}
