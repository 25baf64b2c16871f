"""Checks that a plugin's module is quick to import, as listing or finding plugins imports it."""

import os
import subprocess
import sys

from clefkit.testing.assertions import require

_RULE = "light import"
_HEAVY = {
    *("torch", "tensorflow", "jax", "transformers", "timm", "open_clip", "accelerate"),
    *("faiss", "scipy", "sklearn", "pandas", "matplotlib", "nltk", "spacy"),
}
_PROBE = "import importlib, sys; importlib.import_module(sys.argv[1]); print('', *sys.modules)"

# A script or notebook cannot be imported, and is never an installed plugin.
_known_light = {"__main__"}


def check_import(module: str) -> None:
    if module in _known_light:
        return
    probe = subprocess.run(
        [sys.executable, "-c", _PROBE, module],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    require(probe.returncode == 0, _RULE, f"a new process cannot import {module}:\n{probe.stderr}")
    loaded = set(probe.stdout.splitlines()[-1].split())
    heavy = ", ".join(sorted(loaded & _HEAVY))
    require(not heavy, _RULE, f"importing {module} loads {heavy}; import that inside methods")
    _known_light.update(loaded)
