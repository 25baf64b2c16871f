"""A vision-language model in training: its loss on captions, and its LoRA adapters."""

from inspect import signature
from typing import Any, Self

from torch import Tensor, nn
from torch.nn import functional

from clefkit_plugins.captioners.vlm.decoding import moved_to
from clefkit_plugins.captioners.vlm.prompt_format import IGNORED

_LORA_DROPOUT = 0.05


def add_adapters(model: Any, rank: int) -> Any:
    """Freeze a model, and give adapters to its linear layers outside the image encoder and head."""
    from peft import LoraConfig, get_peft_model

    spared = {layer for part in _image_encoders(model) for layer in part.modules()}
    outputs = model.config.get_text_config(decoder=True).vocab_size
    targets = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and layer not in spared and layer.out_features != outputs
    ]
    config = LoraConfig(
        r=rank, lora_alpha=2 * rank, lora_dropout=_LORA_DROPOUT, target_modules=targets
    )
    return get_peft_model(model, config)


class ReplyLoss(nn.Module):
    """Cross-entropy of the caption's tokens. Its state leaves out every frozen weight."""

    def __init__(self, model: Any, mean_tokens: float) -> None:
        super().__init__()
        self.model = model
        self._mean_tokens = mean_tokens
        self._trims = "logits_to_keep" in signature(model.forward).parameters
        weights = self.named_parameters(remove_duplicate=False)
        self._frozen = {name for name, weight in weights if not weight.requires_grad}
        # Else each checkpoint of a few adapters would hold billions of weights twice over.
        nn.Module.register_state_dict_post_hook(self, _leave_out_frozen)
        nn.Module.register_load_state_dict_post_hook(self, _excuse_frozen)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for encoder in _image_encoders(self.model) if self._frozen else ():
            encoder.eval()
        return self

    def logits(self, targets: Tensor, **inputs: Tensor) -> Tensor:
        """Return one row of logits for each target. A prompt's would take gigabytes."""
        width = targets.shape[1]
        trimmed = {"logits_to_keep": width} if self._trims else {}
        outputs = self.model(**moved_to(self.model, inputs), **trimmed, use_cache=False)
        logits: Tensor = outputs.logits[:, -width:]
        return logits

    def forward(self, targets: Tensor, **inputs: Tensor) -> Tensor:
        logits = self.logits(targets, **inputs).flatten(0, 1).float()
        total = functional.cross_entropy(
            logits, targets.flatten(), ignore_index=IGNORED, reduction="sum"
        )
        # Over a fixed length, so that a token counts alike however a batch is cut into parts.
        return total / (len(targets) * self._mean_tokens)


def _image_encoders(model: Any) -> list[nn.Module]:
    encoder = model.get_encoder(modality="image")
    return [] if encoder is model else [encoder]


def _leave_out_frozen(loss: ReplyLoss, state: dict[str, Tensor], *_: Any) -> None:
    for name in loss._frozen:
        del state[name]


def _excuse_frozen(loss: ReplyLoss, keys: Any) -> None:
    keys.missing_keys[:] = [name for name in keys.missing_keys if name not in loss._frozen]
