"""Each system's best and worst images, with gold and predicted labels side by side."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from clefkit.analysis.pages import data_uri
from clefkit.analysis.reporting.report_data import ReportData
from clefkit.analysis.reporting.sections import Card, Gallery, Section, Token
from clefkit.api.images import decode
from clefkit.api.records import Label
from clefkit.data.ids import first_few
from clefkit.scoring.style import WORD, words

_IMAGES_PER_END = 4
_THUMBNAIL_PIXELS = 280


def galleries(data: ReportData) -> Section:
    best_first = sorted(data.values.items(), key=lambda item: -fmean(item[1].values()))
    ends = {system: _best_and_worst(data, values) for system, values in best_first}
    ids = list(dict.fromkeys(key for best, worst in ends.values() for key in (*best, *worst)))
    pictures = {key: _thumbnail(path) for key, path in data.image_files(ids).items()}

    def card(system: str, image_id: str) -> Card:
        gold, predicted = data.gold[image_id], data.predictions[system][image_id]
        return Card(
            id=image_id,
            value=data.values[system][image_id],
            picture=pictures.get(image_id),
            attribution=data.attributions.get(image_id, ""),
            gold=_tokens(data, gold, predicted),
            predicted=_tokens(data, predicted, gold),
        )

    left_out = ""
    if data.folder is None:
        left_out = f"The pictures are left out. {data.why_no_data}"
    elif missing := [image_id for image_id in ids if not pictures.get(image_id)]:
        left_out = f"These images are missing or cannot be decoded: {first_few(missing)}."
    return Section(
        text=f"By {data.metric}, the best system first. What gold and prediction share is marked.",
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
        left_out=left_out,
    )


def _best_and_worst(data: ReportData, values: Mapping[str, float]) -> tuple[list[str], list[str]]:
    # Ties go to the longer gold label, which makes the more telling example.
    ids = sorted(values, key=lambda key: (-len(data.gold[key]), key))
    count = min(_IMAGES_PER_END, (len(ids) + 1) // 2)
    best = sorted(ids, key=lambda key: -values[key])[:count]
    worst = sorted((key for key in ids if key not in best), key=values.__getitem__)[:count]
    return best, worst


def _tokens(data: ReportData, label: Label, other: Label) -> Sequence[Token]:
    if not isinstance(label, str):
        return [Token(data.name_of(cui), cui in other) for cui in label]
    other_words = set(words(other))
    parts = re.split(f"({WORD.pattern})", label)
    return [Token(part, part.lower() in other_words) for part in parts if part]


def _thumbnail(path: Path) -> str | None:
    try:
        image = decode(path)
    except Exception:  # Pillow's decoders raise errors of many types.
        return None
    return data_uri(image, _THUMBNAIL_PIXELS)
