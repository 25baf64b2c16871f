"""Notes the runs that `run auto` publishes, so that it goes on from those and replaces no other."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from clefkit.api.limits import read_json
from clefkit.errors import ClefkitError
from clefkit.pipeline.job import refuse_if_used
from clefkit.store.files import write_json
from clefkit.store.keys import digest, file_digest
from clefkit.store.migrations import AUTO_FORMAT
from clefkit.store.runs import CACHE, Run, check_replaceable, intact_run
from clefkit.store.submissions import read_submissions


class Record:
    """The rungs that have been the run in `folder`, by the digest of their first fits' keys."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file = folder.parent / CACHE / "auto" / f"{folder.name}.json"

    @contextmanager
    def locked(self) -> Iterator[Self]:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._file.with_suffix(".lock")).acquire(timeout=0)
        except Timeout:
            raise ClefkitError(
                f"Another command is making '{self.folder.name}'. Wait, or choose another --name."
            ) from None
        with lock:
            yield self

    def earlier_rung(self, force: bool) -> str | None:
        """Return the name of the rung to go on from, if any. Refuse a run that must stay."""
        check_replaceable(self.folder, "", force=True)
        if force or not self.folder.exists():
            return None
        run = intact_run(self.folder)
        stages = run.manifest.first_fit or run.manifest.stages if run else []
        if not (rung := self._rungs().get(digest([stage.fit_key for stage in stages]))):
            raise ClefkitError(
                f"The run '{self.folder.name}' is not one that `run auto` left here. Choose "
                "another --name, or pass --force to replace it."
            )
        if run and _is_submitted(run):
            raise ClefkitError(
                f"The upload of '{run.name}' is recorded as submitted, and a better one would "
                "replace it. Choose another --name, which reuses all that is cached."
            )
        refuse_if_used(self.folder)
        return rung

    def add(self, fits: str, rung: str) -> None:
        """Call this before publishing, so that a kill leaves no run that is not noted."""
        rungs = self._rungs() | {fits: rung}
        write_json(self._file, {"format": AUTO_FORMAT.number, "rungs": rungs})

    def _rungs(self) -> dict[str, str]:
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            return dict(AUTO_FORMAT.migrated(read_json(self._file), self._file)["rungs"])
        return {}


def _is_submitted(run: Run) -> bool:
    upload = run.upload and file_digest(run.upload)
    return any(submission.upload_sha256 == upload for submission in read_submissions(run))
