"""A starting vector for each concept, from its name."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel

from clefkit.api import Context, TrainingData, UnavailableError, UsageError, Weights
from clefkit.nn import best_device
from clefkit_plugins.text.models import TextModel, fetch_text_model

_RANDOM_WIDTH = 256
_NAMES_AT_ONCE = 64
_LONGEST_NAME = 62


def fetch_name_encoder(name: str, weights: Weights, context: Context) -> Path | None:
    """Return a folder for `TextModel.load`, or None where the policy allows random vectors."""
    if weights == "none":
        return None
    try:
        return fetch_text_model(
            AutoModel, name, "required" if weights == "optional" else weights, context
        )
    except UnavailableError as error:
        problem = str(error).splitlines()[0].partition(" Check ")[0]
        if weights != "optional":
            raise UnavailableError(
                f"{problem}\nCheck text_model and the network; or pass text_weights=FOLDER for a "
                "local copy, or text_weights=none to start from random concept vectors."
            ) from error
        context.record_model(name, "fallback")
        context.warn(f"{problem} As text_weights=optional, the concept vectors start RANDOM.")
        return None


def concept_vectors(
    name: str, weights: Weights, data: TrainingData, seed: int, context: Context
) -> Tensor:
    """Return unit vectors as concepts x width. One without a name is random."""
    encoder = fetch_name_encoder(name, weights, context)
    named = [row for row, cui in enumerate(data.concepts) if data.names.get(cui, "").strip()]
    if encoder and not named and weights != "optional":
        raise UsageError(
            "'contrastive' needs the concepts' names, and the data folder has no cui_mapping.csv "
            "that names any. Add that file, or pass text_weights=none for random concept vectors."
        )
    if encoder and (unnamed := len(data.concepts) - len(named)):
        context.warn(
            f"{unnamed:,} of {len(data.concepts):,} concepts have no name in cui_mapping.csv, "
            "so their vectors start random."
        )
    known = torch.empty(0, _RANDOM_WIDTH)
    if encoder and named:
        known = _embed(encoder, [data.names[data.concepts[row]] for row in named], context)
    chance = torch.Generator().manual_seed(seed)
    vectors = torch.randn(len(data.concepts), known.shape[1], generator=chance)
    if len(known):
        # BERT's vectors all point much the same way. What tells names apart is the remainder.
        vectors[named] = known - known.mean(0) if len(known.unique(dim=0)) > 1 else known
    source = "local" if isinstance(weights, Path) else "pretrained"
    context.record(text_weights=source if len(known) else "random")
    return functional.normalize(vectors, dim=1)


def _embed(encoder: Path, names: Sequence[str], context: Context) -> Tensor:
    """Return the mean of each name's token vectors."""

    @torch.no_grad()
    def work(folder: Path, step: Context) -> None:
        text, device = TextModel.load(encoder), best_device()
        model, words = text.model.to(device), text.tokenizer
        rows = [
            torch.tensor([words.start_id, *words.encode(name)[:_LONGEST_NAME], words.end_id])
            for name in names
        ]
        means = []
        with step.progress("Embedding the concepts' names", len(rows)) as advance:
            for start in range(0, len(rows), _NAMES_AT_ONCE):
                batch = rows[start : start + _NAMES_AT_ONCE]
                ids = torch.nn.utils.rnn.pad_sequence(batch, True, words.pad_id).to(device)
                lengths = torch.tensor([[len(row)] for row in batch], device=device)
                mask = torch.arange(ids.shape[1], device=device) < lengths
                tokens = model(input_ids=ids, attention_mask=mask.long()).last_hidden_state
                means.append(((tokens * mask[..., None]).sum(1) / lengths).cpu())
                advance(len(batch))
        np.save(folder / "vectors.npy", torch.cat(means).numpy())

    stored = context.shared("name-vectors", {"model": encoder, "names": names}, work)
    return torch.from_numpy(np.load(stored / "vectors.npy"))
