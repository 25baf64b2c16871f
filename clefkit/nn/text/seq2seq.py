"""The network of `TextToText`, and its training: on noisy references, on sources, on rewards."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from clefkit.api import (
    ClefkitError,
    Context,
    DecodingOptions,
    RewardOptions,
    TrainingData,
    UsageError,
)
from clefkit.nn.batching import map_in_batches
from clefkit.nn.device import best_device
from clefkit.nn.generation.search import Hypothesis, search
from clefkit.nn.generation.step import Step, VocabularyInfo
from clefkit.nn.precision import autocast, choose_precision
from clefkit.nn.rewards.loss import IGNORED, RewardLoss, sampling_log_probs, target_log_probs
from clefkit.nn.rewards.training import CaptionTrainer
from clefkit.nn.text.models import TextModel
from clefkit.nn.text.noise import corrupt
from clefkit.nn.text.stepper import Stepper
from clefkit.nn.text.tokenization import CaptionTokenizer
from clefkit.nn.training.batches import Batches
from clefkit.nn.training.loop import train

TokenRows: TypeAlias = Sequence[Sequence[int]]

_HYPOTHESES_PER_BATCH = 96  # On CUDA, batches grow from here.


class Seq2Seq(nn.Module):
    """A transformers encoder-decoder. A source is a row of token IDs, without special tokens."""

    def __init__(self, text: TextModel, source_tokens: int) -> None:
        super().__init__()
        self.text, self._source_tokens = text, source_tokens
        self.model: Any = text.model
        start = getattr(self.model.config, "decoder_start_token_id", None)
        # T5's decoder starts from padding, and BART's from `</s><s>`.
        self._prompt = [self.tokenizer.start_id if start is None else start]
        self._prompt += self.tokenizer.opening_ids

    @property
    def tokenizer(self) -> CaptionTokenizer:
        return self.text.tokenizer

    @cached_property
    def vocabulary(self) -> VocabularyInfo:
        return self.text.vocabulary_info().to(self.model.device)

    def check_length(self, option: str, tokens: int) -> None:
        """Refuse more tokens than the model has positions. T5's are relative, and so unlimited."""
        positions = getattr(self.model.config, "max_position_embeddings", None)
        if positions and tokens > (limit := positions - len(self._prompt)):
            raise UsageError(f"{option}={tokens}, but this model takes {limit} at most.")

    def encode(self, sources: TokenRows) -> tuple[Tensor, Tensor]:
        """Return the encoder's output, and its attention mask."""
        framed = [self.tokenizer.frame(source, self._source_tokens) for source in sources]
        padded = self._padded(framed, IGNORED)
        mask = padded != IGNORED
        tokens = padded.where(mask, self.tokenizer.pad_id)
        memory = self.model.get_encoder()(input_ids=tokens, attention_mask=mask).last_hidden_state
        return memory, mask

    def logits(self, memory: Tensor, mask: Tensor, targets: TokenRows) -> tuple[Tensor, Tensor]:
        """Return the logits of each target's tokens, and the targets, padded with `IGNORED`."""
        inputs = [[*self._prompt, *target[:-1]] for target in targets]
        output = self.model(
            encoder_outputs=(memory,),
            attention_mask=mask,
            decoder_input_ids=self._padded(inputs, self.tokenizer.pad_id),
            use_cache=False,
        )
        return output.logits[:, len(self._prompt) - 1 :], self._padded(targets, IGNORED)

    def log_likelihood(self, sources: TokenRows, targets: TokenRows) -> Tensor:
        """Return the log-probability of each target, given its source."""
        return target_log_probs(*self.logits(*self.encode(sources), targets)).sum(dim=1)

    def decoder_step(self, sources: TokenRows) -> Step:
        """Encode the sources, and return a function that gives the next token's logits."""
        return Stepper(self.model, *self.encode(sources), self._prompt)

    @torch.no_grad()
    def search(
        self, sources: TokenRows, options: DecodingOptions, seeds: TokenRows = ()
    ) -> list[list[Hypothesis]]:
        """Decode one batch. Return each source's captions, best first."""
        return search(self.decoder_step(sources), len(sources), self.vocabulary, options, seeds)

    def generate(
        self,
        sources: TokenRows,
        options: DecodingOptions,
        dtype: torch.dtype,
        seeds: Sequence[int] = (),
    ) -> Iterator[str]:
        """Yield each source's best caption, in batches. Sampling needs a seed for each source."""

        def decode(batch: Sequence[int]) -> list[str]:
            own_seeds = [[seeds[at]] for at in batch] if options.samples else []
            with autocast(dtype):
                found = self.search([sources[at] for at in batch], options, own_seeds)
            return [self.tokenizer.decode(best.tokens) for best, *_ in found]

        size = max(1, _HYPOTHESES_PER_BATCH // (1 if options.samples else options.beams))
        return map_in_batches(decode, range(len(sources)), size)

    def _padded(self, rows: TokenRows, padding: int) -> Tensor:
        width = max(map(len, rows))
        filled = [[*row, *[padding] * (width - len(row))] for row in rows]
        return torch.tensor(filled, device=self.model.device)


class Seq2SeqTrainer(CaptionTrainer):
    """Trains a `Seq2Seq` to turn `sources`, those of train and then of tune, into the captions."""

    def __init__(
        self,
        model: Seq2Seq,
        sources: TokenRows,
        options: RewardOptions,
        seed: int,
        data: TrainingData,
        context: Context,
    ) -> None:
        tokenizer, size = model.tokenizer, len(data.train)
        examples = [*data.train, *data.tune]
        targets = [
            [*tokenizer.encode(example.caption)[: options.train_tokens], tokenizer.end_id]
            for example in examples
        ]
        kept = [at for at, target in enumerate(targets) if len(target) > 1]
        splits = {
            "train": [examples[at] for at in kept if at < size],
            "tune": [examples[at] for at in kept if at >= size],
        }
        for split, captioned in splits.items():
            if not captioned:
                raise ClefkitError(f"No image of the {split} split has a caption to learn from.")
        data = replace(data, train=splits["train"], tune=splits["tune"])
        super().__init__(options, seed, data, context)
        self._model, self._mean_length = model, fmean(map(len, targets[:size]))
        # A position counts through the captioned examples of train, and on through those of tune.
        self._sources, self._targets = [sources[at] for at in kept], [targets[at] for at in kept]
        self._dtype = choose_precision("model", model, context)  # So `train` may use bf16 on a CPU.

    def pretrain(self, epochs: int) -> None:
        """Train to restore the captions from noise, which is drawn afresh in each epoch."""
        examples, tokenizer = [*self.data.train, *self.data.tune], self._model.tokenizer
        mask = tokenizer.mask_id
        assert mask is not None

        def noisy(position: int, rng: np.random.Generator) -> list[int]:
            return corrupt(examples[position].caption, tokenizer.encode, mask, rng)

        train(
            _Loss(self._model, noisy, self._targets, self._mean_length),
            train=self.batches("train"),
            tune=self.batches("tune"),
            options=self.options.supervised().model_copy(update={"epochs": epochs}),
            seed=self.seed,
            context=self.context,
        )

    def loss(self, reward: RewardLoss | None) -> nn.Module:
        return _Loss(
            self._model, lambda at, _: self._sources[at], self._targets, self._mean_length, reward
        )

    def batches(self, split: Literal["train", "tune"], *, for_rewards: bool = False) -> Batches:
        size = len(self.data.train)
        positions = range(size) if split == "train" else range(size, len(self._targets))
        return Batches(
            len(positions),
            lambda batch: {"positions": torch.tensor([positions[at] for at in batch])},
            # Under rewards, a batch of only long or short references would pull to that length.
            lengths=None if for_rewards else [len(self._targets[at]) for at in positions],
        )

    def tune_captions(self, positions: Sequence[int], options: DecodingOptions) -> list[str]:
        sources = [self._sources[len(self.data.train) + at] for at in positions]
        return list(self._model.generate(sources, options, self._dtype))

    def held_weights(self) -> Iterable[nn.Parameter]:
        return self._model.to(best_device()).parameters()


@dataclass(frozen=True)
class _Policy:
    """The `Policy` of a batch. Each call encodes anew, as the KL term swaps in other weights."""

    model: Seq2Seq
    sources: TokenRows
    targets: TokenRows

    def decode(self, options: DecodingOptions, seeds: TokenRows = ()) -> list[list[Hypothesis]]:
        return self.model.search(self.sources, options, seeds)

    def text(self, tokens: Sequence[int]) -> str:
        return self.model.tokenizer.decode(tokens)

    def log_probs(self, captions: Sequence[TokenRows]) -> Tensor:
        encoded = self.model.encode(self.sources)
        passes = (self.model.logits(*encoded, samples) for samples in captions)
        vocabulary = self.model.vocabulary
        return torch.cat([sampling_log_probs(logits, ids, vocabulary) for logits, ids in passes])

    def cross_entropy(self) -> Tensor:
        return -self.model.log_likelihood(self.sources, self.targets).mean()


class _Loss(nn.Module):
    """A batch's mean loss per token. It divides by the training set's mean length, not its own."""

    def __init__(
        self,
        model: Seq2Seq,
        source_at: Callable[[int, np.random.Generator], Sequence[int]],
        targets: TokenRows,
        mean_length: float,
        reward: RewardLoss | None = None,
    ) -> None:
        super().__init__()
        self.rewriter = model  # Checkpoints store the weights under this name.
        self._source_at, self._targets = source_at, targets
        self._mean_length, self._reward = mean_length, reward

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but keep dropout off under a reward, as `Policy` demands."""
        return super().train(mode and not self._reward)

    def forward(self, positions: Tensor) -> Tensor:
        # The training loop seeds torch, so the noise repeats on resuming and in every tune pass.
        rng, batch = np.random.default_rng(int(torch.randint(2**62, ()))), positions.tolist()
        sources = [self._source_at(at, rng) for at in batch]
        policy = _Policy(self.rewriter, sources, [self._targets[at] for at in batch])
        loss = self._reward(policy, positions) if self._reward else policy.cross_entropy()
        return loss / self._mean_length
