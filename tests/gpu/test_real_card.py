"""The checks that need CUDA. `make gpu` runs them."""

import numpy as np
import pytest
import torch

import clefkit
from clefkit_plugins.retrieval.exact_search import l2_normalise, nearest
from support import build

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device."),
]

TINY = "backbone=test_resnet,weights=none,image_size=64,epochs=8,batch_size=16,lr=0.003"


def assert_beats_baseline(run, metric):
    assert run.scores.scores[metric] > run.scores.baseline.valid[metric] + 0.05
    assert clefkit.validate(run.upload).valid


@pytest.mark.parametrize("options", ["rotate=10,crop=0.8", "freeze=true", "compile=true"])
def test_a_tagger_learns(sample, options):
    torch.cuda.reset_peak_memory_stats()
    assert_beats_baseline(build(sample, f"cnn:{TINY},{options}"), "f1")
    assert torch.cuda.max_memory_allocated() > 0


def test_a_captioner_learns(sample):
    assert_beats_baseline(build(sample, captioners=[f"cnn-rnn:{TINY},beams=3"]), "rouge1")


def test_a_batch_too_large_for_the_card_is_split(sample, reporter):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.5e9 / torch.cuda.mem_get_info()[1])
    try:
        tagger = "cnn:backbone=resnet50,weights=none,image_size=224,epochs=1,batch_size=256"
        build(sample, tagger, reporter=reporter)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert any("do not fit in memory" in warning for warning in reporter.warnings)


def test_the_search_for_neighbours_is_exact():
    stored = l2_normalise(np.random.default_rng(0).normal(size=(500, 16)).astype(np.float32))
    found = [positions.tolist() for positions, _ in nearest(stored, stored[:20], 5)]
    assert found == np.argsort(-stored[:20] @ stored.T)[:, :5].tolist()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="There is only one CUDA device.")
def test_two_cards_share_a_build(sample):
    recipe = clefkit.Recipe(data=sample, taggers=[f"cnn:{TINY}"])
    assert_beats_baseline(clefkit.build_run(recipe, devices=2), "f1")
