import pytest

from support import logging_plugins


@pytest.fixture(autouse=True)
def hooks(install, monkeypatch):
    install("loggers", "support.logging_plugins")
    monkeypatch.setattr(logging_plugins, "HOOKS", {})
    return logging_plugins.HOOKS
