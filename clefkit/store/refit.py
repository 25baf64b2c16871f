"""`--refit`: an ID that marks the steps made afresh, and that outlives an interruption."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from clefkit.store.files import write_bytes
from clefkit.store.keys import digest
from clefkit.store.steps import StepCache
from clefkit.store.team import current_team


@contextmanager
def refitting(cache: StepCache, command: str) -> Iterator[None]:
    """Until a command has succeeded, repeating it goes on with the same refit."""
    file, team = cache.root / "refits" / digest(command), current_team()
    cache.refit = team.from_leader(lambda: _id_in(file))
    yield
    if team.leads:
        file.unlink(missing_ok=True)


def _id_in(file: Path) -> str:
    if not file.is_file():
        write_bytes(file, uuid.uuid4().hex.encode())
    return file.read_text(encoding="ascii")
