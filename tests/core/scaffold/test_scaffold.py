"""`plugins new`: each kind installs, passes its own test and works in its command."""

import shlex
from pathlib import Path

import pytest

import clefkit
from clefkit.loader import registry
from support import python, write

NAMES = {
    "tagger": "my-tagger",
    "captioner": "my_captioner",
    "ensembler": "class",
    "post-processor": "3-words",
    "metric": "overlap2",
    "edition": "2099",
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The six packages, installed by pip into a folder of their own."""
    root = tmp_path_factory.mktemp("packages")
    packages = [clefkit.new_plugin(name, kind, out=root / kind) for kind, name in NAMES.items()]
    flags = ("--no-index", "--no-deps", "--no-build-isolation", "--target", root / "site")
    installed = python("-m", "pip", "install", *flags, *packages)
    assert installed.returncode == 0, installed.stderr
    return root / "site"


def test_the_command_says_what_to_do_next(cli):
    result = cli("plugins", "new", "mine", "--kind", "captioner")
    assert Path("clefkit-mine/clefkit_mine.py").is_file()
    assert "cd clefkit-mine\n" in result.out
    assert result.out.endswith("clefkit run build --captioner mine\n")


def test_each_passes_its_own_tests(site):
    tests = [site.parent / kind / "tests" for kind in NAMES]
    result = python("-m", "pytest", "-p", "no:cacheprovider", *tests, PYTHONPATH=site)
    assert f"{2 * len(NAMES)} passed" in result.stdout, result.stdout


def test_each_is_clean_for_ruff(site):
    packages = [site.parent / kind for kind in NAMES]
    for command in (["check", "--extend-select", "I"], ["format", "--diff"]):
        result = python("-m", "ruff", *command, "--no-cache", *packages)
        assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("kind", NAMES)
def test_each_works_in_the_commands_that_it_suggests(kind, site, sample, install, cli, monkeypatch):
    readme = (site.parent / kind / "README.md").read_text()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("CLEFKIT_DATA", str(sample))
    registry._load_group.cache_clear()
    for command in (line for line in readme.splitlines() if line.startswith("clefkit")):
        result = cli(*shlex.split(command)[1:], "--json")
        assert result.code == 0, result.err
    if kind == "metric":
        assert 0 < result.json["scores"][NAMES[kind]] < 1
        return
    (run,) = clefkit.list_runs()
    assert clefkit.validate(run.upload, edition=run.manifest.edition).valid
    used = run.manifest.edition if kind == "edition" else run.manifest.stages[-1].plugin
    assert used == NAMES[kind]


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("mine", "taggers", "Did you mean 'tagger'"),
        ("My Tagger", "tagger", "cannot name"),
        ("../mine", "tagger", "cannot name"),
        ("frequent", "tagger", "already has"),
        ("plugins", "tagger", "clefkit_plugins is already installed"),
        ("taken", "tagger", "not an empty folder"),
    ],
)
def test_a_bad_request_writes_nothing(cli, name, kind, message):
    own = write("clefkit-taken/README.md", "mine")
    result = cli("plugins", "new", name, "--kind", kind)
    assert result.code != 0
    assert message in result.err
    assert (sorted(Path().rglob("*")), own.read_text()) == ([own.parent, own], "mine")
