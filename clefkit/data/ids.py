"""Image IDs: their pattern, their official order and the year that they name."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

SplitName: TypeAlias = Literal["train", "tune", "valid", "test"]

IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".gif", ".webp")

_IDS_SHOWN = 10
# ROCOv2's IDs hold the year of that data set, which is not an edition's.
_CHALLENGE_YEAR = re.compile(r"ImageCLEF\D*?_(20\d\d)_", re.IGNORECASE)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_ENDINGS)


def without_ending(name: str) -> str:
    return name.rpartition(".")[0] if is_image_name(name) else name


def id_of_file(path: str) -> str:
    """Return the ID in a file's name or path."""
    return without_ending(path.replace("\\", "/").rpartition("/")[2])


def in_official_order(ids: Iterable[str]) -> list[str]:
    """Sort numbers by value: from 2025 they are unpadded, so `_10` follows `_2`."""

    def key(image_id: str) -> tuple[list[tuple[int, str]], str]:
        parts = re.split(r"([0-9]+)", image_id)
        digits = [part.lstrip("0") if at % 2 else part for at, part in enumerate(parts)]
        return [(len(part) * (at % 2), part) for at, part in enumerate(digits)], image_id

    return sorted(ids, key=key)


def id_pattern(image_id: str) -> str:
    """Return the ID with each number replaced by 0. The IDs of one split share this pattern."""
    return re.sub(r"\d+", "0", image_id)


def implausible_ids(ids: Sequence[str]) -> list[str]:
    """Return the IDs that look like a header, a row number or a piece of a caption."""
    if len(ids) > 1 and all(image_id == str(at) for at, image_id in enumerate(ids)):
        return list(ids)
    patterns = [id_pattern(image_id) for image_id in ids]
    usual, count = Counter(patterns).most_common(1)[0]
    return [
        image_id
        for image_id, pattern in zip(ids, patterns, strict=True)
        if " " in image_id or (2 * count >= len(ids) and pattern != usual)
    ]


def year_in(ids: Iterable[str]) -> str | None:
    years = Counter(match[1] for image_id in ids if (match := _CHALLENGE_YEAR.match(image_id)))
    return years.most_common(1)[0][0] if years else None


def first_few(ids: Sequence[str]) -> str:
    more = len(ids) - _IDS_SHOWN
    return ", ".join(ids[:_IDS_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
