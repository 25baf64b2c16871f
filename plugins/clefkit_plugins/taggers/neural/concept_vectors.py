"""The `contrastive` tagger's initial concept vectors: embeddings of the concepts' names."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel

from clefkit.api import Context, TrainingData, UnavailableError, UsageError, Weights
from clefkit.nn import TextModel, best_device, fetch_text_model

_RANDOM_WIDTH = 256
_BATCH_SIZE = 64
_MAX_NAME_TOKENS = 62


def fetch_name_encoder(name: str, weights: Weights, context: Context) -> Path | None:
    """Return a folder for `TextModel.load`, or None if the vectors are to start random."""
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
    """Return a unit vector for each concept. A concept without a name gets a random one."""
    encoder = fetch_name_encoder(name, weights, context)
    named = [row for row, cui in enumerate(data.concepts) if data.names.get(cui, "").strip()]
    if encoder and not named and weights != "optional":
        raise UsageError(
            "'contrastive' needs the concepts' names, and the data folder has no cui_mapping.csv "
            "that names any. Add that file, or pass text_weights=none for random concept vectors."
        )
    if encoder and (unnamed := len(data.concepts) - len(named)):
        context.note(
            f"{unnamed:,} of {len(data.concepts):,} concepts have no name in cui_mapping.csv, "
            "so their vectors start random."
        )
    embedded = torch.empty(0, _RANDOM_WIDTH)
    if encoder and named:
        embedded = _embed(encoder, [data.names[data.concepts[row]] for row in named], context)
    rng = torch.Generator().manual_seed(seed)
    vectors = torch.randn(len(data.concepts), embedded.shape[1], generator=rng)
    if len(embedded):
        # BERT's embeddings all point much the same way, so centre them to tell the names apart.
        can_centre = len(embedded.unique(dim=0)) > 1
        vectors[named] = embedded - embedded.mean(0) if can_centre else embedded
    source = "local" if isinstance(weights, Path) else "pretrained"
    context.record(text_weights=source if len(embedded) else "random")
    return functional.normalize(vectors, dim=1)


def _embed(encoder: Path, names: Sequence[str], context: Context) -> Tensor:
    """Return each name's mean token embedding."""

    @torch.no_grad()
    def work(folder: Path, step: Context) -> None:
        text, device = TextModel.load(encoder), best_device()
        model, tokenizer = text.model.to(device), text.tokenizer
        encoded = (tokenizer.encode(name)[:_MAX_NAME_TOKENS] for name in names)
        rows = [torch.tensor([tokenizer.start_id, *ids, tokenizer.end_id]) for ids in encoded]
        means = []
        with step.progress("Embedding the concepts' names", len(rows)) as advance:
            for start in range(0, len(rows), _BATCH_SIZE):
                batch = rows[start : start + _BATCH_SIZE]
                ids = pad_sequence(batch, True, tokenizer.pad_id).to(device)
                lengths = torch.tensor([[len(row)] for row in batch], device=device)
                mask = torch.arange(ids.shape[1], device=device) < lengths
                tokens = model(input_ids=ids, attention_mask=mask.long()).last_hidden_state
                means.append(((tokens * mask[..., None]).sum(1) / lengths).cpu())
                advance(len(batch))
        np.save(folder / "vectors.npy", torch.cat(means).numpy())

    stored = context.shared("name-vectors", {"model": encoder, "names": names}, work)
    return torch.from_numpy(np.load(stored / "vectors.npy"))
