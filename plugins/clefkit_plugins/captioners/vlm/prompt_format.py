"""Images, prompts and captions in the form that a vision-language model expects."""

import re
from collections.abc import Sequence
from inspect import signature
from threading import Lock
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from clefkit.api import UsageError
from clefkit_plugins.generation.search import VocabularyInfo

IGNORED = -100

_SYMBOL = re.compile(r"<[^<>\s]{2,}>|\[unused\d+\]")
_REPLY = "Xyzzy"


class PromptFormat:
    """A model's way to frame a prompt, and to begin and end its reply."""

    def __init__(self, processor: Any, model: Any) -> None:
        self._processor = processor
        self._tokenizer = tokenizer = processor.tokenizer
        self._config = config = model.config
        self._lock = Lock()  # Padding changes the tokenizer, and batches load in a thread.
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self.chats = processor.chat_template is not None
        language = getattr(config, "text_config", config)
        self.has_encoder: bool = config.is_encoder_decoder or language.is_encoder_decoder
        self.pads_left = self.has_encoder or "position_ids" in signature(model.forward).parameters
        """Padding before a prompt shifts its positions, unless the model can be told them."""
        added = tokenizer.added_tokens_decoder.items()
        self._reserved: dict[int, str] = {
            at: token.content
            for at, token in added
            if token.special or _SYMBOL.fullmatch(token.content)
        }
        self._lead, self.end = self._reply_frame()
        self._text_config = config.get_text_config(decoder=True)
        self.outputs: int = min(len(tokenizer), self._text_config.vocab_size)
        settings = model.generation_config
        starts = (getattr(one, "decoder_start_token_id", None) for one in (settings, language))
        self._start = next((at for at in starts if at is not None), settings.bos_token_id)
        own = settings.eos_token_id
        ends = {self.end, tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])}
        self.ends: list[int] = sorted(at for at in ends - {None} if at < self.outputs)

    def symbols(self) -> VocabularyInfo:
        texts = self._tokenizer.backend_tokenizer.decode_batch(
            [[at] for at in range(self.outputs)], skip_special_tokens=False
        )
        banned = [
            at for at, text in enumerate(texts) if at in self._reserved or _SYMBOL.fullmatch(text)
        ]
        return VocabularyInfo.of(texts, start=self.end, end=self.end, banned=banned)

    def tokens(self, caption: str) -> tuple[list[int], bool]:
        """Return a caption's tokens with no end, and whether the vocabulary could spell it all."""
        text = self._lead + self._defused(" ".join(caption.split()))
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        known = [at for at in ids if at not in self._reserved]
        return known, known == ids

    def questions(
        self, images: Sequence[Image.Image], prompts: Sequence[str], room: int
    ) -> dict[str, Tensor]:
        """Return the arguments of `generate`, for replies of up to `room` tokens."""
        inputs = self._process(images, prompts, room, "right" if self.has_encoder else "left")
        # BLIP's `generate` cuts the closing token itself.
        if self._closes(inputs["input_ids"][0]) and self._config.model_type != "blip":
            inputs |= {key: inputs[key][:, :-1] for key in self._fills() if key in inputs}
        return inputs

    def lessons(
        self,
        images: Sequence[Image.Image],
        prompts: Sequence[str],
        replies: Sequence[Sequence[int]],
    ) -> dict[str, Tensor]:
        """Return the arguments of `forward`, and `targets`: what its last logits should predict."""
        inputs = self._process(images, prompts, max(map(len, replies)), "right")
        answers = [torch.tensor(reply) for reply in replies]
        if self.has_encoder:
            shifted = [torch.tensor([self._start, *reply[:-1]]) for reply in replies]
            inputs["decoder_input_ids"] = _padded(shifted, self._tokenizer.pad_token_id)
            return inputs | {"targets": _padded(answers, IGNORED)}
        masks = inputs["attention_mask"].bool()
        rows = [row[mask] for row, mask in zip(inputs["input_ids"], masks, strict=True)]
        lengths = [len(row) - self._closes(row) for row in rows]
        for key, fill in self._fills().items():
            if key in inputs:
                joined = [
                    torch.cat([row[mask][:length], _filled(answer[:-1], fill).to(row.dtype)])
                    for row, mask, length, answer in zip(
                        inputs[key], masks, lengths, answers, strict=True
                    )
                ]
                inputs[key] = _padded(joined, self._tokenizer.pad_token_id if fill is None else 0)
        if self._config.model_type == "blip":  # Its `generate` does the same.
            inputs["input_ids"][:, 0] = self._text_config.bos_token_id
        targets = [
            torch.cat([torch.full([length - min(lengths)], IGNORED), answer])
            for length, answer in zip(lengths, answers, strict=True)
        ]
        return inputs | {"targets": _padded(targets, IGNORED)}

    def _fills(self) -> dict[str, int | None]:
        """The inputs that have an entry for each token, and their value in a reply."""
        # PaliGemma lets tokens of type 0 see the future. For Gemma 3, those are of type 1.
        kind = int(self._config.model_type == "paligemma")
        return {
            "input_ids": None,
            "attention_mask": 1,
            "token_type_ids": kind,
            "mm_token_type_ids": 0,
        }

    def _process(
        self, images: Sequence[Image.Image], prompts: Sequence[str], room: int, side: str
    ) -> dict[str, Tensor]:
        texts, start = [self._defused(prompt) for prompt in prompts], self._tokenizer.bos_token
        with self._lock:
            texts = [self._chat(text) for text in texts] if self.chats else texts
            found = self._processor(
                images=[[image] for image in images] if self.chats else list(images),
                text=texts,
                padding=True,
                padding_side=side,
                return_tensors="pt",
                **({"add_special_tokens": False} if start and texts[0].startswith(start) else {}),
            )
        found.pop("labels", None)
        length = found["input_ids"].shape[1]
        limit = getattr(self._text_config, "max_position_embeddings", None)
        if limit and (max(length, room) if self.has_encoder else length + room) > limit:
            raise UsageError(
                f"A prompt of {length} tokens and a caption of {room} do not fit in the model's "
                f"{limit} positions. Lower neighbours, max_tokens or train_tokens."
            )
        return {key: value for key, value in found.items() if isinstance(value, Tensor)}

    def _closes(self, prompt: Tensor) -> bool:
        """Say whether the tokenizer has put an end after the prompt, as BERT's does."""
        return (
            not self.chats
            and not self.has_encoder
            and int(prompt[-1]) == self._tokenizer.sep_token_id
        )

    def _chat(self, prompt: str, reply: str | None = None) -> str:
        turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
        if reply:
            turns.append({"role": "assistant", "content": [{"type": "text", "text": reply}]})
        return str(self._processor.apply_chat_template(turns, add_generation_prompt=not reply))

    def _reply_frame(self) -> tuple[str, int]:
        """Return the space before a reply, if any, and the token that ends it."""
        tokenizer = self._tokenizer
        end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        if not self.chats:
            return "", end
        before, _, after = self._chat("?", _REPLY).partition(_REPLY)
        lead = " " if before.endswith(" ") and not self._chat("?").endswith(" ") else ""
        # A turn's end is often not the tokenizer's own.
        closing = tokenizer(after, add_special_tokens=False)["input_ids"]
        return lead, next((at for at in closing if at in self._reserved), end)

    def _defused(self, text: str) -> str:
        """Keep an `<image>` in a caption from counting as one."""
        for symbol in self._reserved.values():
            text = text.replace(symbol, f"{symbol[0]} {symbol[1:]}")
        return text


def _filled(tokens: Tensor, fill: int | None) -> Tensor:
    return tokens if fill is None else torch.full_like(tokens, fill)


def _padded(rows: list[Tensor], padding: int) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=padding)
