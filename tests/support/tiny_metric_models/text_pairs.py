"""Random BLEURT, AlignScore and NLI models, in the published file layouts."""

import io
import json

import numpy as np
import sentencepiece
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

CHECKPOINT = "AlignScore-base.ckpt"
WIDTH = 16
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "hidden_act": "gelu",
}


def random_weights(shapes):
    generator = np.random.RandomState(0)
    weights = {}
    for key, shape in sorted(shapes.items()):
        values = generator.normal(key.endswith("LayerNorm.weight"), 0.3, shape)
        weights[key] = torch.tensor(values, dtype=torch.float32)
    return weights


def layer(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def encoder_shapes(prefix, config, embedding):
    shapes = {
        "embeddings.word_embeddings.weight": (config["vocab_size"], embedding),
        "embeddings.position_embeddings.weight": (config["max_position_embeddings"], embedding),
        "embeddings.token_type_embeddings.weight": (config["type_vocab_size"], embedding),
        **layer("embeddings.LayerNorm", embedding),
        **layer("pooler.dense", WIDTH, WIDTH),
    }
    for number in range(config["num_hidden_layers"]):
        block = f"encoder.layer.{number}"
        for part in ("self.query", "self.key", "self.value", "output.dense"):
            shapes |= layer(f"{block}.attention.{part}", WIDTH, WIDTH)
        shapes |= layer(f"{block}.attention.output.LayerNorm", WIDTH)
        shapes |= layer(f"{block}.intermediate.dense", config["intermediate_size"], WIDTH)
        shapes |= layer(f"{block}.output.dense", WIDTH, config["intermediate_size"])
        shapes |= layer(f"{block}.output.LayerNorm", WIDTH)
    return {f"{prefix}.{key}": shape for key, shape in shapes.items()}


def write_pieces(folder, control_symbols=("[CLS]", "[SEP]", "[MASK]")):
    # Every letter has its own frequency, which fixes the order of the pieces.
    letters = enumerate("abcdefghijklmnopqrstuvwxyz", start=2)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["".join(letter * count for count, letter in letters)]),
        model_writer=model,
        model_type="char",
        character_coverage=1.0,
        control_symbols=list(control_symbols),
        pad_id=0,
        pad_piece="[PAD]",
        unk_id=1,
        unk_piece="[UNK]",
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    (folder / "spm.model").write_bytes(model.getvalue())


def write_bleurt(folder, embedding_size=8):
    config = SIZES | {
        "model_type": "bleurt",
        "embedding_size": embedding_size,
        "vocab_size": 32,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
    }
    shapes = encoder_shapes("bleurt", config, embedding_size or WIDTH)
    if embedding_size:
        shapes |= layer("bleurt.encoder.embedding_projection", WIDTH, embedding_size)
    weights = random_weights(shapes | layer("classifier", 1, WIDTH))
    weights["bleurt.embeddings.position_ids"] = torch.arange(512)[None]
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(config))
    write_pieces(folder)
    return folder


def write_alignscore(folder):
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "the"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("t", "h"), ("th", "e")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = SIZES | {
        "model_type": "roberta",
        "vocab_size": len(pieces),
        "max_position_embeddings": 514,
        "type_vocab_size": 1,
        "layer_norm_eps": 1e-5,
        "pad_token_id": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    shapes = encoder_shapes("base_model", config, WIDTH)
    for head, size in {"tri_layer": 3, "bin_layer": 2, "mlm_head.dense": WIDTH}.items():
        shapes |= layer(head, size, WIDTH)
    weights = random_weights(shapes)
    weights["base_model.embeddings.position_ids"] = torch.arange(514)[None]
    checkpoint = {
        "pytorch-lightning_version": "1.7.7",
        "hyper_parameters": {"model": "roberta-base", "using_pretrained": True},
        "state_dict": weights,
    }
    torch.save(checkpoint, folder / CHECKPOINT)
    return folder


def write_nli(folder, classes=("contradiction", "entailment", "neutral")):
    """Write a BERT classifier with 40 positions, whose tokens are single letters."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = [*special, ".", *letters, *(f"##{letter}" for letter in letters)]
    (folder / "vocab.txt").write_text("\n".join(pieces))
    config = SIZES | {
        "model_type": "bert",
        "vocab_size": len(pieces),
        "max_position_embeddings": 40,
        "type_vocab_size": 2,
        "id2label": dict(enumerate(classes)),
    }
    (folder / "config.json").write_text(json.dumps(config))
    shapes = encoder_shapes("bert", config, WIDTH) | layer("classifier", len(classes), WIDTH)
    torch.save(random_weights(shapes), folder / "pytorch_model.bin")
    return folder


def write_punkt(folder):
    """Write a sentence model in NLTK's layout that knows one abbreviation."""
    english = folder / "tokenizers" / "punkt_tab" / "english"
    english.mkdir(parents=True)
    (english / "abbrev_types.txt").write_text("vs")
    for name in ("collocations.tab", "sent_starters.txt", "ortho_context.tab"):
        (english / name).touch()
    return folder
