"""Every bundled recipe goes through a whole build on a card.

Each model is replaced by a tiny random one of the same architecture, and long counts are cut. All
else, such as rewards, utilities, precisions and decoding, is as the recipe states it.
"""

import json
import shutil
import socket
from functools import cache, partial
from importlib.resources import files

import pytest
import timm
import torch
import transformers as hf

import clefkit
from support.mock_server import MockServer
from support.published_models import BIOMEDCLIP
from support.tiny_metric_models.bertscore import write_model as write_deberta
from support.tiny_metric_models.image_text import write_clip, write_insight
from support.tiny_metric_models.text_pairs import write_nli
from support.tiny_text_models import write_text_model
from support.tiny_vlms import SHAPE, VISION, write_vlm

pytestmark = pytest.mark.trial

RECIPES = sorted(
    file.name.removesuffix(".toml")
    for file in files("clefkit_plugins.recipes").iterdir()
    if file.name.endswith(".toml")
)
_CONNECT, _LOOK_UP = socket.socket.connect, socket.getaddrinfo


def write_encoder(config, folder):
    torch.manual_seed(0)
    hf.AutoModel.from_config(config()).save_pretrained(folder)
    hf.ViTImageProcessor(size=32).save_pretrained(folder)
    return folder


def write_biomedclip(folder):
    open_clip = pytest.importorskip("open_clip")
    vision = {"timm_model_name": "test_vit", "timm_pool": "", "image_size": 32}
    config = {"embed_dim": 8, "vision_cfg": vision}
    torch.manual_seed(0)
    model = open_clip.CLIP(**config, text_cfg={"width": 2, "heads": 1, "layers": 1})
    torch.save(model.state_dict(), folder / "open_clip_pytorch_model.bin")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return folder


DINOV2 = partial(write_encoder, partial(hf.Dinov2Config, **VISION))
_SIGLIP_TEXT = SHAPE | {"num_hidden_layers": 1, "vocab_size": 8}
SIGLIP = partial(
    write_encoder, partial(hf.SiglipConfig, vision_config=VISION, text_config=_SIGLIP_TEXT)
)
MODELS = {
    "facebook/dinov2-small": DINOV2,
    "facebook/dinov2-base": DINOV2,
    "google/vit-base-patch16-384": partial(write_encoder, partial(hf.ViTConfig, **VISION)),
    "google/medsiglip-448": SIGLIP,
    "google/siglip2-base-patch16-224": SIGLIP,
    "lion-ai/MedImageInsights": write_insight,
    f"open-clip:{BIOMEDCLIP}": write_biomedclip,
    "facebook/bart-large": partial(write_text_model, "bart"),
    "microsoft/BiomedNLP-BiomedBERT-base-uncased-abstract-fulltext": partial(
        write_text_model, "bert"
    ),
    "Qwen/Qwen2.5-VL-3B-Instruct": partial(write_vlm, "qwen2.5"),
    "Qwen/Qwen3-VL-2B-Instruct": partial(write_vlm, "qwen3"),
    "Qwen/Qwen3-VL-4B-Instruct": partial(write_vlm, "qwen3"),
    "google/gemma-3-27b-it": partial(write_vlm, "gemma"),
    "bertscore": write_deberta,
    "clipscore": write_clip,
    "entailment": write_nli,
}
TIMM = {"efficientnet": "test_efficientnet", "convnext": "test_convnext", "resnet": "test_resnet"}
TIMM["densenet"] = "tiny_densenet"
MOST = {"epochs": 1, "sft_epochs": 1, "min_epochs": 0, "image_size": 32, "short_side": 40}
MOST |= {"max_tokens": 4, "min_tokens": 2, "train_tokens": 6, "sample_tokens": 3, "max_side": 32}
MOST |= {"beams": 3, "candidates": 3, "group_size": 2, "accumulate": 2}
MOST |= {"embedding": 8, "source_tokens": 12}


@timm.models.register_model
def tiny_densenet(
    pretrained=False, pretrained_cfg=None, pretrained_cfg_overlay=None, cache_dir=None, **options
):
    return timm.models.DenseNet(growth_rate=4, block_config=(1, 1), **options)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @cache
    def write(name):
        folder = tmp_path_factory.mktemp("tiny")
        if "+" not in name:
            return MODELS[name](folder)
        for one in name.split("+"):
            shutil.copytree(write(one), folder / one.removeprefix("open-clip:"))
        return folder

    return write


@pytest.fixture
def server(card, monkeypatch):
    """A mock server, which is all that the test can reach."""
    connect, look_up = socket.socket.connect, socket.getaddrinfo
    with MockServer() as server:
        own = server.server_address
        monkeypatch.setattr(
            socket.socket, "connect", lambda one, to: (_CONNECT if to == own else connect)(one, to)
        )
        monkeypatch.setattr(
            socket, "getaddrinfo", lambda *to: (_LOOK_UP if to[:2] == own else look_up)(*to)
        )
        yield server


def shrunk(stage, tiny):
    """Return a stage's resolved options, with tiny models and short counts."""
    stage = dict(stage)
    for key, most in MOST.items():
        if stage.get(key) not in (None, "auto"):
            stage[key] = min(stage[key], most)
    if stage.get("hidden"):
        stage["hidden"] = 8
    if "image_size" in stage:
        stage["image_size"] = 32
    weights = "backbone_weights" if "backbone_weights" in stage else "weights"
    if stage.get("backbone", "").partition("+")[0] in MODELS:
        stage[weights] = tiny(stage["backbone"])
    elif "backbone" in stage:
        family = next(family for family in TIMM if family in stage["backbone"])
        stage |= {"backbone": TIMM[family], weights: "none"}
    for name, weights in {"model": "weights", "decoder": "decoder_weights"}.items():
        if name in stage and stage["plugin"] != "served":
            stage[weights] = tiny(stage.pop(name))
    if "objective" in stage:
        models = (f"{name}:model={tiny(name)}" for name in ("clipscore", "entailment"))
        stage["objective"] = "+".join([*models, "bertscore", "rouge1", "concept_f1"])
    for key in stage.keys() & {"reward", "objective"}:
        deberta = f"bertscore:model={tiny('bertscore')}:layer=2"
        stage[key] = stage[key].replace("bertscore", deberta)
    return stage


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_builds(card, few, tiny, work, server, name):
    overrides = {"url": server.url} if name == "prompted-2026" else {}
    stated = clefkit.Recipe.load(name).model_copy(update={"data": few})
    recipe = clefkit.preview_run(stated, overrides=overrides).recipe.model_dump(mode="json")
    for kind in ("taggers", "captioners", "post"):
        recipe[kind] = [shrunk(stage, tiny) for stage in recipe[kind]]
    recipe["ensemble"] = recipe["ensemble"] and shrunk(recipe["ensemble"], tiny)
    recipe["split"]["tune"] = 0.15
    trial = card.precision == "bf16"  # One card is enough for that, as it doubles the time.
    run = clefkit.build_run(clefkit.Recipe(**recipe), trial=trial)
    assert clefkit.validate(run.upload).valid
    assert ("cuda", card.precision) in work
