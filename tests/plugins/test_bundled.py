"""Bundled plugins, made tiny, pass the conformance checks."""

import pytest

from clefkit.loader import registry
from clefkit.testing import check_plugin
from support.tiny_plugins import BUNDLED, OPTIONS


def test_every_bundled_plugin_has_an_entry_and_every_entry_a_plugin():
    assert set(BUNDLED) == {(kind, name) for kind, names in OPTIONS.items() for name in names}


@pytest.mark.usefixtures("metric_resources")
@pytest.mark.parametrize(("kind", "name"), BUNDLED)
def test_it_keeps_the_contract(kind, name, tiny_spec):
    check_plugin(registry.create(kind, tiny_spec(kind, name)))
