"""Reads an exported zip, which may come from anyone, and checks it before anything is written."""

import errno
import hashlib
import json
import stat
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from pydantic import ValidationError

from clefkit.api import Reporter
from clefkit.data.discovery.archives import damaged
from clefkit.data.tables.text import ZIP_ERRORS
from clefkit.errors import ClefkitError, brief_cause
from clefkit.sharing.index import (
    DESKTOP_FILE,
    INDEX,
    MAX_FILES,
    FileEntry,
    Index,
    path_fault,
)
from clefkit.store.migrations import EXPORT_FORMAT
from clefkit.store.runs import MANIFEST, SCORES
from clefkit.store.submissions import SUBMISSIONS

RECORDS = (MANIFEST, SCORES, SUBMISSIONS)
"""The files of a run that are exported whether or not its manifest lists them."""
_MAX_RECORD_BYTES = 2**26
_MAX_RATIO = 100
"""An export is not compressed, and one that is zipped again shrinks little."""
_SMALL_BYTES = 2**24


def copy_hashing(
    source: IO[bytes], target: IO[bytes] | None, advance: Callable[[int], None]
) -> FileEntry:
    size, hashed = 0, hashlib.sha256()
    while chunk := source.read(2**20):
        size += len(chunk)
        hashed.update(chunk)
        if target:
            target.write(chunk)
        advance(len(chunk))
    return FileEntry(size=size, sha256=hashed.hexdigest())


@contextmanager
def open_export(file: Path) -> Iterator["ExportReader"]:
    try:
        stream = file.open("rb")
    except OSError as error:
        raise ClefkitError(f"{file} cannot be read: {error.strerror}.") from error
    with stream:
        is_zip = stream.read(2) == b"PK"
        with _explaining_damage(file):
            if not (is_zip or zipfile.is_zipfile(stream)):
                raise ClefkitError(f"{file} is not a zip. Import one that `run export` wrote.")
            archive = zipfile.ZipFile(stream)
        yield ExportReader(file, archive)


class ExportReader:
    """The zip's paths are safe, and it has just the files of its index, at their sizes."""

    def __init__(self, file: Path, archive: zipfile.ZipFile) -> None:
        self.file = file
        self._archive = archive
        self._entries = self._checked_entries()
        with self.checking(INDEX):
            stored = EXPORT_FORMAT.migrated(self._json_in(INDEX), file)
            self.index = index = Index.model_validate(stored)
        self._check_paths([*index.files, *index.empty_folders])
        self.sources = index.sources()
        sizes = {name: index.files[name].size for name in self.sources.values()}
        for name, size in sizes.items():
            if name not in self._entries:
                raise damaged(file, f"{name} is missing")
            if self._entries[name].file_size != size:
                raise damaged(file, f"{name} has changed size")
        if others := self._entries.keys() - {INDEX, *sizes}:
            raise self.refusal(f"{min(others)!r} is not one of the files that were exported")
        self.size = sum(sizes.values())

    def refusal(self, reason: str) -> ClefkitError:
        return ClefkitError(f"{self.file} was not imported: {reason}.")

    @contextmanager
    def checking(self, record: str) -> Iterator[None]:
        """Turn the errors of a record that has another shape than it should into a refusal."""
        try:
            yield
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise self.refusal(f"{record} is not valid ({place}: {first['msg']})") from error
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise self.refusal(f"{record} is not valid ({brief_cause(error)})") from error

    def verify(self, reporter: Reporter) -> None:
        with reporter.progress("Checking bytes", self.size) as advance:
            for path in dict.fromkeys(self.sources.values()):
                self.copy(path, None, advance)

    def copy(self, path: str, target: IO[bytes] | None, advance: Callable[[int], None]) -> None:
        # `zipfile` stops at an entry's declared size, and checks the CRC there.
        entry = self._entries[self.sources[path]]
        with _explaining_damage(self.file), self._archive.open(entry) as source:
            if copy_hashing(source, target, advance) != self.index.files[path]:
                raise damaged(self.file, f"{path} has changed")

    def record(self, path: str) -> Any:
        if path not in self.sources:
            raise damaged(self.file, f"{path} is missing")
        return self._json_in(self.sources[path])

    def _json_in(self, name: str) -> Any:
        if self._entries[name].file_size > _MAX_RECORD_BYTES:
            raise self.refusal(f"{name} is too large to be a record")
        with _explaining_damage(self.file), self._archive.open(self._entries[name]) as source:
            content = source.read(_MAX_RECORD_BYTES)
        value = json.loads(content)
        json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair cannot be written.
        return value

    def _checked_entries(self) -> dict[str, zipfile.ZipInfo]:
        entries = self._archive.infolist()
        self._check_paths([entry.orig_filename for entry in entries])
        for entry in entries:
            if stat.S_IFMT(entry.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
                raise self.refusal(f"{entry.filename!r} is a link or a device, not a file")
            # For the other methods, `zipfile` unpacks any amount into memory at once.
            is_plain = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            if entry.flag_bits & 1 or not is_plain:
                raise self.refusal("it is encrypted, or compressed by another method than deflate")
        size = sum(entry.file_size for entry in entries)
        if size > max(_SMALL_BYTES, _MAX_RATIO * self.file.stat().st_size):
            raise self.refusal(
                f"it would unpack to {size / 1e6:,.0f} MB, far too much for its size"
            )
        files = {
            entry.filename: entry
            for entry in entries
            if not entry.is_dir() and not DESKTOP_FILE.fullmatch(entry.filename)
        }
        # A browser may have unpacked the zip, and the user zipped its folder again.
        indexes = [name for name in files if name.rpartition("/")[2] == INDEX]
        if not indexes:
            raise self.refusal(f"it has no {INDEX}, so `clefkit run export` did not write it")
        top = min(indexes, key=len).removesuffix(INDEX)
        return {name.removeprefix(top): entry for name, entry in files.items()}

    def _check_paths(self, paths: list[str]) -> None:
        if len(paths) > MAX_FILES:
            raise self.refusal(f"it has {len(paths):,} files, and the limit is {MAX_FILES:,}")
        if fault := path_fault(paths):
            raise self.refusal(fault)


@contextmanager
def _explaining_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except (*ZIP_ERRORS, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # The disk failed, not the zip.
        raise damaged(file, error) from error
