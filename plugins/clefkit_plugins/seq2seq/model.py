"""A sequence-to-sequence model that writes a caption from a text, such as a draft of it."""

import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from clefkit.api import Reporter, UsageError
from clefkit_plugins.generation.beam_search import search
from clefkit_plugins.generation.hypotheses import Step, VocabularyInfo
from clefkit_plugins.generation.sampling import sample
from clefkit_plugins.seq2seq.plugin import Rewriting, Source
from clefkit_plugins.text.models import TextModel

Rows = Sequence[Sequence[int]]

_FOLDER = "rewriter"
_CAPTIONS_AT_ONCE = 96


class Rewriter(nn.Module):
    def __init__(self, options: Rewriting, text: TextModel) -> None:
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
    def load(cls, options: Rewriting, folder: Path) -> Self:
        return cls(options, TextModel.load(folder / _FOLDER))

    def save(self, folder: Path) -> None:
        self._text.save(folder / _FOLDER)

    def read(self, sources: Sequence[Source], reporter: Reporter) -> list[list[int]]:
        """Return the sources' tokens, and warn if the model will miss drafts or most hints."""
        most, encode = self.options.source_tokens, self.tokenizer.encode
        room = most - len(self.tokenizer.frame([], most))
        rows, cut, crowded = [], 0, 0
        for source in sources:
            drafts = [encode(draft) for draft in source.drafts]
            cut += sum(map(len, drafts)) > room
            row = _fitted(drafts, room)
            hints = [encode(hint) for hint in source.hints]
            crowded += sum(map(len, hints)) > 2 * (room - len(row))
            rows.append(row + _fitted(hints, room - len(row)))
        if 2 * crowded > len(rows):
            reporter.warn(
                f"For most images, source_tokens={most} leaves room for less than half of the "
                "concepts and similar captions. Raise it, or lower neighbours."
            )
        if cut:
            reporter.warn(
                f"The drafts of {cut:,} of {len(rows):,} images are longer than "
                f"source_tokens={most}, and their ends are not read."
            )
        return rows

    def log_likelihood(self, sources: Rows, targets: Rows) -> Tensor:
        """Return the log-probability of each target, given its source."""
        tokens, _ = self._padded([[*self._prompt, *target[:-1]] for target in targets])
        wanted, real = self._padded(targets)
        output = self.model(**self._encoded(sources), decoder_input_ids=tokens, use_cache=False)
        logits = output.logits[:, len(self._prompt) - 1 :].float()
        losses = functional.cross_entropy(logits.flatten(0, 1), wanted.flatten(), reduction="none")
        return -(losses.view_as(wanted) * real).sum(dim=1)

    @torch.no_grad()
    def write(self, sources: Sequence[Source], reporter: Reporter) -> Iterator[str]:
        """Yield a caption for each source. Those that are alike, as drafts often are, share one."""
        tokens = dict(zip(sources, self.read(sources, reporter), strict=True))
        distinct, options = list(tokens), self.options
        size = max(1, _CAPTIONS_AT_ONCE // (1 if options.samples else options.beams))
        written: dict[Source, str] = {}
        for source in sources:
            if source not in written:
                batch = distinct[len(written) : len(written) + size]
                step = self.stepper([tokens[one] for one in batch])
                if options.samples:
                    seeds = [[_seed(options.seed, one)] for one in batch]
                    found = sample(step, seeds, self._symbols, options)
                else:
                    found = search(step, len(batch), self._symbols, options)
                captions = (self.tokenizer.decode(best.tokens) for best, *_ in found)
                written.update(zip(batch, captions, strict=True))
            yield written[source]

    def stepper(self, sources: Rows) -> Step:
        """Return a function that gives the logits of one token at a time."""
        encoded, cache = self._encoded(sources), None
        memory, mask = encoded["encoder_outputs"][0], encoded["attention_mask"]
        keyword = self._text.cache_keyword

        def step(parents: Tensor, tokens: Tensor) -> Tensor:
            nonlocal memory, mask, cache
            memory, mask = memory[parents], mask[parents]
            if cache is None:
                tokens = tokens.new_tensor(self._prompt).expand(len(tokens), -1)
            else:
                cache.reorder_cache(parents)
            output = self.model(
                encoder_outputs=(memory,),
                attention_mask=mask,
                decoder_input_ids=tokens.reshape(len(parents), -1),
                use_cache=True,
                **{keyword: cache},
            )
            cache = output[keyword]
            logits: Tensor = output.logits[:, -1]
            return logits

        return step

    @cached_property
    def _symbols(self) -> VocabularyInfo:
        return self._text.symbols().to(self.model.device)

    def _encoded(self, sources: Rows) -> dict[str, Any]:
        framed = [self.tokenizer.frame(source, self.options.source_tokens) for source in sources]
        tokens, real = self._padded(framed)
        memory = self.model.get_encoder()(input_ids=tokens, attention_mask=real).last_hidden_state
        return {"encoder_outputs": (memory,), "attention_mask": real}

    def _padded(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Return rows of one length, and which of their places are not padding."""
        width, device = max(map(len, rows)), self.model.device
        tokens = [[*row, *[self.tokenizer.pad_id] * (width - len(row))] for row in rows]
        lengths = torch.tensor([[len(row)] for row in rows], device=device)
        return torch.tensor(tokens, device=device), torch.arange(width, device=device) < lengths

    def _check_lengths(self) -> None:
        if not (positions := getattr(self.model.config, "max_position_embeddings", None)):
            return  # T5's positions are relative.
        most = positions - len(self._prompt)
        for option in ("source_tokens", "train_tokens", "max_tokens"):
            if (tokens := getattr(self.options, option)) > most:
                raise UsageError(f"{option}={tokens}, but this model takes {most} at most.")


def _fitted(parts: Rows, room: int) -> list[int]:
    """Join the parts. If they lack room, cut the longest, so that none crowds out the others."""
    most = room
    while sum(min(len(part), most) for part in parts) > room:
        most -= 1
    return [token for part in parts for token in part[:most]]


def _seed(seed: int, source: Source) -> int:
    """Seed by the text, so that a sample depends on no other, nor on their order."""
    return random.Random(repr((seed, *source.drafts, *source.hints))).getrandbits(63)
