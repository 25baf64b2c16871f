"""Candidates that stop early and well: at a clause's end, and before an unsupported claim.

The rules for words are English.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import takewhile

from clefkit.api import Grammar, finding_votes
from clefkit_plugins.ensemblers.attested import Attested
from clefkit_plugins.ensemblers.pool import References
from clefkit_plugins.metrics.support import POINTER, Claim, claims, terms, without_synonyms

# Not `to` or `for`, which mostly complete a word: `adjacent to`, `2 to 3`, `negative for`.
_OPENERS_TEXT = """
    of in on at with without from and after before during through which that
    shows? showed showing demonstrat(?:es?|ed|ing) reveal(?:s|ed|ing)? depict(?:s|ed|ing)?
"""
# A cut comes before a mark, or before a word that opens the next clause or phrase.
_BOUNDARY = re.compile(
    r"(?<!\b\w)(?<!\b\w[a-z])(?<!\b[Ff]ig)\. "  # Not in `E. coli`, `vs. MRI` or `Fig. 2`.
    rf"|[,;:] | \(| (?=(?:{'|'.join(_OPENERS_TEXT.split())}) )"
)
# In characters. All the cuts of a very long text would take quadratic time.
_LONGEST_CUT = 1_000
# What follows these may deny or doubt all that came before, as in `A mass was not found`.
_REVERSAL = re.compile(
    r"\b(?:is|are|was|were|has|have|had|can|could|cannot|not|no longer|ruled out|excluded"
    r"|resolved)\b|\?"
)
# These need what follows, as in `a mass extending into` and `between the aorta and`.
_PARTICIPLE = re.compile(r"(?:ing|ed) (?!of |show|demonstrat|reveal|\()")
_HALF_A_PAIR = re.compile(r"\b(?:between|both|either)\b(?!.* (?:and|or) )")
# Cut short, `no mass in the left lung` would deny more than it did.
_DENIAL = re.compile(
    r"\b(?:[Nn](?:o|ot|either)|[Aa]bsence|[Ll]ack|free$|without(?! (?:\w+ )?contrast))\b[^.;]*$"
)
_SENTENCE_END = re.compile(r"[.;](?: |$)")

_WORD = re.compile(r"\b(?:ct|mri|[^\W\d][\w-]{3,})\b")
_MAY_RECUR = frozenset(["with", "from", "left", "right"])
_IN_BRACKETS = re.compile(r"\([^()]*\)")
_PADDING = re.compile(
    r"\b(?:in|show\w*|reveal\w*|demonstrat\w*) (?:the|an?) (?:patient|case)\b(?! \w)"
    r"|\b(?:of|in|show\w*) (?:the|an?) (?:[\w-]+ ){0,3}(?:image|imaging|view|scan|arrow)\b"
    r"|\bshow\w* (?:the|an?) (?:ct|mri|radiograph|ultrasound|angiogram|ray)\b(?! \w)"
    r"|^\(?\w\)"  # The label of another figure's panel.
)

_MAJORITY = 0.5
_SHARE_FOR_OTHER_TERMS = 0.25


class Candidates:
    """Makes an image's candidates from its pooled captions. `corpus` is the training captions.

    With `clauses`, they include the captions' beginnings, and all must read well. With a `margin`,
    a finding needs a share of the pseudo-references that is this far above its share of the corpus,
    so that it is not named merely for being common. A majority is always enough. Any other term,
    such as the modality or an organ, needs a quarter of the margin. `attested` adds to that check.
    """

    def __init__(
        self, corpus: Sequence[str], *, clauses: bool, margin: float, attested: bool = False
    ) -> None:
        self._grammar, self._margin = Grammar(corpus) if clauses else None, margin
        # Neighbours' captions, and common openings, recur from image to image.
        self._reads_well = lru_cache(maxsize=65_536)(self._check_wording)
        self._attested = Attested(corpus, cuts) if attested and margin else ()
        examples = corpus if margin else ()
        votes = finding_votes(examples)
        self._needed = {
            claim: min(_MAJORITY, count / len(corpus) + margin)
            if votes[claim] > 0 or claim == POINTER
            else _SHARE_FOR_OTHER_TERMS * margin
            for claim, count in Counter(one for text in examples for one in claims(text)).items()
        }

    def of(self, captions: Sequence[str], references: References) -> list[str]:
        """Return the candidates. A check that would leave none is not made."""
        if self._margin:
            supported = self._supported_by(references)
            found = self._passing(captions, lambda text: claims(text) <= supported)
            if telling := list(filter(terms, found)):
                return [text for text in telling if text in self._attested] or telling
        return self._passing(captions, lambda _: True) or list(captions)

    def _passing(self, captions: Sequence[str], is_supported: Callable[[str], bool]) -> list[str]:
        if not self._grammar:
            return list(filter(is_supported, captions))
        beginnings = (cut for text in captions for cut in takewhile(is_supported, cuts(text)))
        texts = dict.fromkeys([*filter(is_supported, captions), *beginnings])
        # The first wins a tie, and no metric tells a caption from the same with a full stop.
        return sorted(filter(self._reads_well, texts), key=lambda text: not text.endswith("."))

    def _supported_by(self, references: References) -> set[Claim]:
        shares: defaultdict[Claim, float] = defaultdict(float)
        for reference, probability in references.items():
            for claim in claims(reference):
                shares[claim] += probability
        unseen = min(_MAJORITY, self._margin)  # What no training caption has may be a finding.
        return {one for one, share in shares.items() if share >= self._needed.get(one, unseen)}

    def _check_wording(self, caption: str) -> bool:
        return not (_is_padded(caption) or (self._grammar and self._grammar.fault(caption)))


def cuts(caption: str) -> Iterator[str]:
    """Yield each beginning of a caption that ends at a boundary, with a full stop.

    No cut says what its caption did not: a subject keeps its verb, and a denial its limits.
    """
    for boundary in _BOUNDARY.finditer(caption, 0, _LONGEST_CUT):
        at = boundary.start()
        start, rest = caption[:at].rstrip(" .,;:"), _SENTENCE_END.split(caption[at:], maxsplit=1)[0]
        is_participle = any(_PARTICIPLE.match(caption, at - size) for size in (2, 3))
        is_unfinished = is_participle or _HALF_A_PAIR.search(start)
        changes_meaning = _REVERSAL.search(rest) or (rest and _DENIAL.search(start))
        if start and not (is_unfinished or changes_meaning):
            yield f"{start}."


def _is_padded(caption: str) -> bool:
    """Find words that add only overlap: `brain MRI showing the brain`, `a mass in the patient`."""
    text = without_synonyms(caption).lower()
    first_sentence = _SENTENCE_END.split(_IN_BRACKETS.sub("", text), maxsplit=1)[0]
    words = [word for word in _WORD.findall(first_sentence) if word not in _MAY_RECUR]
    return len(set(words)) < len(words) or bool(_PADDING.search(text))
