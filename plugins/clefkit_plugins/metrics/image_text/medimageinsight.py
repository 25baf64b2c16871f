"""MedImageInsight: Codella et al. 2024, https://arxiv.org/abs/2410.06542.

The image encoder is the DaViT that timm has for Florence-2. The text encoder is like CLIP's, but
without the causal mask. None of the code that comes with the weights is run.
"""

import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from timm.models.davit import ChannelBlock, DaVit, SpatialBlock
from torch import Tensor, nn

from clefkit.api import ImageFile
from clefkit_plugins.metrics.device import move_to_device
from clefkit_plugins.metrics.image_text.dual_encoder import DualEncoder
from clefkit_plugins.metrics.image_text.medimageinsight_files import Sizes, read_sizes, read_weights
from clefkit_plugins.metrics.model_files import fingerprint, loading


class MedImageInsight(DualEncoder):
    image_batch = 8

    def __init__(
        self, *, config: Path, tokenizer: Path, weights: Path, stochastic_depth: bool
    ) -> None:
        with loading(f"{config.parent} holds no usable MedImageInsight model"):
            sizes = read_sizes(config)
            self._network = _load(sizes, read_weights(weights))
            super().__init__(
                tokenizer=tokenizer,
                vocab_size=self._network.text.token_embedding.num_embeddings,
                max_tokens=sizes.max_tokens,
                mean=sizes.mean,
                std=sizes.std,
            )
        move_to_device(self._network)
        self._size = sizes.image_size
        self._drops = _add_drops(self._network.image, sizes.drop_rate) if stochastic_depth else []
        self.fingerprint = f"{fingerprint([config, weights])} {stochastic_depth=}"

    def _to_square(self, image: Image.Image) -> Image.Image:
        return image.resize(self._size, Image.Resampling.BICUBIC)

    def _encode_images(self, pixels: Tensor, images: Sequence[ImageFile]) -> Tensor:
        # Seeded by the image, so that a value depends on neither the batch, the order nor the run.
        seeds = [zlib.crc32(image.digest.encode()) for image in images]
        draws = np.stack([np.random.default_rng(seed).random(len(self._drops)) for seed in seeds])
        for drop, column in zip(self._drops, draws.T, strict=True):
            drop.kept = torch.from_numpy(column >= drop.rate).to(self._device)
        features: Tensor = self._network.image(pixels)
        return features @ self._network.image_projection

    def _encode_texts(self, ids: Tensor, mask: Tensor) -> Tensor:
        features: Tensor = self._network.text(ids, mask)
        return features @ self._network.lang_projection


class _TextEncoder(nn.Module):
    def __init__(self, sizes: Sizes, vocab_size: int) -> None:
        super().__init__()
        width, epsilon = sizes.text_width, 1e-12
        self.token_embedding = nn.Embedding(vocab_size, width)
        self.positional_embedding = nn.Parameter(torch.empty(sizes.max_tokens, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width,
                sizes.text_heads,
                dim_feedforward=4 * width,
                activation=lambda hidden: hidden * torch.sigmoid(1.702 * hidden),
                layer_norm_eps=epsilon,
                batch_first=True,
                norm_first=True,
            )
            for _ in range(sizes.text_layers)
        )
        self.ln_final = nn.LayerNorm(width, eps=epsilon)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        hidden = self.token_embedding(ids) + self.positional_embedding[: ids.shape[1]]
        for layer in self.layers:
            hidden = layer(hidden, src_key_padding_mask=mask == 0)
        # Pool at the first end-of-text token, which has the highest ID.
        pooled: Tensor = self.ln_final(hidden[range(len(ids)), ids.argmax(dim=1)])
        return pooled


class _Network(nn.Module):
    def __init__(self, sizes: Sizes, vocab_size: int) -> None:
        super().__init__()
        self.image = DaVit(
            depths=sizes.depths,
            embed_dims=sizes.widths,
            num_heads=sizes.heads,
            window_size=sizes.window,
            down_kernel_size=3,
            channel_attn_v2=True,
            named_blocks=True,
            num_classes=0,
        )
        self.text = _TextEncoder(sizes, vocab_size)
        self.image_projection = nn.Parameter(torch.empty(sizes.widths[-1], sizes.projection))
        self.lang_projection = nn.Parameter(torch.empty(sizes.text_width, sizes.projection))


def _load(sizes: Sizes, tensors: dict[str, Tensor]) -> _Network:
    with torch.device("meta"):  # No memory for weights that are about to be replaced.
        network = _Network(sizes, len(tensors.get("text.token_embedding.weight", [0])))
    if missing := network.load_state_dict(tensors, strict=False, assign=True).missing_keys:
        raise ValueError(f"{len(missing)} tensors are missing, such as {min(missing)}")
    return network.eval()


class _DropPath(nn.Module):
    """Stochastic depth on one residual branch. The caller says which images keep the branch."""

    kept: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, branch: Tensor) -> Tensor:
        return branch * (self.kept.view(-1, 1, 1) / (1 - self.rate))


def _add_drops(encoder: nn.Module, last_rate: float) -> list[_DropPath]:
    """Add `_DropPath` to both branches of every block. Rates rise linearly to `last_rate`."""
    blocks = [one for one in encoder.modules() if isinstance(one, SpatialBlock | ChannelBlock)]
    drops = []
    for block, rate in zip(blocks, np.linspace(0, last_rate, len(blocks)).tolist(), strict=True):
        for branch in ("drop_path1", "drop_path2"):
            drops.append(_DropPath(rate))
            block.add_module(branch, drops[-1])
    return drops
