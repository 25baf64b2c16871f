"""A checkpoint with torchvision's names is refused as `weights`, with a class that loads it."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision import models

import clefkit
from clefkit.api import ClefkitError
from clefkit.nn import pretrained_or_none
from clefkit.nn.backbones.libraries import describe_backbone
from stored.record import write_data
from support import build, write


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    """Drawing the weights of full-sized models takes seconds."""

    def draw_one_row(tensor, *_, **__):
        if not tensor.is_meta:
            tensor.data.zero_()[0].uniform_(0, 0.01)

    for name in ("kaiming_normal_", "kaiming_uniform_"):
        monkeypatch.setattr(nn.init, name, draw_one_row)


def without_head(resnet):
    return nn.Sequential(*list(resnet.children())[:-1])


def refusal(backbone, file):
    """As the build does, but without first trying the backbone at its full size."""
    file = Path(file).absolute()
    _, load = describe_backbone(backbone, file, None, None)
    with pytest.raises(ClefkitError) as refused:
        pretrained_or_none(backbone, file, load, None)
    return str(refused.value)


@pytest.mark.parametrize(
    ("backbone", "name", "part", "prefix"),
    [
        ("tf_efficientnet_b0.ns_jft_in1k", "efficientnet_b0", lambda model: model, "module."),
        ("densenet121", "densenet121", lambda model: model.features, ""),
        ("resnet18", "resnet18", without_head, "encoder."),
    ],
    ids=["efficientnet", "densenet", "resnet"],
)
def test_the_message_has_a_tagger_that_loads_the_checkpoint(backbone, name, part, prefix):
    saved = part(models.get_model(name)).state_dict()
    torch.save({"state_dict": {prefix + key: saved[key] for key in saved}}, "it's.pt")
    message = refusal(backbone, "it's.pt")
    assert f"torchvision's names, those of its {name}," in message
    assert "architecture that was saved" not in message

    namespace = {}
    exec(code := re.search(r"(?s)\n\n(.*)\n\nThen", message)[1], namespace)
    network = namespace["Mine"]().make_network(("C1", "C2"), True).eval()
    assert network(torch.zeros(1, 3, 32, 32)).shape == (1, 2)
    loaded = list(network.backbone.state_dict().values())
    assert len(loaded) >= len(saved) - 2
    assert all(map(torch.equal, loaded, saved.values()))
    if name == "resnet18":
        write("mine.py", code)
        write_data(Path("data"))
        spec = re.search(r"--tagger (\S+)", message)[1]
        run = build("data", f"{spec}:image_size=32,epochs=1,lr=1e-12")
        stored = load_file(next(Path("runs/.cache/fit").rglob("*.safetensors")))
        torch.testing.assert_close(stored["backbone.0.weight"], saved["0.weight"])
        Path("it's.pt").unlink()
        assert clefkit.predict(run, split="train")


def test_the_saved_depth_is_named_and_other_names_are_not_put_down_to_torchvision():
    save_file(without_head(models.resnet34()).state_dict(), "deeper.safetensors")
    assert "those of its resnet34," in refusal("resnet18", "deeper.safetensors")
    with pytest.raises(ClefkitError, match="layers that the model lacks"):
        clefkit.nn.load_weights(without_head(models.resnet18()), "deeper.safetensors")
    torch.save(nn.Sequential(nn.Conv2d(3, 64, 7)).state_dict(), "own.pt")
    assert "Set backbone to the architecture that was saved" in refusal("resnet18", "own.pt")
