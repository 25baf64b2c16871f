"""Reports errors in a model's files, and fingerprints the files for the cache."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError

from clefkit.api import ClefkitError, UnavailableError, brief_cause

REMEDY = "Give a complete copy as model=FOLDER; in a git clone, run `git lfs pull` first."


@contextmanager
def loading(problem: str) -> Iterator[None]:
    """Turn an error in the block into an `UnavailableError` whose message begins with `problem`."""
    try:
        yield
    except ClefkitError:
        raise
    except Exception as error:  # Each file format's library raises its own kinds.
        cause = brief_cause(error)
        if isinstance(error, UnpicklingError):  # torch's message advises loading the file unsafely.
            cause = "the weights are damaged, or hold more than tensors and plain values"
        raise UnavailableError(f"{problem} ({cause}). {REMEDY}") from error


def fingerprint(files: Iterable[Path]) -> str:
    """Identify files by path, size and times, since hashing gigabytes would be slow."""
    stats = {str(file.resolve()): file.stat() for file in sorted(files) if file.is_file()}
    return repr([(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()])
