"""The pretend card raises where CUDA does. `make gpu` holds a real card to the same tests."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.cards("t4", "real")

MIB = 2**20


def on_card(*shape):
    return torch.ones(shape, device="cuda")


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(lambda: on_card(2) + torch.ones(2), id="sum"),
        pytest.param(lambda: torch.cat([torch.ones(2), on_card(2)]), id="list"),
        pytest.param(lambda: nn.Linear(2, 2)(on_card(1, 2)), id="model left behind"),
        pytest.param(lambda: nn.Linear(2, 2).cuda()(torch.ones(1, 2)), id="input left behind"),
        pytest.param(lambda: torch.ones(2)[on_card(2).long()], id="index"),
        pytest.param(lambda: torch.zeros(()).add_(on_card()), id="into a scalar"),
        pytest.param(lambda: on_card(2).normal_(generator=torch.Generator()), id="generator"),
    ],
)
def test_tensors_on_two_devices_may_not_meet(card, fault):
    with pytest.raises(RuntimeError, match="device"):
        fault()


def test_scalars_indices_and_copies_may_come_from_the_cpu(card):
    values = on_card(3).copy_(torch.arange(3))[torch.tensor([2, 1])] * torch.tensor(2)
    assert values.is_cuda
    assert values.tolist() == [4, 2]


def test_numpy_needs_a_copy_on_the_cpu_in_any_thread(card):
    values = on_card(2)
    with ThreadPoolExecutor(1) as pool, pytest.raises(TypeError, match="cuda:0"):
        pool.submit(lambda: values.numpy()).result()
    assert values.cpu().numpy().tolist() == [1, 1]


def test_only_cudas_autocast_applies_and_by_cudas_rules(card):
    square = on_card(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        assert (square @ square).dtype == torch.float32
    with torch.autocast("cuda", torch.float16):
        assert (square @ square).dtype == torch.float16
        assert (square @ square).softmax(0).dtype == torch.float32
        assert nn.LayerNorm(2).cuda().half()(square).dtype == torch.float32
        assert (square.cpu() @ square.cpu()).dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            functional.binary_cross_entropy(square, square)


@pytest.mark.cards("ampere", "t4")
def test_fp32_convolutions_lose_bits_from_ampere_on(card):
    exact = 1 + 2**-15
    found = functional.conv2d(exact * on_card(1, 1, 1, 1), on_card(1, 1, 1, 1)).item()
    assert found == (1 if card.precision == "bf16" else exact)


def test_gradients_are_on_the_card_even_with_checkpointing(card):
    layer = nn.Linear(2, 1).cuda()
    checkpoint(lambda x: layer(x).square(), on_card(1, 2), use_reentrant=False).sum().backward()
    assert layer.weight.grad.is_cuda


def test_memory_counts_what_is_alive_and_keeps_the_peak(card):
    before = card.allocated()
    torch.cuda.reset_peak_memory_stats()
    weights = on_card(MIB).requires_grad_()
    loss = weights.exp().view(2, -1).sum()  # The graph keeps the exponentials.
    assert (card.allocated() - before) // MIB == 8
    del loss
    assert (card.allocated() - before) // MIB == 4
    assert (torch.cuda.max_memory_allocated() - before) // MIB == 8


def test_memory_runs_out(card):
    card.leave_free(64 * MIB)
    kept = on_card(10 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        torch.cat([kept, kept, kept])
    assert kept.sum() == 10 * MIB


def test_there_is_no_network(card, network_attempts):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        with pytest.raises(RuntimeError, match="no network"):
            socket.create_connection(address)
    assert network_attempts.pop() == address


@pytest.mark.cards("ampere")
def test_a_model_with_hub_kernels_is_caught_asking_for_them(card, network_attempts, tiny_spec):
    """So the plugins' tests would fail if a model were loaded with them."""
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(tiny_spec["qwen"], use_kernels=True)
    with suppress(Exception):
        model.cuda().train()
    assert network_attempts
    network_attempts.clear()
