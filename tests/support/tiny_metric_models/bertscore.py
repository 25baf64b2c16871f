"""A random DeBERTa or RoBERTa for BERTScore."""

import json
import string

import numpy as np
import torch
from transformers import AutoConfig, AutoModel

DEBERTA = {
    "model_type": "deberta",
    "relative_attention": True,
    "pos_att_type": "c2p|p2c",
    "position_biased_input": False,
    "max_relative_positions": -1,
    "max_position_embeddings": 512,
    "type_vocab_size": 0,
    "layer_norm_eps": 1e-7,
}
ROBERTA = {"model_type": "roberta", "max_position_embeddings": 66, "pad_token_id": 1}


def write_model(folder, architecture=DEBERTA, seed=0, dtype=torch.float32):
    """Write a model of three layers, in the files that deberta-xlarge-mnli is published in."""
    special = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
    if architecture is ROBERTA:
        special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    merges = ["Ġ t", "h e", "Ġt he", "i n", "Ġ a", "Ġ c"]
    tokens = [*special, "Ġ", *string.ascii_lowercase, *(one.replace(" ", "") for one in merges)]
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = architecture | sizes | {"num_hidden_layers": 3, "vocab_size": len(tokens)}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.json").write_text(json.dumps({one: at for at, one in enumerate(tokens)}))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]), "utf-8")
    random = np.random.RandomState(seed)

    def draw(name, shape):
        spread = 0.05 if len(shape) == 1 else 1 if "embeddings" in name else 0.2
        return random.normal(name.endswith("LayerNorm.weight"), spread, tuple(shape))

    shapes = AutoModel.from_config(AutoConfig.from_pretrained(folder)).named_parameters()
    weights = {
        f"{config['model_type']}.{name}": torch.tensor(draw(name, value.shape)).to(dtype)
        for name, value in sorted(shapes)
    }
    extras = {"classifier.bias": torch.zeros(3, dtype=dtype), "config": config}
    torch.save(weights | extras, folder / "pytorch_model.bin")
    return folder
