"""Checkpoints as users' own training saves them, given as `weights`."""

import json
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file

from clefkit.api import ClefkitError
from clefkit.nn import Backbone
from clefkit.nn.backbones.encoders import fetch_backbone
from support import write
from support.tagging import in_step
from support.training import assert_same


def under(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def changed(weights, by=0.01):
    return {name: one + by if one.is_floating_point() else one for name, one in weights.items()}


@pytest.fixture(scope="module")
def weights():
    return changed(timm.create_model("test_resnet", num_classes=7).state_dict())


@pytest.fixture
def load(reporter):
    def load(checkpoint=None, name="test_resnet", file="best.pt", size=32):
        if checkpoint is not None:
            torch.save(checkpoint, file)

        def work(folder, step):
            return Backbone.load(fetch_backbone(name, Path(file), size, step))._model.state_dict()

        return in_step(work, reporter)

    return load


BESIDE = {
    "epoch": 3,
    "args": Namespace(lr=0.1, out=Path("out")),
    "best_f1": np.float64(0.5),
    "thresholds": np.ones(3),
    "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"params": [0]}]},
}
HEAD = {"head.weight": torch.ones(2, 2)}
WRAPPERS = {
    "state_dict": lambda one: {"state_dict": under("module.", one)},
    "model_state_dict": lambda one: {"model_state_dict": one, **BESIDE},
    "prefix": lambda one: under("backbone.", one) | HEAD,
    "nested": lambda one: {"model": under("_orig_mod.module.encoder.", one) | HEAD, **BESIDE},
    "compiled blocks": lambda one: {k.replace("r1.", "r1._orig_mod."): v for k, v in one.items()},
    "two names for one": lambda one: under("encoder.", one) | under("net.0.", one),
    "timm's average": lambda one: {"state_dict": changed(one), "state_dict_ema": one},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_checkpoint_gives_its_backbone(load, weights, wrapper, reporter, caplog):
    loaded = load(WRAPPERS[wrapper](weights))
    assert_same(loaded, {name: one for name, one in weights.items() if not name.startswith("fc.")})
    assert reporter.warnings == caplog.messages == []


def test_a_prefixed_vit_is_resized(load):
    name = "test_vit3.r160_in1k"
    weights = changed(timm.create_model(name, img_size=64).state_dict())
    save_file(under("encoder.", weights), "vit.safetensors")
    loaded = load(name=name, file="vit.safetensors")
    assert loaded["pos_embed"].shape[1] < weights["pos_embed"].shape[1]
    assert_same(loaded["blocks.0.attn.qkv.weight"], weights["blocks.0.attn.qkv.weight"])


def without(weights, part):
    return {name: tensor for name, tensor in weights.items() if part not in name}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda one: {"student": one, "teacher": changed(one)}, "ambiguous.*student, teacher"),
        (lambda one: {"model": HEAD}, "like model.head.weight, and the model's are like conv1"),
        (lambda one: under("net.", without(one, "layer3")), "missing, such as layer3"),
        (lambda one: under("net.", one | {"bn1.bias": torch.ones(1, 2)}), "mismatch for bn1.bias"),
        (lambda one: without(one, "running_"), "missing, such as bn1.running_mean"),
        (lambda one: one | {"layer1.1.conv1.weight": torch.ones(1)}, "lacks, such as layer1.1"),
        (lambda one: BESIDE | {"optimizer": None}, "has no state dict"),
        (lambda one: torch.nn.Linear(1, 1), "pickled objects, such as torch.nn.*Linear"),
    ],
)
def test_an_unusable_checkpoint_is_refused_with_its_cause(load, weights, make, message):
    with pytest.raises(ClefkitError, match=message):
        load(make(weights))


def test_no_code_in_a_checkpoint_is_run(load, weights):
    class Touching:
        def __reduce__(self):
            return open, ("touched", "w")

    with pytest.raises(ClefkitError, match="could run code"):
        load({"state_dict": weights, "callback": Touching()})
    assert not Path("touched").exists()


@pytest.mark.parametrize("length", [0, 9000])
def test_a_file_that_was_cut_off_is_refused(load, weights, length):
    torch.save(weights, "best.pt")
    write("best.pt", Path("best.pt").read_bytes()[:length])
    with pytest.raises(ClefkitError, match="it is damaged"):
        load()


def test_buffers_that_the_model_lacks_and_a_vits_last_norm_may_differ(load, weights, reporter):
    loaded = load(weights | {"layer1.0.attn_mask": torch.ones(1)})
    assert_same(loaded["bn1.bias"], weights["bn1.bias"])
    vit = changed(timm.create_model("test_vit", img_size=32, global_pool="avg").state_dict())
    assert_same(load(vit, "test_vit")["cls_token"], vit["cls_token"])
    assert reporter.warnings == []


def test_a_transformers_backbone_loads_from_a_file(load):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
    model = transformers.Dinov2Model(transformers.Dinov2Config(**sizes, image_size=16))
    model.config.save_pretrained("some/dino")
    weights = changed(model.state_dict())
    assert_same(load({"model": under("vit.", weights) | HEAD, **BESIDE}, "some/dino"), weights)
    with pytest.raises(ClefkitError, match=r"missing, such as layernorm\.bias"):
        load(without(weights, "layernorm.bias"), "some/dino")
    with pytest.raises(ClefkitError, match=r"layernorm\.bias has the shape \[3\]"):
        load(weights | {"layernorm.bias": torch.ones(3)}, "some/dino")
    with pytest.raises(ClefkitError, match=r"layers that the model lacks.*\.1\.norm1"):
        load(weights | {"encoder.layer.1.norm1.weight": torch.ones(8)}, "some/dino")


def test_an_open_clip_backbone_loads_from_a_wrapped_file(load):
    open_clip = pytest.importorskip("open_clip")
    vision = {"image_size": 32, "patch_size": 8, "width": 16, "head_width": 8, "layers": 1}
    config = {"embed_dim": 8, "vision_cfg": vision}
    text = {"width": 8, "heads": 1, "layers": 1, "vocab_size": 4}
    weights = changed(open_clip.CLIP(**config, text_cfg=text).state_dict())
    write("clip/open_clip_config.json", json.dumps({"model_cfg": config}))
    checkpoint = {"model_state_dict": under("clip.", weights), **BESIDE}
    torch.save(checkpoint, "clip/open_clip_pytorch_model.bin")
    loaded = load(name="open-clip:some/clip", file="clip")
    assert_same(loaded["tower.conv1.weight"], weights["visual.conv1.weight"])
