"""The `cnn` tagger and its backbones, on tiny models."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file

import clefkit
from clefkit.api import ClefkitError, UsageError
from clefkit.loader import registry
from clefkit.nn import Backbone, Pooling
from clefkit.nn.backbones.encoders import fetch_backbone
from clefkit.store.steps import StepCache
from support import REPOSITORY, build, python, rows, write

TINY = "cnn:backbone=test_resnet,weights=none,image_size=32"
ROCO_MINI = REPOSITORY.parent / "shared/data/roco-mini"


def model_folder(run):
    return Path("runs/.cache/fit") / run.manifest.stages[0].fit_key / "files/model"


@pytest.fixture
def fetch(tmp_path, reporter):
    def fetch(name, weights, size=32):
        found = []
        StepCache(tmp_path, reporter).run(
            "test",
            {"name": name, "weights": str(weights)},
            lambda _, step: found.append(fetch_backbone(name, weights, size, step)),
        )
        return Backbone.load(found[0])

    return fetch


def test_fine_tuning_learns_and_predict_repeats_it(sample):
    options = "epochs=4,lr=0.003,rotate=5,crop=0.9,learn_gem_power=true,hidden=32,16,dropout=0"
    run = build(sample, f"{TINY.replace('32', '64')},{options},pooling=gem,batch_size=16")
    assert run.scores.scores["f1"] > run.scores.baseline.valid["f1"] + 0.25
    assert load_file(model_folder(run) / "head.safetensors")["pooling.power"] != 3
    for kind in ("score", "predict", "shared-backbone"):
        shutil.rmtree(f"runs/.cache/{kind}")
    predicted = clefkit.predict(run, sample / "valid")
    assert {key: ";".join(cuis) for key, cuis in predicted.items()} == rows(run.folder / "run.csv")


def test_frozen_members_pass_each_image_through_the_backbone_once(sample, monkeypatch):
    seen, forward = [], Backbone.forward
    monkeypatch.setattr(
        Backbone, "forward", lambda self, x: seen.append(len(x)) or forward(self, x)
    )
    run = build(sample, f"{TINY},freeze=true,epochs=3,hidden=64,lr=0.01", ensemble="union")
    build(sample, f"{TINY},freeze=true,epochs=1,hidden=none")
    assert sum(seen) == sum(run.manifest.data.sizes.values()) + 1  # One probe of its shape.
    assert run.scores.scores["f1"] > run.scores.baseline.valid["f1"] + 0.25
    assert len({stage.facts["history"][0]["tune_loss"] for stage in run.manifest.stages[:3]}) == 3


@pytest.mark.parametrize(
    ("options", "kept", "trained"),
    [
        ("freeze=true,rotate=10", ["conv1.0.weight", "layer4.0.bn1.running_mean"], []),
        ("freeze_layers=2", ["conv1.0.weight", "conv1.1.running_mean"], ["conv1.3.weight"]),
    ],
)
def test_frozen_layers_keep_their_weights_and_statistics(sample, options, kept, trained):
    run = build(sample, f"{TINY},epochs=1,{options}")
    before = load_file(next(Path("runs/.cache/shared-backbone").rglob("*.safetensors")))
    after = load_file(model_folder(run) / "backbone/backbone.safetensors")
    assert [key for key in kept + trained if torch.equal(before[key], after[key])] == kept


@pytest.mark.parametrize(
    ("name", "size", "width"),
    [
        (registry.create("tagger", "effnet").backbone, 32, 1280),
        (registry.create("tagger", "effnet-v2").backbone, 32, 1280),
        (registry.create("tagger", "densenet").backbone, 32, 1024),
        ("test_vit", 48, 2 * 64),
        ("test_mambaout", 64, 64),
    ],
)
def test_any_timm_family_gives_one_vector_an_image(fetch, name, size, width):
    features = fetch(name, "none", size)(torch.zeros(2, 3, size, size, dtype=torch.uint8))
    assert Pooling("mean")(features).shape == (2, width)


def test_timm_weights_load_from_a_file_and_missing_ones_are_refused(fetch):
    model = timm.create_model("test_resnet", num_classes=7).eval()
    weights = {
        key: value + 0.01 * value.is_floating_point() for key, value in model.state_dict().items()
    }
    save_file(weights, "whole.safetensors")
    save_file({k: v for k, v in weights.items() if "layer3" not in k}, "part.safetensors")
    loaded = fetch("test_resnet", Path("whole.safetensors")).state_dict()
    assert torch.equal(loaded["_model.layer3.0.conv1.weight"], weights["layer3.0.conv1.weight"])
    with pytest.raises(ClefkitError, match=r"missing, such as layer3"):
        fetch("test_resnet", Path("part.safetensors"))


SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
PATCHES = {**SMALL, "image_size": 16, "patch_size": 8}


@pytest.mark.parametrize(
    "make",
    [
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**PATCHES)),
        lambda: transformers.Dinov2Model(transformers.Dinov2Config(**PATCHES)),
        lambda: transformers.CLIPModel(
            transformers.CLIPConfig(vision_config=PATCHES, text_config=SMALL)
        ),
    ],
    ids=["vit", "dinov2", "clip"],
)
def test_a_transformers_backbone_keeps_its_weights_and_normalisation(fetch, make):
    torch.manual_seed(0)
    model = make().eval()
    model.save_pretrained("local")
    settings = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5] * 3}
    write("local/preprocessor_config.json", json.dumps(settings))
    backbone = fetch("some/model", Path("local"))
    pixels = torch.randint(0, 256, (2, 3, 32, 32), dtype=torch.uint8)
    inputs = (pixels / 255 - torch.tensor(settings["image_mean"]).view(3, 1, 1)) / 0.5
    encoder = getattr(model, "vision_model", model.base_model)
    expected = encoder(inputs, interpolate_pos_encoding=True).last_hidden_state
    torch.testing.assert_close(backbone(pixels), (expected[:, 1:].transpose(1, 2), expected[:, 0]))


def test_a_mistyped_backbone_fails_before_any_member_trains(sample):
    with pytest.raises(UsageError, match="Did you mean 'resnet18'"):
        build(sample, TINY, "cnn:backbone=resnett18", ensemble="union")
    assert not Path("runs/.cache/fit").exists()


@pytest.fixture
def refusing_hub(tmp_path):
    class Refuse(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(403)

        do_GET = do_HEAD  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": tmp_path / "hub",
            "HF_HUB_OFFLINE": "0",
        }
        server.shutdown()


def test_random_weights_are_never_used_silently(refusing_hub):
    def run(weights):
        tagger = f"cnn:backbone=test_resnet,freeze=true,epochs=1,weights={weights}"
        return python("-m", "clefkit", "run", "build", "--tagger", tagger, "--json", **refusing_hub)

    required = run("required")
    assert required.returncode == 1
    assert "the hub answered 403" in required.stderr
    assert "weights=none" in required.stderr
    assert "Traceback" not in required.stderr
    for fresh_then_cached in (run("optional"), run("optional")):
        assert "RANDOM weights" in fresh_then_cached.stderr
        manifest = json.loads(fresh_then_cached.stdout)["manifest"]
        assert manifest["stages"][0]["facts"]["weights"] == "random"


@pytest.mark.skipif(not ROCO_MINI.is_dir(), reason="roco-mini is not beside the checkout")
def test_a_pretrained_backbone_beats_the_baseline_on_real_images():
    try:
        run = build(ROCO_MINI, "cnn:backbone=resnet18,freeze=true,image_size=64,epochs=3")
    except clefkit.api.UnavailableError as reason:
        pytest.skip(str(reason))
    assert run.scores.baseline.valid["f1"] == pytest.approx(0.23, abs=0.005)
    assert run.scores.scores["f1"] > 0.3
    checked = clefkit.validate(run.upload, ids=ROCO_MINI / "test")
    assert (checked.valid, checked.rows) == (True, 243)
