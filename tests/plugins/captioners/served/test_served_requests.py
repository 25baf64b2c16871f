"""What `served` asks for, how often, and what it stores."""

import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

import clefkit
from clefkit.api import ClefkitError, ImageFile, UsageError
from clefkit.pipeline.stored_run import StoredRun
from clefkit.store.runs import cache_of
from clefkit.store.steps import StepCache
from clefkit_plugins.captioners.served.plugin import Served
from clefkit_plugins.captioners.served.replies import stored_or_new
from support import Recorder, rows, write
from support.captioning import holds_captions
from support.mock_server import completion
from support.served import REQUESTS, build, grey_of, picture_of, recipe, usage_of


def test_each_image_gets_its_own_reply_and_the_run_records_the_tokens(server, cli):
    server.answer = lambda call: completion(f"Here is a caption: **Grey {grey_of(call)}.**")
    run = build(server, name="run")
    assert rows(run.folder / "submission.csv") == {
        f"test_{n}": f"Grey {170 + 10 * n}." for n in range(3)
    }
    first = server.calls[0]
    assert first.path == "/v1/chat/completions"
    assert first.prompt == "Write a short figure caption for this medical image."
    assert first.body.keys() == {"messages", "model", "max_tokens", "temperature"}
    shown = f"Usage of m at {server.url}: requests=7 prompt_tokens=700 completion_tokens=49"
    assert shown in cli("run", "show", "run").out


def test_the_prompt_has_the_hints_of_vlm(server):
    write("data/cui_mapping.csv", "CUI,Name\nC0000001,Grey\n")
    clefkit.build_run(clefkit.Recipe(data="data", taggers=["frequent"]), name="tags")
    build(server, "neighbours=2,backbone=test_resnet,backbone_weights=none,hints=@tags,prompt=Go")
    lines = server.calls[0].prompt.splitlines()
    assert [line[:16] for line in lines[:3]] == ["Captions of simi", *["- A grey square."] * 2]
    assert lines[3:] == ["Likely concepts: Grey", "Go"]


@pytest.mark.parametrize("options", ["", "neighbours=1,backbone=test_resnet,backbone_weights=none"])
def test_it_stores_captions_only_for_neighbours(server, options):
    run = build(server, options)
    [fitted] = StoredRun(run.folder, StepCache(cache_of(run), Recorder())).members
    held = holds_captions(fitted.folder, ["A grey square."])
    assert fitted.plugin.stores_captions() is held is bool(options)


def test_an_image_is_scaled_down_and_loses_its_metadata(server):
    Path("new").mkdir()
    Image.new("RGB", (200, 100)).save("new/a.jpg", comment="Jane Doe")
    clefkit.predict(build(server, "max_side=50"), "new")
    assert picture_of(server.calls[-1]).size == (50, 25)
    assert "comment" not in picture_of(server.calls[-1]).info


def test_requests_run_at_once_up_to_the_limit(server):
    run, meeting, open_now, seen = build(server, "concurrency=4"), threading.Barrier(4), set(), []

    def answer(call):
        open_now.add(call.number)
        seen.append(len(open_now))
        if call.number > REQUESTS:  # The first goes alone, and twelve follow.
            meeting.wait(timeout=10)
        open_now.remove(call.number)

    server.answer = answer
    clefkit.predict(run, "data/train")
    assert (len(seen), max(seen), meeting.broken) == (13, 4, False)


def test_a_reply_is_paid_for_once_whatever_else_changes(server):
    first = build(server, "temperature=0.5")
    shutil.rmtree(first.folder)
    clefkit.clean_runs(unfinished=True)
    assert not [path for path in Path("runs/.cache/predict").iterdir() if path.is_dir()]
    again = build(server, "temperature=0.5,concurrency=2,max_side=500", post=["dedupe"])
    assert (len(server.calls), usage_of(again)) == (REQUESTS, usage_of(first))
    more = build(server, "temperature=0.5,candidates=3")
    assert len({call.body["seed"] for call in server.calls}) == len(server.calls) == 3 * REQUESTS
    assert usage_of(more)["requests"] == 3 * REQUESTS


def test_two_builds_at_once_and_copies_of_an_image_share_each_request(server):
    shutil.copy("data/valid/valid_0.png", "data/test/test_3.png")
    server.answer = lambda call: time.sleep(0.02)
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda side: build(server, f"max_side={side}"), (100, 200)))
    assert len(server.calls) == REQUESTS
    assert [usage_of(run)["requests"] for run in runs] == [REQUESTS] * 2


def test_replies_of_format_1_are_found_and_read():
    """If this fails, users would pay for their replies again."""
    Image.new("L", (8, 8)).save("a.png")
    options = Served(url="http://localhost:8000/v1/chat/completions/", model="m", temperature=1)
    key = options.request(ImageFile(id="a", path=Path("a.png"), digest="0"), "Go", 0).key
    assert key[:16] == "370de5c24bb262fe"
    stored = {"format": 1, "image": "a", "text": "CT", "refused": False, "cut_off": True}
    file = write(f"{key[:2]}/{key}.json", json.dumps(stored | {"tokens": {"prompt_tokens": 3}}))
    reply = stored_or_new(Path(), key, pytest.fail)
    assert (reply.text, reply.cut_off, reply.tokens) == ("CT", True, {"prompt_tokens": 3})
    for content, message in (('{"format": 2}', "Upgrade"), ('{"form', "damaged"), ("[]", "dama")):
        file.write_text(content)
        with pytest.raises(ClefkitError, match=message):
            stored_or_new(Path(), key, pytest.fail)


@pytest.mark.parametrize("post", [[], ["./learner.py:Learner"]], ids=["alone", "drafts"])
def test_a_dry_run_counts_the_requests_and_sends_none(server, post):
    write(
        "learner.py",
        "from clefkit.api import DraftOptions, PostProcessor\n"
        "class Learner(DraftOptions, PostProcessor):\n"
        "    tasks = ('captions',)\n"
        "    def fit(self, *_): pass\n"
        "    def revise(self, drafts, *_): return drafts.labels\n",
    )
    planned = recipe(server, "temperature=1,candidates=2", post=post)
    count = clefkit.preview_run(planned).requests[server.url]
    assert not server.calls
    run = clefkit.build_run(planned, name="run")
    assert count == len(server.calls) == usage_of(run)["requests"] == 2 * (20 if post else REQUESTS)
    as_member = clefkit.Recipe(data="data", captioners=["@run"])
    assert clefkit.preview_run(as_member).requests == {server.url: 2 * REQUESTS}


def test_the_recipe_asks_for_a_url_and_warns_of_the_licence(server, cli):
    command = ("run", "build", "--data", "data", "--recipe", "prompted-2026", "--dry-run")
    for result in (cli(*command), cli("doctor", "--recipe", "prompted-2026")):
        assert result.code == 2
        assert (
            "url has no default, as the images are sent there. Give one: --set url=" in result.err
        )
    result = cli(*command, "--set", "url=http://llm.invalid/v1/")
    assert "It would send 7 requests to http://llm.invalid/v1," in result.out
    assert "to http://llm.invalid/v1, unencrypted. Check that the data's licence" in result.err


@pytest.mark.parametrize(
    "options",
    ["url=localhost:8000", "url=http://localhost:99999", "url=", "candidates=2", "backbone=x"],
)
def test_an_unusable_option_is_refused(server, options):
    key, _, value = options.partition("=")
    with pytest.raises(UsageError, match=f"(?i){key}|port"):
        clefkit.preview_run(recipe(server), overrides={key: value})
