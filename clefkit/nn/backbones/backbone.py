"""`Backbone`: one interface and one stored format for the image encoders of all libraries."""

import inspect
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, cast

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from clefkit.api import ClefkitError, ImageFile, UsageError
from clefkit.nn.backbones.lora import merge_adapters, merge_into_model, read_adapters
from clefkit.nn.backbones.medimageinsight import MedImageInsight
from clefkit.nn.backbones.open_clip_tower import build_tower
from clefkit.nn.backbones.stand_ins import backbones_in, holds_embeddings
from clefkit.nn.device import best_device, device_name, is_out_of_memory
from clefkit.nn.images import Resizing, image_batches
from clefkit.nn.int8 import Int8
from clefkit.nn.precision import autocast, cpu_has
from clefkit.nn.training.checkpoint import snapshot
from clefkit.nn.weights import from_pretrained
from clefkit.store.files import check_format, write_json

_FORMAT = 2
_DESCRIPTION = "backbone.json"
_WEIGHTS = "backbone.safetensors"
_CPU_BATCH_SIZE = 8
_CPU_BATCH_PIXELS = _CPU_BATCH_SIZE * 224**2


class _Patches(NamedTuple):
    grid: Tensor
    """The spatial features, flattened: images x channels x positions."""
    class_token: Tensor | None
    """Images x channels, if the model has one."""


class FeatureMap(_Patches):
    """A backbone's `grid` and `class_token`, as which it unpacks, and its own `embedding`."""

    embedding: Tensor | None = None
    """Images x its width, if the model was trained to give one, as SigLIP and CLIP were."""
    source: Tensor | None = None
    """The model's output that holds the grid, and from which it pooled that embedding."""

    def with_embedding(self, embedding: Tensor | None, source: Tensor | None = None) -> Self:
        """Attach the model's own embedding, and return this map."""
        self.embedding, self.source = embedding, source
        return self


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Everything needed to rebuild a backbone offline."""

    library: Literal["timm", "transformers", "open_clip", "medimageinsight"]
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    image_size: int
    mean: list[float]
    std: list[float]
    embedding: bool = False
    """Whether the model has an embedding of its own."""
    resizing: dict[str, Any] = field(default_factory=dict)
    """The keyword arguments of its `Resizing`."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = json.loads((folder / _DESCRIPTION).read_bytes())
        check_format(folder / _DESCRIPTION, stored["format"], _FORMAT)
        return cls(**stored["architecture"])

    def suited_to(self, model: nn.Module) -> Self:
        """Return a copy that says whether the loaded model has an embedding of its own.

        A model without one gets the default resizing, which crops nothing.
        """
        has_head = getattr(model, "use_head", False) or getattr(model, "global_pool", "") == "map"
        if has_head or hasattr(model, "visual_projection") or hasattr(model, "encode"):
            return replace(self, embedding=True)
        return replace(self, embedding=False, resizing={})

    def build(self) -> nn.Module:
        """Return the model with random weights."""
        if self.library == "open_clip":
            return build_tower(self.arguments, self.image_size, pooled=self.embedding)
        if self.library == "medimageinsight":
            return MedImageInsight(**self.arguments)
        if self.library == "timm":
            import timm

            return timm.create_model(self.name, pretrained=False, **self.arguments)
        from transformers import AutoConfig, AutoModel

        config = AutoConfig.for_model(**self.arguments)
        if self.embedding and (projected := class_with_projection(config)):
            return cast(nn.Module, projected(config).float())
        return cast(nn.Module, AutoModel.from_config(config, dtype=torch.float32))


def class_with_projection(config: Any) -> Any:
    """Return transformers' class that adds the projection to this image tower, if it has one."""
    import transformers

    name = type(config).__name__.removesuffix("Config")
    return getattr(transformers, f"{name}ModelWithProjection", None)


