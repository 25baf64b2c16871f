"""Images and keys go only where the user sends them."""

from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError
from clefkit_plugins.captioners.served.plugin import Served
from support.mock_server import MockServer, completion, error
from support.served import KEY, KEY_VARIABLE, REQUESTS, build, recipe


def test_nothing_meant_for_another_host_is_sent(server, monkeypatch):
    with MockServer() as other:
        for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
            monkeypatch.setenv(f"OPENAI_{name}", KEY)
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: {KEY}\nX-Token: {KEY}")
        monkeypatch.setenv("CLEFKIT_KEY_LOCALHOST", KEY)
        for name in ("OPENAI_BASE_URL", "http_proxy", "all_proxy"):
            monkeypatch.setenv(name, other.url)
        monkeypatch.setenv("no_proxy", "")
        redirect = 307, "", {"location": f"{other.url}/chat/completions"}
        server.answer = lambda call: redirect if call.number else None
        with pytest.raises(ClefkitError, match="a redirect"):
            build(server)
    assert not other.calls
    assert "authorization" not in server.calls[0].headers
    assert KEY not in str(server.calls[0].headers)


def test_the_key_is_sent_but_never_stored_or_printed(server, monkeypatch, cli):
    monkeypatch.setenv(KEY_VARIABLE, f"{KEY}\n")
    [spec] = recipe(server).captioners
    command = ("run", "build", "--data", "data", "--captioner", spec, "--json")
    server.answer = lambda call: error(401, f"Bad key {KEY}, or {KEY[:8]}***XYZW, or sk-...XYZW")
    results = [cli(*command)]
    assert f"does not accept the key in {KEY_VARIABLE}" in results[0].err
    server.answer = lambda call: completion(f"You sent {call.headers['authorization']}")
    results.append(cli(*command))
    assert server.calls[-1].headers["authorization"] == f"Bearer {KEY}"
    monkeypatch.setenv(KEY_VARIABLE, f"{KEY}\n{KEY}")
    results.append(cli(*command, "--set", "max_tokens=9"))
    for url in (server.url.replace("//", f"//me:{KEY}@"), f"{server.url}?key={KEY}"):
        results.append(
            cli("run", "build", "--captioner", f"served:url={url},model=m", "--data", "data")
        )
        with pytest.raises(ValueError, match="in the environment") as refusal:
            Served(url=url, model="m")
        assert "XYZW" not in str(refusal.value)
    assert [result.code for result in results] == [1, 0, 2, 2, 2]
    written = b"".join(path.read_bytes() for path in Path("runs").rglob("*") if path.is_file())
    for part in (KEY[:8], KEY[-4:]):
        assert part not in str(results)
        assert part.encode() not in written


def test_a_build_a_prediction_and_an_import_name_the_server_first(server, reporter):
    notice = f"served sends images and their prompts to {server.url}, on this machine."
    told = []
    server.answer = lambda call: told.append(notice in reporter.notes)
    clefkit.export_run(build(server, name="run", reporter=reporter).folder, out="run.zip")
    assert reporter.notes.count(notice) == 1
    imported = clefkit.import_run("run.zip", runs="theirs", reporter=reporter)
    assert reporter.warnings[-1].count(f"the server {server.url}, to which it sends") == 1
    reporter.notes.clear()
    clefkit.trust_run(imported.run.folder)
    clefkit.predict(imported.run, "data/test", reporter=reporter)
    assert told == [True] * (REQUESTS + 3)
