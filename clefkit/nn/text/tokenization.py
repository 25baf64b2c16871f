"""Turns captions into the token IDs of a transformers model, and IDs into readable captions."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer, decoders, models

_RESERVED_PIECE = re.compile(r"\[unused\d+\]")
# Control characters, and U+FFFD, which a truncated UTF-8 sequence decodes to.
_UNREADABLE = re.compile(r"[\x00-\x08\x0e-\x1b\x7f-\x9f\ufffd]")
_RARE_PIECE_SCORE = -15.0
_WORD = re.compile(r"[^\W_]+")
_FIRST_WORD = re.compile(r"(?:^|(?<=[.!?] )(?<!\.\w\. )(?<!\bvs\. ))[^\W_]+")
_SPACING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r'" ([^"]*) "', r'"\1"'),
        (r"(?<=\w) (['\u2019]) (?=s\b)", r"\1"),
        (r"' ([^']*) '", r"'\1'"),
        (r"(?<=\d) ([.:]) (?=\d)", r"\1"),
        (r"(?<=\d) , (?=\d{3}\b)", ","),
        (r"(?<=\b[^\W\d]) \. (?=[^\W\d] \.)", "."),
        (r" ?([-/_\u2010\u2011\u2013\u2014]) ?", r"\1"),
        (r" (?=[.,;:!?%)\]}'\u2019\u201d])", ""),
        (r"(?<=[(\[{#\u2018\u201c]) ", ""),
    ]
]


@dataclass(frozen=True)
class _Settings:
    start_id: int
    end_id: int
    pad_id: int
    mask_id: int | None
    spellings: dict[str, str] = field(default_factory=dict)


class CaptionTokenizer:
    """A common interface to the tokenizers of GPT-2, BART, BERT and T5.

    GPT-2 starts, ends and pads with one token, so mask by length and never by `pad_id`.
    """

    def __init__(self, backend: Tokenizer, settings: _Settings) -> None:
        self._backend = backend
        self._settings = settings
        self.start_id, self.end_id = settings.start_id, settings.end_id
        self.pad_id, self.mask_id = settings.pad_id, settings.mask_id
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # A `<s>` in a caption is text.
        self.opening_ids: list[int] = backend.encode("").ids[:-1]
        added = backend.get_added_tokens_decoder()
        self._special = {token_id for token_id, token in added.items() if token.special}
        self._splits_punctuation = isinstance(backend.model, models.WordPiece)
        self._is_uncased = self._normalised("A") == "a"
        if self._splits_punctuation:
            backend.decoder = decoders.WordPiece(cleanup=False)
            vocabulary = backend.get_vocab().items()
            self._special |= {at for piece, at in vocabulary if _RESERVED_PIECE.fullmatch(piece)}

    @classmethod
    def wrap(cls, tokenizer: Any) -> Self:
        """Build from a copy of a transformers tokenizer."""
        end = _first_id(tokenizer.eos_token_id, tokenizer.sep_token_id)
        settings = _Settings(
            start_id=_first_id(
                tokenizer.bos_token_id, tokenizer.cls_token_id, tokenizer.pad_token_id, end
            ),
            end_id=end,
            pad_id=_first_id(tokenizer.pad_token_id, end),
            mask_id=tokenizer.get_added_vocab().get(tokenizer.mask_token or "<extra_id_0>"),
        )
        return cls(Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()), settings)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read what `save` wrote."""
        settings = json.loads((folder / "tokenization.json").read_text("utf-8"))
        return cls(Tokenizer.from_file(str(folder / "tokenizer.json")), _Settings(**settings))

    def save(self, folder: Path) -> None:
        """Write the tokenizer and its settings, for `load`."""
        self._backend.save(str(folder / "tokenizer.json"), pretty=False)
        (folder / "tokenization.json").write_text(json.dumps(asdict(self._settings)), "utf-8")

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size())

    def adapted_to(self, captions: Sequence[str]) -> Self:
        """Return a tokenizer that has every character of these captions, and knows their case."""
        state = json.loads(self._backend.to_str())
        model = state["model"]
        characters = {character for caption in captions for character in _clean(caption)} - {" "}
        known = self._backend.get_vocab()
        # New pieces take the next IDs, so the added tokens go in first, to keep theirs.
        added = [self._backend.id_to_token(at) for at in range(len(model["vocab"]), len(self))]
        if model["type"] == "Unigram" and not self._is_uncased:
            state["normalizer"] = None  # T5's normaliser would turn `cm²` into `cm2`.
            missing = sorted(characters - set(known))
            model["vocab"] += [[piece, _RARE_PIECE_SCORE] for piece in added + missing]
        elif model["type"] == "WordPiece":
            characters = set(self._normalised("".join(characters))) - {" "}
            suffixes = {model["continuing_subword_prefix"] + letter for letter in characters}
            missing = sorted((characters | suffixes) - set(known))
            model["vocab"] |= {
                piece: at for at, piece in enumerate(added + missing, len(model["vocab"]))
            }
        learned = _learn_spellings(captions, self._normalised) if self._is_uncased else {}
        settings = replace(self._settings, spellings=self._settings.spellings | learned)
        return type(self)(Tokenizer.from_str(json.dumps(state)), settings)

    def encode(self, text: str) -> list[int]:
        """Return a text's tokens, with no start, end or unknown token."""
        ids = self._backend.encode(_clean(text), add_special_tokens=False).ids
        return [token for token in ids if token not in self._special]

    def frame(self, ids: Sequence[int], max_tokens: int) -> list[int]:
        """Add the encoder's special tokens, truncating `ids` to fit `max_tokens` in all."""
        room = max_tokens - len(self.opening_ids) - 1
        return [*self.opening_ids, *ids[:room], self.end_id]

    def decode(self, ids: Iterable[int], *, keep_lines: bool = False) -> str:
        """Return the text of these tokens, skipping special tokens."""
        text = self._backend.decode([at for at in ids if at not in self._special])
        text = "\n".join(map(_clean, text.split("\n"))) if keep_lines else _clean(text)
        if self._splits_punctuation:
            text = _restore_spacing(text.removeprefix("##"))
        return _restore_case(text, self._settings.spellings) if self._is_uncased else text

    def banned_ids(self, vocab_size: int) -> list[int]:
        """Return the IDs that decoding must never choose: all but text and the end token."""
        return sorted(self._special.union(range(len(self), vocab_size)) - {self.end_id})

    def _normalised(self, text: str) -> str:
        normalizer = self._backend.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text


