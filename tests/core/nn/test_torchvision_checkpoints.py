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
from stored.record import write_data
from support import build, write


def without_head(resnet):
    return nn.Sequential(*list(resnet.children())[:-1])


def refusal(backbone, file):
    write_data(Path("data"))
    with pytest.raises(ClefkitError) as refused:
        build("data", f"cnn:backbone={backbone},weights={file}")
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
    with pytest.raises(ClefkitError, match="Set backbone to the architecture that was saved"):
        build("data", "cnn:backbone=resnet18,weights=own.pt")
