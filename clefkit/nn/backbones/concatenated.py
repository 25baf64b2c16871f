"""Several frozen backbones, in a folder that stands in for that of one."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from clefkit.store.files import check_format, write_json

_FORMAT = 1
_DESCRIPTION = "backbones.json"


class StoredBackbone(NamedTuple):
    name: str
    width: int
    folder: Path


def describe_backbones(widths: Mapping[str, int], folder: Path) -> list[StoredBackbone]:
    """Write the backbones' names and feature widths. The caller fills each one's folder."""
    backbones = [{"name": name, "width": width} for name, width in widths.items()]
    write_json(folder / _DESCRIPTION, {"format": _FORMAT, "backbones": backbones})
    return backbones_in(folder)


def backbones_in(folder: Path) -> list[StoredBackbone]:
    """Return the backbones of `A+B` in order, or none if the folder holds a single encoder."""
    if not (file := folder / _DESCRIPTION).is_file():
        return []
    stored = json.loads(file.read_bytes())
    check_format(file, stored["format"], _FORMAT)
    return [
        StoredBackbone(one["name"], one["width"], folder / str(number))
        for number, one in enumerate(stored["backbones"])
    ]


def concatenated_widths(folder: Path) -> list[int]:
    """Return how many columns of `frozen_features` each backbone of `A+B` gives, in order.

    The list is empty if the folder holds a single encoder.
    """
    return [one.width for one in backbones_in(folder)]
