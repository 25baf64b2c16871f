"""Step keys, the SHA-256 of canonical JSON, and the versions of the models that steps use."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from clefkit.api import FinishedRun
from clefkit.errors import ClefkitError
from clefkit.loader.watching import content_hash


def digest(value: Any) -> str:
    """Hash JSON values. A `Path` counts by its content, so that no key depends on a location."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), default=_canonical)
    return hashlib.sha256(text.encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def paths_in(value: Any) -> list[Path]:
    """Return the paths anywhere in a key or an option's value."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return [path for item in value if not isinstance(item, str) for path in paths_in(item)]
    return [value] if isinstance(value, Path) else []


def _canonical(value: Any) -> Any:
    if isinstance(value, Path):
        return content_of(value)
    if isinstance(value, FinishedRun):
        return value.fingerprint
    if isinstance(value, set | frozenset):
        return sorted(value, key=digest)
    return to_jsonable_python(value)


def content_of(path: Path) -> Any:
    if path.is_dir():
        files = (file for file in path.iterdir() if file.name[0] != "." and file.exists())
        return {file.name: content_of(file) for file in files}
    if not path.is_file():
        raise ClefkitError(f"{path} does not exist.")
    return content_hash(path) or file_digest(path)  # The latter says why it cannot be read.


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
