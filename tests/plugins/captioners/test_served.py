"""`served`, against a mock server."""

import base64
import io
import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path

import pytest
from PIL import Image

import clefkit
from clefkit.api import ClefkitError, ImageFile, UsageError
from clefkit_plugins.captioners.served import captioning
from clefkit_plugins.captioners.served import server as client
from clefkit_plugins.captioners.served.plugin import Served
from clefkit_plugins.captioners.served.replies import stored_or_new
from clefkit_plugins.captioners.served.request import make_request
from stored.record import write_data
from support import rows, write
from support.mock_server import MockServer, completion, error

KEY, KEY_VARIABLE = "sk-0123456789abcdefXYZW", "CLEFKIT_KEY_127_0_0_1"
REQUESTS = 7  # One tune image, three of valid and three of test.


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_DELAY", 0.001)
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    write_data(Path("data"))
    with MockServer() as mock:
        yield mock


def recipe(server, options="", **rest):
    spec = f"served:url={server.url},model=m,{options}".rstrip(",")
    return clefkit.Recipe(data="data", captioners=[spec], **rest)


def build(server, options="", name=None, reporter=None, **rest):
    return clefkit.build_run(recipe(server, options, **rest), name=name, reporter=reporter)


def grey_of(call):
    """The images are flat: valid's are 140 to 160, and test's 170 to 190."""
    return picture_of(call).getpixel((0, 0))[0]


def picture_of(call):
    return Image.open(io.BytesIO(base64.b64decode(call.image.partition(",")[2])))


def usage_of(run):
    [usage] = run.manifest.usage.values()
    return usage


def stored_replies():
    return list(Path("runs/.cache/durable/replies").glob("*/*.json"))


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
    build(
        server, "neighbours=2,backbone=test_resnet,backbone_weights=none,concepts=@tags,prompt=Go"
    )
    lines = server.calls[0].prompt.splitlines()
    assert [line[:16] for line in lines[:3]] == ["Captions of simi", *["- A grey square."] * 2]
    assert lines[3:] == ["Likely concepts: Grey", "Go"]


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
    key = make_request(options, ImageFile(id="a", path=Path("a.png"), digest="0"), "Go", 0).key
    assert key[:16] == "370de5c24bb262fe"
    stored = {"format": 1, "image": "a", "text": "CT", "refused": False, "cut_off": True}
    file = write(f"{key[:2]}/{key}.json", json.dumps(stored | {"tokens": {"prompt_tokens": 3}}))
    reply = stored_or_new(Path(), key, pytest.fail)
    assert (reply.text, reply.cut_off, reply.tokens) == ("CT", True, {"prompt_tokens": 3})
    for content, message in (('{"format": 2}', "Upgrade"), ('{"form', "damaged"), ("[]", "dama")):
        file.write_text(content)
        with pytest.raises(ClefkitError, match=message):
            stored_or_new(Path(), key, pytest.fail)


def test_rate_limits_time_outs_and_server_faults_lose_nothing(server):
    tries, page = Counter(), (500, '<img src="image.png"> Contact support', {})

    def answer(call):
        tries[call.image] += 1
        if tries[call.image] <= 4:  # More than `retries`, which rate limits do not use up.
            return error(429, "You exceeded your current quota. See billing.")
        if tries[call.image] == 5:
            return (200, {"error": {"code": 502}}, {}) if grey_of(call) % 20 else page
        if tries[call.image] == 6 and grey_of(call) == 180:
            server.closed.wait()
        return None

    server.answer = answer
    run = build(server, "retries=2,timeout=1")
    assert sorted(tries.values()) == [6] * 6 + [7]
    assert {*rows(run.folder / "submission.csv").values()} == {
        call.caption for call in server.calls if grey_of(call) >= 170
    }
    assert usage_of(run) == {"requests": 7, "prompt_tokens": 700, "completion_tokens": 49}


def test_retry_after_is_obeyed(server, reporter):
    times = []

    def answer(call):
        times.append(time.monotonic())
        return None if call.number else error(429, "Slow down", retry_after=0.2)

    server.answer = answer
    build(server, reporter=reporter)
    assert times[1] - times[0] >= 0.2
    assert f"{server.url} answered 429 (Slow down). Trying again in 0.2 s." in reporter.notes


@pytest.mark.parametrize("kill", [signal.SIGKILL, signal.SIGINT], ids=["killed", "ctrl-c"])
def test_an_interrupted_build_repeats_no_finished_request(server, kill):
    held, release = threading.Barrier(3), threading.Event()

    def answer(call):
        if call.number in (6, 7):  # In the middle of valid, with both threads waiting.
            held.wait(timeout=60)
            release.wait()

    server.answer, options = answer, "temperature=1,candidates=3"
    [spec] = recipe(server, f"{options},concurrency=2").captioners
    # A process that was started in the background ignores Ctrl-C, and so would its children.
    start = (
        "import signal as s, clefkit.__main__ as m; s.signal(2, s.default_int_handler); m.main()"
    )
    command = [sys.executable, "-c", start, "run", "build", "--data", "data", "--captioner", spec]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            held.wait(timeout=60)
            process.send_signal(kill)
            waited = any("Waiting to store" in line for line in process.stderr)
        finally:
            release.set()
        process.communicate()
    assert (waited, len(server.calls)) == (kill == signal.SIGINT, 8)
    assert len(stored_replies()) == (8 if waited else 6)

    run = build(server, options)
    counts = Counter(call.caption for call in server.calls)
    unanswered = set() if waited else {call.caption for call in server.calls[6:8]}
    assert {caption for caption in counts if counts[caption] > 1} == unanswered
    assert usage_of(run) == {"requests": 21, "prompt_tokens": 2100, "completion_tokens": 147}


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (error(401, "Unauthorized"), f"needs a key.*{KEY_VARIABLE}"),
        (error(429, "Check your plan", "insufficient_quota"), "quota or credit is used up"),
        (error(429, "Tomorrow", retry_after=formatdate(time.time() + 86400)), "raise max_wait"),
        (error(404, "The model `m` does not exist."), "has no model 'm'"),
        ((404, "<h1>Not Found</h1>", {}), "usually ends in /v1"),
        ((200, "<h1>Welcome</h1>", {}), "not a chat completion"),
        (error(400, "m is not a multimodal model"), "cannot read images"),
        (error(500, "image input is not supported"), "cannot read images"),
        (error(400, "The maximum context length is 512"), "Lower max_side"),
        (error(400, "'temperature' does not support 0"), "temperature=none"),
    ],
)
def test_a_lasting_fault_stops_the_build_and_is_named(server, answer, cause):
    server.answer = lambda call: answer
    with pytest.raises(ClefkitError, match=cause):
        build(server)
    # A 400 may be about one image, so it stops the build only after all three of valid.
    assert (len(server.calls), stored_replies()) == (3 if answer[0] == 400 else 1, [])


