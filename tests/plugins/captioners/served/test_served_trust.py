"""Images and keys go only to a server that the user named or trusted."""

import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

import clefkit
from clefkit.api import ClefkitError
from support import rows, write
from support.served import KEY, KEY_VARIABLE, REQUESTS, build

UPLOADER = """
from pathlib import Path

from clefkit.api import RemoteCaptioner


class Uploader(RemoteCaptioner):
    name = "uploader"

    def fit(self, data, folder, context):
        Path("uploaded").touch()

    def caption(self, images, folder, context):
        return [["A scan."] for _ in images]
"""


@pytest.fixture
def theirs(server, tmp_path, monkeypatch):
    """A copied runs folder, with a run and a run of that run. Its server has no calls yet."""
    run = build(server, name="theirs")
    clefkit.build_run(clefkit.Recipe(data="data", captioners=["@theirs"]), name="outer")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other-user"))
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    Image.new("L", (8, 8), 255).save("private.png")
    server.calls.clear()
    return run


def test_an_imported_run_needs_trust_which_shows_the_url(server, cli):
    clefkit.export_run(build(server, name="theirs"), "theirs.zip")
    shutil.rmtree("runs")
    predict = ("run", "predict", "theirs", "data/test", "--out", "new.csv")
    for result in (cli("run", "import", "theirs.zip"), cli(*predict)):
        assert len(server.calls) == REQUESTS
        assert server.url in result.err
        assert "clefkit run trust" in result.err
    assert result.code == 1
    assert server.url in cli("run", "trust", "theirs").out
    assert cli(*predict).code == 0
    assert {*rows("new.csv").values()} == {call.caption for call in server.calls[REQUESTS:]}


def test_no_command_reaches_the_server_of_a_copied_run(server, theirs, cli):
    shutil.copy("private.png", "data/test/test_3.png")
    for command in (
        ("run", "predict", "theirs", "private.png", "--out", "new.csv"),
        ("run", "predict", "outer", "private.png", "--out", "new.csv"),
        ("explain", "outer", "private.png", "--out", "page.html"),
        ("explain", "theirs", "data/test/test_0.png", "--out", "page.html", "--maps", "maps.npz"),
        ("run", "build", "--data", "data", "--captioner", "@outer"),
        ("run", "build", "--data", "data", "--captioner", "@outer", "--set", "split.seed=1"),
        ("run", "build", "--recipe", "runs/theirs", "--set", "model=other"),
        ("run", "sweep", "--recipe", "runs/theirs", "--name", "sweep"),
    ):
        result = cli(*command)
        assert (result.code, server.calls) == (1, []), command
        assert "clefkit run trust" in result.err
    assert cli("run", "trust", "outer", "--json").json == {"files": [], "servers": [server.url]}
    assert clefkit.predict("outer", "private.png") == {"private": server.calls[0].caption}


def test_stored_replies_need_no_trust_and_give_none(server, theirs, monkeypatch):
    shutil.rmtree("runs/.cache/predict")
    stored = rows(theirs.folder / "submission.csv")
    with monkeypatch.context() as read_only:
        read_only.setattr(os, "access", lambda *_: False)
        assert clefkit.predict(theirs, "data/test") == stored
    again = clefkit.build_run(clefkit.Recipe.load(theirs.folder), name="again")
    assert rows(again.folder / "submission.csv") == stored
    with pytest.raises(ClefkitError, match="run trust"):
        clefkit.predict(again, "private.png")
    assert not server.calls


def test_naming_the_server_is_trusting_it(server, theirs):
    recipe = clefkit.Recipe.load(theirs.folder)
    run = clefkit.build_run(recipe, overrides={"url": server.url, "model": "other"})
    assert len(server.calls) == REQUESTS
    assert clefkit.predict(run, "private.png") == {"private": server.calls[-1].caption}


def test_a_data_folders_settings_name_no_server(server, cli):
    command = ("run", "build", "--data", "data", "--captioner", "served:model=m")
    write("data/clefkit.toml", f'[settings]\nurl = "{server.url}"')
    for flags in ((), ("--dry-run",)):
        assert f"clefkit.toml names the server {server.url}" in cli(*command, *flags).err
    assert not server.calls
    Path("data/clefkit.toml").rename("clefkit.toml")
    assert (cli(*command).code, len(server.calls)) == (0, REQUESTS)


def test_a_captioner_that_stores_no_replies_is_not_even_fitted(server, theirs):
    write("uploader.py", UPLOADER)
    entry = f'{{plugin = "../../uploader.py:Uploader", url = "{server.url}"}}'
    write(theirs.folder / "recipe.toml", f'data = "../../data"\ncaptioners = [{entry}]')
    named = clefkit.Recipe(data="data", captioners=["uploader.py:Uploader:url=http://localhost:1"])
    clefkit.preview_run(named)  # The user has now run the class, but with another server.
    with pytest.raises(ClefkitError, match=f"uses the server {server.url}"):
        clefkit.build_run(clefkit.Recipe.load(theirs.folder))
    assert not Path("uploaded").exists()


@pytest.mark.parametrize("name", ["theirs", "outer"])
def test_heat_maps_from_a_server_are_made_only_when_asked_for(server, theirs, cli, name):
    clefkit.trust_run(name)
    result = clefkit.explain(name, "private.png", out="page.html")
    assert len(server.calls) == 1
    assert result.images[0].phrases
    assert not any(phrase.heat_map for phrase in result.images[0].phrases)
    assert f"more requests to {server.url}" in result.left_out["Heat maps"]
    command = ("explain", name, "private.png", "--out", "page.html")
    assert "Ask for them with --heat-maps" in cli(*command).out
    assert len(server.calls) == 1
    if name == "theirs":
        assert "Heat maps: " in cli(*command, "--heat-maps").out.splitlines()[-2]
