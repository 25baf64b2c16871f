"""Keeps the candidates whose claims the pseudo-references bear out."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from clefkit.api import caption_terms, finding_votes
from clefkit_plugins.ensemblers.pool import References
from clefkit_plugins.metrics.support import POINTER, claims

_MAJORITY = 0.5
_SHARE_FOR_OTHER_TERMS = 0.25


class ClaimCheck:
    """A finding needs `margin` more of an image's pseudo-references than of training captions.

    So a common finding is not named merely for being common. A majority is always enough. Any other
    term, such as the modality or an organ, needs only a quarter of the margin.
    """

    def __init__(self, corpus: Sequence[str], margin: float) -> None:
        votes = finding_votes(corpus)
        counts = Counter(claim for caption in corpus for claim in claims(caption))
        self._margin = margin
        self._needed = {
            claim: min(_MAJORITY, count / len(corpus) + margin)
            if votes[claim] > 0 or claim == POINTER
            else _SHARE_FOR_OTHER_TERMS * margin
            for claim, count in counts.items()
        }

    def supported(self, candidates: Sequence[str], references: References) -> list[str]:
        """Return the candidates with no unsupported claim, or else those with the fewest.

        A candidate that claims nothing is left out, unless all are such.
        """
        shares: defaultdict[tuple[str, bool], float] = defaultdict(float)
        for reference, probability in references.items():
            for claim in claims(reference):
                shares[claim] += probability
        # A term that no training caption has may be a finding.
        needed, unseen = self._needed, min(_MAJORITY, self._margin)
        kept = {claim for claim, share in shares.items() if share >= needed.get(claim, unseen)}
        telling = [text for text in candidates if caption_terms(text)] or candidates
        faults = [len(claims(text) - kept) for text in telling]
        fewest = min(faults)
        return [text for text, count in zip(telling, faults, strict=True) if count == fewest]
