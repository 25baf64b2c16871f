import json
import os
import shutil
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from typer import testing

import clefkit
from clefkit.cli.app import app
from clefkit.loader import registry
from support import Recorder, announce

pytest_plugins = ["support.browser", "support.cards", "support.card_process", "support.speedups"]

# Tiny models gain nothing from a second thread, and on a busy machine lose much waiting for it.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Else typer builds every command anew for each call, which takes as long as a quick command does.
testing._get_command = cache(testing._get_command)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    print_blob=True,  # Examples also draw on the constants of whichever modules are imported.
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path.with_name(f"{tmp_path.name}-state")))
    for variable in ("CLEFKIT_DATA", "CLEFKIT_RUNS"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(scope="session")
def whole_sample(tmp_path_factory):
    return clefkit.write_sample(tmp_path_factory.mktemp("sample"))


@pytest.fixture(scope="session")
def sample(whole_sample):
    """The built-in sample. Tests that change it use `data`, and some modules cut it down."""
    return whole_sample


@pytest.fixture
def data(sample, tmp_path):
    return Path(shutil.copytree(sample, tmp_path / "data"))


@pytest.fixture
def reporter():
    return Recorder()


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli():
    """Run a command line in this process. A traceback fails the test."""

    def run(*arguments):
        result = testing.CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        return Result(result.exit_code, result.stdout, result.stderr)

    return run


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Make a module visible through an entry point, as an installed package's would be."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def install(package, module, source=None, group="clefkit.systems"):
        announce(site, package, module, group)
        if source is not None:
            (site / f"{module}.py").write_text(source)
            sys.modules.pop(module, None)
        monkeypatch.syspath_prepend(site)  # Also clears the import system's caches.
        registry._load_group.cache_clear()

    yield install
    registry._load_group.cache_clear()


@pytest.fixture
def toys(install):
    """Install the quick plugins of `toy_plugins`, and return the list of the calls they get."""
    from support import toy_plugins

    install("toys", "support.toy_plugins")
    toy_plugins.CALLS.clear()
    return toy_plugins.CALLS


@pytest.fixture(scope="session")
def tiny_spec(tmp_path_factory):
    """Return a function from a bundled plugin's kind and name to its spec, with tiny options."""
    from support.tiny_plugins import TinySpecs

    return TinySpecs(tmp_path_factory.mktemp("tiny-models"))


@pytest.fixture
def metric_resources(tmp_path, monkeypatch):
    """Stand in for MedCAT, and for the data that NLTK would download."""
    from support.tiny_plugins import install_metric_resources

    install_metric_resources(tmp_path / "nltk", monkeypatch)
