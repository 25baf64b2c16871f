"""A word-level vocabulary that preserves case, digits, punctuation and spacing."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from clefkit.nn.generation.step import VocabularyInfo

_SPECIAL_TOKENS = ("<start>", "<end>", "<unknown>")

# A punctuation token includes the spaces beside it, so `3.5` and `mass (arrow)` decode as written.
_TOKEN = re.compile(r"\w+| ?[^\w\s] ?")
_WORD = re.compile(r"\w")


class WordVocabulary:
    """Words and punctuation marks, after three special tokens. An ID is an index into `tokens`.

    Build one with `WordVocabulary().extended(captions, min_count)`. To store it, store `tokens`.
    """

    start, end, unknown = range(3)

    def __init__(self, tokens: Sequence[str] = _SPECIAL_TOKENS) -> None:
        self.tokens = list(tokens)
        self._ids = {token: token_id for token_id, token in enumerate(tokens)}
        self._uncased_ids = {token.lower(): self._ids[token] for token in reversed(tokens)}

    def __len__(self) -> int:
        return len(self.tokens)

    def extended(
        self, captions: Iterable[str], min_count: int, limit: int | None = None
    ) -> "WordVocabulary":
        """Add the captions' `limit` commonest tokens, of those seen `min_count` times.

        A casing that is left out counts towards the word's commonest. No token is ever removed.
        """
        spellings: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)
        counts = Counter(token for caption in captions for token in _split(caption))
        for token, count in counts.most_common():
            spellings[token.lower()].append((token, count))
        totals: Counter[str] = Counter()
        for (commonest, count), *others in spellings.values():
            totals[commonest] = count + sum(times for _, times in others)
            totals.update(dict(others))
        kept = {token for token, count in totals.most_common(limit) if count >= min_count}
        added = (token for token in totals if token in kept)
        return WordVocabulary(list(dict.fromkeys([*self.tokens, *added])))

    def encode(self, text: str) -> list[int]:
        """Return a text's token IDs, with no start or end token."""
        return [
            self._ids.get(token, self._uncased_ids.get(token.lower(), self.unknown))
            for token in _split(text)
        ]

    def decode(self, ids: Iterable[int]) -> str:
        """Return readable text, with no special tokens."""
        text = ""
        for token in (self.tokens[token_id] for token_id in ids if token_id > self.unknown):
            text += f" {token}" if _WORD.match(text[-1:]) and _WORD.match(token) else token
        return " ".join(text.split())

    def info(self) -> VocabularyInfo:
        """Describe the vocabulary for `beam_search` and `sample`, which never write `unknown`."""
        texts = (self.decode([token]) for token in range(len(self)))
        banned = (self.start, self.unknown)
        return VocabularyInfo.of(texts, start=self.start, end=self.end, banned=banned)


def _split(text: str) -> list[str]:
    return _TOKEN.findall(" ".join(text.split()))
