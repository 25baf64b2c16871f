"""Random text models of each family, with real tokenizers over small vocabularies."""

import string

import torch
import transformers as hf
from tokenizers.pre_tokenizers import ByteLevel

WORDS = ["chest", "ray", "shows", "mass", "left", "right", "lung", "the", "ct", "scan"]
PLAIN = string.ascii_letters + string.digits + ".,;:()-/%'\""


def tokenizer_of(family):
    if family == "bert":
        letters = sorted(set(PLAIN.lower()))
        pieces = ["[PAD]", "[unused0]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *letters]
        return hf.BertTokenizer(vocab=_numbered(pieces + [f"##{one}" for one in letters]))
    if family == "t5":
        pieces = ["<pad>", "</s>", "<unk>", "▁", *PLAIN, *(f"▁{word}" for word in WORDS)]
        pieces += ["<extra_id_1>", "<extra_id_0>"]
        return hf.T5Tokenizer(vocab=[(piece, -2.0) for piece in pieces], extra_ids=2)
    letters = sorted(ByteLevel.alphabet())
    if family == "gpt2":
        return hf.GPT2Tokenizer(vocab=_numbered([*letters, "<|endoftext|>"]), merges=[])
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *letters, "<mask>"]
    return hf.BartTokenizer(vocab=_numbered(pieces), merges=[])


def write_text_model(family, folder):
    """Write a checkpoint as the hub would hold it, for `weights=folder`."""
    tokenizer = tokenizer_of(family)
    torch.manual_seed(0)
    _model_of(family, len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _model_of(family, size):
    if family == "bert":
        shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        return hf.BertForMaskedLM(hf.BertConfig(vocab_size=size, num_hidden_layers=1, **shape))
    if family == "gpt2":
        ends = {"bos_token_id": size - 1, "eos_token_id": size - 1}
        shape = {"n_embd": 32, "n_layer": 1, "n_head": 2}
        return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=size, **shape, **ends))
    if family == "t5":
        shape = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
        size += 4  # Real T5 also has more embedding rows than tokens.
        config = hf.T5Config(vocab_size=size, decoder_start_token_id=0, dropout_rate=0.0, **shape)
        return hf.T5ForConditionalGeneration(config)
    half = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    shape = {f"{side}_{key}": half[key] for side in ("encoder", "decoder") for key in half}
    config = hf.BartConfig(
        vocab_size=size, d_model=32, max_position_embeddings=160, dropout=0.0, **shape
    )
    return hf.BartForConditionalGeneration(config)


def _numbered(pieces):
    return {piece: at for at, piece in enumerate(pieces)}
