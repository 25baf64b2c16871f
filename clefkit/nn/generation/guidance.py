"""DMMCS: Kaliosis et al., A Data-Driven Guided Decoding Mechanism for Diagnostic Captioning, 2024.

A caption's similarity to a concept is the highest cosine between the concept's name and any token
of the caption. Beam search is steered towards its median over the concept's training captions.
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
from clefkit.nn.generation.search import Guide

_CAPTIONS = "captions.json"
_TABLE = "concepts.npz"


def store_captions(images: Sequence[ImageFile], captions: Sequence[str], folder: Path) -> None:
    """Store the training captions with a model, so that any tagger can guide it later."""
    by_digest = {image.digest: caption for image, caption in zip(images, captions, strict=True)}
    (folder / _CAPTIONS).write_text(json.dumps(by_digest))


@dataclass(frozen=True, kw_only=True)
class Lexicon:
    """A decoder's tokenizer, its embedding matrix, and a mask of the tokens that are words."""

    encode: Callable[[str], list[int]]
    embeddings: Tensor
    is_word: Tensor
    normalise: Callable[[str], str] = str.lower
    """Normalises a concept's name to the form of the training captions."""


class ConceptGuide:
    """Guides each image's caption towards the concepts that a tagger predicts for the image.

    A partial caption's penalty is the mean squared distance between its similarities and their
    medians. A name that the tokenizer splits into many pieces gives less reliable guidance.
    """

    def __init__(
        self,
        images: Sequence[ImageFile],
        lexicon: Lexicon,
        folder: Path,
        tagger: FinishedRun,
        weight: float,
        revision: int,
        context: Context,
    ) -> None:
        self._weight = weight
        self._device = lexicon.embeddings.device
        self._tokens = _unit_embeddings(lexicon)

        def build_table(target: Path, step: Context) -> None:
            vectors = _name_vectors(lexicon, self._tokens, tagger.data)
            medians = _medians(lexicon, self._tokens, vectors, tagger.data, _load_captions(folder))
            _check_coverage(tagger, medians, step)
            np.savez(
                target / _TABLE,
                concepts=list(medians),
                medians=np.array(list(medians.values()), dtype=np.float32),
                vectors=torch.stack([vectors[cui] for cui in medians]).numpy(),
            )

        # As a shared step, this needs the tagger's data folder only the first time.
        key = {"model": folder, "tagger": tagger, "revision": revision}
        with np.load(context.shared("dmmcs", key, build_table) / _TABLE) as table:
            self._row_of = {str(cui): row for row, cui in enumerate(table["concepts"])}
            self._medians = torch.from_numpy(table["medians"])
            self._vectors = torch.from_numpy(table["vectors"])
        self._tags: Sequence[Concepts] = tagger.predict(images).labels

    def for_batch(self, batch: Sequence[int]) -> Guide:
        """Return the guide for these indices into `images`."""
        concepts = [self._tags[at] for at in batch]
        known = [[self._row_of[cui] for cui in own if cui in self._row_of] for own in concepts]
        rows = pad_sequence([torch.tensor(own, dtype=torch.long) for own in known], True, -1)
        # The paper mixes `weight` and `1 - weight`. Here the model's own score keeps a weight of 1.
        weights = (rows >= 0) * self._weight / (1 - self._weight)
        weights = weights / (rows >= 0).sum(dim=1, keepdim=True).clamp(min=1)
        distinct, columns = rows.unique(return_inverse=True)
        with torch.autocast("cpu", enabled=False):
            cosines = self._tokens @ self._vectors[distinct].T
        # On the device: with large batches, the CPU would be the bottleneck.
        cosines, columns, weights, medians = (
            tensor.to(self._device) for tensor in (cosines, columns, weights, self._medians[rows])
        )

        def guide(images: Tensor, captions: Tensor) -> Tensor:
            images, captions = images.to(self._device), captions.to(self._device)
            similarity = cosines[captions[:, :, None], columns[images, None]].amax(dim=1)
            return -(weights[images] * (similarity - medians[images]).square()).sum(dim=1).cpu()

        return guide


def _load_captions(folder: Path) -> dict[str, str]:
    if not (folder / _CAPTIONS).is_file():
        raise ClefkitError(
            "Guidance needs the training captions, and an earlier clefkit fitted this model "
            "without keeping them. Give it another seed, so that it is fitted again."
        )
    captions: dict[str, str] = json.loads((folder / _CAPTIONS).read_bytes())
    return captions


def _unit_embeddings(lexicon: Lexicon) -> Tensor:
    """Return the centred unit embeddings, with zeros for the tokens that are not words."""
    vectors, is_word = lexicon.embeddings.detach().cpu().float(), lexicon.is_word.cpu()
    # A language model's embeddings share one direction, which would dominate the cosines.
    return functional.normalize(vectors - vectors[is_word].mean(dim=0), dim=1) * is_word[:, None]


def _name_vectors(lexicon: Lexicon, tokens: Tensor, data: TrainingData) -> dict[str, Tensor]:
    """Return each concept name's mean direction, if the decoder knows a word of the name."""
    vectors, encode = {}, lexicon.encode
    for cui, name in data.names.items():
        # GPT-2 has other tokens for a word that follows a space.
        total = tokens[encode(f"a {lexicon.normalise(name)}")[len(encode("a")) :]].sum(dim=0)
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
    similarities = defaultdict(list)
    for example in data.train:
        if caption := lexicon.encode(captions.get(example.digest, "")):
            words = tokens[caption]
            for cui in filter(vectors.__contains__, example.concepts):
                similarities[cui].append(float((words @ vectors[cui]).max()))
    return {cui: median(values) for cui, values in similarities.items()}


def _check_coverage(tagger: FinishedRun, medians: Mapping[str, float], step: Context) -> None:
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
