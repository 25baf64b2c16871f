"""A model's version: the content hash of a file or folder, or the cached commit of a hub model."""

import os
from pathlib import Path

from clefkit.store.keys import digest


def local_path(source: str | Path) -> Path | None:
    # Not through pathlib, which raises for a name that cannot be a path.
    expanded = os.path.expanduser(source)  # noqa: PTH111
    return Path(expanded) if os.path.exists(expanded) else None  # noqa: PTH110


def version_of(source: str | Path) -> str | None:
    """Return None for a model that is not on this machine. The network is never used."""
    if path := local_path(source):
        return f"sha256-{digest(path)}"
    from huggingface_hub.constants import HF_HUB_CACHE

    # The hub's client rewrites this file whenever it fetches. Its own calls that read it are slow
    # to import, and need the commit's snapshot folder too, or a version newer than 1.0.
    ref = Path(HF_HUB_CACHE, f"models--{str(source).replace('/', '--')}", "refs", "main")
    try:
        return ref.read_text(encoding="ascii").strip() or None
    except (OSError, ValueError):
        return None
