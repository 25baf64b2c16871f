"""The losses and rules inside the trained taggers, against their definitions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch.nn import functional

from clefkit.loader import registry
from clefkit_plugins.taggers.contrastive_head import centre_on_top_k
from clefkit_plugins.taggers.multitask_head import Losses, adapt_weight, modality_targets
from clefkit_plugins.taggers.per_modality import route

CONCEPTS = tuple("ABCDE")


def tagger(spec):
    return registry.create("tagger", spec)


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return torch.randn(9, 6), torch.rand(9, 5) < 0.3


@pytest.mark.parametrize(
    ("after", "weight"),
    [
        pytest.param((1.5, 9.9), 0.55, id="total rose, only the modality loss rose"),
        pytest.param((0.9, 11.0), 0.45, id="total rose, only the other loss rose"),
        pytest.param((1.5, 11.0), 0.525, id="both rose, the modality loss more"),
        pytest.param((1.1, 15.0), 0.475, id="both rose, the other loss more"),
        pytest.param((0.9, 5.0), 0.55, id="both fell, the modality loss less"),
        pytest.param((0.5, 9.0), 0.45, id="both fell, the other loss less"),
        pytest.param((1.1, 5.0), 0.55, id="total fell, but the modality loss rose"),
        pytest.param((0.5, 10.1), 0.45, id="total fell, but the other loss rose"),
        pytest.param((0.5, 5.0), 0.5, id="both fell alike"),
    ],
)
def test_the_adaptive_weight_follows_each_case_of_the_papers_rule(after, weight):
    assert adapt_weight(0.5, Losses(1, 10), Losses(*after), 0.1) == pytest.approx(weight)
    assert adapt_weight(0.5, Losses(1, 10), Losses(*after), 0) == 0.5


def test_the_adaptive_weight_silences_neither_head():
    assert adapt_weight(0.95, Losses(0, 1), Losses(2, 1), 0.1) == 0.99
    assert adapt_weight(0.011, Losses(1, 1), Losses(1, 2), 0.5) == 0.01


def test_multitask_mixes_a_softmax_and_sigmoids_and_evaluates_at_the_first_weight(batch):
    pooled, targets = batch
    options = tagger("multitask:modality_weight=0.3,dropout=0,modalities=D,B")
    head, criterion = options.make_head(6, CONCEPTS), options.make_loss(None)
    probs = head.probabilities(pooled)
    classes = torch.column_stack([probs[:, [3, 1]], 1 - probs[:, [3, 1]].sum(1)])
    modality = -(modality_targets(targets[:, [3, 1]]) * classes.log()).sum()
    rest = functional.binary_cross_entropy(probs[:, ::2], targets[:, ::2].float(), reduction="sum")
    head.weight.fill_(0.8)
    for training, weight in ((True, 0.8), (False, 0.3)):
        expected = (weight * modality + (1 - weight) * rest) / len(pooled)
        torch.testing.assert_close(head.train(training).loss(pooled, targets, criterion), expected)
    torch.testing.assert_close(head.running_sums, torch.stack([modality, rest]))


def test_an_image_may_have_no_modality_or_two():
    present = torch.tensor([[0, 1], [0, 0], [1, 1]]).bool()
    assert modality_targets(present).tolist() == [[0, 1, 0], [0, 0, 1], [0.5, 0.5, 0]]
    assert route(np.array([[0.3, 0.4], [0.2, 0.3], [0.9, 0.8]])).tolist() == [1, 2, 0]


@pytest.mark.parametrize("mixed", [False, True])
def test_the_contrastive_loss_is_the_papers(batch, mixed):
    pooled, targets = batch
    options = tagger(f"contrastive:mixed={mixed},temperature=0.2")
    head = options.make_head(6, CONCEPTS, torch.randn(5, 4)).eval()

    def bce(probabilities, gold):
        return functional.binary_cross_entropy(probabilities, gold.float(), reduction="sum") / 9

    probs = (head.cosines(pooled) / 0.2).sigmoid()
    expected = (bce(probs, targets) + bce(probs.T, targets.T)) / 2
    if mixed:
        head.mix.data = torch.tensor(0.7).logit()
        probs = 0.7 * head.classifier(pooled).sigmoid() + 0.3 * probs
        expected = (expected + bce(probs, targets)) / 2
    torch.testing.assert_close(head.probabilities(pooled), probs)
    torch.testing.assert_close(head.loss(pooled, targets, options.make_loss(None)), expected)


@given(arrays(np.float32, 7, elements=st.floats(0, 1, width=32)), st.floats(-2, 9))
def test_exactly_the_top_k_lie_above_one_half(row, count):
    counts = torch.tensor([count])
    chosen = centre_on_top_k(torch.tensor(row)[None], counts)[0].numpy() > 0.5
    assert chosen.sum() == min(max(round(counts.item()), 1), 7)
    assert row[chosen].min() >= row[~chosen].max(initial=0) - 1e-6
