"""Notices an image whose file has changed since its digest was taken."""

from pathlib import Path
from typing import NamedTuple

from clefkit.errors import ClefkitError


class Stamp(NamedTuple):
    """A file's size, and its mtime and ctime in ns. No copy or restore can set the ctime back."""

    size: int
    modified: int
    changed: int


class ImageChangedError(ClefkitError):
    def __init__(self, path: Path, *, rewritten: bool) -> None:
        super().__init__(
            f"{path} has changed since this command checked it, so the step that reads it is not "
            "kept. Leave the images alone, and repeat the command."
        )
        self.rewritten = rewritten
        """False if only the ctime differs, as after a change of owner or mode, or a new link."""


_scanned: dict[Path, tuple[str, Stamp | None]] = {}


def stamp_of(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def record_stamp(path: Path, digest: str, stamp: Stamp | None) -> None:
    _scanned[path] = digest, stamp


def require_unchanged(path: Path, digest: str) -> None:
    scanned_digest, before = _scanned.get(path, ("", None))
    # The digest of a rotated or mirrored view begins with the original image's digest.
    if before and digest.startswith(scanned_digest) and (now := stamp_of(path)) != before:
        raise ImageChangedError(path, rewritten=now is None or now[:2] != before[:2])
