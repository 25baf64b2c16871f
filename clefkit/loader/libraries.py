"""Tells the user's own installed packages, which are part of a plugin's source, from libraries."""

import json
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.metadata import Distribution, distribution, distributions
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlsplit

_MOST_MODULES = 250
"""A larger package, such as a checkout of transformers, is too slow to read and to copy."""


@cache
def clefkit_and_stdlib() -> frozenset[str]:
    return (_clefkit_packages() | sys.stdlib_module_names) - {"__main__"}


@cache
def _clefkit_packages() -> frozenset[str]:
    bundled = (entry.module.partition(".")[0] for entry in distribution("clefkit").entry_points)
    return frozenset({"clefkit", *bundled})


def has_libraries(folder: Path) -> bool:
    return _users_names(folder) is not None


def is_in_library(file: Path) -> bool:
    """Say whether a file belongs to Python, to clefkit, or to an installed library."""
    for parent in file.parents:
        if parent.name in _clefkit_packages() and (parent / "__init__.py").is_file():
            return True
        if parent.name in ("site-packages", "dist-packages"):
            return file.relative_to(parent).parts[0] not in (_users_names(parent) or ())
    return file.is_relative_to(Path(os.__file__).parent)


def installed_folder(top: str) -> Path | None:
    """Return the folder that holds a top-level module, if it is the user's and not a library.

    It is the user's if it is editable, was installed from a folder, or comes with a plugin.
    """
    try:
        spec = find_spec(top) if top != "__main__" else None
    except (ImportError, ValueError):
        return None
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    if not places or not (home := Path(places[0])).is_absolute():
        return None
    names = _users_names(home.parent)
    is_users = not is_in_library(home) if names is None else home.name in names
    return home.parent if is_users and _can_be_copied(home) else None


def _can_be_copied(package: Path) -> bool:
    modules = 0
    for _, _, names in os.walk(package):
        modules += sum(name.endswith(".py") for name in names)
        if modules > _MOST_MODULES or any(
            name.endswith(tuple(EXTENSION_SUFFIXES)) for name in names
        ):
            return False
    return True


def _users_names(folder: Path) -> frozenset[str] | None:
    """Return the user's top-level files and folders. None if pip has installed nothing here."""
    with suppress(OSError):
        return _read_users_names(folder, folder.stat().st_mtime_ns)
    return None


@cache
def _read_users_names(folder: Path, version: int) -> frozenset[str] | None:
    if not any(folder.glob("*.dist-info")):
        return None
    installed = list(distributions(path=[str(folder)]))
    own = [package for package in installed if _is_users(package)]
    if all(package.read_text("RECORD") for package in own):
        return _names_in(own)
    # With no list of its own files, a package has all that the others do not claim.
    others = _names_in(package for package in installed if package not in own)
    return frozenset(path.name for path in folder.iterdir()) - others


def _is_users(installed: Distribution) -> bool:
    if "[clefkit." in (installed.read_text("entry_points.txt") or ""):
        return bool(installed.name != "clefkit")
    with suppress(ValueError, KeyError):
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        # conda's packages name a folder too, on the machine that built them.
        return "dir_info" in origin and Path(unquote(urlsplit(origin["url"]).path)).is_dir()
    return False


def _names_in(installed: Iterable[Distribution]) -> frozenset[str]:
    lines = (
        line for package in installed for line in (package.read_text("RECORD") or "").splitlines()
    )
    return frozenset(line.partition(",")[0].partition("/")[0] for line in lines)
