"""Scores files: a score for each image and concept, as an `.npz` or as a table."""

import json
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from clefkit.api import Concepts, Reporter
from clefkit.api.limits import parse_json
from clefkit.data.arrays import open_arrays, unique_rows
from clefkit.data.ids import first_few, id_of_file
from clefkit.data.tables.text import ZIP_ERRORS
from clefkit.data.tables.wide import WideTable, cui_in, open_scores
from clefkit.data.tables.writer import check_file_name
from clefkit.errors import ClefkitError, UsageError, brief_cause
from clefkit.store.files import check_format, replacing
from clefkit.store.migrations import migrated_decision_rule
from clefkit.store.runs import PathLike

SCORES_FORMAT = 2
# As the zip's comment, so that a file of anyone's making needs only its three arrays.
_COMMENT = "clefkit scores, format "
# A mean of ones in half precision can be this far above 1.
_ROUNDING = 1e-3


@dataclass(frozen=True, kw_only=True, eq=False)
class ImageScores:
    """Scores from 0 to 1: a row for each of `ids` and a column for each of `concepts`."""

    ids: tuple[str, ...]
    concepts: Concepts
    scores: NDArray[np.float32]
    decision_rule: Mapping[str, Any] = field(default_factory=dict)
    """The decision options of the run that gave the scores."""
    trained_on: tuple[str, ...] = ()
    """Those of `ids` that the run was trained on. A member may have none in tune or valid."""


def read_scores(
    path: PathLike,
    *,
    encoding: str | None = None,
    ids: Collection[str] = (),
    reporter: Reporter | None = None,
) -> ImageScores:
    """Read an `.npz` with `ids`, `concepts` and `scores`, or a table with a column for each CUI.

    Where several columns could hold the IDs, the data's `ids` tell which does.
    """
    file = Path(path).expanduser()
    if file.suffix.lower() == ".npz":
        return _read_arrays(file)
    if table := open_scores(file, encoding, lambda: ids):
        return _read_table(table, reporter or Reporter())
    raise ClefkitError(f"{file} is neither an .npz file nor a table with a column for each CUI.")


def write_scores(
    path: PathLike,
    *,
    ids: Iterable[str],
    concepts: Iterable[str],
    scores: ArrayLike,
    decision_rule: Mapping[str, Any] | None = None,
    trained_on: Sequence[str] = (),
) -> None:
    """Check the scores and write them as an `.npz`. It replaces only a file that clefkit wrote."""
    file = Path(path).expanduser()
    check_scores_destination(file)
    source = f"{file} was not written"
    try:
        values = np.asarray(scores, dtype=np.float32)
    except (TypeError, ValueError, RuntimeError) as error:  # torch raises the last.
        raise ClefkitError(
            f"{source}: the scores are not an array of numbers ({brief_cause(error)})."
        ) from None
    rows, columns = [id_of_file(str(key)) for key in ids], list(map(str, concepts))
    _check_shape(values.shape, len(rows), len(columns), source)
    checked = _checked(rows, columns, values, source)
    seen: dict[str, Any] = {"trained_on": trained_on} if trained_on else {}
    with replacing(file) as temporary:
        with temporary.open("wb") as stream:
            np.savez(
                stream, ids=checked.ids, concepts=checked.concepts, scores=checked.scores, **seen
            )
        with zipfile.ZipFile(temporary, "a") as archive:
            rule = json.dumps(dict(decision_rule or {}))
            archive.comment = f"{_COMMENT}{SCORES_FORMAT}\n{rule}".encode()


def check_scores_destination(path: Path) -> None:
    check_arrays_destination(path, _COMMENT)


def check_arrays_destination(path: Path, comment: str) -> None:
    """Raise unless `path` is a new `.npz`, or one whose zip comment starts with `comment`."""
    check_file_name(path)
    if path.suffix.lower() != ".npz":
        raise UsageError(f"{path} would hold NumPy arrays. Name an .npz file.")
    if path.exists() and _comment_of(path, comment) is None:
        raise UsageError(
            f"Writing {path} would overwrite a file that clefkit did not write, or one of another "
            "kind. Name another file."
        )


