"""Running a frozen backbone, and reading a stored one."""

import shutil
from pathlib import Path
from threading import Thread

import pytest
import torch
from huggingface_hub import constants
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import modeling_utils

from clefkit.api import ClefkitError, ImageFile
from clefkit.nn import Backbone, from_pretrained
from clefkit.nn.backbones.backbone import Architecture

DINO = {"model_type": "dinov2", "hidden_size": 24, "num_hidden_layers": 1}


def frozen(library, name, arguments):
    described = {"image_size": 32, "mean": [0.5] * 3, "std": [0.5] * 3}
    architecture = Architecture(library=library, name=name, arguments=arguments, **described)
    torch.manual_seed(0)
    Image.effect_noise((32, 32), 60).save("noise.png")
    images = [ImageFile(id=str(n), path=Path("noise.png"), digest="") for n in range(11)]
    return Backbone(architecture, architecture.build()), images


@pytest.mark.parametrize(
    "described",
    [
        ("timm", "test_vit", {"img_size": 32}),
        ("transformers", "a/b", DINO),
    ],
)
def test_a_transformers_features_in_bf16_are_close_to_those_in_fp32(described):
    backbone, images = frozen(*described)
    exact, fast = (
        torch.cat([batch.grid for batch in backbone.run_frozen(images, dtype)])
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert fast.dtype == torch.float32
    assert 0 < (fast - exact).norm() / exact.norm() < 0.03
    assert not torch.is_autocast_enabled("cpu")


def test_a_backbone_that_overflows_in_fp16_is_refused():
    backbone, images = frozen("timm", "test_resnet", {})
    next(backbone.parameters()).data *= 1e6
    with pytest.raises(ClefkitError, match="overflows in fp16"):
        list(backbone.run_frozen(images, torch.float16))


def test_batches_that_do_not_fit_run_in_parts(monkeypatch):
    backbone, images = frozen("timm", "test_vit", {"img_size": 32})
    (expected,) = backbone.run_frozen(images, torch.float32)
    forward, sizes, fits = backbone.forward, [], 3

    def limited(pixels):
        sizes.append(len(pixels))
        if len(pixels) > fits:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(pixels)

    monkeypatch.setattr(backbone, "forward", limited)
    (found,) = backbone.run_frozen(images, torch.float32)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert sizes == [11, 5, 2, 2, 2, 2, 2, 1]
    fits = 0
    with pytest.raises(ClefkitError, match="even for one image"):
        list(backbone.run_frozen(images, torch.float32))


def test_weights_that_an_older_transformers_named_otherwise_still_load():
    backbone, images = frozen("transformers", "a/b", DINO)
    backbone.save(Path("stored"))
    # A checkpoint keeps the names that DINOv2's parameters had up to transformers 5.17.
    backbone._model.save_pretrained("checkpoint")
    file = shutil.copyfile("checkpoint/model.safetensors", "stored/backbone.safetensors")
    assert load_file(file).keys() != backbone._model.state_dict().keys()
    (expected,), (found,) = (
        one.run_frozen(images, torch.float32) for one in (backbone, Backbone.load(Path("stored")))
    )
    assert torch.equal(found.grid, expected.grid)
    save_file({k: v.clone() for k, v in load_file(file).items() if "norm1" not in k}, "cut")
    shutil.move("cut", file)
    with pytest.raises(ClefkitError, match="lacks 2 tensors"):
        Backbone.load(Path("stored"))


def test_a_model_with_only_bin_weights_starts_no_conversion_on_the_hub(monkeypatch):
    backbone, _ = frozen("transformers", "a/b", DINO)
    torch.save(backbone._model.state_dict(), "pytorch_model.bin")
    threads = []

    def on_the_hub(repository, name, **options):
        return name if Path(name).is_file() else None

    monkeypatch.setattr(modeling_utils, "cached_file", on_the_hub)
    monkeypatch.setattr(modeling_utils, "has_file", lambda *_, **__: False)
    monkeypatch.setattr(modeling_utils, "is_offline_mode", lambda: False)
    monkeypatch.setattr(modeling_utils, "Thread", lambda **asked: threads.append(asked) or Thread())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    cls, config = type(backbone._model), backbone._model.config
    cls.from_pretrained("owner/name", config=config, use_kernels=False)
    assert len(threads) == 1  # Left to itself, transformers does start one.
    from_pretrained(cls, "owner/name", config=config)
    assert len(threads) == 1
