"""Finds the findings that a system names for far more images than the references do."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import chain

from clefkit.api import caption_terms
from clefkit.api.findings import Votes, finding_votes, present_words
from clefkit.api.phrases import Terms
from clefkit.store.manifest import OvernamedFinding

_LEAST_EXCESS = 0.05
_STANDARD_ERRORS = 3
_MOST_SHOWN = 5


class Findings:
    """Compares captions with the `references`, which with `training` show what a finding is."""

    def __init__(self, references: Mapping[str, object], training: Iterable[object]) -> None:
        self._references = {key: str(caption) for key, caption in references.items()}
        self._examples = map(str, chain(training, references.values()))  # Read once, in part.

    def overnamed(self, captions: Mapping[str, object]) -> list[OvernamedFinding]:
        """Return the findings with the largest excess, if that is 5 points and beyond chance.

        Words match by their stems, and `no mass` names no mass. References often omit the kind of
        image and the region, so those words do not count as findings.
        """
        texts = {key: str(captions[key]) for key in self._references if key in captions}
        written: defaultdict[Terms, Counter[str]] = defaultdict(Counter)
        for terms, word, _ in chain.from_iterable(map(present_words, texts.values())):
            if any(map(str.isalpha, word)):  # A size shows as its unit.
                written[terms][word.lower()] += 1
        own = [caption_terms(text) for text in texts.values()]
        gold = [caption_terms(self._references[key]) for key in texts]
        # A system's caption with no verb may have been cut before it.
        own_votes = finding_votes(texts.values(), opening_share=1)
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
    def _votes(self) -> Votes:
        return finding_votes(self._examples)


def describe(findings: Iterable[OvernamedFinding]) -> str:
    return "; ".join(
        f'"{finding.word}": {finding.captions:.0%} of captions, '
        f"{finding.references:.0%} of references"
        for finding in findings
    )
