"""Images, prompts and captions in the form that a vision-language model expects."""

import re
from collections.abc import Mapping, Sequence
from inspect import signature
from threading import Lock
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from clefkit.api import UsageError, closing_marks
from clefkit.nn import IGNORED, VocabularyInfo

_SPECIAL = re.compile(r"<[^<>\s]{2,}>|\[unused\d+\]")
_PLACEHOLDER = "Xyzzy"
_SWITCH = re.compile(r"\benable_thinking\b|(?<=[ (])thinking(?= is )")
"""The variables by which chat templates turn thinking off."""


class PromptFormat:
    """How one model family formats a prompt, and begins and ends its reply.

    The model's thinking is turned off, unless `verbatim` leaves the chat template as it is.
    """

    def __init__(self, processor: Any, model: Any, *, verbatim: bool = False) -> None:
        self._processor = processor
        self._tokenizer = tokenizer = processor.tokenizer
        self._config = config = model.config
        self._lock = Lock()  # Padding mutates the tokenizer, and batches load in a thread.
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self.is_chat = processor.chat_template is not None
        language = getattr(config, "text_config", config)
        self._is_seq2seq: bool = config.is_encoder_decoder or language.is_encoder_decoder
        self.can_pad = self._is_seq2seq or "position_ids" in signature(model.forward).parameters
        """Left padding shifts a prompt's positions, unless the model takes `position_ids`."""
        added = tokenizer.added_tokens_decoder.items()
        self._special: dict[int, str] = {
            at: token.content
            for at, token in added
            if token.special or _SPECIAL.fullmatch(token.content)
        }
        self._switches = {} if verbatim else _switches_in(processor.chat_template)
        self._closing = ""
        if self.is_chat and not verbatim:
            self._closing = self._end_of_thinking()
        self._reply_prefix, self.end = self._reply_delimiters()
        self._text_config = config.get_text_config(decoder=True)
        self.vocab_size: int = min(len(tokenizer), self._text_config.vocab_size)
        generation = model.generation_config
        starts = (getattr(part, "decoder_start_token_id", None) for part in (generation, language))
        self._start = next((at for at in starts if at is not None), generation.bos_token_id)
        eos = generation.eos_token_id
        ends = {self.end, tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])}
        self.ends: list[int] = sorted(at for at in ends - {None} if at < self.vocab_size)

    @property
    def always_thinks(self) -> bool:
        """Whether the chat template opens a block of thinking, and has no switch for that."""
        return bool(self._closing)

    def symbol(self, token: int) -> str:
        return str(self._tokenizer.convert_ids_to_tokens(token))

    def vocabulary_info(self) -> VocabularyInfo:
        texts = self._tokenizer.backend_tokenizer.decode_batch(
            [[at] for at in range(self.vocab_size)], skip_special_tokens=False
        )
        banned = [
            at for at, text in enumerate(texts) if at in self._special or _SPECIAL.fullmatch(text)
        ]
        return VocabularyInfo.of(texts, start=self.end, end=self.end, banned=banned)

    def encode(self, caption: str) -> tuple[list[int], bool]:
        """Return a caption's tokens, with no end token, and whether the vocabulary covers it."""
        text = self._reply_prefix + self._escaped(" ".join(caption.split()))
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        known = [at for at in ids if at not in self._special]
        return known, known == ids

    def generation_inputs(
        self, images: Sequence[Image.Image], prompts: Sequence[str], max_reply: int
    ) -> dict[str, Tensor]:
        """Return the arguments of `generate`, for replies of up to `max_reply` tokens."""
        inputs = self._process(images, prompts, max_reply, "right" if self._is_seq2seq else "left")
        # Drop a trailing [SEP]. BLIP's `generate` does so itself.
        if self._ends_in_sep(inputs["input_ids"][0]) and self._config.model_type != "blip":
            inputs |= {key: inputs[key][:, :-1] for key in self.reply_values() if key in inputs}
        return inputs

    def training_inputs(
        self,
        images: Sequence[Image.Image],
        prompts: Sequence[str],
        replies: Sequence[Sequence[int]],
    ) -> dict[str, Tensor]:
        """Return the arguments of `forward`, and the `targets` of its last positions."""
        longest = max(map(len, replies))
        return self.with_replies(self._process(images, prompts, longest, "right"), replies)

    def with_replies(
        self, prompts: Mapping[str, Tensor], replies: Sequence[Sequence[int]]
    ) -> dict[str, Tensor]:
        """Return `training_inputs` for prompts that are processed, as by `generation_inputs`."""
        inputs, ids = dict(prompts), prompts["input_ids"]
        answers = [ids.new_tensor(reply) for reply in replies]
        if self._is_seq2seq:
            shifted = [ids.new_tensor([self._start, *reply[:-1]]) for reply in replies]
            inputs["decoder_input_ids"] = _padded(shifted, self._tokenizer.pad_token_id)
            return inputs | {"targets": _padded(answers, IGNORED)}
        # Append each reply, less its last token, to its unpadded prompt, and pad again.
        masks = inputs["attention_mask"].bool()
        rows = [row[mask] for row, mask in zip(inputs["input_ids"], masks, strict=True)]
        lengths = [len(row) - self._ends_in_sep(row) for row in rows]
        for key, fill in self.reply_values().items():
            if key in inputs:
                joined = [
                    torch.cat([row[mask][:length], _filled(answer[:-1], fill).to(row.dtype)])
                    for row, mask, length, answer in zip(
                        inputs[key], masks, lengths, answers, strict=True
                    )
                ]
                inputs[key] = _padded(joined, self._tokenizer.pad_token_id if fill is None else 0)
        if self._config.model_type == "blip":  # Its `generate` replaces [CLS] in the same way.
            inputs["input_ids"][:, 0] = self._text_config.bos_token_id
        # The targets start at the last token of the shortest prompt.
        targets = [
            torch.cat([ids.new_full([length - min(lengths)], IGNORED), answer])
            for length, answer in zip(lengths, answers, strict=True)
        ]
        return inputs | {"targets": _padded(targets, IGNORED)}

    def with_one_end(self, logits: Tensor) -> Tensor:
        """Pool the probability of the model's end tokens in one, as a search knows only one."""
        pooled = logits[..., : self.vocab_size].to(torch.float, copy=True)
        end = pooled[..., self.ends].logsumexp(dim=-1)
        pooled[..., self.ends] = -torch.inf
        pooled[..., self.end] = end
        return pooled

    def reply_values(self) -> dict[str, int | None]:
        """Return each per-token input's value within a reply. None means the reply's tokens."""
        return {
            "input_ids": None,
            "attention_mask": 1,
            # Attention is bidirectional among tokens of type 0 in PaliGemma, of type 1 in Gemma 3.
            "token_type_ids": int(self._config.model_type == "paligemma"),
            "mm_token_type_ids": 0,
        }

    def _process(
        self, images: Sequence[Image.Image], prompts: Sequence[str], max_reply: int, side: str
    ) -> dict[str, Tensor]:
        texts, bos = [self._escaped(prompt) for prompt in prompts], self._tokenizer.bos_token
        with self._lock:
            texts = [self._chat(text) for text in texts] if self.is_chat else texts
            inputs = self._processor(
                images=[[image] for image in images] if self.is_chat else list(images),
                text=texts,
                padding=True,
                padding_side=side,
                return_tensors="pt",
                **({"add_special_tokens": False} if bos and texts[0].startswith(bos) else {}),
            )
        inputs.pop("labels", None)
        length = inputs["input_ids"].shape[1]
        limit = getattr(self._text_config, "max_position_embeddings", None)
        if limit and (max(length, max_reply) if self._is_seq2seq else length + max_reply) > limit:
            raise UsageError(
                f"A prompt of {length} tokens and a caption of {max_reply} do not fit in the "
                f"model's {limit} positions. Lower neighbours, max_tokens or train_tokens."
            )
        return {key: value for key, value in inputs.items() if isinstance(value, Tensor)}

    def _ends_in_sep(self, prompt: Tensor) -> bool:
        """Say whether the tokenizer has appended [SEP] to the prompt, as BERT's does."""
        return (
            not self.is_chat
            and not self._is_seq2seq
            and int(prompt[-1]) == self._tokenizer.sep_token_id
        )

    def _chat(self, prompt: str, reply: str | None = None) -> str:
        turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
        if reply:
            turns.append({"role": "assistant", "content": [{"type": "text", "text": reply}]})
        render = self._processor.apply_chat_template
        text = str(render(turns, add_generation_prompt=not reply, **self._switches))
        return text if reply else text + self._closing

    def _end_of_thinking(self) -> str:
        """Return the text that closes the block of thinking in which a prompt ends, if it does."""
        opening = self._chat(_PLACEHOLDER).rpartition(_PLACEHOLDER)[2]
        if not (marks := closing_marks(opening)):
            return ""
        known = {*self._special.values()}
        mark = next((mark for mark in marks if mark in known), marks[0])
        return f"\n{mark}\n\n" if opening.endswith("\n") and "/" in mark else mark

    def _reply_delimiters(self) -> tuple[str, int]:
        """Return the space before a reply, if any, and the token that ends it."""
        tokenizer = self._tokenizer
        end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        if not self.is_chat:
            return "", end
        before, _, after = self._chat("?", _PLACEHOLDER).partition(_PLACEHOLDER)
        prefix = " " if before.endswith(" ") and not self._chat("?").endswith(" ") else ""
        # The token that ends a turn is often not the tokenizer's `eos_token`.
        closing = tokenizer(after, add_special_tokens=False)["input_ids"]
        return prefix, next((at for at in closing if at in self._special), end)

    def _escaped(self, text: str) -> str:
        """Break up special tokens, so that an `<image>` in a caption is read as plain text."""
        for token in self._special.values():
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text


def _switches_in(templates: str | Mapping[str, str] | None) -> dict[str, bool]:
    """Return the switches of thinking that a template has. transformers warns of any other."""
    return dict.fromkeys(_SWITCH.findall(str(templates)), False)


def _filled(tokens: Tensor, fill: int | None) -> Tensor:
    return tokens if fill is None else torch.full_like(tokens, fill)


def _padded(rows: list[Tensor], padding: int) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=padding)
