"""Tells a caption's findings from its other terms, by where they stand.

English captions name the kind of image and the region before their verb, as in `CT of the chest
showing`, and anatomy after `in the` or the like. A word that mostly stands elsewhere, in real
captions or in the system's own, counts as a finding.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from clefkit.api.phrases import Terms, caption_terms, clinical_phrases

_VERB = re.compile(
    r"\b(?:show|demonstrat|reveal|depict|indicat|illustrat|display|confirm)(?:e?s?|ed|ing)\b",
    re.IGNORECASE,
)
_PLACE = re.compile(r"\b(?:of|in|on|at|to|from|into|within|through) the $", re.IGNORECASE)
# Enough to place any word that is named for one image in twenty.
_MOST_EXAMPLES = 5000

Votes = Counter[tuple[str, bool]]


def finding_votes(captions: Iterable[str], opening_share: float = 0.5) -> Votes:
    """Return how many more times each stem stands where a finding does than elsewhere.

    Of a caption with no verb, the first `opening_share` counts as what comes before it.
    """
    votes: Votes = Counter()
    for caption in islice(captions, _MOST_EXAMPLES):
        opening = verb.start() if (verb := _VERB.search(caption)) else opening_share * len(caption)
        for terms, _, start in present_words(caption):
            is_place = _PLACE.search(caption, max(start - 20, 0), start)
            votes.update(dict.fromkeys(terms, -1 if start < opening or is_place else 1))
    return votes


def present_words(caption: str) -> Iterator[tuple[Terms, str, int]]:
    """Yield each word that is not negated: its terms, its text, and where its phrase starts."""
    for phrase in clinical_phrases(caption):
        for start, end in phrase.spans:
            for word in caption[start:end].split():
                if (terms := caption_terms(word)) and terms <= phrase.terms:
                    yield terms, word, start
