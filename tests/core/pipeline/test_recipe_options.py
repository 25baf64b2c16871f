"""SPECs, settings and their precedence."""

from pathlib import Path

import pytest

import clefkit
from clefkit.api import Affects, UsageError
from clefkit.api.plugin import option_description, options_affecting
from clefkit.loader import registry
from clefkit.loader.spec import Spec, parse_spec
from support import write


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("cnn", {}),
        ("cnn:hidden=1024,512,lr=1e-4", {"hidden": "1024,512", "lr": "1e-4"}),
        ("cnn:backbone=hf-hub:a/b,weights=C:\\w", {"backbone": "hf-hub:a/b", "weights": "C:\\w"}),
    ],
)
def test_a_spec_splits_only_before_a_key(text, options):
    assert parse_spec(text) == Spec("cnn", options)


@pytest.mark.parametrize(("text", "widths"), [("8,4", (8, 4)), ("8", (8,)), ("none", ())])
def test_lists_need_no_quoting(text, widths):
    assert registry.create("tagger", f"cnn:hidden={text}").hidden == widths


def test_a_preset_keeps_an_options_description_limits_and_mark(install):
    install(
        "presets",
        "presets",
        "from clefkit.api import hookimpl\n"
        "from clefkit_plugins.taggers.cnn import Cnn\n"
        "class Short(Cnn):\n    name = 'short'\n    epochs: int = 2\n    threshold: float = 0.3\n"
        "@hookimpl\ndef clefkit_plugins():\n    return [Short]\n",
    )
    short = registry.create("tagger", "short")
    assert option_description(type(short), "epochs") == "The most epochs to train."
    assert "threshold" not in options_affecting(short, Affects.FIT)
    with pytest.raises(UsageError, match="epochs=0"):
        registry.create("tagger", "short:epochs=0")


def test_precedence_is_default_then_file_then_set_then_own(sample, cli):
    recipe = cli(
        *("run", "build", "--data", sample, "--dry-run", "--json", "--ensemble", "union"),
        *("--tagger", "effnet", "--tagger", "densenet:epochs=2", "--tagger", "frequent"),
        *("--set", "epochs=4", "--set", "densenet.dropout=0.1"),
    ).json["recipe"]
    effnet, densenet, frequent = recipe["taggers"]
    assert (effnet["patience"], effnet["weights"], effnet["epochs"]) == (3, "optional", 4)
    assert (densenet["epochs"], densenet["dropout"]) == (2, 0.1)
    assert effnet["dropout"] != 0.1
    assert "epochs" not in frequent


def test_real_data_requires_the_pretrained_weights(data):
    (data / "clefkit.toml").unlink()
    preview = clefkit.preview_run(clefkit.Recipe(data=data, taggers=["effnet"]))
    assert preview.recipe.taggers[0]["weights"] == "required"


def test_data_comes_from_the_flag_then_the_environment_then_the_file(sample, data, monkeypatch):
    def chosen(folder=None):
        return clefkit.preview_run(clefkit.Recipe(data=folder, taggers=["frequent"])).recipe.data

    write("clefkit.toml", 'data = "data"')
    assert chosen() == data
    monkeypatch.setenv("CLEFKIT_DATA", str(sample))
    assert (chosen(), chosen(data)) == (sample, data)


@pytest.mark.parametrize(
    ("arguments", "messages"),
    [
        ("--tagger efnet", ["Did you mean 'effnet'"]),
        ("--tagger cnn:poling=max,lr=fast --ensemble unoin", ["'pooling'", "lr=fast", "'union'"]),
        ("--tagger cnn --set epoch=3", ["Did you mean 'epochs'"]),
        ("--tagger frequent --set lr=0.1", ["No plugin of this run has the option 'lr'"]),
        ("--tagger cnn:threshold=1.5", ["threshold=1.5"]),
        ("--tagger cnn:lr=nan", ["lr=nan"]),
        ("--tagger cnn:weights=optinal", ["does not exist", "`optional`"]),
        ("--tagger cnn:freeze", ["key=value"]),
        ("--tagger cnn --tagger frequent", ["--ensemble"]),
        ("--tagger cnn --name ../up", ["cannot name a run"]),
        ("--tagger cnn --edition 2062", ["No edition is called '2062'"]),
        ("--tagger cnn --set split.tune=2", ["'tune'"]),
        ("", ["taggers or captioners"]),
    ],
)
def test_wrong_usage_fails_before_any_work(sample, cli, arguments, messages):
    result = cli("run", "build", "--data", sample, *arguments.split())
    assert result.code == 2
    assert all(message in result.err for message in messages), result.err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[settings]\nepoch = 3", "Did you mean 'epochs'"),
        ("[setings]", "Did you mean 'settings'"),
        ("data = ", "not valid TOML"),
        ("format = 7", "Upgrade clefkit"),
    ],
)
def test_a_faulty_settings_file_is_named(data, cli, content, message):
    write(data / "clefkit.toml", content)
    result = cli("run", "build", "--data", data, "--tagger", "frequent")
    assert result.code == 1
    assert "clefkit.toml" in result.err
    assert message in result.err


def test_a_recipe_written_by_hand_finds_its_data_beside_it(data):
    file = write(
        "recipes/mine.toml",
        'data = "../data"\nedition = 2025\nensemble = "union"\n'
        'taggers = ["cnn:hidden=8,4", {plugin = "effnet", hidden = [2]}]\n[settings]\ncnn.lr = 0.5',
    )
    recipe = clefkit.preview_run(clefkit.Recipe.load(file)).recipe
    assert (recipe.data, recipe.edition) == (data, "2025")
    assert [(one["hidden"], one["lr"]) for one in recipe.taggers] == [([8, 4], 0.5), ([2], 0.5)]
