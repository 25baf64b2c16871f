"""Keeps embeddings between runs in an SQLite file of limited size, which processes can share."""

import hashlib
import sqlite3
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from clefkit.api import Reporter

Item = TypeVar("Item", bound=Hashable)

# An entry counts as its floats (at least one page) plus its keys and indexes, in bytes.
_PAGE, _OVERHEAD = 4096, 904
# `entries` is a separate table, since updating a row of `vectors` would rewrite its floats.
_SETUP = """
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB);
    CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, size INT, checksum INT, used INT);
    CREATE INDEX IF NOT EXISTS eviction_order ON entries (used);
"""
_READ = "SELECT vector, checksum FROM vectors JOIN entries USING (key) WHERE key = ?"
_WRITE = "REPLACE INTO vectors SELECT key, ? FROM entries WHERE key = ?"  # Unless evicted.


class VectorCache(Generic[Item]):
    """The embeddings of `items` under one `model`. With no `file`, nothing is kept.

    The least recently used entries are evicted first. Once an entry of `items` has to go, writing
    stops, so a split that is too large keeps the part that fits. A failure only gives a warning.
    """

    def __init__(
        self,
        file: Path | None,
        max_bytes: int,
        model: str,
        items: Iterable[Item],
        reporter: Reporter,
    ) -> None:
        self.is_full = False
        self._failed = False
        self._file, self._max_bytes, self._reporter = file, max_bytes, reporter
        self._keys = {item: hashlib.sha256(repr((model, item)).encode()).digest() for item in items}
        self._database: sqlite3.Connection | None = None
        if file is None:
            return
        with self._warning_on_error("written"):
            file.parent.mkdir(parents=True, exist_ok=True)
            self._database = database = sqlite3.connect(file, timeout=60)
            database.executescript(_SETUP)
            # `used` is a counter, since the clocks of machines that share a folder can differ.
            (latest,) = database.execute("SELECT IFNULL(MAX(used), 0) FROM entries").fetchone()
            self._now: int = latest + 1
            # Stored items rank above new ones, so that a write never evicts what is yet to be read.
            rows = [(self._now + 1, key) for key in self._keys.values()]
            with database:
                database.executemany("UPDATE entries SET used = ? WHERE key = ?", rows)
                self._evict(database)

    def close(self) -> None:
        if self._database:
            self._database.close()

    def read(self, items: Iterable[Item]) -> dict[Item, NDArray[np.float32]]:
        """Return the stored embeddings, flattened. A damaged entry counts as absent."""
        found = {}
        if database := self._database:
            with self._warning_on_error("read"):
                for item in items:
                    for blob, checksum in database.execute(_READ, [self._keys[item]]):
                        if isinstance(blob, bytes) and checksum == zlib.crc32(blob):
                            found[item] = np.frombuffer(blob, np.float32)
        return found

    def write(self, vectors: Mapping[Item, NDArray[np.float32]]) -> None:
        """Store a batch in one transaction, so that it survives a later error."""
        if not (database := self._database) or not vectors or self.is_full or self._failed:
            return
        blobs = [(np.ascontiguousarray(vectors[item]).data, self._keys[item]) for item in vectors]
        entries = [
            (key, max(blob.nbytes, _PAGE) + _OVERHEAD, zlib.crc32(blob), self._now)
            for blob, key in blobs
        ]
        with self._warning_on_error("written"), database:
            database.executemany("REPLACE INTO entries VALUES (?, ?, ?, ?)", entries)
            self._evict(database)  # First, so that the file never grows past its limit.
            database.executemany(_WRITE, blobs)

    def _evict(self, database: sqlite3.Connection) -> None:
        (total,) = database.execute("SELECT TOTAL(size) FROM entries").fetchone()
        while total > self._max_bytes:
            oldest = "SELECT key, size, used FROM entries ORDER BY used, rowid LIMIT 1"
            key, size, used = database.execute(oldest).fetchone()
            database.execute("DELETE FROM entries WHERE key = ?", [key])
            database.execute("DELETE FROM vectors WHERE key = ?", [key])
            total -= size
            self.is_full |= used >= self._now

    @contextmanager
    def _warning_on_error(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if not self._failed:
                self._reporter.warn(
                    f"The cache {self._file} cannot be {action} ({error}). The score is not "
                    "affected, but the next will be no faster. If the file is damaged, delete it."
                )
            self._failed = True
