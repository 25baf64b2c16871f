"""An NLI classifier from transformers, with the reference as premise and a sentence as claim."""

from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path

import torch
from tokenizers import Encoding
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification

from clefkit.api import Evaluation, Reporter, UsageError
from clefkit.nn import from_pretrained, quiet_transformers, refuse_missing, split_sentences
from clefkit_plugins.metrics.device import move_to_device
from clefkit_plugins.metrics.model_files import loading
from clefkit_plugins.metrics.text_models import let_deberta_autocast, load_tokenizer, max_positions
from clefkit_plugins.metrics.text_pairs import MAX_TOKENS, Pair, mean_support, score_pairs


class EntailmentScorer(nn.Module):
    """The classifier in `folder`, which gives a pair the probability of the class `label`."""

    def __init__(self, folder: Path, label: str) -> None:
        super().__init__()
        with loading(f"{folder} holds no usable NLI model"), quiet_transformers():
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self._class = _entailment_class(config.id2label, label)
            self._model, report = from_pretrained(
                AutoModelForSequenceClassification, folder, dtype=torch.float32, weights_only=True
            )
            refuse_missing(report["missing_keys"])
            tokenizer = load_tokenizer(folder, config.vocab_size)
            if tokenizer.padding_side != "right" or tokenizer.pad_token_id is None:
                raise UsageError(f"'entailment' needs a model that pads on the right: {folder}.")
            self._tokenizer = tokenizer.backend_tokenizer
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # `</s>` in a caption is text.
        self._pad: int = tokenizer.pad_token_id
        self._has_types = "token_type_ids" in tokenizer.model_input_names
        limit = min(MAX_TOKENS, tokenizer.model_max_length, max_positions(self._model.base_model))
        self._room: int = limit - tokenizer.num_special_tokens_to_add(pair=True)
        move_to_device(self)
        let_deberta_autocast(self._model)

    def forward(self, tokens: Tensor, mask: Tensor, types: Tensor) -> Tensor:
        typed = {"token_type_ids": types} if self._has_types else {}
        logits: Tensor = self._model(input_ids=tokens, attention_mask=mask, **typed).logits
        return logits.float().softmax(dim=-1)[:, self._class]

    def compare(self, evaluation: Evaluation[str], reporter: Reporter) -> list[float]:
        rows = list(map(self._chunks_and_claims, evaluation.gold, evaluation.predicted))
        shapes = [(len(chunks), len(claims)) for chunks, claims in rows]
        pairs = (self._pair(*texts) for row in rows for texts in product(*row))
        with reporter.progress("Entailment", sum(a * b for a, b in shapes)) as advance:
            return mean_support(score_pairs(self, pairs, self._pad, advance), shapes)

    def _chunks_and_claims(
        self, reference: str, caption: str
    ) -> tuple[list[Encoding], list[Encoding]]:
        """Split both texts so that every pair fits the model, and no token is lost."""
        sentences = split_sentences(caption)
        claims = [part for text in sentences for part in self._windows(text, self._room // 2)]
        room = self._room - max(map(len, claims), default=0)
        return list(self._windows(reference, room, overlap=room // 4)), claims

    def _windows(self, text: str, size: int, overlap: int = 0) -> Iterator[Encoding]:
        encoding = self._tokenizer.encode(" ".join(text.split()), add_special_tokens=False)
        encoding.truncate(size, stride=overlap)
        return iter([encoding, *encoding.overflowing])

    def _pair(self, chunk: Encoding, claim: Encoding) -> Pair:
        joined = self._tokenizer.post_process(chunk, claim)
        return Pair(tuple(joined.ids), second_start=joined.type_ids.count(0))


def _entailment_class(classes: Mapping[int, str], label: str) -> int:
    found = [
        index
        for index, name in classes.items()
        if (name.lower().startswith("entail") if label == "auto" else name.lower() == label.lower())
    ]
    if len(found) != 1 or len(classes) < 2:
        raise UsageError(
            f"'entailment' cannot tell which of the model's classes to read: they are "
            f"{', '.join(list(classes.values())[:10])}. Choose an NLI model with two or more, and "
            "if its card says that one of them means entailment, name that as label=NAME."
        )
    return found[0]
