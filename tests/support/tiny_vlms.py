"""Random vision-language models of each family, with their real processor classes."""

import torch
import transformers as hf
from tokenizers.pre_tokenizers import ByteLevel

from support.tiny_text_models import tokenizer_of

SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
VISION = {**SHAPE, "num_hidden_layers": 1, "image_size": 32, "patch_size": 16}
# Large weights, so that a wrong position or mask shows in the logits.
TEXT = {**SHAPE, "num_hidden_layers": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
SQUARE = {"height": 32, "width": 32}
SMALL_GEMMA = {**TEXT, "head_dim": 16}
QWEN_VISION = {"depth": 2, "intermediate_size": 64, "out_hidden_size": 32}


def write_vlm(family, folder):
    """Write a checkpoint as the hub would hold it, for `weights=folder`."""
    torch.manual_seed(0)
    processor, config = FAMILIES[family]()
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _tokenizer(*symbols, **named):
    pieces = [*sorted(ByteLevel.alphabet()), "<pad>", "<bos>", "<eos>"]
    tokenizer = hf.GPT2Tokenizer(
        vocab={piece: at for at, piece in enumerate(pieces)},
        merges=[],
        **{f"{kind}_token": f"<{kind}>" for kind in ("pad", "bos", "eos")},
        unk_token="<pad>",
        extra_special_tokens=named,
    )
    tokenizer.add_tokens(list(symbols), special_tokens=True)
    tokenizer.add_tokens(["<tool_call>"])  # Real tokenizers have unmarked special tokens too.
    return tokenizer


def _text(tokenizer, shape=TEXT):
    ids = {
        f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("pad", "bos", "eos")
    }
    return {**shape, **ids, "vocab_size": len(tokenizer) + 5}


def _template(start, role, image, end, gap=""):
    opening = role.replace("ROLE", "{{ turn.role }}")
    return (
        f"{start}{{% for turn in messages %}}{opening}{gap}{{% for part in turn.content %}}"
        f"{{{{ part.text or '{image}' }}}}{{% endfor %}}{end}\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{role.replace('ROLE', 'assistant')}{{% endif %}}"
    )


def _smolvlm():
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = _tokenizer("<global-img>", *tiles)
    processor = hf.Idefics3Processor(
        hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32}),
        tokenizer,
        image_seq_len=1,
        chat_template=_template("<bos>", "ROLE:", "<image>", "<end_of_utterance>", " "),
    )
    return processor, hf.Idefics3Config(
        vision_config=VISION,
        text_config={"model_type": "llama", **_text(tokenizer)},
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )


