"""Explains running out of GPU memory, where no smaller batch was left to try."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from clefkit.errors import ClefkitError


@contextmanager
def explaining_full_gpu() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        torch = sys.modules.get("torch")  # A build with no neural model never imports it.
        if torch is None or not isinstance(error, torch.OutOfMemoryError):
            raise
        raise ClefkitError(
            "The GPU ran out of memory. Free it of other programs, or choose a smaller model or "
            "image_size, and repeat the command. Finished steps are kept."
        ) from error
