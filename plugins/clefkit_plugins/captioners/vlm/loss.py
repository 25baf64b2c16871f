"""The loss with which a vision-language model is fine-tuned."""

from inspect import signature
from itertools import chain
from typing import Any, Self

from torch import Tensor, nn
from torch.nn import functional
from transformers import BatchFeature

from clefkit.nn import IGNORED
from clefkit_plugins.captioners.vlm.layers import image_encoders


class ReplyLoss(nn.Module):
    """Cross-entropy of the caption's tokens. Its state dict omits every frozen weight."""

    def __init__(self, model: Any, mean_tokens: float) -> None:
        super().__init__()
        self.model = model
        self._mean_tokens = mean_tokens
        self._can_trim = "logits_to_keep" in signature(model.forward).parameters
        weights = self.named_parameters(remove_duplicate=False)
        self._frozen = {name for name, weight in weights if not weight.requires_grad}
        # Else each LoRA checkpoint would hold the frozen model twice: as current and as best.
        nn.Module.register_state_dict_post_hook(self, _omit_frozen)
        nn.Module.register_load_state_dict_post_hook(self, _allow_missing_frozen)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for encoder in image_encoders(self.model) if self._frozen else ():
            encoder.eval()
        return self

    def logits(self, targets: Tensor, **inputs: Tensor) -> Tensor:
        """Return the logits at the targets' positions only: the prompt's would take gigabytes."""
        width = targets.shape[1]
        trimmed = {"logits_to_keep": width} if self._can_trim else {}
        batch = BatchFeature(inputs).to(self.model.device, self.model.dtype)
        logits: Tensor = self.model(**batch, **trimmed, use_cache=False).logits[:, -width:]
        return logits

    def cross_entropy(self, targets: Tensor, **inputs: Tensor) -> Tensor:
        """Return the mean negative log-likelihood of a reply."""
        logits = self.logits(targets, **inputs).flatten(0, 1).float()
        total = functional.cross_entropy(
            logits, targets.flatten(), ignore_index=IGNORED, reduction="sum"
        )
        return total / len(targets)

    def forward(self, **inputs: Tensor) -> Tensor:
        # A fixed length gives each token the same weight, however micro-batches are cut.
        return self.cross_entropy(**inputs) / self._mean_tokens


def _omit_frozen(loss: ReplyLoss, state: dict[str, Tensor], *_: Any) -> None:
    tensors = chain(
        loss.named_parameters(remove_duplicate=False), loss.named_buffers(remove_duplicate=False)
    )
    kept = {name for name, _ in tensors} - loss._frozen
    # This also omits the scales of quantised weights, which are neither parameters nor buffers.
    for name in state.keys() - kept:
        del state[name]


def _allow_missing_frozen(loss: ReplyLoss, keys: Any) -> None:
    keys.missing_keys[:] = [name for name in keys.missing_keys if name not in loss._frozen]