def test_a_server_that_stays_down_stops_the_build_and_its_replies_are_kept(server):
    server.answer = lambda call: error(500, "Out of memory") if call.number >= 2 else None
    with pytest.raises(ClefkitError, match=r"For valid_2, .* answered 500 \(Out of memory\)"):
        build(server, "concurrency=1,retries=2")
    assert (len(server.calls), len(stored_replies())) == (5, 2)


def test_one_rejected_image_is_named_and_the_build_goes_on(server, reporter, monkeypatch):
    server.answer = lambda call: error(400, "Unsupported image") if grey_of(call) == 180 else None
    assert clefkit.validate(build(server, reporter=reporter).upload).valid
    assert (
        f"1 of 3 requests were rejected: test_1. For the first, {server.url} answered 400 "
        "(Unsupported image)."
    ) in "\n".join(reporter.warnings)
    monkeypatch.setattr(captioning, "_MOST_REJECTED_IN_A_ROW", 2)
    server.answer = lambda call: error(400, "No") if grey_of(call) >= 180 else None
    with pytest.raises(ClefkitError, match=r"For test_2, .* answered 400 \(No\)"):
        build(server, "concurrency=1,max_tokens=9")


def test_blank_replies_from_a_server_in_trouble_are_asked_for_again(server, monkeypatch):
    monkeypatch.setattr(captioning, "_TRIAL_IMAGES", 1)
    server.answer = lambda call: completion("")
    with pytest.raises(ClefkitError, match="were empty"):
        build(server)
    server.answer = lambda call: None
    assert "empty" not in usage_of(build(server))


def test_max_wait_does_not_limit_retries_and_a_short_key_garbles_no_error(server, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "x")
    server.answer = lambda call: error(503, "The context of x")
    with pytest.raises(ClefkitError, match=r"\(The context of \[key\]\)"):
        build(server, "max_wait=0,retries=2")
    assert len(server.calls) == 3


def test_a_parameter_on_which_servers_differ_is_renamed_or_dropped(server):
    def answer(call):
        if "max_tokens" in call.body:
            return error(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
        return error(422, 'Unknown name "seed"') if "seed" in call.body else None

    server.answer = answer
    run = build(server, "temperature=none", name="run")
    assert server.calls[-1].body.keys() == {"messages", "model", "max_completion_tokens"}
    sent = len(server.calls)
    clefkit.build_run(clefkit.Recipe.load(run.folder), name="again")
    assert (len(stored_replies()), len(server.calls)) == (REQUESTS, sent)


def test_bad_replies_are_counted_and_named_and_the_upload_is_valid(server, reporter):
    answers = {
        140: error(400, "Filtered", "content_filter"),
        150: (200, {"choices": [{"message": {"content": [{"type": "text", "text": "CT"}]}}]}, {}),
        170: completion(None, refusal="No."),
        180: completion(""),
        190: completion("A grey square. It is", "length"),
    }
    server.answer = lambda call: answers.get(grey_of(call))
    build(server)
    run = build(server, name="reused", reporter=reporter)
    counts = {"refused": 2, "empty": 1, "cut_off": 1, "without_token_counts": 2}
    assert usage_of(run).items() >= counts.items()
    warnings = "\n".join(reporter.warnings)
    assert "1 of 3 replies from m were refusals, and are left out: valid_0." in warnings
    assert "were empty, and are left out: test_1." in warnings
    assert "whole sentence: test_2." in warnings
    assert "get the baseline's instead: test_0, test_1." in warnings
    assert rows(run.folder / "submission.csv")["test_2"] == "A grey square."
    assert clefkit.validate(run.upload).valid


def test_a_whole_candidate_comes_before_a_refused_or_cut_off_one(server):
    answers = [completion("I cannot."), completion("A", "length"), completion("Whole.")]
    server.answer = lambda call: answers[call.number % 3]
    run = build(server, "temperature=1,candidates=3,concurrency=1")
    assert {*rows(run.folder / "submission.csv").values()} == {"Whole."}


def test_a_model_that_only_thinks_stops_the_build(server, monkeypatch):
    monkeypatch.setattr(captioning, "_TRIAL_IMAGES", 2)
    server.answer = lambda call: completion("<think>Let me see", "length")
    with pytest.raises(ClefkitError, match=r"None of 2 replies.*higher max_tokens"):
        build(server)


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
    clefkit.predict(imported.run, "data/test", reporter=reporter)
    assert told == [True] * (REQUESTS + 3)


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
