"""A sequence-to-sequence model that writes a caption from a text, such as a draft caption."""

import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from clefkit.api import Context, Reporter, UsageError
from clefkit.nn import (
    Step,
    Stepper,
    TextModel,
    VocabularyInfo,
    autocast,
    beam_search,
    choose_precision,
    map_in_batches,
    sample,
)
from clefkit_plugins.seq2seq.options import Seq2SeqOptions, Source

TokenRows = Sequence[Sequence[int]]

_FOLDER = "rewriter"
_HYPOTHESES_PER_BATCH = 96  # On CUDA, batches grow from here.


class Seq2Seq(nn.Module):
    def __init__(self, options: Seq2SeqOptions, text: TextModel) -> None:
        super().__init__()
        self.options = options
        self.tokenizer = text.tokenizer
        self.model: Any = text.model
        self._text = text
        start = getattr(self.model.config, "decoder_start_token_id", None)
        # T5's decoder starts from padding, and BART's from `</s><s>`.
        self._prompt = [self.tokenizer.start_id if start is None else start]
        self._prompt += self.tokenizer.opening_ids
        self._check_lengths()

    @classmethod
    def load(cls, options: Seq2SeqOptions, folder: Path) -> Self:
        return cls(options, TextModel.load(folder / _FOLDER))

    def save(self, folder: Path) -> None:
        self._text.save(folder / _FOLDER)

    def tokenize(self, sources: Sequence[Source], reporter: Reporter) -> list[list[int]]:
        """Return each source's token IDs. Warn if drafts, or most hints, are truncated."""
        limit, encode = self.options.source_tokens, self.tokenizer.encode
        budget = limit - len(self.tokenizer.frame([], limit))
        rows, drafts_cut, hints_halved = [], 0, 0
        for source in sources:
            drafts = [encode(draft) for draft in source.drafts]
            drafts_cut += sum(map(len, drafts)) > budget
            row = _join_truncated(drafts, budget)
            hints = [encode(hint) for hint in source.hints]
            hints_halved += sum(map(len, hints)) > 2 * (budget - len(row))
            rows.append(row + _join_truncated(hints, budget - len(row)))
        if 2 * hints_halved > len(rows):
            reporter.warn(
                f"For most images, source_tokens={limit} leaves room for less than half of the "
                "concepts and similar captions. Raise it, or lower neighbours."
            )
        if drafts_cut:
            reporter.warn(
                f"The drafts of {drafts_cut:,} of {len(rows):,} images are longer than "
                f"source_tokens={limit}, and are truncated."
            )
        return rows

    def log_likelihood(self, sources: TokenRows, targets: TokenRows) -> Tensor:
        """Return the log-probability of each target, given its source."""
        inputs, _ = self._pad([[*self._prompt, *target[:-1]] for target in targets])
        labels, mask = self._pad(targets)
        memory, source_mask = self._encode(sources)
        output = self.model(
            encoder_outputs=(memory,),
            attention_mask=source_mask,
            decoder_input_ids=inputs,
            use_cache=False,
        )
        logits = output.logits[:, len(self._prompt) - 1 :].float()
        losses = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return -(losses.view_as(labels) * mask).sum(dim=1)

    def generate(self, sources: Sequence[Source], context: Context) -> Iterator[str]:
        """Yield a caption for each source. Equal sources, which are common, are decoded once."""
        tokens = dict(zip(sources, self.tokenize(sources, context), strict=True))
        options, dtype = self.options, choose_precision("model", self, context)

        @torch.no_grad()
        def decode(batch: Sequence[Source]) -> list[str]:
            with autocast(dtype):
                step = self.decoder_step([tokens[one] for one in batch])
                if options.samples:
                    seeds = [[_sampling_seed(options.seed, one)] for one in batch]
                    hypotheses = sample(step, seeds, self._vocabulary, options)
                else:
                    hypotheses = beam_search(step, len(batch), self._vocabulary, options)
            return [self.tokenizer.decode(best.tokens) for best, *_ in hypotheses]

        size = max(1, _HYPOTHESES_PER_BATCH // (1 if options.samples else options.beams))
        decoded = map_in_batches(decode, list(tokens), size)
        captions: dict[Source, str] = {}
        for source in sources:
            if source not in captions:
                captions[source] = next(decoded)
            yield captions[source]

    def decoder_step(self, sources: TokenRows) -> Step:
        """Encode the sources, and return a function that gives the next token's logits."""
        return Stepper(self.model, *self._encode(sources), self._prompt)

    @cached_property
    def _vocabulary(self) -> VocabularyInfo:
        return self._text.vocabulary_info().to(self.model.device)

    def _encode(self, sources: TokenRows) -> tuple[Tensor, Tensor]:
        """Return the encoder's output, and its attention mask."""
        framed = [self.tokenizer.frame(source, self.options.source_tokens) for source in sources]
        tokens, mask = self._pad(framed)
        memory = self.model.get_encoder()(input_ids=tokens, attention_mask=mask).last_hidden_state
        return memory, mask

    def _pad(self, rows: TokenRows) -> tuple[Tensor, Tensor]:
        """Return the rows padded to one length, and their attention mask."""
        width, device = max(map(len, rows)), self.model.device
        tokens = [[*row, *[self.tokenizer.pad_id] * (width - len(row))] for row in rows]
        lengths = torch.tensor([[len(row)] for row in rows], device=device)
        return torch.tensor(tokens, device=device), torch.arange(width, device=device) < lengths

    def _check_lengths(self) -> None:
        if not (positions := getattr(self.model.config, "max_position_embeddings", None)):
            return  # T5's positions are relative, so it has no limit.
        limit = positions - len(self._prompt)
        for option in ("source_tokens", "train_tokens", "max_tokens"):
            if (tokens := getattr(self.options, option)) > limit:
                raise UsageError(f"{option}={tokens}, but this model takes {limit} at most.")


def _join_truncated(parts: TokenRows, budget: int) -> list[int]:
    """Join the parts within `budget` tokens, cutting the longest so none displaces the others."""
    cap = budget
    while sum(min(len(part), cap) for part in parts) > budget:
        cap -= 1
    return [token for part in parts for token in part[:cap]]


def _sampling_seed(seed: int, source: Source) -> int:
    """Seed by the text, so that a sample does not depend on the other sources or their order."""
    return random.Random(repr((seed, *source.drafts, *source.hints))).getrandbits(63)
