"""`served` under rate limits, faults, interruptions and bad replies."""

import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from email.utils import formatdate
from pathlib import Path

import pytest
from PIL import Image

import clefkit
from clefkit.api import ClefkitError
from clefkit_plugins.captioners.served import plugin
from support import rows, write
from support.mock_server import completion, error
from support.served import KEY_VARIABLE, REQUESTS, build, grey_of, recipe, stored_replies, usage_of

FIRST = """
from clefkit.api import Ensembler


class First(Ensembler):
    tasks = ("captions",)

    def combine(self, members, folder, context):
        return members[0].labels
"""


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


@pytest.mark.parametrize("reason", ["error", "abort", "insufficient_system_resource"])
def test_a_reply_that_the_server_broke_off_is_asked_for_again(server, reason):
    server.answer = lambda call: None if call.number else completion("Scan of the", reason)
    run = build(server)
    assert len(server.calls) == 8
    assert not any("Scan of the" in file.read_text() for file in run.folder.glob("*.csv"))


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


def test_one_rejected_image_is_named_and_the_build_goes_on(server, reporter):
    server.answer = lambda call: error(400, "Unsupported image") if grey_of(call) == 180 else None
    assert clefkit.validate(build(server, reporter=reporter).upload).valid
    assert (
        f"1 of 3 requests were rejected: test_1. For the first, {server.url} answered 400 "
        "(Unsupported image)."
    ) in "\n".join(reporter.warnings)
    server.answer = lambda call: error(400, "No") if grey_of(call) >= 170 else None
    with pytest.raises(ClefkitError, match=r"For test_2, .* answered 400 \(No\)"):
        build(server, "concurrency=1,max_tokens=9")


def test_blank_replies_from_a_server_in_trouble_are_asked_for_again(server, monkeypatch):
    monkeypatch.setattr(plugin, "_TRIAL_IMAGES", 1)
    server.answer = lambda call: completion("")
    with pytest.raises(ClefkitError, match="were empty"):
        build(server)
    server.answer = lambda call: None
    assert "empty" not in usage_of(build(server))


@pytest.mark.parametrize(
    ("command", "failure"),
    [("build", completion("")), ("a run as a member", completion("")), ("sweep", error(400, "No"))],
)
def test_repeating_a_command_asks_again_for_just_the_failures(server, cli, command, failure):
    server.answer = lambda call: failure if grey_of(call) == 180 else None
    [member] = recipe(server).captioners
    if command == "a run as a member":
        member = f"@{build(server).name}"
    flags = ["run", "sweep" if command == "sweep" else "build", "--data", "data", "--name", "a"]
    flags += ["--captioner", member, "--captioner", "constant", "--ensemble", "first.py"]
    write("first.py", FIRST)
    assert cli(*flags).code == 0
    server.answer = lambda call: None
    server.calls.clear()
    for _ in range(2):
        assert cli(*flags).code == 0
    [call] = server.calls
    [upload] = Path("runs").glob("a*/submission.csv")
    assert rows(upload)["test_1"] == call.caption


@pytest.mark.parametrize(
    ("failure", "failing", "cause"),
    [
        (completion(""), range(2, 30), "4 replies .* were empty, of 30"),
        (completion(""), range(26, 30), "4 replies .* were empty, of 30"),
        (error(400, "Busy"), range(0, 30, 2), r"answered 400 \(Busy\)"),
        (completion("I cannot."), range(2, 30), "28 of 30 images got no caption.* refusals"),
    ],
    ids=["early", "late", "scattered", "refusals"],
)
def test_many_failures_fail_the_build_wherever_they_come(server, failure, failing, cause):
    for number in range(30):
        Image.new("L", (8, 8), 200 + number).save(f"data/test/test_{number}.png")
    server.answer = lambda call: failure if grey_of(call) - 200 in failing else None
    with pytest.raises(ClefkitError, match=cause):
        build(server, "concurrency=1")
    if "refusals" not in cause:
        stored = len(stored_replies())
        server.answer = lambda call: None
        server.calls.clear()
        captions = rows(build(server).folder / "submission.csv").values()
        assert all(caption.startswith("Scan") for caption in captions)
        assert len(server.calls) == 34 - stored


@pytest.mark.parametrize("key", ["x", "#x1!"])
def test_max_wait_does_not_limit_retries_and_a_short_key_garbles_no_error(server, monkeypatch, key):
    monkeypatch.setenv(KEY_VARIABLE, key)
    server.answer = lambda call: error(503, f"The context of {key}")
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
    monkeypatch.setattr(plugin, "_TRIAL_IMAGES", 2)
    server.answer = lambda call: completion("<think>Let me see", "length")
    with pytest.raises(ClefkitError, match=r"None of 2 replies.*higher max_tokens"):
        build(server)
