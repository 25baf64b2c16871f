"""Finds the findings that a system names for far more images than the references do.

English captions name the kind of image and the region before their verb, as in `CT of the chest
showing`, and anatomy after `in the` or the like. A word that mostly stands elsewhere, in real
captions or in the system's own, counts as a finding.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, islice

from clefkit.api import caption_terms, clinical_phrases
from clefkit.api.phrases import Terms
from clefkit.store.manifest import OvernamedFinding

_VERB = re.compile(
    r"\b(?:show|demonstrat|reveal|depict|indicat|illustrat|display|confirm)(?:e?s?|ed|ing)\b",
    re.IGNORECASE,
)
_PLACE = re.compile(r"\b(?:of|in|on|at|to|from|into|within|through) the $", re.IGNORECASE)
_LEAST_EXCESS = 0.05
_STANDARD_ERRORS = 3
_MOST_SHOWN = 5
# Enough to place any word that is named for one image in twenty.
_MOST_EXAMPLES = 5000

_Votes = Counter[tuple[str, bool]]


class Findings:
    """Compares captions with the `references`, which with `training` show what a finding is."""

    def __init__(self, references: Mapping[str, object], training: Iterable[object]) -> None:
        self._references = {key: str(caption) for key, caption in references.items()}
        self._examples = list(
            map(str, islice(chain(training, references.values()), _MOST_EXAMPLES))
        )

    def overnamed(self, captions: Mapping[str, object]) -> list[OvernamedFinding]:
        """Return the findings with the largest excess, if that is 5 points and beyond chance."""
        texts = {key: str(captions[key]) for key in self._references if key in captions}
        written: defaultdict[Terms, Counter[str]] = defaultdict(Counter)
        for terms, word, _ in chain.from_iterable(map(_words, texts.values())):
            written[terms][word.lower()] += 1
        own = [caption_terms(text) for text in texts.values()]
        gold = [caption_terms(self._references[key]) for key in texts]
        # A system's caption with no verb may have been cut before it.
        own_votes = _votes(texts.values(), opening_share=1)
        least, found = _LEAST_EXCESS * len(texts), []
        for terms, spellings in written.items():
            if spellings.total() < least:
                continue
            named, true = (
                {at for at, has in enumerate(side) if terms <= has} for side in (own, gold)
            )
            excess = len(named) - len(true)
            # McNemar's test: only the images on which the two disagree tell anything.
            if excess < max(least, _STANDARD_ERRORS * math.sqrt(len(named ^ true))):
                continue
            if any(sum(votes[term] for term in terms) > 0 for votes in (self._votes, own_votes)):
                found.append(
                    OvernamedFinding(
                        word=spellings.most_common(1)[0][0],
                        captions=len(named) / len(texts),
                        references=len(true) / len(texts),
                    )
                )
        return sorted(found, key=lambda finding: -finding.excess)[:_MOST_SHOWN]

    @cached_property
    def _votes(self) -> _Votes:
        return _votes(self._examples, opening_share=0.5)


def describe(findings: Iterable[OvernamedFinding]) -> str:
    return "; ".join(
        f'"{finding.word}": {finding.captions:.0%} of captions, '
        f"{finding.references:.0%} of references"
        for finding in findings
    )


def _votes(captions: Iterable[str], opening_share: float) -> _Votes:
    """Return how many more times each stem stands where a finding does than elsewhere.

    Of a caption with no verb, the first `opening_share` counts as what comes before it.
    """
    votes: _Votes = Counter()
    for caption in captions:
        opening = verb.start() if (verb := _VERB.search(caption)) else opening_share * len(caption)
        for terms, _, start in _words(caption):
            is_place = _PLACE.search(caption, max(start - 20, 0), start)
            votes.update(dict.fromkeys(terms, -1 if start < opening or is_place else 1))
    return votes


def _words(caption: str) -> Iterator[tuple[Terms, str, int]]:
    """Yield each word that is not negated: its terms, its text, and where its phrase starts."""
    for phrase in clinical_phrases(caption):
        for start, end in phrase.spans:
            for word in caption[start:end].split():
                if (terms := caption_terms(word)) and terms <= phrase.terms:
                    yield terms, word, start
