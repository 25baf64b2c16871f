import json
import shutil

import pytest

from clefkit.auto import auto
from clefkit.auto.worker import Worker
from clefkit.distributed import events
from support import auto_plugins
from support.small_sample import small_sample


@pytest.fixture(scope="session")
def sample(whole_sample, tmp_path_factory):
    folder = small_sample(whole_sample, tmp_path_factory.mktemp("small"))
    (folder / "test").mkdir()
    for image in sorted((whole_sample / "test").iterdir())[:8]:
        shutil.copy(image, folder / "test")
    return folder


@pytest.fixture
def use_ladder(install, toys, sample, monkeypatch):
    """Install the toys, and return a function that makes a ladder of them the installed one."""
    install("auto-toys", "support.auto_plugins")
    monkeypatch.setenv("SEERS_DATA", str(sample))

    def use(*specs, **options):
        ladder = auto_plugins.ladder(*specs, **options)
        monkeypatch.setattr(auto, "installed_ladder", lambda *_: ladder)

    use("frequent", "seer:knows=012")
    return use


@pytest.fixture
def no_worker(monkeypatch):
    """Make the worker's calls in this process, as starting one takes longer than they do."""

    def call(worker, function, arguments, keep):
        arguments = json.loads(events.request(function, arguments))["arguments"]
        return json.loads(json.dumps(function(**arguments, reporter=worker._reporter)))

    monkeypatch.setattr(Worker, "call", call)
