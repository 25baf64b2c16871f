"""DMMCS: Kaliosis et al., A Data-Driven Guided Decoding Mechanism for Diagnostic Captioning, 2024.

A caption expresses a concept by the highest cosine between the concept's name and any of its
tokens. The search is steered towards the median of that over the concept's training captions.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from clefkit.api import (
    ClefkitError,
    Concepts,
    Context,
    FinishedRun,
    ImageFile,
    TrainingData,
    UsageError,
)
from clefkit_plugins.generation.search import Guide

_CAPTIONS = "captions.json"
_TABLE = "concepts.npz"


def keep_captions(images: Sequence[ImageFile], captions: Sequence[str], folder: Path) -> None:
    """Store the training captions with a model, so that any tagger can guide it later."""
    by_digest = {image.digest: caption for image, caption in zip(images, captions, strict=True)}
    (folder / _CAPTIONS).write_text(json.dumps(by_digest))


@dataclass(frozen=True, kw_only=True)
class Lexicon:
    """A decoder's tokens: how text becomes them, their vectors, and which of them are words."""

    encode: Callable[[str], list[int]]
    vectors: Tensor
    wordy: Tensor
    respell: Callable[[str], str] = str.lower
    """Writes a concept's name as the training captions would have it."""


class ConceptGuide:
    """Guides the captions of some images towards the concepts that a tagger finds in them."""

    def __init__(
        self,
        images: Sequence[ImageFile],
        lexicon: Lexicon,
        folder: Path,
        tagger: FinishedRun,
        context: Context,
        *,
        weight: float,
        revision: int,
    ) -> None:
        self._weight = weight
        self._tokens = _unit_token_vectors(lexicon)

        def learn(target: Path, step: Context) -> None:
            vectors = _name_vectors(lexicon, self._tokens, tagger.data)
            medians = _medians(lexicon, self._tokens, vectors, tagger.data, _kept_captions(folder))
            _check_cover(tagger, medians, step)
            np.savez(
                target / _TABLE,
                concepts=list(medians),
                medians=np.array(list(medians.values()), dtype=np.float32),
                vectors=torch.stack([vectors[cui] for cui in medians]).numpy(),
            )

        # As a shared step, this needs the tagger's data folder only the first time.
        key = {"model": folder, "tagger": tagger, "revision": revision}
        with np.load(context.shared("dmmcs", key, learn) / _TABLE) as table:
            self._row_of = {str(cui): row for row, cui in enumerate(table["concepts"])}
            self._medians = torch.from_numpy(table["medians"])
            self._vectors = torch.from_numpy(table["vectors"])
        self._tags: Sequence[Concepts] = tagger.predict(images).labels

    def towards(self, batch: Sequence[int]) -> Guide:
        """Return the guide for the images at these positions."""
        concepts = [self._tags[at] for at in batch]
        known = [[self._row_of[cui] for cui in own if cui in self._row_of] for own in concepts]
        rows = pad_sequence([torch.tensor(own, dtype=torch.long) for own in known], True, -1)
        # Beside a score of weight 1, this is the paper's mix of `weight` and `1 - weight`.
        shares = (rows >= 0) * self._weight / (1 - self._weight)
        shares = shares / (rows >= 0).sum(dim=1, keepdim=True).clamp(min=1)
        distinct, columns = rows.unique(return_inverse=True)
        cosines, medians = self._tokens @ self._vectors[distinct].T, self._medians[rows]

        def guide(images: Tensor, captions: Tensor) -> Tensor:
            highest = cosines[captions[:, :, None], columns[images, None]].amax(dim=1)
            return -(shares[images] * (highest - medians[images]).square()).sum(dim=1)

        return guide


def _kept_captions(folder: Path) -> dict[str, str]:
    if not (folder / _CAPTIONS).is_file():
        raise ClefkitError(
            "Guidance needs the training captions, and an earlier clefkit fitted this model "
            "without keeping them. Give it another seed, so that it is fitted again."
        )
    captions: dict[str, str] = json.loads((folder / _CAPTIONS).read_bytes())
    return captions


def _unit_token_vectors(lexicon: Lexicon) -> Tensor:
    """Return the decoder's own vectors, with zeros for marks and symbols."""
    vectors, wordy = lexicon.vectors.detach().cpu().float(), lexicon.wordy.cpu()
    # A language model's vectors all point much the same way. Words differ in the remainder.
    return functional.normalize(vectors - vectors[wordy].mean(dim=0), dim=1) * wordy[:, None]


def _name_vectors(lexicon: Lexicon, tokens: Tensor, data: TrainingData) -> dict[str, Tensor]:
    """Return the centroid of each name that has a word which the decoder knows."""
    vectors, encode = {}, lexicon.encode
    for cui, name in data.names.items():
        # GPT-2 has other tokens for a word that follows a space.
        total = tokens[encode(f"a {lexicon.respell(name)}")[len(encode("a")) :]].sum(dim=0)
        if total.any():
            vectors[cui] = functional.normalize(total, dim=0)
    return vectors


def _medians(
    lexicon: Lexicon,
    tokens: Tensor,
    vectors: Mapping[str, Tensor],
    data: TrainingData,
    captions: Mapping[str, str],
) -> dict[str, float]:
    highest = defaultdict(list)
    for example in data.train:
        if caption := lexicon.encode(captions.get(example.digest, "")):
            words = tokens[caption]
            for cui in filter(vectors.__contains__, example.concepts):
                highest[cui].append(float((words @ vectors[cui]).max()))
    return {cui: median(values) for cui, values in highest.items()}


def _check_cover(tagger: FinishedRun, medians: Mapping[str, float], step: Context) -> None:
    if not medians:
        raise UsageError(
            f"{tagger} cannot guide this captioner: they share no training image with a concept "
            "whose name the decoder knows."
        )
    if unused := len(set(tagger.data.concepts) - set(medians)):
        step.warn(
            f"{unused:,} of the {len(tagger.data.concepts):,} concepts of {tagger} give no "
            "guidance: they have no name that the decoder knows, or no training caption."
        )
