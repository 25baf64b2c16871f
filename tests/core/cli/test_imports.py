"""Commands that need no model load no model library."""

import pytest

from support import TESTS, build, python

HEAVY = {"torch", "timm", "transformers", "accelerate", "openai"}
CONCEPTS = TESTS / "conformance/concepts"
SPY = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=open("modules", "w"), flush=True))
from clefkit.cli.app import main
main()
"""


def modules_loaded_by(tmp_path, *arguments):
    result = python("-c", SPY, *arguments)
    assert result.returncode == 0, result.stderr
    return set((tmp_path / "modules").read_text().split())


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["validate", CONCEPTS / "run.csv"],
        ["score", CONCEPTS / "run.csv", "--gold", CONCEPTS / "gold.csv"],
    ],
    ids=["help", "validate", "score"],
)
def test_scoring_loads_neither_torch_nor_any_system(tmp_path, arguments):
    loaded = modules_loaded_by(tmp_path, *arguments)
    assert "typer" in loaded
    assert not loaded & {
        *HEAVY,
        "PIL",
        "filelock",
        "nltk",
        "numpy",
        "scipy",
        "clefkit_plugins.taggers",
    }


def test_listing_plugins_loads_no_torch(tmp_path):
    assert not modules_loaded_by(tmp_path, "plugins", "list") & HEAVY


def test_repeating_a_build_or_changing_its_rules_loads_no_torch(tmp_path, sample):
    tagger = "cnn:backbone=test_resnet,weights=none,freeze=true,epochs=1"
    build(sample, tagger, ensemble="union")
    command = ("run", "build", "--data", sample, "--tagger", tagger, "--ensemble", "majority")
    assert not modules_loaded_by(tmp_path, *command, "--set", "threshold=0.3") & HEAVY
    assert not modules_loaded_by(tmp_path, "run", "list") & HEAVY
