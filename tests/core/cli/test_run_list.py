"""`clefkit run list`."""

import json

import pytest

import clefkit
from support import build, write
from support.small_sample import small_sample


@pytest.fixture(scope="module")
def sample(sample, tmp_path_factory):
    return small_sample(sample, tmp_path_factory.mktemp("small"))


def test_it_shows_tune_and_only_the_options_that_differ(sample, toys, cli, monkeypatch):
    first = build(sample, "nearest", name="first")
    build(sample, "nearest:k=3", name="second", split={"seed": 1})
    build(sample, "nearest:seed=4", "@first", "frequent", ensemble="union", name="third")
    clefkit.build_run(clefkit.Recipe(data=sample, captioners=["parrot"]), name="caption")
    listed = cli("run", "list", "--json").json["runs"]
    assert listed[0]["tune"] == first.scores.stages[-1].tune
    assert [run["options"] for run in listed] == [
        {"tagger": "nearest", "split.seed": "0", "seed": "0", "k": "5"},
        {"tagger": "nearest", "split.seed": "1", "seed": "0", "k": "3"},
        {
            "tagger": "nearest|@first|frequent",
            "ensemble": "union",
            "split.seed": "0",
            "nearest.seed": "4",
            "k": "5",
            "frequent.seed": "0",
        },
        {},
    ]
    monkeypatch.setenv("COLUMNS", "80")
    narrow = cli("run", "list").out
    assert max(map(len, narrow.splitlines())) <= 80
    for part in (
        f"{listed[0]['tune']['f1']:.4f}",
        "tune rouge1",
        "k=3",
        "terminal: valid f1_manual",
    ):
        assert part in narrow
    monkeypatch.setenv("COLUMNS", "300")
    assert "wider terminal" not in cli("run", "list").out


def test_an_option_that_is_stored_only_when_set_counts(sample, cli, monkeypatch):
    build(sample, "frequent", name="plain")
    path = build(sample, "frequent", name="newer").folder / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["stages"][0]["options"]["prompt"] = value = "\x1b[31m" + "long " * 50
    write(path, json.dumps(manifest))
    assert clefkit.differing_options(clefkit.list_runs()) == [{}, {"prompt": value}]
    monkeypatch.setenv("COLUMNS", "80")
    listed = cli("run", "list").out
    assert (r"prompt=\x1b[31m" in listed, "more options" in listed) == (True, True)
