"""Bundled plugins, made tiny, pass the conformance checks, and the caption recipes resolve."""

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


@pytest.mark.parametrize(
    ("name", "plugin"),
    [
        ("aueb-2023-captions", "bart"),
        ("csiro-2021", "vit-pubmedbert"),
        ("cpu-captions", "cnn-rnn"),
        ("grpo-2026", "Qwen3-VL"),
        ("finetuned-2026", "gemma"),
        ("gpu-captions", "vlm"),
        ("t4-captions", "Qwen3-VL"),
        ("t4-concepts", "multitask"),
    ],
)
def test_a_bundled_recipe_resolves_by_name(sample, cli, name, plugin):
    result = cli("run", "build", "--data", sample, "--recipe", name, "--dry-run")
    assert result.code == 0, result.err
    assert plugin in result.out
