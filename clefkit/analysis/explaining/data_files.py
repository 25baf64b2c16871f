"""Writes the heat maps as an `.npz` file, and their boxes as a CSV file."""

import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import astuple, fields
from pathlib import Path

import numpy as np

from clefkit.analysis.explaining.regions import resized
from clefkit.analysis.explaining.results import Box, Faithfulness, HeatMap, ImageExplanation
from clefkit.data.scores_file import check_arrays_destination
from clefkit.data.tables.writer import write_csv
from clefkit.escaping import for_csv, one_line
from clefkit.store.files import replacing

_FORMAT = 1
# As the zip's comment, so that the file has no array but the maps.
_COMMENT = "clefkit maps, format "
_LONGEST_SIDE = 256


def check_maps_destination(path: Path) -> None:
    check_arrays_destination(path, _COMMENT)


def write_maps(path: Path, images: Sequence[ImageExplanation]) -> None:
    """One map is in memory at a time, where `np.savez` would need them all."""
    with (
        replacing(path) as temporary,
        zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as file,
    ):
        file.comment = f"{_COMMENT}{_FORMAT}".encode()
        for image in images:
            scale = min(1, _LONGEST_SIDE / max(image.size))
            width, height = (max(1, round(side * scale)) for side in image.size)
            for key, _, _, heat_map in _targets(image):
                if heat_map:
                    with file.open(one_line(f"{image.id}/{key}.npy"), "w") as entry:
                        np.save(entry, resized(heat_map.values, (width, height)))


def write_boxes(path: Path, images: Sequence[ImageExplanation]) -> None:
    measures = [field.name for field in fields(Faithfulness)]
    header = [
        "ID",
        "target",
        "name",
        "status",
        *Box._fields,
        "image_width",
        "image_height",
        *measures,
    ]
    rows = [
        [
            *map(for_csv, (image.id, key, name)),
            status,
            *one.box,
            *image.size,
            *astuple(one.faithfulness),
        ]
        for image in images
        for key, name, status, one in _targets(image)
        if one and one.box and one.faithfulness
    ]
    with replacing(path) as temporary:
        write_csv(temporary, header, rows)


def _targets(image: ImageExplanation) -> Iterator[tuple[str, str, str, HeatMap | None]]:
    """Yield the key, name, status and map of each concept or phrase."""
    for concept in image.concepts:
        yield concept.cui, concept.name, concept.status, concept.heat_map
    for phrase in image.phrases:
        status = "unsupported" if phrase.unsupported else "predicted"
        yield phrase.text, phrase.text, status, phrase.heat_map
