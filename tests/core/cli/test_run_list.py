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


def restated(run, **stage):
    """Give a run's stage another plugin and options, without the cost of training that."""
    path = run.folder / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["stages"][0] |= stage
    write(path, json.dumps(manifest))


def test_what_the_user_changed_comes_first_and_mere_defaults_only_in_json(sample, cli):
    installed = {plugin.cls.name: plugin.cls for plugin in clefkit.list_plugins().plugins}
    for name, changed in {"effnet": {"lr": 0.5}, "multitask": {}, "knn": {"neighbours": 3}}.items():
        options = installed[name](**changed).model_dump(mode="json")
        restated(build(sample, "frequent", name=name), plugin=name, label=name, options=options)
    assert clefkit.differing_options(clefkit.list_runs(), defaults=False) == [
        {"tagger": "effnet", "lr": "0.5"},
        {"tagger": "multitask"},
        {"tagger": "knn", "neighbours": "3"},
    ]
    assert "backbone=" not in cli("run", "list").out
    options = cli("run", "list", "--json").json["runs"][0]["options"]
    assert (list(options)[:2], options["backbone"]) == (["tagger", "lr"], "efficientnet_b0.ra_in1k")


def test_a_plugin_that_is_not_installed_shows_all_that_differs_and_is_not_run(sample):
    build(sample, "frequent", name="plain")
    run = build(sample, "frequent:seed=7", name="gone")
    write(run.folder / "code/a/mine.py", "raise SystemExit")
    restated(run, plugin="mine", label="mine", package="local", source="./code/a/mine.py:Mine")
    assert clefkit.differing_options(clefkit.list_runs(), defaults=False) == [
        {"tagger": "frequent"},
        {"tagger": "mine", "seed": "7"},
    ]


def test_out_of_fold_scores_are_shown(sample, cli):
    run = build(sample, "frequent", name="run")
    assert "Out of fold" not in cli("run", "show", "run").out
    path, scores = run.folder / "scores.json", {"cnn": {"f1": 0.47123}, "knn": {"f1": 0.4}}
    write(path, json.dumps(json.loads(path.read_text()) | {"out_of_fold": scores}))
    count = run.manifest.data.sizes["train"]
    line = f"Out of fold, on {count} training images: cnn f1 0.4712; knn f1 0.4000.\n"
    assert line in cli("run", "show", "run").out
    assert cli("run", "list", "--json").json["runs"][0]["out_of_fold"] == scores


COMPUTED = """
from pydantic import Field

from clefkit.api import hookimpl
from clefkit_plugins.taggers.frequent import Frequent

class Wide(Frequent):
    name = "wide"
    width: int = 4
    hidden: int = Field(default_factory=lambda data: 2 * data["width"])

@hookimpl
def clefkit_plugins():
    return [Wide]
"""


def test_a_default_that_is_computed_from_other_options_is_a_default(sample, install):
    install("wide", "wide_plugin", COMPUTED)
    runs = [build(sample, "wide:width=5", name="a"), build(sample, "frequent", name="b")]
    assert clefkit.differing_options(runs, defaults=False)[0] == {"tagger": "wide", "width": "5"}
