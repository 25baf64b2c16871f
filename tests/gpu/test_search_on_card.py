"""The search for neighbours is exact on a card, in torch and in FAISS."""

from importlib import metadata

import numpy as np
import pytest
import torch

from clefkit.nn.neighbours import faiss_search, l2_normalise, torch_search

STORED = l2_normalise(np.random.default_rng(0).normal(size=(500, 16)).astype(np.float32))


def assert_exact(search):
    positions, products = search(STORED[:20])
    expected = STORED[:20] @ STORED.T
    assert positions.tolist() == np.argsort(-expected)[:, :5].tolist()
    assert products == pytest.approx(np.take_along_axis(expected, positions, 1), abs=1e-5)


def test_torch_finds_the_exact_neighbours(card):
    before = torch.cuda.memory_allocated()
    search = torch_search(STORED, 5)
    assert torch.cuda.memory_allocated() >= before + STORED.nbytes
    assert_exact(search)


@pytest.mark.cards("real")
def test_faiss_finds_the_exact_neighbours(card):
    try:
        metadata.version("faiss-gpu")
    except metadata.PackageNotFoundError:
        pytest.skip("faiss-gpu is not installed")
    import faiss

    assert faiss.get_num_gpus()
    assert_exact(faiss_search(STORED, 5))
