"""A build that is killed while it replaces a run loses neither the run nor the user's files."""

import shutil
import signal
import threading
from pathlib import Path

import pytest

import clefkit
from clefkit.store import runs as store
from support import build, python, write

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")

KILLED_BUILD = """
import os, signal, sys, clefkit

def audit(event, arguments):
    if event == sys.argv[2] and str(arguments[0]).endswith(sys.argv[3]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(audit)
recipe = clefkit.Recipe(data=sys.argv[1], taggers=["frequent:min_count=2"])
clefkit.build_run(recipe, name="a", runs=sys.argv[4], force=True)
"""


def kill_while_replacing(sample, runs, event, ending):
    old = clefkit.build_run(
        clefkit.Recipe(data=sample, taggers=["frequent:seed=1"]), name="a", runs=runs
    )
    write(old.folder / "notes/ideas.txt", "mine")
    assert python("-c", KILLED_BUILD, sample, event, ending, runs).returncode == -signal.SIGKILL
    return old.manifest


@pytest.fixture(scope="module")
def wreck(sample, tmp_path_factory):
    runs = tmp_path_factory.mktemp("killed")
    return runs, kill_while_replacing(sample, runs, "os.rename", "a/partial")


@pytest.fixture
def old(wreck):
    """The manifest of the run `a`, after a kill between the two renames."""
    shutil.copytree(wreck[0], "runs")
    assert not Path("runs/a").exists()
    return wreck[1]


@pytest.mark.parametrize(
    "command",
    [
        "run list",
        "run show a",
        "run show runs/a --runs elsewhere",
        "score a",
        "validate runs/a",
        "validate runs/a/submission.zip",
        "score runs/a/run.csv",
        "run clean --unfinished",
        "run record a --submission-id 7",
        "run predict a {data}/test --out out.csv",
        "run build --data {data} --tagger frequent --name b",
        "run build --data {data} --tagger @a --name b",
    ],
)
def test_the_next_command_puts_the_run_back(command, old, sample, cli):
    assert cli(*(word.format(data=sample) for word in command.split())).code == 0
    assert Path("runs/a/notes/ideas.txt").read_text() == "mine"
    assert clefkit.open_run("a").manifest == old


def test_cleaning_frees_nothing_of_it(old, sample):
    assert clefkit.clean_runs(unfinished=True).steps
    assert all(Path("runs/.cache", step).is_dir() for step in old.steps)
    assert clefkit.predict("a", sample / "test")


def test_another_recipe_is_refused_its_name_before_training(old, sample, toys):
    with pytest.raises(clefkit.api.ClefkitError, match="--force"):
        build(sample, "nearest", name="a")
    assert not toys


def test_a_run_that_cannot_be_put_back_is_named_and_spared(old, cli):
    write("runs/a/in_the_way.txt", "")
    for command in (["run", "show", "a"], ["run", "list"], ["run", "clean", "--unfinished"]):
        assert "staging/a/previous to" in cli(*command).err
    assert all(Path("runs/.cache", step).is_dir() for step in old.steps)
    shutil.rmtree("runs/a")
    assert clefkit.open_run("a").manifest == old


def test_a_replaced_run_that_is_half_deleted_does_not_come_back(sample):
    kill_while_replacing(sample, "runs", "os.remove", "ideas.txt")
    assert Path("runs/a/notes/ideas.txt").read_text() == "mine"
    shutil.rmtree("runs/a")
    assert clefkit.list_runs() == []
    assert build(sample, "frequent", name="a").name == "a"


def test_a_reader_waits_for_a_build_that_is_alive(sample, monkeypatch):
    from filelock import FileLock

    build(sample, "frequent", name="a")
    commit, acquire, seen, arrived = store.commit_folder, FileLock.acquire, [], threading.Event()

    def read():
        seen.extend(clefkit.list_runs())
        arrived.set()

    def announce(lock, *arguments, **options):
        arrived.set()
        return acquire(lock, *arguments, **options)

    reader = threading.Thread(target=read)

    def between_the_renames(partial, final):
        monkeypatch.setattr(FileLock, "acquire", announce)
        reader.start()
        arrived.wait()
        commit(partial, final)

    monkeypatch.setattr(store, "commit_folder", between_the_renames)
    new = build(sample, "frequent:seed=1", name="a", force=True)
    reader.join()
    assert seen == [new]
