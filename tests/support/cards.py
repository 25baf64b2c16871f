"""The `card` fixture: a test that asks for it runs on a CUDA card, with no network.

It runs once on each pretend card, `ampere` (bf16) and `t4` (fp16 only), in the process that
`support.card_process` starts. `pytest --real-card` runs it on the machine's own card instead.
`@pytest.mark.cards("t4")` names the only cards for a test, among these two and `real`.
"""

import gc
import socket

import pytest

_PRETEND = ("ampere", "t4")


class Card:
    is_real = True

    def __init__(self):
        import torch  # Not at the top, as every run of pytest loads this module.

        self._torch, self._cuda = torch, torch.cuda

    @property
    def name(self):
        return self._cuda.get_device_name()

    @property
    def precision(self):
        """The name of the half precision that it has."""
        return "bf16" if self._cuda.is_bf16_supported(including_emulation=False) else "fp16"

    def allocated(self):
        self._torch._C._cuda_clearCublasWorkspaces()  # They count as allocated, and are kept.
        return self._cuda.memory_allocated()

    def leave_free(self, size):
        """Let this process take only `size` bytes more. `mem_get_info` does not show the limit."""
        self._cuda.empty_cache()
        limit = self._cuda.memory_reserved() + size
        self._cuda.set_per_process_memory_fraction(limit / self._cuda.mem_get_info()[1])


class PretendCard(Card):
    is_real = False

    def __init__(self, model):
        from support import pretend_cuda

        super().__init__()
        self.swap_for, self.set_total_memory = pretend_cuda.become, pretend_cuda.set_total_memory
        self.swap_for(model)


def pytest_addoption(parser):
    parser.addoption("--real-card", action="store_true", help="use CUDA, not the pretend cards")


def pytest_configure(config):
    config.addinivalue_line("markers", "cards(*names): the only cards for the `card` fixture")


def pytest_generate_tests(metafunc):
    if "card" in metafunc.fixturenames:
        names = ["real"] if metafunc.config.getoption("real_card") else list(_PRETEND)
        if only := metafunc.definition.get_closest_marker("cards"):
            names = [name for name in names if name in only.args]
        cards = [pytest.param(one, marks=[pytest.mark.gpu] * (one == "real")) for one in names]
        skip = pytest.mark.skip(reason="It needs another card. `make gpu` uses the real one.")
        metafunc.parametrize("card", cards or [pytest.param("none", marks=skip)], indirect=True)


def is_on_pretend_card(item):
    return hasattr(item, "callspec") and item.callspec.params.get("card") in _PRETEND


@pytest.fixture
def network_attempts(monkeypatch):
    """Refuse every connection, and fail the test after one, even if a library hid the error."""
    attempts = []

    def refuse(*address):
        attempts.append(address[:2])
        # Not an OSError, after which the hub's client would wait and try again.
        raise RuntimeError(f"The test tried to reach {address[:2]}, but has no network.")

    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: refuse(*address))
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: refuse(*address))
    yield attempts
    assert not attempts, "The test tried to use the network."


@pytest.fixture
def card(request, network_attempts):
    import torch

    if not torch.cuda.is_available():
        pytest.fail("--real-card needs CUDA, but torch sees no GPU.", pytrace=False)
    if request.param != "real" and not hasattr(torch.overrides, "redispatch_function"):
        pytest.skip(f"The pretend cards need a newer torch than {torch.__version__}.")
    card = Card() if request.param == "real" else PretendCard(request.param)
    gc.disable()  # So memory that only the garbage collector would free stays allocated.
    yield card
    gc.enable()
    gc.collect()
    torch.cuda.set_per_process_memory_fraction(1.0)
