"""A mock server, and tiny data to caption."""

from pathlib import Path

import pytest

from clefkit_plugins.captioners.served import server as client
from stored.record import write_data
from support.mock_server import MockServer
from support.served import KEY_VARIABLE


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_DELAY", 0.001)
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    write_data(Path("data"))
    with MockServer() as mock:
        yield mock
