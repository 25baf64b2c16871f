"""Turns images into the small JPEGs that a page holds."""

import base64
import io
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from joblib import Parallel, delayed
from PIL.Image import Image

from clefkit.api.images import decode

LARGE, SMALL = 200, 96
"""The sides of a report's pictures, in pixels."""
_MANY = 2000
"""So many images repay the start of other processes."""


def data_uri(picture: Image, side: int, quality: int = 80) -> str:
    """Return the picture as a JPEG of at most `side` pixels a side, with no metadata."""
    small, buffer = picture.copy(), io.BytesIO()
    small.thumbnail((side, side))
    small.save(buffer, "JPEG", quality=quality, optimize=True, comment=b"")
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def start_thumbnails(
    files: Mapping[str, Path], sides: Mapping[str, int]
) -> Iterator[tuple[str, str | None]]:
    """Yield each ID with its data URI, or None. Many are made while the caller does other work."""
    # Threads would wait for the interpreter lock, which that work holds.
    parallel = Parallel(
        2 if len(files) >= _MANY else 1, return_as="generator", pre_dispatch="all", batch_size=100
    )
    made = parallel(delayed(_thumbnail)(file.absolute(), sides[key]) for key, file in files.items())
    return zip(files, made, strict=True)


def _thumbnail(file: Path, side: int) -> str | None:
    with suppress(OSError):
        return data_uri(decode(file, least_side=side), side, quality=60)
    return None