def decision_rule_in(path: Path) -> dict[str, Any]:
    """Return the decision options that a file states. Only one from `write_scores` has any."""
    if not (comment := _comment_of(path)):
        return {}
    check_format(path, int(comment["format"]), SCORES_FORMAT)
    try:
        return migrated_decision_rule(dict(parse_json(comment["rule"])), int(comment["format"]))
    except (TypeError, ValueError):
        raise ClefkitError(f"The decision rule in {path} is damaged. Write it again.") from None


def _comment_of(path: Path, start: str = _COMMENT) -> re.Match[str] | None:
    """Parse a file's zip comment. Return None for a file that clefkit did not write."""
    with suppress(*ZIP_ERRORS, OSError), zipfile.ZipFile(path) as archive:
        text = archive.comment.decode(errors="replace")
        return re.match(rf"{start}(?P<format>[0-9]+)\n?(?P<rule>.*)", text, re.DOTALL)
    return None


def _read_arrays(path: Path) -> ImageScores:
    rule = decision_rule_in(path)
    with open_arrays(path) as file:
        ids, concepts = file.ids(), file.text("concepts")
        _check_shape(file.shape("scores"), len(ids), len(concepts), str(path))
        checked = _checked(ids, concepts, file.numbers("scores"), str(path))
        trained_on = file.text("trained_on") if "trained_on" in file.names else ()
    return replace(checked, decision_rule=rule, trained_on=tuple(trained_on))


def _read_table(table: WideTable, reporter: Reporter) -> ImageScores:
    concepts = [table.shape.headings[at] for at in table.columns]
    ids, rows = [], []
    for line, key, cells in table.rows(reporter):
        if table.shape.delimiter != ",":  # A spreadsheet then may write decimal commas.
            cells = [cell.replace(",", ".") for cell in cells]
        try:
            with np.errstate(over="ignore"):
                rows.append(np.array(cells, dtype=np.float32))
        except ValueError:
            at = next(at for at, cell in enumerate(cells) if not _is_number(cell))
            found = repr(cells[at][:40]) if cells[at].strip() else "nothing"
            raise ClefkitError(
                f"{table.path}: line {line:,} has {found} under {concepts[at].strip()}, where a "
                "number from 0 to 1 is needed."
            ) from None
        ids.append(key)
    _check_shape((len(ids), len(concepts)), len(ids), len(concepts), str(table.path))
    return _checked(ids, concepts, np.stack(rows), str(table.path))


def _is_number(cell: str) -> bool:
    with suppress(ValueError):
        float(cell)
        return True
    return False


def _check_shape(shape: tuple[int, ...], images: int, concepts: int, source: str) -> None:
    if not (images and concepts):
        raise ClefkitError(f"{source}: there are no {'concepts' if images else 'images'}.")
    if shape != (images, concepts):
        advice = " They are transposed: save scores.T." if shape == (concepts, images) else ""
        raise ClefkitError(
            f"{source}: the scores have the shape {shape}, and need a row for each of the "
            f"{images:,} ids and a column for each of the {concepts:,} concepts.{advice}"
        )


def _checked(
    ids: Sequence[str], headings: Sequence[str], values: NDArray[np.float32], source: str
) -> ImageScores:
    concepts = tuple(cui_in(heading) or "" for heading in headings)
    if others := [repr(heading) for heading in headings if not cui_in(heading)]:
        raise ClefkitError(
            f"{source}: each concept must be a CUI, as in C0040405, and these are not: "
            f"{first_few(others)}."
        )
    if repeated := [cui for cui, count in Counter(concepts).items() if count > 1]:
        raise ClefkitError(f"{source}: these concepts have several columns: {first_few(repeated)}.")
    ids, values = unique_rows(ids, values, source)
    lowest, highest = float(values.min()), float(values.max())
    if lowest < -_ROUNDING or highest > 1 + _ROUNDING:
        advice = "If they are logits, apply a sigmoid: 1 / (1 + np.exp(-scores))."
        if lowest >= 0:
            advice = f"If they are percentages, divide by 100. {advice}"
        raise ClefkitError(
            f"{source}: the scores go from {lowest:.4g} to {highest:.4g}, and must be from 0 to 1. "
            + advice
        )
    if lowest < 0 or highest > 1:
        values = values.clip(0, 1)
    return ImageScores(ids=tuple(ids), concepts=concepts, scores=values)
