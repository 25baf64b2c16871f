"""`Backbone`: one interface and one stored format for the image encoders of all libraries."""

import inspect
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from clefkit.api import ClefkitError, ImageFile
from clefkit.nn.backbones.open_clip_tower import build_tower
from clefkit.nn.device import best_device
from clefkit.nn.images import image_batches
from clefkit.nn.precision import autocast
from clefkit.nn.training.checkpoint import snapshot
from clefkit.store.files import check_format, write_json

_FORMAT = 1
_DESCRIPTION = "backbone.json"
_WEIGHTS = "backbone.safetensors"
_CPU_BATCH_SIZE = 8

Loader = Callable[[], nn.Module]
"""Returns an architecture's model with its pretrained weights."""


class FeatureMap(NamedTuple):
    grid: Tensor
    """The spatial features, flattened: images x channels x positions."""
    class_token: Tensor | None
    """Images x channels, if the model has one."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Everything needed to rebuild a backbone offline."""

    library: Literal["timm", "transformers", "open_clip"]
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    image_size: int
    mean: list[float]
    std: list[float]

    def build(self) -> nn.Module:
        """Return the model with random weights."""
        if self.library == "open_clip":
            return build_tower(self.arguments, self.image_size)
        if self.library == "timm":
            import timm

            return timm.create_model(self.name, pretrained=False, **self.arguments)
        from transformers import AutoConfig, AutoModel

        config = AutoConfig.for_model(**self.arguments)
        model: nn.Module = AutoModel.from_config(config, dtype=torch.float32)
        return model


class Backbone(nn.Module):
    """An image encoder. Maps pixels from 0 to 255, of side `image_size`, to a `FeatureMap`."""

    _mean: Tensor
    _std: Tensor

    def __init__(self, architecture: Architecture, model: nn.Module) -> None:
        super().__init__()
        self._architecture = architecture
        self._model: Any = model
        for name, values in (("_mean", architecture.mean), ("_std", architecture.std)):
            self.register_buffer(name, 255 * torch.tensor(values).view(-1, 1, 1), persistent=False)
        for module in model.modules():
            if isinstance(module, nn.Conv2d):  # Convolutions run faster with channels last.
                module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
        can_resize = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self._forward_kwargs = {"interpolate_pos_encoding": True} if can_resize else {}

    @property
    def image_size(self) -> int:
        return self._architecture.image_size

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read what `save` or `fetch_encoder` wrote. The result is in evaluation mode."""
        stored = json.loads((folder / _DESCRIPTION).read_bytes())
        check_format(folder / _DESCRIPTION, stored["format"], _FORMAT)
        architecture = Architecture(**stored["architecture"])
        with torch.random.fork_rng(devices=[]):
            model = architecture.build()
        model.load_state_dict(load_file(folder / _WEIGHTS))
        return cls(architecture, model).eval()

    def save(self, folder: Path) -> None:
        description = {"format": _FORMAT, "architecture": asdict(self._architecture)}
        write_json(folder / _DESCRIPTION, description)
        save_file(snapshot(self._model), folder / _WEIGHTS)

    def forward(self, pixels: Tensor) -> FeatureMap:
        inputs = ((pixels - self._mean) / self._std).contiguous(memory_format=torch.channels_last)
        if self._architecture.library == "transformers":
            output = self._model(pixel_values=inputs, **self._forward_kwargs).last_hidden_state
        else:
            output = self._model.forward_features(inputs)
        if output.dim() == 4:
            channels = getattr(self._model, "num_features", None)
            channels_last = output.shape[1] != channels and output.shape[3] == channels
            return FeatureMap((output.movedim(3, 1) if channels_last else output).flatten(2), None)
        # The patches form a square. Class and register tokens come before them.
        tokens = output.shape[1]
        prefix = getattr(self._model, "num_prefix_tokens", tokens - math.isqrt(tokens) ** 2)
        return FeatureMap(output[:, prefix:].transpose(1, 2), output[:, 0] if prefix else None)

    @torch.no_grad()
    def run_frozen(self, images: Sequence[ImageFile], dtype: torch.dtype) -> Iterator[FeatureMap]:
        """Move to the device, and yield the images' feature maps in batches, as fp32."""
        device = best_device()
        self.to(device).eval()
        if device.type == "cpu" and dtype == torch.bfloat16:
            self._unfuse_attention()
        for pixels in image_batches(images, self.image_size):
            # On a CPU, small batches are faster, as their activations stay in its cache.
            is_small = device.type == "cpu" and dtype != torch.float32
            for batch in pixels.split(_CPU_BATCH_SIZE) if is_small else [pixels]:
                with autocast(dtype):
                    grid, token = self(batch.to(device))
                if dtype == torch.float16 and not grid.isfinite().all():
                    raise ClefkitError(
                        f"{self._architecture.name} overflows in fp16. Use precision=fp32."
                    )
                yield FeatureMap(grid.float(), None if token is None else token.float())

    def _unfuse_attention(self) -> None:
        """Without AMX, torch's fused attention takes nearly twice as long in bf16 as plain."""
        if torch.cpu.get_capabilities().get("amx_bf16"):
            return
        if self._architecture.library == "transformers":
            self._model.set_attn_implementation("eager")
        for module in self._model.modules():
            if getattr(module, "fused_attn", False):  # timm's switch.
                module.fused_attn = False

    @torch.no_grad()
    def probe(self) -> FeatureMap:
        """Return the features of one black image. Use it to find the shape of the features."""
        training = self.training
        features: FeatureMap = self.eval()(self._mean.new_zeros(1, 3, *[self.image_size] * 2))
        self.train(training)
        return features
