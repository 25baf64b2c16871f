"""The one writer of submissions and label tables."""

import csv
import io
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from clefkit.api import Label, SubmissionFormat, Task
from clefkit.data.ids import IMAGE_ENDINGS
from clefkit.data.tables.shape import HEADERS
from clefkit.errors import ClefkitError, UsageError
from clefkit.store.files import require_writable, write_bytes

_ARRAYS = (".npy", ".npz", ".pt", ".pth", ".safetensors", ".h5", ".pkl")
_OTHER_FORMATS = (
    *(".json", ".jsonl", ".parquet", ".xls", ".xlsx", ".ods", ".html", ".pdf"),
    *(".gz", ".tar", ".7z", ".toml", ".py", ".ipynb"),
)


def write_table(
    path: Path, task: Task, labels: Mapping[str, Label], form: SubmissionFormat
) -> None:
    """Write the rows in the mapping's order; as the upload's zip if `path` ends in `.zip`."""
    check_destination(path, form)
    delimiter = form.delimiters[0]
    rows = [HEADERS[task]] if form.header == "required" else []
    for image_id, label in labels.items():
        if not image_id.isprintable() or (not form.quoting and delimiter in image_id):
            raise ClefkitError(f"The ID {image_id!r} cannot be written. Rename its image.")
        written = as_written(label, form)
        rows.append((image_id, written if isinstance(written, str) else ";".join(written)))
    text = io.StringIO()
    if form.quoting:
        csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    else:
        text.writelines(delimiter.join(row) + "\n" for row in rows)
    content = text.getvalue().encode(errors="replace")
    if form.zip_member and path.suffix.lower() == ".zip":
        content = _zipped(form.zip_member, content)
    write_bytes(path, content)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])


def id_list(ids: Iterable[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([image_id] for image_id in ("ID", *ids))
    return text.getvalue().encode(errors="backslashreplace")


def as_written(label: Label, form: SubmissionFormat) -> Label:
    """Return the label in the form that survives the organisers' reader."""
    if not isinstance(label, str):
        return label
    # The official check rejects a line break of any kind, even inside quotes.
    caption = " ".join(label.replace("\0", " ").split())
    # An unquoted delimiter would cut the caption. The scorer strips a slash, as it would a pipe.
    return caption if form.quoting else caption.replace(form.delimiters[0], "/")


def check_destination(path: Path, form: SubmissionFormat) -> None:
    if path.suffix.lower() == ".zip" and not form.zip_member:
        raise UsageError(f"This edition takes a bare table, not a zip such as {path}.")
    check_table_name(path, zipped=True)


def check_table_name(path: Path, *, zipped: bool) -> None:
    """Refuse a path that cannot be written, or whose ending promises another format than CSV."""
    ending = path.suffix.lower()
    check_file_name(path)
    if ending in (*_ARRAYS, *_OTHER_FORMATS, *IMAGE_ENDINGS) or (ending == ".zip" and not zipped):
        message = f"{path} would hold CSV text. Name a {'.csv or .zip' if zipped else '.csv'} file."
        if ending in _ARRAYS:
            message += " For scores as an array, use `clefkit run predict --scores FILE.npz`."
        raise UsageError(message)


def check_file_name(path: Path) -> None:
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file to write.")
    if file := next((parent for parent in path.parents if parent.is_file()), None):
        raise UsageError(f"{path} cannot be written, as {file} is a file.")
    require_writable(path)


def _zipped(name: str, content: bytes) -> bytes:
    # A fixed date, so that the same predictions always give the same bytes.
    entry = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
    entry.external_attr = 0o100644 << 16
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
