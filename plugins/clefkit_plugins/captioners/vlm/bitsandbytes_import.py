"""Imports bitsandbytes without letting it reach the hub."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec


def import_bitsandbytes() -> None:
    """Import it, if installed, before peft or transformers does.

    On a CPU with bf16, its import would fetch a kernel from the hub and run it, even beside a GPU.
    """
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # Importing it now fails.
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels
