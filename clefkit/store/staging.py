"""Where a run is written before it is published, and where the one that it replaces waits."""

import os
import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

PREVIOUS = "previous"


@dataclass(frozen=True)
class Staging:
    """Replacing a folder takes two renames, and a process can be killed between them."""

    manifest: Path
    """The file by which the published run is known."""
    home: Path

    @property
    def partial(self) -> Path:
        return self.home / "partial"

    @property
    def previous(self) -> Path:
        return self.home / PREVIOUS

    def lock(self) -> AbstractContextManager[object]:
        from filelock import FileLock  # Slow to import, and scoring seldom needs it.

        return FileLock(self.home / "lock")

    def holds_the_run(self) -> bool:
        """Say whether the old run has left its place, and the new one has not arrived."""
        # Unlike `Path.is_file`, this does not fail on a cache that only its owner may enter.
        is_file = os.path.isfile
        return is_file(self.previous / self.manifest.name) and not is_file(self.manifest)

    def settle(self) -> None:
        """Under the lock, put back a run whose replacement did not arrive, and clear the rest."""
        if self.holds_the_run():
            self.previous.rename(self.manifest.parent)
        # The manifest goes first, so that a run that is half deleted is never put back.
        (self.previous / self.manifest.name).unlink(missing_ok=True)
        for leftover in (self.partial, self.previous):
            shutil.rmtree(leftover, ignore_errors=True)
