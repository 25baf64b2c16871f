"""Holds a small model's captions to the wording and the anatomy that real captions have."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from clefkit_plugins.metrics.support import Claim, claims, terms

_TOKEN = re.compile(r"[\w-]+|[^\w\s]")
# Few pairs of an opening and a claim are in a small corpus, so trigrams need not span the verb.
_VERB = re.compile(r"show\w*")
_NEXT_PHRASE = re.compile(r"\.? (?=(?:of|in|with|and|show\w*|demonstrat\w*|reveal\w*) |\()|\. ")
_IN_BRACKETS = re.compile(r"\([^()]*\)")
_OF_THE_PATIENT = re.compile(r"of (?:the|a) patient(?:\.?$| show)")


class Attested:
    """Knows the training captions' bigrams and trigrams, and which terms they have together.

    `cuts` gives a caption's beginnings, whose endings count as attested too.
    """

    def __init__(self, corpus: Sequence[str], cuts: Callable[[str], Iterable[str]]) -> None:
        self._ngrams: set[str] = set()
        self._captions_with: defaultdict[Claim, set[int]] = defaultdict(set)
        for at, caption in enumerate(corpus):
            self._ngrams.update(_ngrams(_tokens(caption)))
            for cut in cuts(caption):
                self._ngrams.update(_ngrams(_tokens(cut)[-3:]))
            for term in terms(caption):
                self._captions_with[term].add(at)

    def __contains__(self, caption: str) -> bool:
        """Say whether its n-grams are known, and one training caption has all its terms."""
        if not (self._ngrams.issuperset(_ngrams(_tokens(caption))) and _each_phrase_adds(caption)):
            return False
        having = sorted((self._captions_with[term] for term in terms(caption)), key=len)
        return bool(having and set.intersection(*having))


def _tokens(caption: str) -> list[str]:
    """Return them as written, after an empty one for the start, and always with a full stop."""
    return ["", *_TOKEN.findall(caption.rstrip(". ")), "."]


def _ngrams(tokens: Sequence[str]) -> Iterator[str]:
    for at in range(len(tokens) - 1):
        yield " ".join(tokens[at : at + 2])
        if not any(map(_VERB.fullmatch, trigram := tokens[at : at + 3])):
            yield " ".join(trigram)


def _each_phrase_adds(caption: str) -> bool:
    """Say whether each phrase has terms of its own: `showing the study` has none.

    An abbreviation in brackets may repeat a term, and `X-ray of the patient` is a usual opening.
    """
    said: set[Claim] = set()
    for at, phrase in enumerate(_NEXT_PHRASE.split(caption)):
        own = claims(phrase) if _IN_BRACKETS.match(phrase) else terms(phrase)
        is_usual = at == 1 and (re.match(r"\([A-Z]+\)", phrase) or "patient" in phrase)
        if not is_usual and (not own or own & said):
            return False
        said |= own
    return "patient" not in caption or bool(_OF_THE_PATIENT.search(caption))