def _restore_spacing(text: str) -> str:
    """Remove the spaces that BERT puts around punctuation, as in `3 . 5` and `x - ray`."""
    for pattern, replacement in _SPACING:
        text = pattern.sub(replacement, text)
    return text


def _learn_spellings(captions: Iterable[str], normalise: Callable[[str], str]) -> dict[str, str]:
    """Map normalised words to their commonest spelling where that differs: `ct` to `CT`."""
    spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for caption in captions:
        for word in _WORD.findall(_FIRST_WORD.sub(_drop_if_capitalised, caption)):
            spellings[normalise(word)][word] += 1
    commonest = {key: counts.most_common(1)[0][0] for key, counts in spellings.items()}
    return {key: word for key, word in commonest.items() if key != word}


def _restore_case(text: str, spellings: Mapping[str, str]) -> str:
    """Spell each word as learned, and open each sentence with a capital."""
    text = _WORD.sub(lambda word: spellings.get(word[0], word[0]), text)
    return _FIRST_WORD.sub(
        lambda word: word[0].capitalize() if word[0].islower() else word[0], text
    )


def _drop_if_capitalised(word: re.Match[str]) -> str:
    """Drop a capitalised first word: its capital says nothing about its usual spelling."""
    return "" if word[0].istitle() and word[0].isalpha() else word[0]


def _clean(text: str) -> str:
    return " ".join(_UNREADABLE.sub("", text).split())


def _first_id(*ids: int | None) -> int:
    for token_id in ids:
        if token_id is not None:
            return token_id
    raise ValueError("its tokenizer has no end-of-text token")
