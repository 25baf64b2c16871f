"""Writes a paper's folder, and never over a file that the user has edited or put there."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from clefkit.api.limits import read_json
from clefkit.data.config import configured_data
from clefkit.errors import ClefkitError, UsageError
from clefkit.scoring.overwriting import data_paths_of, is_run, real_path
from clefkit.store.files import check_format, write_bytes, write_json
from clefkit.store.keys import file_digest
from clefkit.store.runs import Run, cache_of

_RECORD = "clefkit-paper.json"
"""Holds the SHA-256 of each file as it was written."""
_FORMAT = 1
_NEW = ".new"


def check_folder(folder: Path, runs: Sequence[Run], data: Path | None) -> None:
    """Refuse a place that is a file, or lies in a run, its cache or a data folder."""
    protected = {cache_of(run): "the runs' cache" for run in runs}
    protected |= {path: "a data folder" for run in runs for path in data_paths_of(run)}
    with suppress(ClefkitError):
        protected |= {root: "a data folder"} if (root := configured_data(data)) else {}
    protected = {real_path(path): what for path, what in protected.items()}
    for place in (folder, folder / "figures"):  # Either may be a link.
        for above in (real := real_path(place), *real.parents):
            what = f"the run '{above.name}'" if is_run(above) else protected.get(above)
            if what:
                raise UsageError(f"{place} is in {what}. Name a folder outside {above}.")
            if os.path.lexists(above) and not above.is_dir():
                raise UsageError(f"{above} is a file. Name a folder for the paper.")


def write_folder(
    folder: Path, files: Mapping[str, bytes], keep: Sequence[str]
) -> dict[Path, Path | None]:
    """Write the files. Return those that were kept instead, each with its new version, if any.

    The files named in `keep` are treated as if the user had edited them.
    """
    written = _read_record(folder / _RECORD)
    kept: dict[Path, Path | None] = {}

    def write(name: str, content: bytes) -> bool:
        new = hashlib.sha256(content).hexdigest()
        if not _is_free(folder / name, (new, None if name in keep else written.get(name))):
            return False
        write_bytes(folder / name, content)
        written[name] = new
        return True

    try:
        for name, content in files.items():
            if write(name, content):
                if _is_free(beside := folder / (name + _NEW), [written.pop(name + _NEW, None)]):
                    beside.unlink(missing_ok=True)
            elif written.get(name) == hashlib.sha256(content).hexdigest():
                kept[folder / name] = None  # The user edited this very version.
            else:
                beside_name = name + _NEW
                while not write(beside_name, content):
                    beside_name += _NEW
                kept[folder / name] = folder / beside_name
    finally:
        write_json(folder / _RECORD, {"format": _FORMAT, "files": written})
    return kept


def _is_free(path: Path, own_hashes: Iterable[str | None]) -> bool:
    """Say whether nothing would be lost if this path were written."""
    if not os.path.lexists(path):
        return True
    return path.is_file() and not path.is_symlink() and file_digest(path) in own_hashes


def _read_record(path: Path) -> dict[str, str]:
    if not os.path.lexists(path):
        return {}
    try:
        stored = read_json(path)
        check_format(path, stored.get("format"), _FORMAT)
        return dict(stored["files"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise ClefkitError(
            f"{path} cannot be read. Delete it: the files beside it are then all kept."
        ) from None
