"""Helpers that several test files share."""

import os
import subprocess
import sys
from pathlib import Path

import clefkit
from clefkit.api import Reporter

TESTS = Path(__file__).parents[1]
REPOSITORY = TESTS.parent


class Recorder(Reporter):
    def __init__(self):
        self.notes = []
        self.warnings = []

    def note(self, message):
        self.notes.append(message)

    def warn(self, message):
        self.warnings.append(message)


def build(data, *taggers, name=None, force=False, reporter=None, **recipe):
    recipe = clefkit.Recipe(data=data, taggers=taggers, **recipe)
    return clefkit.build_run(recipe, name=name, force=force, reporter=reporter)


def announce(site, package, module, group):
    info = site / f"{package}-1.0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\nplugins = {module}\n")


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {key: str(value) for key, value in environment.items()},
        capture_output=True,
        text=True,
    )


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def rows(path):
    """Read a clean table with no help from the code under test."""
    return dict(line.split(",", 1) for line in Path(path).read_text().splitlines()[1:])
