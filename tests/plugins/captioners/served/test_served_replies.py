"""What `served` makes of the replies of real models and servers."""

from pathlib import Path

import pytest
from PIL import Image

import clefkit
from clefkit.api import ClefkitError, UsageError
from clefkit_plugins.captioners.served.replies import Reply
from support import rows
from support.mock_server import completion, error
from support.served import REQUESTS, build, grey_of, stored_replies, usage_of

CAPTION = "Axial CT showing a mass (arrow)."
NO_THINKING = 'extra_body={"reasoning_effort":"none"}'


def captions_for(server, answers, options="", **rest):
    """Build with these answers for the three test images."""
    by_grey = dict(zip((170, 180, 190), answers, strict=True))
    server.answer = lambda call: by_grey.get(grey_of(call))
    run = build(server, options, **rest)
    return list(rows(run.folder / "submission.csv").values()), usage_of(run)


def test_thinking_and_boxes_stay_out_of_the_upload(server):
    replies = [
        f"<unused94>thought\nIt is round.<unused95>{CAPTION}",
        f"<|channel>thought\nIt is round.<channel|>{CAPTION}",
        f'{CAPTION}\n\n```json\n[{{"box_2d": [1, 2, 3, 4], "label": "mass"}}]\n```',
    ]
    assert captions_for(server, map(completion, replies))[0] == [CAPTION] * 3


def test_a_true_caption_reaches_the_upload_whole(server):
    replies = [
        "> 50% stenosis.",
        "Axial CT. Here is the tumour; surgical options: resection.",
        "I do not see a fracture. AP radiograph.",
    ]
    assert captions_for(server, map(completion, replies))[0] == replies


def test_a_reply_that_is_not_understood_is_counted(server, reporter):
    answers = [completion("It is round. I should name it."), (200, "[" * 100_000, {}), None]
    captions, usage = captions_for(server, answers, reporter=reporter)
    assert [caption.startswith("Scan") for caption in captions] == [False, False, True]
    assert usage["unclear"] == 1
    warnings = "\n".join(reporter.warnings)
    assert "clearly the caption, and are left out: test_0." in warnings
    assert "1 of 3 requests were rejected: test_1." in warnings


def test_a_cut_off_reply_of_a_model_that_thinks_is_taken_for_thinking(server):
    whole = completion(f"It is round.</think>{CAPTION}")
    captions, _ = captions_for(server, [whole, completion("It is round. It is", "length"), whole])
    assert [caption == CAPTION for caption in captions] == [True, False, True]
    assert "round" not in captions[1]


def test_replies_that_are_nearly_all_cut_off_stop_the_build_after_the_trial(server):
    for number in range(30):
        Image.new("L", (8, 8), 200 + number).save(f"data/test/test_{number}.png")
    cut = completion("It is round. It is", "length")
    server.answer = lambda call: cut if grey_of(call) > 201 else None
    with pytest.raises(ClefkitError, match=r"18 of 20 replies .* were cut off.*max_cut_off=1"):
        build(server, "concurrency=1")
    assert usage_of(build(server, "max_cut_off=1"))["cut_off"] == 28


@pytest.mark.parametrize(
    ("text", "caption"),
    [
        (f"{CAPTION} It is 2.5 cm, e.g. In the", CAPTION),
        ('"Axial CT showing a', "Axial CT showing a"),
        ("<think>It may be a", ""),
    ],
)
def test_a_cut_off_reply_keeps_its_whole_sentences(text, caption):
    reading = Reply(image="a", text=text, cut_off=True).read()
    assert (reading.caption, reading.fault) == (caption, "cut_off")


def test_extra_fields_turn_thinking_off_and_the_error_names_them(server):
    thinking = completion("", "length", reasoning="It is round.")
    server.answer = lambda call: None if call.body.get("reasoning_effort") == "none" else thinking
    with pytest.raises(ClefkitError) as raised:
        build(server)
    assert NO_THINKING in str(raised.value)
    paid = len(stored_replies())
    run = build(server, NO_THINKING)
    assert "cut_off" not in usage_of(run)
    table = 'extra_body = { reasoning_effort = "none" }'
    entry = f"[[captioners]]\nplugin = 'served'\nurl = '{server.url}'\nmodel = 'm'\n{table}"
    Path("recipe.toml").write_text(f"data = 'data'\n{entry}")
    for source in (run.folder, "recipe.toml"):
        clefkit.build_run(clefkit.Recipe.load(source), name="again")
    assert len(server.calls) == len(stored_replies()) == paid + REQUESTS


@pytest.mark.parametrize(
    ("stated", "cause"),
    [("{think:false}", "JSON object"), ("[" * 2000, "JSON object"), ('{"n":2}', "cannot hold n")],
    ids=["unquoted", "deep", "own field"],
)
def test_faulty_extra_fields_are_refused(server, stated, cause):
    with pytest.raises(UsageError, match=cause):
        build(server, f"extra_body={stated}")


def test_a_rejection_names_the_extra_fields(server):
    server.answer = lambda call: error(400, "Unknown field")
    with pytest.raises(ClefkitError, match="The request had extra_body="):
        build(server, NO_THINKING)


def test_a_reply_is_whole_only_if_its_finish_reason_says_so(server):
    reasons = ["content_filter: PROHIBITED_CONTENT", "MAX_TOKENS", "eos_token"]
    captions, usage = captions_for(server, [completion("A mass. In the", one) for one in reasons])
    assert "mass" not in captions[0]
    assert captions[1:] == ["A mass.", "A mass. In the"]
    assert (usage["refused"], usage["cut_off"]) == (1, 1)


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (403, [{"error": {"code": 403, "message": "No access"}}], r"403 \(No access\)"),
        (200, [{"error": {"code": 403, "message": "No access"}}], r"403 \(No access\)"),
        (403, {"error": "No access"}, r"403 \(No access\)"),
        (200, "[" * 100_000, "not a chat completion"),
    ],
    ids=["list", "list inside", "text", "deep"],
)
def test_an_errors_own_text_is_shown(server, status, body, message):
    server.answer = lambda call: (status, body, {})
    with pytest.raises(ClefkitError, match=message):
        build(server)
