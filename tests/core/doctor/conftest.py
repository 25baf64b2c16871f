import pytest
from huggingface_hub import constants


@pytest.fixture(autouse=True)
def _offline_hub(tmp_path, monkeypatch):
    """The hub is off, and its local cache is empty."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
