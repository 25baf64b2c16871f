"""A transformers text model with its tokenizer: fetched once, then kept in a folder."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from clefkit.api import ClefkitError, Context, UsageError, Weights, brief_cause
from clefkit.nn import fetching_description, pretrained_or_none, quiet_transformers, refuse_missing
from clefkit_plugins.generation.hypotheses import VocabularyInfo
from clefkit_plugins.text.tokenization import CaptionTokenizer


@dataclass
class TextModel:
    model: Any
    tokenizer: CaptionTokenizer

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read what `save` wrote, with no network. The model is on the CPU, in `eval` mode."""
        try:
            with quiet_transformers():
                config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
                kind = getattr(transformers, config.architectures[0])
                model = _read(kind, str(folder), config, use_safetensors=True)
            return cls(model, CaptionTokenizer.load(folder))
        except Exception as error:  # Three libraries read these files, and raise many kinds.
            raise ClefkitError(
                f"The text model in {folder} is damaged ({brief_cause(error)}). "
                "Delete it and build again."
            ) from error

    def save(self, folder: Path) -> None:
        with quiet_transformers():
            self.model.save_pretrained(folder)
        self.tokenizer.save(folder)

    def adapt_to(self, captions: Sequence[str]) -> None:
        """Before training, learn the captions' case and add the characters that the model lacks."""
        self.tokenizer = self.tokenizer.adapted_to(captions)
        if len(self.tokenizer) > self.model.get_input_embeddings().num_embeddings:
            with quiet_transformers(), torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                self.model.resize_token_embeddings(len(self.tokenizer))

    @property
    def banned_ids(self) -> list[int]:
        """The outputs that decoding must never choose: padding, unknown words and the like."""
        return self.tokenizer.banned_ids(self.model.get_input_embeddings().num_embeddings)

    @property
    def cache_keyword(self) -> str:
        """What the model calls its past keys and values, which transformers 5 has renamed."""
        return "cache" if "cache" in signature(self.model.forward).parameters else "past_key_values"

    def symbols(self) -> VocabularyInfo:
        """Describe the vocabulary for `caption_search`."""
        tokenizer, outputs = self.tokenizer, self.model.get_input_embeddings().num_embeddings
        texts = (tokenizer.decode([token]) for token in range(outputs))
        return VocabularyInfo.of(
            texts, start=tokenizer.start_id, end=tokenizer.end_id, banned=self.banned_ids
        )


def fetch_text_model(
    auto_class: Any, name: str, weights: Weights, context: Context, **overrides: Any
) -> Path:
    """Return a shared folder for `TextModel.load`, with a model such as `AutoModelForCausalLM`.

    `overrides` change its configuration. Only the tensors that they add may be missing from the
    checkpoint, and those start random.
    """
    if not isinstance(weights, Path) and Path(name).is_dir():
        raise UsageError(f"Give the local model {name} as weights={name}, not by name.")
    source = str(weights) if isinstance(weights, Path) else name

    def fetch(folder: Path, step: Context) -> None:
        with quiet_transformers(), torch.random.fork_rng(devices=[]):
            plain, tokenizer = _describe(source)
            config = copy.deepcopy(plain)
            config.update(overrides)
            added = _tensors(auto_class, config, source) - _tensors(auto_class, plain, source)
            torch.manual_seed(0)
            model = pretrained_or_none(
                name, weights, lambda: _read(auto_class, source, config, added), step
            ) or auto_class.from_config(config, dtype=torch.float32)
        # A checkpoint's own beams and forced tokens would fill in whatever a caller leaves unset.
        model.generation_config = GenerationConfig()
        TextModel(model, tokenizer).save(folder)

    key = {"class": auto_class.__name__, "name": name, "weights": weights, "overrides": overrides}
    return context.shared("text-model", key, fetch)


def _describe(source: str) -> tuple[Any, CaptionTokenizer]:
    with fetching_description(source):
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        # Without the files, transformers makes up a tokenizer that knows next to nothing.
        if len(set(tokenizer.get_vocab()) - set(tokenizer.get_added_vocab())) < 2:
            raise FileNotFoundError("it has no tokenizer files")
        return config, CaptionTokenizer.wrap(tokenizer)


def _tensors(auto_class: Any, config: Any, source: str) -> frozenset[str]:
    try:
        with torch.device("meta"):
            return frozenset(auto_class.from_config(copy.deepcopy(config)).state_dict())
    except ValueError as error:
        raise UsageError(
            f"'{source}' is a {config.model_type} model, which transformers cannot make into "
            f"the {auto_class.__name__} that is needed here."
        ) from error


def _read(
    kind: Any, source: str, config: Any, added: frozenset[str] = frozenset(), **options: Any
) -> Any:
    model, report = kind.from_pretrained(
        source, config=config, dtype=torch.float32, output_loading_info=True, **options
    )
    # The pooler is never used, and masked language models have none.
    refuse_missing({key for key in report["missing_keys"] if "pooler" not in key} - added)
    return model
