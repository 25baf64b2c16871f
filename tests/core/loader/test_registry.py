"""Third-party plugins: installing, breaking, clashing and changing."""

import pytest

import clefkit
from clefkit.api import ClefkitError
from support import build, write
from support.manual import FILES, blocks

TAGGER = FILES["brightness.py"] + blocks("Packaging", "python")[0]


def test_the_manuals_tagger_builds_a_run_as_a_package(install, cli, sample):
    assert len(FILES["brightness.py"].splitlines()) <= 20
    install("clefkit_brightness", "clefkit_brightness", TAGGER)
    system = ("--tagger", "brightness:neighbours=25", "--tagger", "frequent", "--ensemble", "mean")
    built = cli("run", "build", *system, "--data", sample, "--json")
    assert built.code == 0, built.err
    run = built.json
    assert run["manifest"]["stages"][0]["package"] == "clefkit_brightness"
    assert run["stages"][0]["valid"]["f1"] > run["baseline"]["valid"]["f1"] + 0.1


@pytest.mark.parametrize(
    ("source", "group", "error"),
    [
        ("import not_installed", "clefkit.systems", "No module named 'not_installed'"),
        ("raise SystemExit('no GPU')", "clefkit.systems", "no GPU"),
        (TAGGER.replace("@hookimpl", ""), "clefkit.systems", "@hookimpl"),
        (TAGGER.replace("def score", "def predict"), "clefkit.systems", "does not define score"),
        (TAGGER.replace('name = "brightness"', ""), "clefkit.systems", "does not set name"),
        (TAGGER.replace("[BrightnessTagger]", "[int]"), "clefkit.systems", "not a subclass"),
        (TAGGER, "clefkit.scoring", "belongs in the entry-point group 'clefkit.systems'"),
    ],
    ids=["import", "exit", "no hook", "abstract", "no name", "not a plugin", "wrong group"],
)
def test_a_broken_plugin_is_listed_and_stops_nothing_else(install, cli, source, group, error):
    install("broken", "broken_plugin", source, group)
    (broken,) = cli("plugins", "list", "--json").json["broken"]
    assert broken["package"] == "broken"
    assert error in broken["error"]
    assert cli("run", "build", "--tagger", "frequent", "--dry-run").code == 0


def test_a_name_clash_names_both_packages(install, sample):
    install("rival", "rival", TAGGER.replace('"brightness"', '"effnet"'))
    with pytest.raises(ClefkitError, match="'clefkit' and 'rival'"):
        build(sample, "effnet")


def test_a_third_party_metric_scores_and_is_unofficial(install, sample):
    install(
        "counting",
        "counting",
        "from clefkit.api import Metric, hookimpl\n"
        "class Size(Metric):\n    name = 'size'\n    task = 'concepts'\n"
        "    def measure(self, evaluation, reporter):\n"
        "        return map(len, evaluation.predicted)\n"
        "@hookimpl\ndef clefkit_plugins():\n    return [Size]\n",
        "clefkit.scoring",
    )
    result = clefkit.score(sample / "valid_concepts_manual.csv", data=sample, metrics=["size"])
    assert result.scores == {"size": 2}
    assert result.signatures["size"].endswith("|unofficial")


def test_every_bundled_plugin_loads_and_documents_itself(cli):
    listed = cli("plugins", "list", "--json").json
    assert listed["broken"] == []
    for name in (plugin["name"] for plugin in listed["plugins"]):
        (shown,) = cli("plugins", "show", name, "--json").json["plugins"]
        assert shown["summary"]
        assert all(option["description"] for option in shown["options"].values()), name
    assert "efficientnet_b0" in cli("plugins", "show", "effnet").out


def test_a_packages_recipes_are_listed_with_their_summaries(install, cli):
    write("site/cookbook/__init__.py", "")
    write("site/cookbook/plain.toml", '# The baseline.\ntaggers = ["frequent"]\n')
    install("cookbook", "cookbook", group="clefkit.recipes")
    recipes = cli("plugins", "list", "--json").json["recipes"]
    assert {one["name"]: one["summary"] for one in recipes}["plain"] == "The baseline."
    assert all(one["summary"] for one in recipes)
    assert "The baseline." in cli("plugins", "list").out
