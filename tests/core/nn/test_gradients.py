"""`gradient_maps`: against Captum, and on networks whose evidence lies at a known place."""

import numpy as np
import pytest
import timm
import torch
from scipy.ndimage import gaussian_filter
from torch import nn
from transformers import Dinov2Config, Dinov2Model

from clefkit.nn import gradient_maps


def convnet(*strides):
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.LazyConv2d(4, 3, stride, 1), nn.Tanh()) for stride in strides]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    network(torch.zeros(1, 3, 24, 24))
    return network.eval()


def noise(side=24):
    return torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(1))


def smoothed(values):
    return gaussian_filter(values.detach().numpy(), len(values) / 12, mode="constant")


def test_the_last_feature_map_gives_captums_grad_cam_less_its_mean():
    captum, network = pytest.importorskip("captum.attr"), convnet(2, 2)
    for target, ours in enumerate(gradient_maps(network, noise(), network, pooled=True)):
        theirs = captum.LayerGradCam(network, network[1]).attribute(noise(), target)[0, 0]
        np.testing.assert_allclose(ours, smoothed(theirs - theirs.mean()), atol=1e-6)


def test_a_coarse_last_map_gives_way_to_captums_conductance_at_a_finer_one():
    captum, network, pixels = pytest.importorskip("captum.attr"), convnet(2, 2, 2), noise()
    flat = pixels.mean((2, 3), keepdim=True).expand_as(pixels)
    method = captum.LayerConductance(network, network[1])
    for target, ours in enumerate(gradient_maps(network, pixels, network)):
        theirs = smoothed(
            method.attribute(pixels, flat, target, n_steps=200, method="riemann_trapezoid")[0].sum(
                0
            )
        )
        np.testing.assert_allclose(ours, theirs, atol=0.03 * abs(theirs).max())


class TorchAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 16, 4, 4)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, pixels):
        tokens = nn.functional.pad(self.patches(pixels).flatten(2).mT, (0, 0, 1, 0))
        return self.attention(tokens, tokens, tokens)[0][:, 0]


def transformer(library):
    """Return a network of one block, and a function from pixels to its class token."""
    torch.manual_seed(0)
    if library == "transformers":
        shape = {"hidden_size": 16, "num_attention_heads": 2, "patch_size": 4, "image_size": 32}
        network = Dinov2Model(Dinov2Config(num_hidden_layers=1, **shape)).eval()
        return network, lambda pixels: network(pixels).pooler_output
    shape = {"img_size": 32, "patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2}
    own = timm.models.VisionTransformer(reg_tokens=2, num_classes=0, **shape)
    network = (own if library == "timm" else TorchAttention()).eval()
    return network, network


@pytest.mark.parametrize("library", ["transformers", "timm", "torch"])
def test_a_head_on_a_class_token_gets_a_map_of_what_it_looks_for(library):
    network, token = transformer(library)
    blank, pixels = torch.zeros(2, 1, 3, 32, 32)
    pixels[..., 4:12, 20:28] = 3
    direction = (token(pixels) - token(blank)).detach()
    [found] = gradient_maps(network, pixels, lambda batch: token(batch) @ direction.T)
    row, column = np.unravel_index(found.argmax(), found.shape)
    assert (found.shape, row in (1, 2), column in (5, 6)) == ((8, 8), True, True)


def test_a_head_that_reads_one_corner_gets_a_map_of_that_corner():
    network = nn.Sequential(nn.Conv2d(3, 1, 1, bias=False), nn.ReLU())
    nn.init.ones_(network[0].weight)
    pixels = torch.zeros(1, 3, 24, 24)
    pixels[..., 3:6, 3:6], pixels[..., 16:22, 16:22] = 1, 2
    [found] = gradient_maps(
        network, pixels, lambda batch: network(batch)[..., :12, :12].sum((2, 3))
    )
    assert np.unravel_index(found.argmax(), found.shape) == (4, 4)


@pytest.mark.parametrize("views", [lambda x: [x, x.flip(3)], lambda x: [x[..., :16, :16]]])
def test_a_network_that_mirrors_or_crops_the_image_asks_for_occlusion(views):
    network = convnet(2)
    assert gradient_maps(network, noise(), lambda batch: sum(map(network, views(batch)))) is None


class Detached(nn.Module):
    def forward(self, features):
        return features.detach()


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Flatten()],
        lambda: [nn.Conv2d(3, 4, 8, 8), nn.Flatten()],
        lambda: [nn.Conv2d(3, 4, 3), Detached(), nn.Flatten()],
    ],
    ids=["no feature map", "only a coarse one", "no gradient"],
)
def test_a_network_with_no_usable_feature_map_asks_for_occlusion(layers):
    network = nn.Sequential(*layers(), nn.LazyLinear(2))
    assert gradient_maps(network, noise(), network) is None


def test_it_works_under_no_grad_and_leaves_no_hook_or_gradient():
    network = convnet(2)
    with torch.no_grad():
        assert gradient_maps(network, noise(), network).shape == (3, 12, 12)
    assert not any(one._forward_hooks or one._forward_pre_hooks for one in network.modules())
    assert all(one.grad is None for one in network.parameters())
