"""On a card, every bundled metric with a network gives the values that it gives on the CPU."""

import pytest
import torch

from clefkit.api import Evaluation, ImageFile, Reporter, UnavailableError
from clefkit.loader import registry
from clefkit.nn import autocast
from clefkit.nn.precision import DTYPES
from clefkit.nn.rewards.scorers import reward_precision
from support import rows
from support.tiny_plugins import BUNDLED

pytestmark = pytest.mark.usefixtures("metric_resources")

# MedCAT and METEOR have no torch model. Any other metric that is not cheap is run.
WITH_NETWORK = [
    name
    for kind, name in BUNDLED
    if kind == "metric"
    and not registry.find(kind, name).cls.cheap
    and name not in ("medcat", "meteor")
]


@pytest.fixture
def measure(few, tiny_spec):
    captions = dict(list(rows(few / "train_captions.csv").items())[:8])
    gold = list(captions.values())
    images = [ImageFile(id=key, path=few / "train" / f"{key}.jpg", digest=key) for key in captions]
    evaluation = Evaluation(ids=list(captions), predicted=gold[::-1], gold=gold, images=images)

    def measure(name):
        metric = registry.create("metric", tiny_spec("metric", name))
        return list(metric.measure(evaluation, Reporter()))

    return measure


@pytest.fixture
def _tf32():
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.usefixtures("_tf32")
@pytest.mark.parametrize("name", WITH_NETWORK)
def test_a_metric_stays_in_fp32_whatever_its_caller_set(card, measure, work, monkeypatch, name):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        expected = measure(name)
        with torch.autocast("cpu", torch.bfloat16):
            assert measure(name) == expected
    assert len(set(expected)) > 1
    work.clear()
    before = card.allocated()
    with torch.autocast("cuda", torch.bfloat16 if card.precision == "bf16" else torch.float16):
        found = measure(name)
    assert found == pytest.approx(expected, abs=2e-5 if card.is_real else 2e-6)
    assert work == {("cuda", "fp32")}
    assert card.allocated() == before
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


@pytest.mark.parametrize("name", WITH_NETWORK)
def test_a_metric_serves_as_a_reward_in_half_precision(card, measure, work, name):
    expected = measure(name)
    with autocast(DTYPES[card.precision]), reward_precision(DTYPES[card.precision]):
        assert measure(name) == pytest.approx(expected, abs=0.05)
    assert ("cuda", card.precision) in work


@pytest.mark.cards("t4")
@pytest.mark.parametrize("name", WITH_NETWORK)
def test_a_metric_that_does_not_fit_says_what_to_do(card, measure, name):
    before = card.allocated()
    measure(name)
    for size in (torch.cuda.max_memory_allocated() - before - 1, 100):  # To compute; to load.
        card.leave_free(size)
        with pytest.raises(UnavailableError, match=r"memory on the GPU.*CUDA_VISIBLE_DEVICES"):
            measure(name)
