"""The shapes of the published models that `benchmarks/recipes.py` builds, with no weights."""

import json

import transformers as hf
import yaml

from support.tiny_metric_models.image_text import RELEASE, insight_config

BIOMEDCLIP = "microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224"
_QWEN3_VISION = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096}
_QWEN3_VISION |= {"deepstack_visual_indexes": [5, 11, 17]}


def _text(width, inner, layers, heads, key_value_heads):
    return {
        "vocab_size": 151936,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_value_heads,
    }


def _qwen3(text, vision, tied):
    vision = {**vision, "out_hidden_size": text["hidden_size"]}
    return hf.Qwen3VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=tied)


def configs():
    """Where no argument is given, transformers' default is that model's."""
    return {
        "Qwen/Qwen3-VL-2B-Instruct": _qwen3(_text(2048, 6144, 28, 16, 8), _QWEN3_VISION, True),
        "Qwen/Qwen2.5-VL-3B-Instruct": hf.Qwen2_5_VLConfig(
            text_config=_text(2048, 11008, 36, 16, 2),
            vision_config={"hidden_size": 1280, "out_hidden_size": 2048},
            tie_word_embeddings=True,
        ),
        "facebook/dinov2-base": hf.Dinov2Config(image_size=518),
        "facebook/dinov2-small": hf.Dinov2Config(
            image_size=518, hidden_size=384, num_attention_heads=6
        ),
    }


def cached_folder(cache, name):
    """Make the folder in which the hub's local cache keeps a model's files."""
    repository = cache / f"models--{name.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text("0" * 40)
    (folder := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    return folder


def write_medical_encoders(cache):
    """Write the configs of the two that are not in transformers' format."""
    widths, heads = [256, 512, 1024, 2048], [8, 16, 32, 64]
    insight = insight_config(480, [1, 1, 9, 1], widths, heads, 12, (1024, 16, 16), 1024)
    (folder := cached_folder(cache, "lion-ai/MedImageInsights") / RELEASE).mkdir()
    (folder / "config.yaml").write_text(yaml.safe_dump(insight))
    vision = {"timm_model_name": "vit_base_patch16_224", "timm_pool": "", "timm_proj": "linear"}
    clip = {"model_cfg": {"embed_dim": 512, "vision_cfg": vision | {"image_size": 224}}}
    (cached_folder(cache, BIOMEDCLIP) / "open_clip_config.json").write_text(json.dumps(clip))
