"""Times caption decoding against a plain fp32 script that calls transformers' `generate`.

Usage: python benchmarks/decoding.py

The models have real shapes and random weights, so it needs no network and no data. Both sides run
the same model on the same batch, with the same beams and penalties, and write captions of one
length. The image encoder is left out. It runs on CUDA if there is a card.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf

from clefkit.api import DecodingOptions, Reporter
from clefkit.nn import (
    VocabularyInfo,
    autocast,
    beam_search,
    best_device,
    choose_precision,
    quiet_transformers,
)
from clefkit.nn.text.models import guard_against_overflow
from clefkit.nn.text.stepper import Stepper
from clefkit.store.reuse import Dependencies
from clefkit.store.steps import StepCache

IMAGE_VECTORS = 257  # DINOv2's, at 224 px.
SOURCE_TOKENS = 64
START, END = 0, 1


@dataclass(frozen=True)
class Case:
    model: str
    beams: int
    repetition_penalty: float = 1.0
    no_repeat_ngram: int = 3


CASES = {
    "DistilGPT2, greedy": Case("distilgpt2", 1, repetition_penalty=3.0),
    "DistilGPT2, 3 beams": Case("distilgpt2", 3, repetition_penalty=3.0),
    "T5-small, 3 beams": Case("t5-small", 3),
}


class Rates(NamedTuple):
    """Captions a second."""

    plain: float
    clefkit: float


class Comparison:
    """One model and one batch of inputs, for both sides to decode."""

    def __init__(self, case: Case, batch: int | None, tokens: int | None) -> None:
        self.device = best_device()
        on_cuda = self.device.type == "cuda"
        self.batch = batch or (64 if on_cuda else 12)
        self.tokens = tokens or (40 if on_cuda else 24)
        self.case = case
        torch.manual_seed(0)
        self.model = build(case.model).to(self.device).eval()
        config = self.model.config
        if config.is_encoder_decoder:
            inputs = torch.randint(2, config.vocab_size, (self.batch, SOURCE_TOKENS))
        else:
            inputs = torch.randn(self.batch, IMAGE_VECTORS, config.hidden_size)
        self.inputs = inputs.to(self.device)

    def plain_rate(self) -> float:
        self.model.set_attn_implementation("sdpa")  # The default, which clefkit replaces.
        return self._rate(self._generate)

    def clefkit_rate(self, dtype: torch.dtype) -> float:
        guard_against_overflow(self.model)
        is_word = torch.arange(self.model.config.vocab_size, device=self.device) > END
        banned = torch.arange(len(is_word), device=self.device) == START
        vocabulary = VocabularyInfo(start=START, end=END, banned=banned, is_word=is_word)
        return self._rate(lambda tokens: self._search(tokens, vocabulary, dtype))

    def dtype(self, precision: str) -> torch.dtype:
        """Return what a fit of this model would resolve the option to."""
        found = []
        with tempfile.TemporaryDirectory() as cache:
            StepCache(Path(cache), Reporter()).run(
                "fit",
                {},
                lambda _, step: found.append(choose_precision("model", self.model, step)),
                Dependencies(precision=precision),
            )
        return found[0]

    @torch.no_grad()
    def _rate(self, decode: Callable[[int], list[list[int]]]) -> float:
        """Both sides end by copying their captions to the CPU, which waits for the device."""
        on_cuda, seconds = self.device.type == "cuda", []
        decode(self.tokens if on_cuda else 2)  # Warm up.
        for _ in range(3 if on_cuda else 1):
            started = time.perf_counter()
            captions = decode(self.tokens)
            seconds.append(time.perf_counter() - started)
        if [len(caption) for caption in captions] != [self.tokens] * self.batch:
            raise RuntimeError("The captions differ in length, so the times do not compare.")
        return self.batch / min(seconds)

    def _generate(self, tokens: int) -> list[list[int]]:
        if self.model.config.is_encoder_decoder:
            inputs = {"input_ids": self.inputs, "attention_mask": torch.ones_like(self.inputs)}
        else:
            starts = torch.full((self.batch, 1), START, device=self.device)
            inputs = {"input_ids": starts, "encoder_hidden_states": self.inputs}
        with quiet_transformers():
            output = self.model.generate(
                **inputs,
                do_sample=False,
                num_beams=self.case.beams,
                repetition_penalty=self.case.repetition_penalty,
                no_repeat_ngram_size=self.case.no_repeat_ngram,
                min_new_tokens=tokens,
                max_new_tokens=tokens,
            )
        return output[:, 1:].tolist()

    def _search(
        self, tokens: int, vocabulary: VocabularyInfo, dtype: torch.dtype
    ) -> list[list[int]]:
        """What the captioners and the denoiser do for each batch."""
        options = DecodingOptions(
            beams=self.case.beams,
            repetition_penalty=self.case.repetition_penalty,
            no_repeat_ngram=self.case.no_repeat_ngram,
            min_tokens=tokens,
            max_tokens=tokens,
        )
        with autocast(dtype):
            memory, mask = self.inputs, None
            if self.model.config.is_encoder_decoder:
                mask = torch.ones_like(self.inputs, dtype=torch.bool)
                memory = self.model.get_encoder()(self.inputs, attention_mask=mask)[0]
            found = beam_search(Stepper(self.model, memory, mask), self.batch, vocabulary, options)
        return [best.tokens for best, *_ in found]


def build(name: str) -> Any:
    if name == "t5-small":  # T5Config's defaults.
        return hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=START))
    ends = {"bos_token_id": START, "eos_token_id": END}
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6, add_cross_attention=True, **ends))


def rates(
    case: str = "DistilGPT2, 3 beams",
    precision: str = "auto",
    *,
    batch: int | None = None,
    tokens: int | None = None,
) -> Rates:
    """Time one of `CASES`. The batch size and the captions' length default to suit the device."""
    sides = Comparison(CASES[case], batch, tokens)
    return Rates(sides.plain_rate(), sides.clefkit_rate(sides.dtype(precision)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, help="64 on CUDA, else 12")
    parser.add_argument("--tokens", type=int, help="40 on CUDA, else 24")
    arguments = parser.parse_args()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else best_device().type
    print(f"Captions a second on {device}, with clefkit's ratio to the plain script")
    for name, case in CASES.items():
        sides = Comparison(case, arguments.batch, arguments.tokens)
        plain = sides.plain_rate()
        figures = [f"plain {plain:.1f}"]
        for precision in ("fp32", "auto"):
            dtype = sides.dtype(precision)
            rate = sides.clefkit_rate(dtype)
            label = precision if precision == "fp32" else f"auto, {dtype}".replace("torch.", "")
            figures.append(f"{label} {rate:.1f} ({rate / plain:.2f})")
        print(f"{name}, {sides.batch} x {sides.tokens} tokens: {'; '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
