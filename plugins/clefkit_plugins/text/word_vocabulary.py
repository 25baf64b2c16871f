"""A word-level vocabulary that preserves case, digits, punctuation and spacing."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

START, END, UNKNOWN = range(3)
_SPECIAL_TOKENS = ("<start>", "<end>", "<unknown>")

# A punctuation token includes the spaces beside it, so `3.5` and `mass (arrow)` decode as written.
_TOKEN = re.compile(r"\w+| ?[^\w\s] ?")
_WORD = re.compile(r"\w")


class WordVocabulary:
    def __init__(self, tokens: Sequence[str] = _SPECIAL_TOKENS) -> None:
        self.tokens = list(tokens)
        self._ids = {token: token_id for token_id, token in enumerate(tokens)}
        self._uncased_ids = {token.lower(): self._ids[token] for token in reversed(tokens)}

    def __len__(self) -> int:
        return len(self.tokens)

    def extended(self, captions: Iterable[str], min_count: int) -> "WordVocabulary":
        """Add tokens seen `min_count` times. Rare casings count towards a word's commonest."""
        spellings: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)
        counts = Counter(token for caption in captions for token in _split(caption))
        for token, count in counts.most_common():
            spellings[token.lower()].append((token, count))
        frequent = [
            token
            for forms in spellings.values()
            if sum(count for _, count in forms) >= min_count
            for rank, (token, count) in enumerate(forms)
            if rank == 0 or count >= min_count
        ]
        return WordVocabulary(list(dict.fromkeys([*self.tokens, *frequent])))

    def encode(self, text: str) -> list[int]:
        return [
            self._ids.get(token, self._uncased_ids.get(token.lower(), UNKNOWN))
            for token in _split(text)
        ]

    def decode(self, ids: Iterable[int]) -> str:
        text = ""
        for token in (self.tokens[token_id] for token_id in ids if token_id > UNKNOWN):
            text += f" {token}" if _WORD.match(text[-1:]) and _WORD.match(token) else token
        return " ".join(text.split())


def _split(text: str) -> list[str]:
    return _TOKEN.findall(" ".join(text.split()))
