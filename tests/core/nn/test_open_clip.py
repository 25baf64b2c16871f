"""Backbones from open_clip, compared with open_clip's own output on tiny random models."""

import json
import shutil
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

import clefkit
from clefkit.api import ClefkitError, UnavailableError
from clefkit.nn import Backbone
from clefkit.nn.backbones.encoders import fetch_backbone
from support import build, rows, write
from support.tagging import in_step

open_clip = pytest.importorskip("open_clip")

MEAN, STD = [0.1, 0.2, 0.3], [0.5, 0.4, 0.3]
TOWERS = {
    # BiomedCLIP's published settings, with a tiny ViT in place of vit_base_patch16_224.
    "timm": {
        "timm_model_name": "test_vit",
        "timm_model_pretrained": False,
        "timm_pool": "",
        "timm_proj": "linear",
        "image_size": 160,
    },
    "vit": {"image_size": 32, "patch_size": 8, "width": 16, "head_width": 8, "layers": 2},
    "resnet": {"image_size": 64, "width": 4, "head_width": 8, "layers": [1, 1, 1, 1]},
}


def write_model(tower, dropped="nothing"):
    """Write a folder as the hub holds it, and return the whole model."""
    config = {"embed_dim": 8, "vision_cfg": TOWERS[tower], "quick_gelu": True}
    torch.manual_seed(1)
    model = open_clip.CLIP(**config, text_cfg={"width": 8, "heads": 1, "layers": 1}).eval()
    config["text_cfg"] = {"hf_model_name": "never/fetched"}
    settings = {"model_cfg": config, "preprocess_cfg": {"mean": MEAN, "std": STD}}
    write("local/open_clip_config.json", json.dumps(settings))
    weights = {key: value for key, value in model.state_dict().items() if dropped not in key}
    if tower == "timm":
        torch.save(weights, "local/open_clip_pytorch_model.bin")
    else:
        save_file(weights, "local/open_clip_model.safetensors")
    return model


def fetch(weights=Path("local"), size=None):
    return in_step(
        lambda _, step: Backbone.load(fetch_backbone("open-clip:some/model", weights, size, step))
    )


@pytest.mark.parametrize("tower", TOWERS)
def test_the_features_give_open_clips_own_image_embedding(tower):
    model, backbone = write_model(tower), fetch()
    size = TOWERS[tower]["image_size"]
    pixels = torch.randint(0, 256, (2, 3, size, size), dtype=torch.uint8)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    grid, token = backbone(pixels)
    embed = {
        "timm": lambda: model.visual.head(token),
        "vit": lambda: token @ model.visual.proj,
        "resnet": lambda: model.visual.attnpool(grid.unflatten(2, (2, 2))),
    }
    assert backbone.image_size == size
    torch.testing.assert_close(embed[tower](), model.encode_image((pixels / 255 - mean) / std))


@pytest.mark.parametrize(("tower", "positions"), [("timm", 36), ("vit", 144), ("resnet", 9)])
def test_another_image_size(tower, positions):
    write_model(tower)
    assert fetch(size=96).probe().grid.shape[2] == positions


def test_a_hub_name_fetches_the_settings_and_then_the_weights(monkeypatch):
    write_model("timm")
    asked = []

    def download(repo_id, filename, **_):
        asked.append(repo_id)
        return str(Path("local", filename).resolve(strict=True))

    for module in (open_clip.pretrained, huggingface_hub):
        monkeypatch.setattr(module, "hf_hub_download", download)
    torch.testing.assert_close(fetch("required").state_dict(), fetch().state_dict())
    assert set(asked) == {"some/model"}


def test_missing_tensors_and_files_are_refused():
    write_model("vit", dropped="visual.conv1")
    with pytest.raises(ClefkitError, match="missing, such as conv1"):
        fetch()
    Path("local/open_clip_model.safetensors").unlink()
    with pytest.raises(ClefkitError, match="has no open_clip_model"):
        fetch()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_are_read_as_windows_saves_them_and_refused_when_cut_off(encoding):
    write_model("vit")
    text = Path("local/open_clip_config.json").read_text()
    write("local/open_clip_config.json", f"{text}\r\n".encode(encoding))
    assert fetch().image_size == 32
    write("local/open_clip_config.json", text[:40].encode(encoding))
    with pytest.raises(ClefkitError, match="'local' could not be"):
        fetch()


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "open_clip", None)
    with pytest.raises(UnavailableError, match="extra `open-clip`"):
        fetch("none")


def test_a_fine_tuned_model_predicts_without_its_source(sample):
    write_model("timm")
    run = build(sample, "cnn:backbone=open-clip:some/model,weights=local,image_size=32,epochs=1")
    shutil.rmtree("local")
    for kind in ("score", "predict", "shared-backbone"):
        shutil.rmtree(f"runs/.cache/{kind}")
    predicted = clefkit.predict(run, sample / "valid")
    assert {key: ";".join(cuis) for key, cuis in predicted.items()} == rows(run.folder / "run.csv")
