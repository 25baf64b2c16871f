"""Decoding on a key-value cache, against transformers' own pass over the whole caption."""

import copy
from collections import Counter

import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

from clefkit.nn.text import stepper
from clefkit.nn.text.stepper import Stepper

SHARING = ["gpt2", "bert", "roberta", "bart", "t5"]
# Beams that open, cross between images, narrow unevenly, and end for most of the images.
PARENTS = [
    [0, 1, 2, 3, 4],
    [0, 0, 1, 1, 2, 2, 3, 3, 4, 4],
    [1, 0, 2, 2, 5, 5, 7, 6, 8, 9],
    [9, 0, 0, 0, 2, 4],
    [0, 1, 2, 3, 4, 5],
    [5, 0, 0],
    [2, 0],
]


def network(family):
    torch.manual_seed(0)
    shape = {"vocab_size": 20, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    if family in ("bart", "pegasus", "t5"):
        config = hf.AutoConfig.for_model(family, **shape)
        sizes = {"decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
        config.update({"d_ff": 8} if family == "t5" else sizes | {"decoder_layers": 2})
        return hf.AutoModelForSeq2SeqLM.from_config(config).eval()
    shape |= {"intermediate_size": 8, "is_decoder": True, "add_cross_attention": True}
    config = hf.AutoConfig.for_model(family, bos_token_id=0, eos_token_id=1, **shape)
    return hf.AutoModelForCausalLM.from_config(config).eval()


def memory_and_mask(model):
    memory = 20 * torch.randn(5, 6, 16, dtype=model.dtype)
    mask = torch.arange(6) < torch.tensor([6, 1, 3, 5, 2])[:, None]
    return memory, mask if model.config.is_encoder_decoder else None


@torch.no_grad()
def one_pass(model, memory, mask, tokens):
    if mask is None:
        return model(tokens, encoder_hidden_states=memory).logits[:, -1]
    inputs = {"encoder_outputs": (memory,), "attention_mask": mask, "decoder_input_ids": tokens}
    return model(**inputs).logits[:, -1]


def assert_equals_one_pass(model, dtype, atol):
    plain, (memory, mask) = copy.deepcopy(model), memory_and_mask(model)
    images, tokens = torch.arange(5), torch.tensor([[7, 8]] * 5)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        step = Stepper(model, memory, mask, prompt=[7, 8])
    for number, parents in enumerate(PARENTS):
        new = 3 + (torch.arange(len(parents)) + number) % 17
        images, tokens = images[parents], tokens[parents]
        tokens = torch.cat([tokens, new[:, None]], dim=1) if number else tokens
        expected = one_pass(plain, memory[images], None if mask is None else mask[images], tokens)
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            found = step(torch.tensor(parents), new).float()
        expected = expected.float().log_softmax(1)
        torch.testing.assert_close(found.log_softmax(1), expected, atol=atol, rtol=0)


@pytest.mark.parametrize("family", [*SHARING, "pegasus", "electra"])
def test_stepping_equals_one_pass(family):
    assert_equals_one_pass(network(family), None, atol=1e-4)


@pytest.mark.parametrize("family", SHARING)
@pytest.mark.parametrize("fused", [False, True])
def test_the_paths_for_half_precision_and_gpus_equal_one_pass(family, fused, monkeypatch):
    """fp64 takes those paths too, and leaves no room for a fault to hide in rounding."""
    if fused:
        monkeypatch.setattr(stepper, "_unfused", stepper._fused)
    assert_equals_one_pass(network(family).double(), None, atol=1e-4)


def test_bf16_keeps_the_probabilities_of_logits_far_from_zero():
    model = network("gpt2")
    model.transformer.ln_f.bias.data[0] = 50
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.lm_head.weight.data[:, 0] = -2  # Logits of about -100, where bf16's step is 0.5.
    assert_equals_one_pass(model, torch.bfloat16, atol=0.02)


@pytest.mark.parametrize("family", SHARING)
def test_beams_share_their_images_keys_and_reordering_moves_none(family):
    model = network(family)
    step, tokens = Stepper(model, *memory_and_mask(model)), torch.full([10], 5)
    step(torch.tensor(PARENTS[1]), tokens)
    layer = step._cache.cross_attention_cache.layers[0]
    keys = layer.keys
    step(torch.tensor(PARENTS[2]), tokens)
    assert layer.keys is keys
    assert len(keys) == 5
    step(torch.tensor([0, 1, 9]), tokens[:3])
    assert torch.equal(layer.keys, keys[[0, 4]])


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5"])
def test_autocast_casts_each_weight_once_for_all_steps(family):
    model, casts = network(family), Counter()
    names = {weights.data_ptr(): name for name, weights in model.named_parameters()}

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation is torch.ops.aten._to_copy.default and args[0].data_ptr() in names:
                casts[names[args[0].data_ptr()]] += 1
            return operation(*args, **kwargs or {})

    with Casts(), torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        step = Stepper(model, *memory_and_mask(model))
        for _ in range(3):
            step(torch.arange(5), torch.full([5], 5))
    assert set(casts.values()) == {1}


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_model_that_has_decoded_runs_and_saves_as_before(family, tmp_path):
    model = network(family)
    inputs = (*memory_and_mask(model), torch.tensor([[7, 8, 9]] * 5))
    before = one_pass(model, *inputs)
    model.save_pretrained(tmp_path / "before")
    with torch.autocast("cpu", torch.bfloat16):
        Stepper(model, *inputs[:2])(torch.tensor(PARENTS[1]), torch.full([10], 5))
    assert torch.equal(one_pass(model, *inputs), before)
    model.save_pretrained(tmp_path / "after")
    for file in (tmp_path / "before").iterdir():
        assert (tmp_path / "after" / file.name).read_bytes() == file.read_bytes()
