"""A stand-in for the organisers' `medcat` that needs no licence: it looks for concepts' names."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from clefkit.api import (
    Evaluation,
    Metric,
    Reporter,
    UnavailableError,
    f1_from_counts,
    negated_spans,
)
from clefkit_plugins.metrics.text import shared_counts

if TYPE_CHECKING:
    from clefkit_plugins.metrics.text import Floats

Words = tuple[str, ...]
Mention = tuple[Words, bool]
"""A name, and whether the caption negates it."""

_WORD = re.compile(r"[^\W_]+")
# What UMLS adds to a name and no caption says: `Entire femur (body structure)`, `Stent, device`.
_WRAPPING = re.compile(
    r"^(?:(?:bone )?structure of|entire) "
    r"|(?: structure|,? nos|, unspecified|, device| - .*)?(?: \(.*\))?$"
)
# One form for a singular and its plural: arteries and artery, masses and mass, lobes and lobe.
_PLURALS = ((r"(?<=..)ies$", "y"), (r"(?<=ss|us|ch|sh)es$", ""), (r"(?<=..[^siu])s$", ""))


class ConceptF1(Metric):
    """F1 of the data set's concept names that occur in a caption and in its reference.

    An unofficial stand-in for `medcat` that needs no licence. Its agreement with `medcat` is
    unknown. The names come from the data's table, such as `cui_mapping.csv`, and the signature
    holds their hash. Images whose reference has no name are left out.

    Names match as whole words, the longest first, ignoring case, regular plurals and `the`. UMLS's
    own wording is removed: `Structure of left kidney` matches "left kidney", and `Hernia, Inguinal`
    matches "inguinal hernia". It knows no synonyms, so "CT" is not `X-Ray Computed Tomography`.

    A negated name matches only a negated one. The rules are for English:

    - "No effusion or pneumothorax" negates both.
    - "No mass and effusion" negates only the mass, as "and" may start a new statement.
    - "The mass in the liver is no longer visible" negates the mass, and not the liver.
    - "CT without contrast shows a mass" negates only the contrast.
    - "No change in the effusion; cannot exclude a mass" negates neither.
    """

    name = "concept_f1"
    task = "captions"
    needs_names = True
    revision = 2

    optional: bool = False
    """As a reward or a utility: if the data has no concept names, count for nothing."""
    negation: bool = True
    """Tell `no effusion` from `effusion`. The organisers' `medcat` does not."""

    def settings(self) -> Mapping[str, Any]:
        """Return the options of the score's signature: those that are not at their defaults."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def can_lack_names(self) -> bool:
        return self.optional

    def measure(self, evaluation: Evaluation[str], reporter: Reporter) -> Iterator[float | None]:
        if not (evaluation.names or self.optional):
            raise UnavailableError(f"'{self.name}' needs the concepts' names, as Evaluation.names.")
        finder = _finder(tuple(evaluation.names.values()), self.negation)
        for predicted, gold in zip(evaluation.predicted, evaluation.gold, strict=True):
            found, true = finder.names_in(predicted), finder.names_in(gold)
            # Counting such an image as 1 for a caption that names nothing would reward silence.
            yield float(f1_from_counts(len(found & true), len(found), len(true))) if true else None

    def table(
        self, captions: Sequence[str], references: Sequence[str], names: Mapping[str, str]
    ) -> "Floats":
        """Return the score of every pair (captions x references), and 0 in place of None."""
        find = _finder(tuple(names.values()), self.negation).names_in
        shared, found, true = shared_counts(list(map(find, captions)), list(map(find, references)))
        scores: Floats = 2 * shared / (found + true).clip(min=1)
        return scores


class NameFinder:
    def __init__(self, names: Iterable[str], negation: bool = True) -> None:
        self._negation = negation
        self._by_first_word: dict[str, list[Words]] = {}
        for words in sorted(filter(None, map(_as_in_a_caption, names)), key=len, reverse=True):
            self._by_first_word.setdefault(words[0], []).append(words)
        # Rewards and consensus compare each text many times in a row.
        self.names_in = lru_cache(maxsize=16_384)(self._find)

    def _find(self, caption: str) -> frozenset[Mention]:
        """Take the longest name at each word: `pleural effusion` is not also `effusion`.

        Its first word says whether it is negated, so `migraine without aura` is not.
        """
        words, found, at = _words(caption), set(), 0
        negated = _negated_words(caption, words) if self._negation else ()
        while at < len(words):
            names = self._by_first_word.get(words[at], ())
            if longest := next((name for name in names if words[at : at + len(name)] == name), ()):
                found.add((longest, at in negated))
            at += len(longest) or 1
        return frozenset(found)


_finder = lru_cache(maxsize=2)(NameFinder)


def _negated_words(caption: str, words: Words) -> set[int]:
    """Return the indices of the `words` that are in a negated phrase, or follow `non`."""
    negated = {at + 1 for at, word in enumerate(words) if word == "non"}
    for start, end in negated_spans(caption):
        negated.update(range(len(_words(caption[:start])), len(_words(caption[:end]))))
    return negated


def _as_in_a_caption(name: str) -> Words:
    """Return a name's words in the order that a caption has them.

    UMLS inverts some names: `Hernia, Inguinal` is an inguinal hernia. Lists stay in order.
    """
    parts = _WRAPPING.sub("", name.lower().strip()).split(", ")
    is_list = parts[-1].startswith(("and ", "or "))
    return _words(" ".join(parts if is_list else reversed(parts)))


def _words(text: str) -> Words:
    return tuple(_singular(word) for word in _WORD.findall(text.lower()) if word != "the")


@lru_cache(maxsize=65_536)
def _singular(word: str) -> str:
    for ending, singular in _PLURALS:
        if (shorter := re.sub(ending, singular, word)) != word:
            return shorter
    return word
