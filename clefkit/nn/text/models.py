"""A transformers text model with its tokenizer, downloaded once and cached in a folder."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from clefkit.api import ClefkitError, Context, UsageError, Weights, brief_cause
from clefkit.nn.generation.step import VocabularyInfo
from clefkit.nn.text.tokenization import CaptionTokenizer
from clefkit.nn.weights import (
    chosen_by,
    fetching_description,
    from_pretrained,
    pretrained_or_none,
    quiet_transformers,
    refuse_missing,
)


@dataclass
class TextModel:
    """A transformers text model, and its tokenizer."""

    model: Any
    tokenizer: CaptionTokenizer

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read what `save` wrote, with no network. The model is on the CPU, in `eval` mode."""
        try:
            with quiet_transformers():
                config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
                model_class = getattr(transformers, config.architectures[0])
                model = _load(model_class, str(folder), config, use_safetensors=True)
            guard_against_overflow(model)
            return cls(model, CaptionTokenizer.load(folder))
        except Exception as error:  # Three libraries read these files, each with its own errors.
            raise ClefkitError(
                f"The text model in {folder} is damaged ({brief_cause(error)}). "
                "Delete it and build again."
            ) from error

    def save(self, folder: Path) -> None:
        """Write the model and its tokenizer, for `load`."""
        with quiet_transformers():
            self.model.save_pretrained(folder)
        self.tokenizer.save(folder)

    def adapt_to(self, captions: Sequence[str]) -> None:
        """Learn the training captions' case, and add their characters that the model lacks."""
        self.tokenizer = self.tokenizer.adapted_to(captions)
        if len(self.tokenizer) > self.model.get_input_embeddings().num_embeddings:
            with quiet_transformers(), torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                self.model.resize_token_embeddings(len(self.tokenizer))

    def vocabulary_info(self) -> VocabularyInfo:
        """Describe the vocabulary for beam search and sampling."""
        tokenizer, size = self.tokenizer, self.model.get_input_embeddings().num_embeddings
        texts = (tokenizer.decode([token]) for token in range(size))
        return VocabularyInfo.of(
            texts, start=tokenizer.start_id, end=tokenizer.end_id, banned=tokenizer.banned_ids(size)
        )


def fetch_text_model(
    auto_class: Any,
    name: str,
    weights: Weights,
    context: Context,
    *,
    weights_option: str = "weights",
    **overrides: Any,
) -> Path:
    """Cache the model as an `auto_class`, and return the folder for `TextModel.load`.

    `overrides` change the configuration. Only the tensors that they add may be missing from the
    checkpoint. Those tensors are initialised at random. Messages name `weights_option`.
    """
    if not isinstance(weights, Path) and Path(name).is_dir():
        raise UsageError(f"Give the local model {name} as {weights_option}={name}, not by name.")
    source = str(weights) if isinstance(weights, Path) else name

    def fetch(folder: Path, step: Context) -> None:
        with quiet_transformers(), torch.random.fork_rng(devices=[]):
            original, tokenizer = _config_and_tokenizer(source)
            config = copy.deepcopy(original)
            config.update(overrides)
            added = _keys(auto_class, config, source) - _keys(auto_class, original, source)
            torch.manual_seed(0)
            model = pretrained_or_none(
                name, weights, lambda: _load(auto_class, source, config, added), step
            ) or auto_class.from_config(config, dtype=torch.float32)
        # Otherwise the checkpoint's generation settings (beams, forced tokens) become defaults.
        model.generation_config = GenerationConfig()
        TextModel(model, tokenizer).save(folder)

    key = {"class": auto_class.__name__, "name": name, "weights": weights, "overrides": overrides}
    with chosen_by(weights_option):
        return context.shared("text-model", key, fetch)


def guard_against_overflow(model: Any) -> None:
    """Exempt from fp16 autocast the layers that overflow, such as T5's feed-forward outputs.

    transformers lists them, but heeds its list only when it loads weights in fp16.
    """
    listed = getattr(model, "_keep_in_fp32_modules", None) or ()
    for name, module in model.named_modules():
        if type(module) is nn.Linear and any(part in listed for part in name.split(".")):
            module.__class__ = _Fp32Linear  # Its parameters keep their names.


class _Fp32Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        device = inputs.device.type
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16:
            with torch.autocast(device, enabled=False):
                return super().forward(inputs.float())
        return super().forward(inputs)


def _config_and_tokenizer(source: str) -> tuple[Any, CaptionTokenizer]:
    with fetching_description(source):
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        # Without the files, transformers silently builds a tokenizer with no real vocabulary.
        if len(set(tokenizer.get_vocab()) - set(tokenizer.get_added_vocab())) < 2:
            raise FileNotFoundError("it has no tokenizer files")
        return config, CaptionTokenizer.wrap(tokenizer)


def _keys(auto_class: Any, config: Any, source: str) -> frozenset[str]:
    """Return the keys of the model's state dict, without allocating its weights."""
    try:
        with torch.device("meta"):
            return frozenset(auto_class.from_config(copy.deepcopy(config)).state_dict())
    except ValueError as error:
        raise UsageError(
            f"'{source}' is a {config.model_type} model, which transformers cannot load as "
            f"the {auto_class.__name__} that is needed here."
        ) from error


def _load(
    cls: Any, source: str, config: Any, added: frozenset[str] = frozenset(), **options: Any
) -> Any:
    model, report = from_pretrained(cls, source, config=config, dtype=torch.float32, **options)
    # The pooler is never used, and masked language models have none.
    refuse_missing({key for key in report["missing_keys"] if "pooler" not in key} - added)
    return model