def _qwen_of(processor_class, config_class, vision, text=TEXT):
    special = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    special |= {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    tokenizer = _tokenizer("<|im_start|>", "<|im_end|>", *special.values())
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    processor = processor_class(
        hf.Qwen2VLImageProcessor(patch_size=8, min_pixels=256, max_pixels=80 * 80),
        tokenizer,
        hf.Qwen2VLVideoProcessor(),
        chat_template=_template("", "<|im_start|>ROLE\n", image, "<|im_end|>"),
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    return processor, config_class(
        vision_config={"hidden_size": 32, "num_heads": 2, "patch_size": 8, **vision},
        text_config={**_text(tokenizer, text), "rope_parameters": rope},
        **{f"{key}_token_id": tokenizer.convert_tokens_to_ids(one) for key, one in special.items()},
    )


def _qwen():
    return _qwen_of(hf.Qwen2VLProcessor, hf.Qwen2VLConfig, {"depth": 1, "embed_dim": 32})


def _qwen2_5():
    windows = {"window_size": 32, "fullatt_block_indexes": [1]}
    return _qwen_of(hf.Qwen2_5_VLProcessor, hf.Qwen2_5_VLConfig, QWEN_VISION | windows)


def _qwen3():
    # DeepStack: the encoder's first layer also feeds the language model's first layer.
    vision = QWEN_VISION | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    return _qwen_of(hf.Qwen3VLProcessor, hf.Qwen3VLConfig, vision, TEXT | {"head_dim": 16})


def _gemma():
    special = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer = _tokenizer("<start_of_turn>", "<end_of_turn>", image_token="<soft>", **special)
    tokenizer.add_bos_token = True
    processor = hf.Gemma3Processor(
        hf.Gemma3ImageProcessor(size=SQUARE),
        tokenizer,
        _template("<bos>", "<start_of_turn>ROLE\n", "<start_of_image>", "<end_of_turn>"),
        image_seq_length=4,
    )
    layers = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    return processor, hf.Gemma3Config(
        vision_config=VISION,
        text_config=_text(tokenizer, SMALL_GEMMA) | layers,
        mm_tokens_per_image=4,
        **{
            f"{key}_token_index": getattr(tokenizer, f"{key}_token_id")
            for key in ("boi", "eoi", "image")
        },
    )


def _paligemma():
    images = hf.SiglipImageProcessor(size=SQUARE)
    images.image_seq_length = 4
    processor = hf.PaliGemmaProcessor(images, _tokenizer())
    return processor, hf.PaliGemmaConfig(
        vision_config={**VISION, "vision_use_head": False},
        text_config={"model_type": "gemma", **_text(processor.tokenizer, SMALL_GEMMA)},
        image_token_index=processor.image_token_id,
        projection_dim=32,
    )


def _blip():
    tokenizer = tokenizer_of("bert")
    # As in the real BLIP, a caption starts with a token that the tokenizer does not know.
    ids = {
        "bos_token_id": len(tokenizer),
        "sep_token_id": tokenizer.sep_token_id,
        "eos_token_id": 1,
    }
    text = {**SHAPE, "num_hidden_layers": 1, "vocab_size": len(tokenizer) + 2, **ids}
    config = hf.BlipConfig(
        vision_config={**VISION, "initializer_range": 0.02},
        text_config={**text, "max_position_embeddings": 256},
    )
    return hf.BlipProcessor(hf.BlipImageProcessor(size=SQUARE), tokenizer), config


def _blip2():
    tokenizer = _tokenizer()
    tokenizer.add_bos_token = True
    processor = hf.Blip2Processor(hf.BlipImageProcessor(size=SQUARE), tokenizer, num_query_tokens=2)
    opt = {"model_type": "opt", "ffn_dim": 64, "word_embed_proj_dim": 32}
    return processor, hf.Blip2Config(
        vision_config={**VISION, "initializer_range": 0.02},
        qformer_config={**SHAPE, "num_hidden_layers": 1},
        text_config=_text(tokenizer) | opt,
        num_query_tokens=2,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )


def _instructblip():
    bert = tokenizer_of("bert")
    processor = hf.InstructBlipProcessor(
        hf.BlipImageProcessor(size=SQUARE), tokenizer_of("t5"), bert, num_query_tokens=2
    )
    t5 = {
        "model_type": "t5",
        "d_model": 32,
        "d_kv": 16,
        "d_ff": 64,
        "num_layers": 1,
        "num_heads": 2,
    }
    return processor, hf.InstructBlipConfig(
        vision_config={**VISION, "initializer_range": 0.02},
        qformer_config={**SHAPE, "num_hidden_layers": 1, "vocab_size": len(bert)},
        text_config={**t5, "vocab_size": len(processor.tokenizer), "decoder_start_token_id": 0},
        num_query_tokens=2,
        image_token_index=processor.tokenizer.convert_tokens_to_ids("<image>"),
    )


FAMILIES = {
    "smolvlm": _smolvlm,
    "qwen": _qwen,
    "qwen2.5": _qwen2_5,
    "qwen3": _qwen3,
    "gemma": _gemma,
    "paligemma": _paligemma,
    "blip": _blip,
    "blip2": _blip2,
    "instructblip": _instructblip,
}
