"""The format check: does a table meet an edition's submission format and have the expected IDs?

Each edition states its rules as a `SubmissionFormat`, in `clefkit_plugins/editions/years.py`.
Faults that need no edition, such as a malformed CUI, are found by `clefkit.data.tables.reader`.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from clefkit.api import SubmissionFormat
from clefkit.api.replies import leftover
from clefkit.data.ids import implausible_ids, in_official_order, year_in
from clefkit.data.tables.findings import Cause, Finding, Findings, Severity, doubt, fatal
from clefkit.data.tables.reader import LINE_BREAK, LOWER_CASE, NO_DELIMITER, SPACES, Table
from clefkit.data.tables.shape import DELIMITERS, HEADERS
from clefkit.data.tables.text import BYTE_ORDER_MARK, INNER_QUOTES

MISSING_IDS = fatal("missing IDs: every image needs a row")
UNKNOWN_IDS = fatal("unknown IDs, which the split does not have")
FOREIGN_IDS = fatal("these are not IDs of the challenge: a stray header, title or line break?")
ODD_IDS = doubt("these do not look like IDs, or not like the others; pass --ids to be sure")
RAW_REPLY = doubt("tokenizer symbols, thinking, JSON or a chat model's remarks in a caption")
WRONG_ORDER = Cause("the row order is not the official one")
UNUSUAL_ORDER = Cause("the row order is not by number, as the official one is", Severity.DOUBT)


def check_table(table: Table, form: SubmissionFormat, ids: Sequence[str] | None) -> list[Finding]:
    """Return the reader's findings and those of the format check, the most severe first."""
    findings = Findings()
    if table.labels:
        _check_columns(table, form, findings)
        _check_zip(table, form, findings)
        _check_concept_counts(table, form, findings)
        _check_replies(table, findings)
        if ids is not None:
            _check_ids(table, ids, findings)
        else:
            _check_id_pattern(table, findings)
        if form.ordered:
            _check_order(table, ids, findings)
    tolerated = _tolerated(table, form)
    from_reader = [
        replace(finding, cause=replace(finding.cause, severity=Severity.DOUBT))
        if finding.cause in tolerated
        else finding
        for finding in table.findings
    ]
    severities = list(Severity)
    return sorted(
        [*from_reader, *findings],
        key=lambda finding: (severities.index(finding.cause.severity), not finding.fatal),
    )


def official_order(table: Table, ids: Sequence[str] | None) -> Sequence[str]:
    """Return `ids` if given. Else sort the table's IDs, but only if they are the challenge's."""
    if ids is not None:
        return ids
    return in_official_order(table.labels) if year_in(table.labels) else list(table.labels)


def _tolerated(table: Table, form: SubmissionFormat) -> set[Cause]:
    """Return the faults that this edition's scorer accepts."""
    if form.strict:
        return set()
    tolerated = {LOWER_CASE, SPACES, LINE_BREAK if form.quoting else INNER_QUOTES}
    if table.task == "concepts":
        # The scorer skips any line whose first cell contains "ID", even after a byte order mark.
        tolerated |= {NO_DELIMITER, BYTE_ORDER_MARK} if table.shape.header else {NO_DELIMITER}
    return tolerated


def _check_columns(table: Table, form: SubmissionFormat, findings: Findings) -> None:
    shape, wanted, delimiter = table.shape, HEADERS[table.task], form.delimiters[0]
    if shape.delimiter not in form.delimiters:
        used, expected = DELIMITERS[shape.delimiter], DELIMITERS.get(delimiter, delimiter)
        findings.add(Cause(f"columns are separated by {used}, not {expected}"))
    if shape.quoted_ids and not form.quoting:
        findings.add(Cause("fields are quoted, and this edition has no quoting"))
    header = delimiter.join(wanted)
    if shape.header is None:
        if form.header == "required":
            findings.add(Cause(f"missing header: the first line must be {header}"), 1)
    elif form.header == "forbidden":
        findings.add(Cause("a header, which this edition does not take"), shape.header_line)
    elif not set(wanted if form.header == "required" else wanted[:1]) <= set(shape.header):
        spelled = shape.delimiter.join(shape.header)
        findings.add(Cause(f"header spelling: it must be {header}"), shape.header_line, spelled)


def _check_zip(table: Table, form: SubmissionFormat, findings: Findings) -> None:
    if table.zip_member and not form.zip_member:
        findings.add(Cause("this edition takes a bare table, not a zip"))
    elif table.zip_member and table.zip_member != form.zip_member:
        cause = Cause(f"the zip must hold {form.zip_member}, outside any folder")
        findings.add(cause, detail=table.zip_member)


def _check_concept_counts(table: Table, form: SubmissionFormat, findings: Findings) -> None:
    message = f"more than {form.max_concepts} concepts for one image"
    too_many = Cause(message, repairable=False, upload_only=True)
    for image_id, label in table.labels.items():
        if not isinstance(label, str) and len(label) > form.max_concepts:
            findings.add(too_many, table.lines[image_id], f"{image_id} has {len(label)}")


def _check_replies(table: Table, findings: Findings) -> None:
    for image_id, label in table.labels.items():
        if isinstance(label, str) and (sign := leftover(label)):
            findings.add(RAW_REPLY, table.lines[image_id], f"{image_id} has {sign}")


def _check_ids(table: Table, ids: Sequence[str], findings: Findings) -> None:
    known = set(ids)
    for image_id, line in table.lines.items():
        if image_id not in known:
            findings.add(UNKNOWN_IDS, line, image_id)
    for image_id in ids:
        if image_id not in table.labels:
            findings.add(MISSING_IDS, detail=image_id)


def _check_id_pattern(table: Table, findings: Findings) -> None:
    of_the_challenge = year_in(table.labels) is not None
    for image_id in implausible_ids(list(table.labels)):
        foreign = of_the_challenge and not year_in([image_id])
        findings.add(FOREIGN_IDS if foreign else ODD_IDS, table.lines[image_id], image_id)


def _check_order(table: Table, ids: Sequence[str] | None, findings: Findings) -> None:
    position = {image_id: at for at, image_id in enumerate(official_order(table, ids))}
    for before, after in pairwise(image_id for image_id in table.labels if image_id in position):
        if position[after] < position[before]:
            cause = UNUSUAL_ORDER if ids is None else WRONG_ORDER
            findings.add(cause, table.lines[after], f"{after} belongs before {before}")
