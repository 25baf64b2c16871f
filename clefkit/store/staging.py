"""Holds a new run until it is published, and the old run while it is being replaced."""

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
    """The published run's manifest, which marks its folder as a run."""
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

    def is_interrupted(self) -> bool:
        """Say whether only the first rename happened, so that the run's folder is missing."""
        # Unlike `Path.is_file`, this does not fail on a cache that only its owner may enter.
        is_file = os.path.isfile
        return is_file(self.previous / self.manifest.name) and not is_file(self.manifest)

    def recover(self) -> None:
        """Restore the old run if need be, and delete leftovers. Hold the lock to call this."""
        if self.is_interrupted():
            self.previous.rename(self.manifest.parent)
        # The manifest goes first, so that a run that is half deleted is never put back.
        (self.previous / self.manifest.name).unlink(missing_ok=True)
        for leftover in (self.partial, self.previous):
            shutil.rmtree(leftover, ignore_errors=True)
