"""`map_in_batches`, on a mock of CUDA's memory calls."""

import gc
import weakref

import pytest
import torch

from clefkit.api import ClefkitError
from clefkit.nn import batching, map_in_batches


class Device:
    """Holds a model of 1,000 bytes. An item is the number of bytes that working on it takes."""

    def __init__(self):
        self.free, self.peak, self.sizes = 1000, 0, []

    def work(self, batch):
        self.sizes.append(len(batch))
        if sum(batch) > self.free:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.peak = max(self.peak, sum(batch))
        return [-item for item in batch]

    def run(self, items, size, **options):
        assert list(map_in_batches(self.work, items, size, **options)) == [-one for one in items]
        return self.sizes


@pytest.fixture
def device(monkeypatch):
    device = Device()
    monkeypatch.setattr(batching, "best_device", lambda: torch.device("cuda"))
    calls = {
        "reset_peak_memory_stats": lambda: setattr(device, "peak", 0),
        "memory_allocated": lambda: 1000,
        "max_memory_allocated": lambda: 1000 + device.peak,
        # torch keeps the last batch's memory in reserve, and the driver counts it as used.
        "memory_reserved": lambda: 1000 + device.peak,
        "mem_get_info": lambda: (device.free - device.peak, 1000 + device.free),
    }
    for name, call in calls.items():
        monkeypatch.setattr(torch.cuda, name, call)
    return device


def test_batches_grow_until_they_fill_most_of_the_free_memory(device):
    assert device.run([10] * 200, 2) == [2, 8, 32, 70, 70, 18]


def test_batches_grow_no_further_than_the_limit(device):
    assert device.run([1] * 50, 2, limit=20) == [2, 8, 20, 20]


def test_batches_keep_their_size_if_asked(device):
    assert device.run([1] * 5, 2, grow=False) == [2, 2, 1]


def test_batches_keep_their_size_on_a_cpu(device, monkeypatch):
    monkeypatch.setattr(batching, "best_device", lambda: torch.device("cpu"))
    assert device.run([1] * 5, 2) == [2, 2, 1]


def test_a_batch_that_does_not_fit_is_halved_for_good(device):
    assert device.run([1] * 4 + [200] * 8 + [1] * 8, 4) == [4, 16, 8, 4, 4, 4, 4]


def test_one_item_that_does_not_fit_is_explained(device):
    with pytest.raises(ClefkitError, match="even for one image at a time"):
        device.run([1, 2000], 2)


@pytest.mark.usefixtures("device")
def test_a_failed_batch_is_freed_before_the_next_try():
    failed = []

    def work(batch):
        if len(batch) == 1:
            return [failed[0]() is None]
        cycle = [torch.zeros(1)]
        cycle.append(cycle)
        failed.append(weakref.ref(cycle[0]))
        raise torch.OutOfMemoryError("CUDA out of memory.")

    gc.disable()
    try:
        assert list(map_in_batches(work, "ab", 2)) == [True, True]
    finally:
        gc.enable()


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(
    ("work", "size", "error", "message"),
    [
        (lambda batch: torch.zeros(2) @ torch.zeros(3), 2, RuntimeError, "inconsistent"),
        (lambda batch: batch[1:], 2, ValueError, "1 results for 2 items"),
        (list, 0, ValueError, "size is 0"),
    ],
)
def test_other_faults_are_not_retried(work, size, error, message):
    with pytest.raises(error, match=message):
        list(map_in_batches(work, "ab", size))
