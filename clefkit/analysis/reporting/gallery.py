"""Each system's best and worst images, with gold and predicted labels side by side."""

import base64
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from clefkit.analysis.reporting.report_data import ReportData
from clefkit.analysis.reporting.sections import Card, Gallery, Piece, Section
from clefkit.api.pixels import decode
from clefkit.api.records import Label
from clefkit.data.ids import name_some
from clefkit.scoring.style import WORD, words

_AT_EACH_END = 4
_SIDE = 280


def galleries(material: ReportData) -> Section:
    best_first = sorted(material.values.items(), key=lambda item: -fmean(item[1].values()))
    ends = {system: _ends(material, values) for system, values in best_first}
    ids = list(dict.fromkeys(key for best, worst in ends.values() for key in (*best, *worst)))
    pictures = {key: _thumbnail(path) for key, path in material.image_files(ids).items()}

    def card(system: str, image_id: str) -> Card:
        gold, predicted = material.gold[image_id], material.predictions[system][image_id]
        return Card(
            id=image_id,
            value=material.values[system][image_id],
            picture=pictures.get(image_id),
            attribution=material.attributions.get(image_id, ""),
            gold=_pieces(material, gold, predicted),
            predicted=_pieces(material, predicted, gold),
        )

    gap = ""
    if material.folder is None:
        gap = f"The pictures are left out. {material.why_no_data}"
    elif lacking := [image_id for image_id in ids if not pictures.get(image_id)]:
        gap = f"These images are missing or cannot be decoded: {name_some(lacking)}."
    return Section(
        text=f"By {material.metric}, the best system first. What both labels share is marked.",
        galleries=[
            Gallery(
                system=system,
                cards={
                    "Best": [card(system, image_id) for image_id in best],
                    "Worst": [card(system, image_id) for image_id in worst],
                },
            )
            for system, (best, worst) in ends.items()
        ],
        gap=gap,
    )


def _ends(material: ReportData, values: Mapping[str, float]) -> tuple[list[str], list[str]]:
    # Among equals, the image with the longer label shows more.
    ids = sorted(values, key=lambda key: (-len(material.gold[key]), key))
    count = min(_AT_EACH_END, (len(ids) + 1) // 2)
    best = sorted(ids, key=lambda key: -values[key])[:count]
    worst = sorted((key for key in ids if key not in best), key=values.__getitem__)[:count]
    return best, worst


def _pieces(material: ReportData, label: Label, other: Label) -> Sequence[Piece]:
    if not isinstance(label, str):
        return [Piece(material.name_of(cui), cui in other) for cui in label]
    theirs = set(words(other))
    parts = re.split(f"({WORD.pattern})", label)
    return [Piece(part, part.lower() in theirs) for part in parts if part]


def _thumbnail(path: Path) -> str | None:
    try:
        image = decode(path)
    except Exception:  # Pillow's decoders raise errors of many types.
        return None
    image.thumbnail((_SIDE, _SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80, comment=b"")
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
