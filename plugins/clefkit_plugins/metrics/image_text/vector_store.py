"""Keeps image embeddings between runs, as they cost far more than those of captions."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from clefkit.api import Reporter

MOST_VECTORS = 100_000
"""Under 500 MB at 1,024 dimensions. Beyond it, the oldest go."""


class VectorStore:
    """Vectors by name, for one `owner`. A store that fails is dropped with a warning."""

    def __init__(self, folder: Path | None, owner: str, reporter: Reporter) -> None:
        self._folder = folder
        self._owner = owner
        self._reporter = reporter
        self._database: sqlite3.Connection | None = None

    def __enter__(self) -> Self:
        if self._folder:
            with self._forgiving():
                self._folder.mkdir(parents=True, exist_ok=True)
                self._database = sqlite3.connect(self._folder / "images.sqlite", timeout=60)
                self._database.execute(
                    "CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)"
                )
        return self

    def __exit__(self, *_: object) -> None:
        if self._database:
            self._database.close()
            self._database = None

    def read(self, names: Iterable[str]) -> dict[str, NDArray[np.float32]]:
        """Return the vectors that it holds."""
        found = {}
        if database := self._database:
            with self._forgiving():
                for name in names:
                    query = "SELECT vector FROM vectors WHERE key = ?"
                    if row := database.execute(query, [self._key(name)]).fetchone():
                        found[name] = np.frombuffer(row[0], dtype=np.float32)
        return found

    def write(self, vectors: Mapping[str, NDArray[np.float32]]) -> None:
        if database := self._database:
            rows = [(self._key(name), vector.tobytes()) for name, vector in vectors.items()]
            with self._forgiving(), database:
                database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)
                database.execute(
                    "DELETE FROM vectors WHERE rowid <= (SELECT MAX(rowid) FROM vectors) - ?",
                    [MOST_VECTORS],
                )

    def _key(self, name: str) -> bytes:
        return hashlib.sha256(repr((self._owner, name)).encode()).digest()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            self.__exit__()
            self._reporter.warn(
                f"Image embeddings cannot be kept in {self._folder} ({error}). The scores are "
                "not affected. If the folder is damaged, delete it."
            )
