"""Turns JSON Lines into the lines of a CSV table, one for one, so that line numbers stay true."""

import csv
import io
import json
from collections.abc import Iterator, Sequence

from clefkit.data.tables.findings import Cause, Findings, fatal
from clefkit.data.tables.headings import has_cui

JSON_LINES_ENDINGS = (".jsonl", ".ndjson")
MAX_KEYS = 1_000

JSON_LINES = Cause("JSON Lines, not CSV")
NOT_AN_OBJECT = fatal("a line is not one JSON object")
TOO_MANY_KEYS = fatal(f"more than the limit of {MAX_KEYS:,} different keys")


def as_csv(lines: Sequence[str], findings: Findings) -> tuple[list[str], list[str]]:
    """Return the keys as a header, and the lines as CSV. Nested keys are joined by dots."""
    findings.add(JSON_LINES)
    columns: dict[str, None] = {}
    records = []
    for number, line in enumerate(lines, start=1):
        records.append(record := _parse(line, number, findings))
        columns |= dict.fromkeys(record)
        if len(columns) > MAX_KEYS:
            findings.add(TOO_MANY_KEYS, number)
            return [], []
    rows = ([record.get(key, "") for key in columns] if record else [] for record in records)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return list(columns), text.getvalue().split("\n")[:-1]


def _parse(line: str, number: int, findings: Findings) -> dict[str, str]:
    try:
        value = json.loads(line.strip() or "{}", parse_int=str, parse_float=str)
        if isinstance(value, dict):
            return dict(_flatten(value, ""))
    except (ValueError, RecursionError):
        pass
    findings.add(NOT_AN_OBJECT, number)
    return {}


def _flatten(value: object, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flatten(inner, f"{key}.{name}" if key else name)
    elif not isinstance(value, list):
        text = "" if value is None else str(value)
        yield key, " ".join(text.split()) if "\n" in text or "\r" in text else text
    elif all(isinstance(item, str) for item in value) and (not value or any(map(has_cui, value))):
        yield from _flatten(";".join(value), key)
    else:  # A column for each item, so that several captions are never joined into one.
        for at, item in enumerate(value):
            yield from _flatten(item, f"{key}.{at}" if at else key)
