"""`--refit`: an ID that marks the new steps, kept on disk so that a refit can resume."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from clefkit.distributed.group import current_group
from clefkit.store.files import write_bytes
from clefkit.store.keys import digest


@contextmanager
def refitting(cache: Path, command: str) -> Iterator[str]:
    """Yield the refit's ID. Until the command succeeds, repeating it gives the same ID."""
    file, group = cache / "refits" / digest(command), current_group()
    yield group.from_main(lambda: _id_in(file))
    if group.is_main:
        file.unlink(missing_ok=True)


def _id_in(file: Path) -> str:
    if not file.is_file():
        write_bytes(file, uuid.uuid4().hex.encode())
    return file.read_text(encoding="ascii")
