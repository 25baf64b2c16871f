"""Turns captions into the token IDs of a transformers model, and IDs into readable captions."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer, decoders, models

from clefkit_plugins.text.spelling import learn_spellings, restore_case, restore_spacing

_RESERVED_PIECE = re.compile(r"\[unused\d+\]")
# Control characters, and what is left of a character whose bytes were cut off.
_UNREADABLE = re.compile(r"[\x00-\x08\x0e-\x1b\x7f-\x9f\ufffd]")
_RARE_PIECE_SCORE = -15.0


@dataclass(frozen=True)
class _Settings:
    start_id: int
    end_id: int
    pad_id: int
    mask_id: int | None
    spellings: dict[str, str] = field(default_factory=dict)


class CaptionTokenizer:
    """One face for the tokenizers of GPT-2, BART, BERT and T5.

    GPT-2 starts, ends and pads with one token, so mask by length and never by `pad_id`.
    """

    def __init__(self, pieces: Tokenizer, settings: _Settings) -> None:
        self._pieces = pieces
        self._settings = settings
        self.start_id, self.end_id = settings.start_id, settings.end_id
        self.pad_id, self.mask_id = settings.pad_id, settings.mask_id
        pieces.no_padding()
        pieces.no_truncation()
        pieces.encode_special_tokens = True  # A `<s>` in a caption is text.
        self.opening_ids: list[int] = pieces.encode("").ids[:-1]
        added = pieces.get_added_tokens_decoder()
        self._special = {at for at, token in added.items() if token.special}
        self._splits_punctuation = isinstance(pieces.model, models.WordPiece)
        self._loses_case = self._normalised("A") == "a"
        if self._splits_punctuation:
            pieces.decoder = decoders.WordPiece(cleanup=False)
            vocabulary = pieces.get_vocab().items()
            self._special |= {at for piece, at in vocabulary if _RESERVED_PIECE.fullmatch(piece)}

    @classmethod
    def wrap(cls, tokenizer: Any) -> Self:
        """Take over a transformers tokenizer."""
        end = _first(tokenizer.eos_token_id, tokenizer.sep_token_id)
        settings = _Settings(
            start_id=_first(
                tokenizer.bos_token_id, tokenizer.cls_token_id, tokenizer.pad_token_id, end
            ),
            end_id=end,
            pad_id=_first(tokenizer.pad_token_id, end),
            mask_id=tokenizer.get_added_vocab().get(tokenizer.mask_token or "<extra_id_0>"),
        )
        return cls(Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()), settings)

    @classmethod
    def load(cls, folder: Path) -> Self:
        settings = json.loads((folder / "tokenization.json").read_text("utf-8"))
        return cls(Tokenizer.from_file(str(folder / "tokenizer.json")), _Settings(**settings))

    def save(self, folder: Path) -> None:
        self._pieces.save(str(folder / "tokenizer.json"), pretty=False)
        (folder / "tokenization.json").write_text(json.dumps(asdict(self._settings)), "utf-8")

    def __len__(self) -> int:
        return int(self._pieces.get_vocab_size())

    def adapted_to(self, captions: Sequence[str]) -> Self:
        """Return a tokenizer that has every character of these captions, and knows their case."""
        state = json.loads(self._pieces.to_str())
        model = state["model"]
        characters = {character for caption in captions for character in _tidy(caption)} - {" "}
        known = self._pieces.get_vocab()
        # New pieces take the next IDs, so tokens that were added on top of the model go in first.
        on_top = [self._pieces.id_to_token(at) for at in range(len(model["vocab"]), len(self))]
        if model["type"] == "Unigram" and not self._loses_case:
            state["normalizer"] = None  # T5's would turn `cm²` into `cm2`.
            missing = sorted(characters - set(known))
            model["vocab"] += [[piece, _RARE_PIECE_SCORE] for piece in on_top + missing]
        elif model["type"] == "WordPiece":
            characters = set(self._normalised("".join(characters))) - {" "}
            inner = {model["continuing_subword_prefix"] + one for one in characters}
            missing = sorted((characters | inner) - set(known))
            model["vocab"] |= {
                piece: at for at, piece in enumerate(on_top + missing, len(model["vocab"]))
            }
        learned = learn_spellings(captions, self._normalised) if self._loses_case else {}
        settings = replace(self._settings, spellings=self._settings.spellings | learned)
        return type(self)(Tokenizer.from_str(json.dumps(state)), settings)

    def encode(self, text: str) -> list[int]:
        """Return a text's tokens, with no start, end or unknown token."""
        ids = self._pieces.encode(_tidy(text), add_special_tokens=False).ids
        return [at for at in ids if at not in self._special]

    def frame(self, ids: Sequence[int], max_tokens: int) -> list[int]:
        """Cut tokens, and put around them what an encoder of this model expects."""
        room = max_tokens - len(self.opening_ids) - 1
        return [*self.opening_ids, *ids[:room], self.end_id]

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of these tokens, passing over all that `banned_ids` lists and the end."""
        text = _tidy(self._pieces.decode([at for at in ids if at not in self._special]))
        if self._splits_punctuation:
            text = restore_spacing(text.removeprefix("##"))
        return restore_case(text, self._settings.spellings) if self._loses_case else text

    def banned_ids(self, outputs: int) -> list[int]:
        """Return which of a model's `outputs` are neither text nor the end token."""
        return sorted(self._special.union(range(len(self), outputs)) - {self.end_id})

    def _normalised(self, text: str) -> str:
        normalizer = self._pieces.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text


def _tidy(text: str) -> str:
    return " ".join(_UNREADABLE.sub("", text).split())


def _first(*ids: int | None) -> int:
    for found in ids:
        if found is not None:
            return found
    raise ValueError("its tokenizer has no token that ends a text")
