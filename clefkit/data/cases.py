"""Groups labelled images into cases, by near copies, articles and specific captions.

A split keeps each case together. Sure evidence joins any images. Weak evidence, which is a short
caption or a credit such as "Wang et al. (2020)", joins only a few images of one split.

An article is a PMCID or DOI in the ID, the file name or the attributions, or else a column of
theirs such as `PMID`, `Case`, `Patient ID` or `Link`. A caption of ten words or more is sure
evidence, whatever its case and punctuation. Both tasks get the same cases from one data folder.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from clefkit.api import ImageFile, Label
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.rows import join_labels
from clefkit.data.tables.lookups import CREDIT, article_in
from clefkit.errors import ClefkitError

_GENERIC_WORDS = 4
"""A caption of up to this many words, as "Chest X-ray.", joins nothing."""
_SHORT_WORDS = 9
_MOST_BY_WEAK_EVIDENCE = 30
_LARGEST_CASE = 500
_LARGEST_SHARE = 0.2
_TEMPLATED_SHARE = 0.05
_RARE_WORD_SHARE = 0.01

_WORD = re.compile(r"\w+(?:[-.']\w+)*")


class CaseClue(NamedTuple):
    """What may link an image to others of its case. The caption and the article may be empty."""

    digest: str
    split: str
    caption: str
    """Its words in lower case, joined by spaces."""
    article: str


def read_clues(folder: DataFolder, splits: Mapping[str, Sequence[ImageFile]]) -> list[CaseClue]:
    """Return the clue of each image of train and valid, whichever the folder's task."""
    of_captions = folder if folder.task == "captions" else replace(folder, task="captions")
    articles = folder.articles()
    # Splits may number their images alike, and the table of articles cannot tell those apart.
    uses = Counter(image.id for images in splits.values() for image in images)
    clues = []
    for split, images in splits.items():
        captions: dict[str, Label] = {}
        with suppress(ClefkitError):  # A build for captions reports the faults of their tables.
            captions, _ = join_labels(of_captions.rows(split))
        for image in images:
            words = _WORD.findall(str(captions.get(image.id, "")).casefold())
            listed = articles.get(image.id, "") if uses[image.id] == 1 else ""
            article = article_in(f"{image.id} {image.path.name}") or listed
            clues.append(CaseClue(image.digest, split, " ".join(words), article))
    return clues


def find_cases(
    clues: Sequence[CaseClue], near_copies: Iterable[Sequence[str]], *, pooled: bool = False
) -> dict[str, str]:
    """Map each digest to its case's key, which is the lowest digest of the case.

    `near_copies` are groups of digests. With `pooled`, train and valid count as one split.
    Evidence that would make a case too large to hold out is ignored, the weakest first.
    """
    sure: defaultdict[object, set[str]] = defaultdict(set)
    weak: defaultdict[object, set[str]] = defaultdict(set)
    specific = _specific_captions(clues)
    for digest, split, caption, article in clues:
        scope = "train" if pooled and split == "valid" else split
        if article.startswith(CREDIT):
            weak[scope, "article", article].add(digest)
        elif article:
            sure["article", article].add(digest)
        if caption in specific and len(caption.split()) <= _SHORT_WORDS:
            weak[scope, "caption", caption].add(digest)
        elif caption in specific:
            sure["caption", caption].add(digest)
    few = (group for group in weak.values() if len(group) <= _MOST_BY_WEAK_EVIDENCE)
    groups = [*_in_order(near_copies), *_in_order(sure.values()), *_in_order(few)]
    return _join({clue.digest for clue in clues}, groups)


def joint_cases(
    cases: Mapping[str, str], clues: Sequence[CaseClue], near_copies: Iterable[Sequence[str]]
) -> dict[str, str]:
    """Return the cases of all `clues`. The known `cases` stay whole, and may be joined."""
    members = defaultdict(list)
    for digest, key in cases.items():
        members[key].append(digest)
    return find_cases(clues, [*members.values(), *near_copies])


def attach_cases(
    cases: Mapping[str, str], clues: Sequence[CaseClue], near_copies: Iterable[Sequence[str]]
) -> tuple[dict[str, str], set[str]]:
    """Add the images of `clues` that `cases` lacks, and leave the known cases as they are.

    Also return the new digests that belong to several known cases, which no split can honour.
    """
    joint = joint_cases(cases, clues, near_copies)
    known_keys = defaultdict(set)
    for digest, key in cases.items():
        known_keys[joint[digest]].add(key)
    new = {digest: known_keys[key] or {key} for digest, key in joint.items() if digest not in cases}
    bridges = {digest for digest, keys in new.items() if len(keys) > 1}
    return {**cases, **{digest: min(keys) for digest, keys in new.items()}}, bridges


def _specific_captions(clues: Sequence[CaseClue]) -> set[str]:
    """Return the captions that several images share, other than by chance.

    Captions that come from templates repeat by chance, so that valid shares many with train. In
    such data, only a caption with a rare word is specific.
    """
    counts = Counter(clue.caption for clue in clues)
    shared = {text for text, n in counts.items() if n > 1 and len(text.split()) > _GENERIC_WORDS}
    of_train = shared & {clue.caption for clue in clues if clue.split == "train"}
    in_train = [clue.caption in of_train for clue in clues if clue.split == "valid"]
    if sum(in_train) <= _TEMPLATED_SHARE * len(in_train):
        return shared
    uses = Counter(word for text in counts for word in set(text.split()))
    rare = max(1, _RARE_WORD_SHARE * len(counts))
    return {text for text in shared if any(uses[word] <= rare for word in text.split())}


def _in_order(groups: Iterable[Iterable[str]]) -> list[list[str]]:
    """Sort the groups, the smallest first, so that the order of files and rows has no effect."""
    return sorted(map(sorted, groups), key=lambda group: (len(group), group))


def _join(digests: set[str], groups: Iterable[Sequence[str]]) -> dict[str, str]:
    largest = min(_LARGEST_CASE, max(2, _LARGEST_SHARE * len(digests)))
    key_of = {digest: digest for digest in digests}
    members = {digest: [digest] for digest in digests}
    for group in groups:
        keys = {key_of[digest] for digest in group if digest in digests}
        if len(keys) > 1 and sum(len(members[key]) for key in keys) <= largest:
            case = [digest for key in keys for digest in members.pop(key)]
            members[min(keys)] = case
            key_of |= dict.fromkeys(case, min(keys))
    return key_of
