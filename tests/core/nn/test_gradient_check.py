"""The trial pass stops a network whose trainable parts get no gradient, and no other."""

import pytest
import timm
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import ViTConfig, ViTModel

from clefkit.api import ClefkitError, TrainingData
from clefkit.nn.tagger.network import WholeNetwork
from clefkit.nn.user_network import check_gradients
from support.captioning import draw_examples, in_a_step
from support.own_captioners import Own
from support.torch_taggers import Fitted, few_images, tagger_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


class Net(nn.Module):
    def __init__(self, outputs, encode, visual=None, zero_head=False):
        super().__init__()
        self.visual, self.encode = visual or timm.create_model("test_resnet", num_classes=0), encode
        self.head = nn.Linear(96, outputs) if zero_head else nn.LazyLinear(outputs)
        if zero_head:
            nn.init.zeros_(self.head.weight)

    def forward(self, images):
        return self.head(self.encode(self.visual, images))


def in_training_only(visual, images):
    with torch.set_grad_enabled(not visual.training):
        return visual(images)


def small_vit():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 16, "patch_size": 8}
    return ViTModel(ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes))


@pytest.mark.parametrize("zero_head", [False, True])
@pytest.mark.parametrize(
    "encode", [checkpoint, lambda visual, images: visual(images).detach(), in_training_only]
)
def test_a_backbone_that_is_cut_off_is_named(sample, encode, zero_head):
    tagger = tagger_of(lambda concepts, _: Net(len(concepts), encode, zero_head=zero_head))
    with pytest.raises(ClefkitError, match=r"would never train: visual\. Look for detach"):
        Fitted.of(tagger, few_images(sample))


@pytest.mark.parametrize(
    ("make_visual", "encode"),
    [
        (None, lambda visual, x: checkpoint(visual, x, use_reentrant=False)),
        (None, lambda visual, x: checkpoint(visual, x.requires_grad_(), use_reentrant=True)),
        (lambda: timm.create_model("test_resnet").requires_grad_(False), in_training_only),
        (
            lambda: timm.create_model("test_resnet", drop_path_rate=0.9),
            lambda visual, x: visual.forward_features(x).mean((2, 3)),
        ),
        (small_vit, lambda visual, x: visual(x).last_hidden_state[:, 0]),
        (
            lambda: nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(8)),
            lambda layers, x: sum((one(x) for one in layers if torch.rand(1) < 0.5), x).flatten(1),
        ),
    ],
    ids=["checkpoint", "reentrant", "frozen", "unused classifier", "unused pooler", "layer drop"],
)
def test_an_honest_network_passes_and_is_left_as_it_was(make_visual, encode):
    tagger = tagger_of(lambda *_: Net(2, encode, make_visual and make_visual()))
    model = WholeNetwork(tagger, ("C1", "C2"), None)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    check_gradients("small", model.user, model.trial_logits)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())


class Detached(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.visual, self.words = nn.Linear(3, size), nn.Embedding(size, size)

    def forward(self, images, tokens):
        return self.words(tokens) + self.visual(images.mean((2, 3))).detach()[:, None]


def test_a_captioner_is_checked_too(tmp_path):
    class Mine(Own):
        def make_network(self, vocabulary, pretrained):
            return Detached(len(vocabulary))

    images = draw_examples(tmp_path, {"red": "Chest CT"}, [(8, 8)] * 6)
    data = TrainingData(train=images[:4], tune=images[4:])
    with pytest.raises(ClefkitError, match=r"would never train: visual\."):
        in_a_step(lambda step: Mine(epochs=1).fit(data, tmp_path, step))
