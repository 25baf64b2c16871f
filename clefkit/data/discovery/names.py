"""Reads the split, track and content from the words in a file name, folder name or image ID."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from string import digits
from typing import Literal, TypeAlias, TypeVar

from clefkit.errors import UsageError

T = TypeVar("T")

Track: TypeAlias = Literal["original", "synthetic"]
TrackChoice: TypeAlias = Literal["original", "synthetic", "both"]

SPLITS = ("train", "valid", "test")
TRACKS: tuple[Track, ...] = ("original", "synthetic")
MOST_ID_PREFIXES = 4
"""A download has one ID prefix for each of train and valid in each of two tracks."""

CONCEPT_WORDS = frozenset({"concept", "concepts", "cui", "cuis", "tags"})
CAPTION_WORDS = frozenset({"caption", "captions"})
LABEL_WORDS = CONCEPT_WORDS | CAPTION_WORDS | {"label", "labels", "annotations", "gold", "gt"}
MANUAL_WORDS = frozenset({"manual", "manuel", "curated"})
LIST_WORDS = frozenset({"id", "ids", "list"})
ATTRIBUTION_WORDS = frozenset(
    {"attribution", "attributions", "licence", "licences", "license", "licenses"}
)

_SPLIT_OF_WORD = {
    word + suffix: split
    for split, spellings in {
        "train": ("train", "training"),
        "valid": ("val", "valid", "validation"),
        "test": ("test", "testing"),
    }.items()
    for word in spellings
    for suffix in ("", "set", "data", "images")
}
_TRACK_OF_WORD: dict[str, Track] = {
    **dict.fromkeys(("original", "orig", "real"), "original"),
    **dict.fromkeys(("synth", "synthetic"), "synthetic"),
}
_JOINING_WORDS = frozenset({"and", "incl", "no", "non", "plus", "with", "without"})
_STANDARD_WORDS = frozenset(
    {*_SPLIT_OF_WORD, *_TRACK_OF_WORD, *LABEL_WORDS, *MANUAL_WORDS, *LIST_WORDS}
    | {"all", "data", "detection", "dev", "image", "images", "set"}
)
_OUTPUT_WORDS = frozenset(
    stem + plural
    for stem in ("checkpoint", "output", "pred", "prediction", "result", "run", "submission")
    for plural in ("", "s")
) | {"predicted"}

_DISCARD_WORDS = frozenset(
    {"backup", "bad", "broken", "corrupt", "corrupted", "duplicates", "excluded", "old"}
    | {"quarantine", "removed", "skipped", "trash", "unused"}
)

# Words such as "Caption" in the name of the challenge or its task say nothing about a file.
_CHALLENGE = re.compile(
    r"imageclef(med(ical)?)?([\W_]?caption(?=[\W_]?\d))?|rocov2|"
    r"((?<=caption)|(?<=caption[\W_]))prediction(?!s)",
    re.IGNORECASE,
)
_DEV = re.compile(r"((?<![A-Za-z])(dev|DEV)|Dev)(el|elopment)?(set|data|images)?(?![a-z])")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


@lru_cache(maxsize=4096)
def words(name: str) -> frozenset[str]:
    return frozenset(word.lower() for word in _WORD.findall(_CHALLENGE.sub(" ", name)))


def split_in(*names: str) -> str | None:
    """Return the split of the last name that mentions exactly one."""
    return _last_mention(names, _SPLIT_OF_WORD)


def mentions_training(name: str) -> bool:
    """Say whether a folder of this name holds training data, as `train` and `dev_concept` do."""
    return split_in(name) == "train" or "dev" in words(name)


def dev_as_valid(name: str, beside: Iterable[str]) -> str:
    """Return the name with `valid` for `dev`, if its like is `beside` it for train but not valid.

    On its own, as in `dev_concept`, dev is train and valid together.
    """
    if not _DEV.search(name) or split_in(name):
        return name
    renamed = _DEV.sub("_valid_", name)
    rest = words(renamed).difference(_SPLIT_OF_WORD)
    splits = {
        split_in(other) for other in beside if words(other).difference(_SPLIT_OF_WORD) == rest
    }
    return renamed if "train" in splits and "valid" not in splits else name


def track_in(*names: str) -> Track | None:
    """Return the track of the last name that mentions exactly one. Skip names like `with-synth`."""
    plain = [name for name in names if not words(name) & _JOINING_WORDS]
    return _last_mention(plain, _TRACK_OF_WORD)


def is_standard(name: str) -> bool:
    """Say whether a name has only words that a download might use, as `valid_concepts` has."""
    return words(name) <= _STANDARD_WORDS


def custom_words(name: str) -> frozenset[str]:
    """Return the words that a team added to a name, such as `v` and `old` in `concepts_v2_old`."""
    return words(name) - _STANDARD_WORDS


def is_output(name: str) -> bool:
    """Say whether a file or folder is named as a model's output or an editor's checkpoint."""
    return not words(name).isdisjoint(_OUTPUT_WORDS)


def is_discarded(*names: str) -> bool:
    """Say whether a folder name, such as `old` or `removed`, marks images left out on purpose."""
    return any(words(name) & _DISCARD_WORDS for name in names)


def by_prefix(ids: Iterable[str]) -> dict[str, list[str]]:
    """Group IDs by the text before their last number, so that each prefix is parsed only once."""
    groups: dict[str, list[str]] = {}
    for image_id in ids:
        groups.setdefault(image_id.rstrip(digits), []).append(image_id)
    return groups


def data_set_of(prefix: str) -> tuple[str, ...]:
    """Return what names an ID prefix's data set: its words and year, without split and track."""
    parts = re.findall(r"[a-z]+|[0-9]+", prefix.lower())
    return tuple(
        part for part in parts if part not in _SPLIT_OF_WORD and part not in _TRACK_OF_WORD
    )


def tracks_of(prefixes: Iterable[str], folders: Sequence[str]) -> dict[str, Track]:
    """Return the track of each ID prefix in one table or folder.

    Original IDs name no track. So the `folders` decide only if no prefix names one.
    """
    named = {prefix: track_in(prefix) for prefix in prefixes}
    folder_track = None if any(named.values()) else track_in(*folders)
    return {prefix: track or folder_track or "original" for prefix, track in named.items()}


def manual_table_beside(gold: Path) -> Path:
    """Return where the manual concepts that go with a gold table would be."""
    return gold.parent / f"{gold.stem}_manual{gold.suffix}"


def checked_track(choice: TrackChoice | None) -> TrackChoice | None:
    if choice not in (None, *TRACKS, "both"):
        raise UsageError(f"There is no track '{choice}'. Choose original, synthetic or both.")
    return choice


def tracks_chosen(choice: TrackChoice) -> tuple[Track, ...]:
    return TRACKS if choice == "both" else (choice,)


def _last_mention(names: Sequence[str], meanings: dict[str, T]) -> T | None:
    for name in reversed(names):
        if len(mentioned := {meanings[word] for word in words(name) if word in meanings}) == 1:
            return mentioned.pop()
    return None
