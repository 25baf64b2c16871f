import pytest
from huggingface_hub import constants

from support.published_models import write_hub_cache


@pytest.fixture(scope="session")
def hub_cache(tmp_path_factory):
    return write_hub_cache(tmp_path_factory.mktemp("hub"))


@pytest.fixture(autouse=True)
def _offline_hub(hub_cache, monkeypatch):
    """The hub is off, and its local cache holds only the configs of `published_models`."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub_cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
