"""`clefkit run record`, what `run show` says of a run, and shell completion."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import clefkit
from support import build, python, write
from support.tiny_metric_models.bertscore import write_model as write_deberta


@pytest.fixture
def run(sample):
    return build(sample, "frequent", name="mine")


def recorded(submissions):
    return [(one.submission_id, one.scores) for one in submissions]


def test_an_id_and_then_its_scores_make_one_record(run, cli):
    assert cli("run", "record", "mine", "--submission-id", "007").code == 0
    assert cli("run", "record", "mine", "--score", "f1=0.57", "--score", "f1_manual=.9").code == 0
    sha256 = hashlib.sha256(run.upload.read_bytes()).hexdigest()
    shown = cli("run", "show", "mine").out
    assert "Submission 007: f1=0.57 f1_manual=0.9" in shown
    assert f"SHA-256: {sha256}" in shown
    about = cli("run", "show", "mine", "--json").json
    assert [one["upload_sha256"] for one in about["submissions"]] == [sha256]
    assert about["recipe"]["taggers"][0]["plugin"] == "frequent"
    assert not about["upload_edited"]


def test_a_second_id_is_a_second_submission(run):
    clefkit.record_submission("mine", scores={"f1": 0.5})
    clefkit.record_submission("mine", submission_id="1")
    clefkit.record_submission("mine", submission_id="2", scores={"f1": 0.6})
    about = clefkit.describe_run("mine")
    assert recorded(about.submissions) == [("1", {"f1": 0.5}), ("2", {"f1": 0.6})]


def test_a_rebuilt_run_claims_a_score_only_if_its_upload_is_the_same(
    run, sample, toys, cli, reporter
):
    clefkit.record_submission("mine", submission_id="1", scores={"f1": 0.5})
    build(sample, "frequent", name="mine", force=True)
    assert recorded(clefkit.describe_run("mine").submissions) == [("1", {"f1": 0.5})]

    build(sample, "nearest", name="mine", force=True)
    clefkit.record_submission("mine", submission_id="1", scores={"f1_manual": 1}, reporter=reporter)
    about = clefkit.describe_run("mine")
    assert about.submissions == []
    assert recorded(about.earlier_submissions) == [("1", {"f1": 0.5, "f1_manual": 1})]
    assert "earlier upload" in reporter.warnings[0]
    assert "Submission 1, of an earlier upload" in cli("run", "show", "mine").out


def test_an_edited_upload_is_pointed_out(run, cli):
    write(run.upload, b"other")
    assert "changed since the build" in cli("run", "show", "mine").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "nothing to record"),
        (["--score", "0.57"], "key=value"),
        (["--score", "f1=0,57"], "no number"),
        (["--score", "f1=nan"], "no number"),
        (["--submission-id", " "], "cannot be"),
    ],
)
def test_mistakes_record_nothing(run, cli, arguments, cause):
    result = cli("run", "record", "mine", *arguments)
    assert result.code == 2
    assert cause in result.err
    assert not (run.folder / "submissions.json").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [("{", "Mend or delete"), ("[]", "Mend or delete"), ('{"format": 2}', "Upgrade clefkit")],
)
def test_a_record_that_cannot_be_read_is_not_overwritten(run, cli, content, cause):
    path = write(run.folder / "submissions.json", content)
    result = cli("run", "record", "mine", "--submission-id", 1)
    assert (result.code, path.read_text()) == (1, content)
    assert cause in result.err


def test_format_1_is_read(run):
    entry = {
        "upload_sha256": "0" * 64,
        "submission_id": "9",
        "scores": {"f1": 0.5},
        "recorded": "2026-05-01T10:00:00Z",
    }
    write(run.folder / "submissions.json", json.dumps({"format": 1, "submissions": [entry]}))
    assert recorded(clefkit.describe_run("mine").earlier_submissions) == [("9", {"f1": 0.5})]


def test_a_run_with_no_upload_has_nothing_to_record(data, cli):
    shutil.rmtree(data / "test")
    build(data, "frequent", name="mine")
    assert "has no upload" in cli("run", "record", "mine", "--submission-id", 1).err
    assert cli("run", "show", "mine", "--json").json["upload_sha256"] is None


def test_outside_models_are_those_that_were_used(sample, cli):
    quick = "freeze=true,epochs=1,image_size=32"
    build(sample, f"cnn:backbone=test_resnet,weights=none,{quick}", name="first")
    theirs = Path(shutil.copy("runs/first/run.csv", "theirs.csv")).resolve()
    both = f"{theirs},{Path('runs/first/submission.csv').resolve()}"
    members = ("cnn:encoder=@first,freeze=true,epochs=1", "@first", f"@{both}")
    build(sample, *members, ensemble="union", name="second")
    assert clefkit.describe_run("first").outside_models == {
        "cnn": {"backbone": "test_resnet", "weights": "random"}
    }
    assert list(clefkit.describe_run("second").outside_models.values()) == [
        {"encoder": "@first"},
        {"run": "@first"},
        {"files": both},
    ]
    assert "Outside models:\n  encoder=@first\n" in cli("run", "show", "second").out


def test_a_final_fit_of_a_run_declares_its_models_and_time(sample, cli):
    build(sample, "cnn:backbone=test_resnet,weights=none,freeze=true,epochs=1", name="first")
    run = build(sample, "@first", split={"final": True}, name="upload")
    manifest = json.loads((run.folder / "manifest.json").read_text())
    manifest["stages"][0]["other_fits"]["run"][0]["fit_seconds"] = 100
    manifest["stages"][0]["fit_seconds"] = 0
    write(run.folder / "manifest.json", json.dumps(manifest))
    shown = cli("run", "show", "upload").out
    assert "Fitting took 100 s." in shown
    assert "\n  backbone=test_resnet weights=random\n" in shown


def test_a_model_that_members_share_counts_once_in_the_time(sample, toys, cli):
    run = build(sample, "nearest:k=3", "nearest:k=5", "frequent", ensemble="union", name="mine")
    manifest = json.loads((run.folder / "manifest.json").read_text())
    for stage in manifest["stages"]:
        stage["fit_seconds"] = 100
    write(run.folder / "manifest.json", json.dumps(manifest))
    assert "Fitting took 300 s." in cli("run", "show", "mine").out


def test_a_metrics_model_is_an_outside_model(sample, tmp_path):
    model = write_deberta(tmp_path / "judge")
    ensemble = f"consensus:utility=rouge1+bertscore:model={model}:layer=2,tune_for=none"
    build(sample, captioners=["constant"], members=1, ensemble=ensemble, name="mine")
    assert clefkit.describe_run("mine").outside_models == {
        "consensus": {"bertscore.model": str(model)}
    }


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("comp", "compare"), ("report --fi", "--figures"), ("run show m", "mine")],
)
def test_the_shell_completes_commands_options_and_runs(run, typed, offered):
    result = python(
        "-m",
        "clefkit",
        _CLEFKIT_COMPLETE="complete_bash",
        COMP_WORDS=f"clefkit {typed}",
        COMP_CWORD=len(typed.split()),
    )
    assert result.stdout.split() == [offered]
