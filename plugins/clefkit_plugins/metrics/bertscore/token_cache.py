"""Keeps texts' token vectors on disk, one file each, within a size.

Every file carries a checksum, so one that a crash cut short, or that is still being written, reads
as absent. Any number of processes read; only the one that holds the lock adds and removes files.
"""

import hashlib
import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from clefkit.api import Reporter
from clefkit_plugins.metrics.bertscore.encoder import Tokens

_SUFFIX = ".vectors"
_CHECKSUM_BYTES = 4
_DISK_BLOCK = 4096


class TokenCache:
    """The vectors of `texts` under one encoder, for a `with` block.

    Room is made by removing other texts, the longest unused first. Once only `texts` are left it
    stops adding, so a split that does not fit keeps the part that does.
    """

    def __init__(
        self, folder: Path, size: int, fingerprint: str, texts: Iterable[Tokens], reporter: Reporter
    ) -> None:
        self._folder = folder
        self._size = size
        self._reporter = reporter
        self._names = {
            text: hashlib.sha256(f"{fingerprint}{text}".encode()).hexdigest()[:32] + _SUFFIX
            for text in texts
        }
        self._lock = FileLock(folder / "writer.lock")
        self._writing = False
        self._sizes: dict[str, int] = {}
        self._used = 0
        self._spare: list[str] = []

    def __enter__(self) -> Self:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
            self._take_stock()
            self._writing = True
        except Timeout:
            pass  # Another process is writing, most likely the same references.
        except (OSError, NotImplementedError) as error:  # Some file systems have no locks.
            self._give_up(error)
        return self

    def __exit__(self, *exception: object) -> None:
        self._writing = False
        self._lock.release()

    def read(self, text: Tokens) -> Tensor | None:
        if (name := self._names.get(text)) is None:
            return None
        try:
            content = (self._folder / name).read_bytes()
        except OSError:
            return None
        body = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != _checksum(name, body):
            return None
        with suppress(OSError):
            os.utime(self._folder / name)
        return torch.tensor(np.frombuffer(body, "<f4")).view(len(text), -1)

    def write(self, text: Tokens, vectors: Tensor) -> None:
        if not self._writing:
            return
        name, body = self._names[text], vectors.numpy().astype("<f4").tobytes()
        content = _checksum(name, body) + body
        size = _on_disk(len(content))
        try:
            self._remove(name)
            if self._make_room(size):
                (self._folder / name).write_bytes(content)
                self._sizes[name] = size
                self._used += size
            else:
                self._writing = False
                self._reporter.note(
                    f"The cache in {self._folder} is full at {self._size / 1e9:g} GB, so some "
                    "references will be encoded again next time. Raise cache_gb to keep them all."
                )
        except OSError as error:
            self._give_up(error)

    def _take_stock(self) -> None:
        found = {path.name: path.stat() for path in self._folder.glob(f"*{_SUFFIX}")}
        self._sizes = {name: _on_disk(status.st_size) for name, status in found.items()}
        self._used = sum(self._sizes.values())
        wanted = set(self._names.values())
        newest_first = sorted(found, key=lambda name: found[name].st_mtime_ns, reverse=True)
        self._spare = [name for name in newest_first if name not in wanted]
        # After the size was lowered, even wanted files may have to go.
        while not self._make_room(0):
            self._remove(next(iter(self._sizes)))

    def _make_room(self, size: int) -> bool:
        while self._spare and self._used + size > self._size:
            self._remove(self._spare.pop())
        return self._used + size <= self._size

    def _remove(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)
        self._used -= self._sizes.pop(name, 0)

    def _give_up(self, error: Exception) -> None:
        self._writing = False
        self._reporter.warn(
            f"The cache in {self._folder} cannot be written ({error}). The score is not affected, "
            "but the next one will be no faster."
        )


def _checksum(name: str, body: bytes) -> bytes:
    return zlib.crc32(body, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES)


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK
