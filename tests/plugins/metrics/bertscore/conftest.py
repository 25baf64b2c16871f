import pytest

from clefkit_plugins.metrics.bertscore_network import TokenEncoder
from support.tiny_metric_models.bertscore import write_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("deberta"))


@pytest.fixture
def encoded(monkeypatch):
    """Every text that goes through a model."""
    texts = []
    encode_batch = TokenEncoder._encode_batch

    def spy(self, batch):
        texts.extend(batch)
        return encode_batch(self, batch)

    monkeypatch.setattr(TokenEncoder, "_encode_batch", spy)
    return texts