class Backbone(nn.Module):
    """An image encoder. Maps pixels from 0 to 255, of side `image_size`, to a `FeatureMap`."""

    is_backbone = True  # The training loop, which cannot import this class, finds it by this.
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
    def model(self) -> nn.Module:
        """The library's own model."""
        return cast(nn.Module, self._model)

    @property
    def image_size(self) -> int:
        return self._architecture.image_size

    @property
    def resizing(self) -> Resizing:
        """The backbone's own way to its `image_size`, for `image_batches` and `pixel_loader`."""
        return Resizing(self.image_size, **self._architecture.resizing)

    @staticmethod
    def can_load(folder: Path) -> bool:
        """Say whether the folder holds one backbone, rather than several or embeddings."""
        return (folder / _DESCRIPTION).is_file()

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read what `save` or `fetch_encoder` wrote. The result is in evaluation mode."""
        if holds_embeddings(folder):
            raise UsageError(
                "Precomputed embeddings cannot replace a backbone that has to see the pixels, as "
                "for fine-tuning or augmentation."
            )
        if several := backbones_in(folder):
            names = "+".join(backbone.name for backbone in several)
            raise UsageError(
                f"The backbones {names} give only pooled, frozen features. For fine-tuning, "
                "augmentation or a patch grid, use one backbone; or turn those off, as with "
                "freeze=true and, in encoder-decoder, pool_to=1."
            )
        architecture = Architecture.read(folder)
        with torch.random.fork_rng(devices=[]):
            model = architecture.build()
        weights = load_file(folder / _WEIGHTS)
        renamed = merge_adapters(weights, read_adapters(folder))
        if architecture.library == "transformers" and weights.keys() != model.state_dict().keys():
            model = _with_renamed_weights(model, weights, folder)
        else:
            model.load_state_dict(weights)
        merge_into_model(model, renamed)  # Adapters may have newer names than their base.
        return cls(architecture, model).eval()

    def save(self, folder: Path) -> None:
        """Write the architecture and the weights, for `load`."""
        description = {"format": _FORMAT, "architecture": asdict(self._architecture)}
        write_json(folder / _DESCRIPTION, description)
        save_file(snapshot(self._model), folder / _WEIGHTS)

    def forward(self, pixels: Tensor) -> FeatureMap:
        inputs = ((pixels - self._mean) / self._std).contiguous(memory_format=torch.channels_last)
        output, embedding = self._encode(inputs)
        features = self._patches(output)
        return features if embedding is None else features.with_embedding(embedding, output)

    def _encode(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the model's last feature map, and its own embedding if it has one."""
        model, embeds = self._model, self._architecture.embedding
        if self._architecture.library == "transformers":
            outputs = model(pixel_values=inputs, **self._forward_kwargs)
            own = outputs.get("image_embeds", outputs.get("pooler_output")) if embeds else None
            return outputs.last_hidden_state, own
        if hasattr(model, "encode"):  # clefkit's own wrappers give both from one pass.
            output, own = model.encode(inputs)
            return output, own if embeds else None
        output = model.forward_features(inputs)
        return output, model.forward_head(output, pre_logits=True) if embeds else None

    def _patches(self, output: Tensor) -> FeatureMap:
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
        # On a CPU, small batches are faster, as their activations stay in its cache.
        small = max(_CPU_BATCH_SIZE, _CPU_BATCH_PIXELS // self.image_size**2)
        size = small if device.type == "cpu" and dtype != torch.float32 else len(images)
        arithmetic = Int8() if dtype == torch.int8 else autocast(dtype)
        for pixels in image_batches(images, self.resizing):
            while (features := self._forward_in_parts(pixels.split(size), arithmetic)) is None:
                size = min(size, len(pixels)) // 2
            outputs = (part for part in (features.grid, features.embedding) if part is not None)
            if dtype == torch.float16 and not all(part.isfinite().all() for part in outputs):
                name = self._architecture.name
                raise ClefkitError(f"{name} overflows in fp16. Use precision=fp32.")
            yield features

    def _forward_in_parts(
        self, parts: Sequence[Tensor], arithmetic: AbstractContextManager[object]
    ) -> FeatureMap | None:
        """Return the parts' features, joined; or None if memory ran out and less may fit."""
        try:
            with arithmetic:
                outputs = [self(pixels.to(self._mean.device)) for pixels in parts]
            columns = zip(*((*output, output.embedding) for output in outputs), strict=True)
            grid, token, embedding = map(_joined, columns)
            return FeatureMap(grid, token).with_embedding(embedding)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if len(parts[0]) > 1:
                return None
            raise ClefkitError(
                f"{self._architecture.name} runs out of memory on {device_name()}, even for one "
                "image at a time. Choose a smaller backbone or image_size."
            ) from error

    def _unfuse_attention(self) -> None:
        """Turn fused attention off on a CPU without AMX, where in bf16 it is half as fast."""
        if cpu_has("amx_bf16"):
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


def _joined(parts: Sequence[Any]) -> Any:
    """Concatenate the parts of a batch, as fp32. A part that a model does not give is None."""
    if parts[0] is None:
        return None
    return (torch.cat(list(parts)) if len(parts) > 1 else parts[0]).float()


def _with_renamed_weights(model: Any, weights: dict[str, Tensor], folder: Path) -> nn.Module:
    """Load weights through transformers, which knows the names that its older versions gave."""
    with torch.random.fork_rng(devices=[]):
        loaded, report = from_pretrained(type(model), None, config=model.config, state_dict=weights)
    if missing := report["missing_keys"]:
        raise ClefkitError(
            f"The backbone in {folder} lacks {len(missing)} tensors, such as {min(missing)}. "
            "Install the version of transformers that the run's manifest.json names."
        )
    return cast(nn.Module, loaded)
