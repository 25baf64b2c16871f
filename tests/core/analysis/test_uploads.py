"""What `clefkit run record` refuses and corrects, and the table of `run uploads`."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest

import clefkit
from clefkit.errors import UsageError
from clefkit.store.leaderboard import Leaderboard
from support import REPOSITORY, build, write


@pytest.fixture
def run(sample):
    return build(sample, "frequent", name="mine")


def listed():
    return [(sent.run, sent.submission_id, sent.test) for sent in clefkit.list_uploads().uploads]


def as_in_release_0_2(run):
    path = run.folder / "submissions.json"
    fields = ("upload_sha256", "submission_id", "scores", "recorded")
    entries = json.loads(path.read_text())["submissions"]
    kept = [{field: entry[field] for field in fields} for entry in entries]
    write(path, json.dumps({"format": 1, "submissions": kept}))


def test_each_upload_is_listed_with_its_scores_and_counted_by_task(run, sample, cli):
    build(sample, captioners=["constant"], name="words")
    cli("run", "record", "mine", "--submission-id", 7, "--note", "first\ntry")
    cli("run", "record", "words", "--submission-id", 8, "--score", "ROUGE-1=0.2")
    cli("run", "record", "mine", "--submission-id", 9)
    cli("run", "record", "mine", "--submission-id", 7, "--score", "F1=0.571")
    assert listed() == [
        ("mine", "7", {"f1": 0.571}),
        ("words", "8", {"rouge1": 0.2}),
        ("mine", "9", {}),
    ]
    assert cli("run", "uploads", "--json").json["counts"] == {"concepts": 2, "captions": 1}
    shown = " ".join(cli("run", "uploads").out.split())
    tune, valid = run.tune_scores["f1"], run.scores.scores
    scores = f"{tune:.4f} {valid['f1']:.4f} {valid['f1_manual']:.4f}"
    assert f"mine 7 first try {scores} 0.5710 mine 9 {scores} - Captions: 1 upload." in shown
    assert shown.startswith("Concepts: 2 uploads.")


def test_no_uploads_is_no_error(cli):
    result = cli("run", "uploads")
    assert (result.code, result.out, "No upload is recorded" in result.err) == (0, "", True)
    assert cli("run", "uploads", "--json", "--format", "csv").code == 2


def test_an_earlier_upload_keeps_its_own_scores_and_task(run, sample, cli):
    clefkit.record_submission("mine", submission_id="1")
    build(sample, captioners=["constant"], name="mine", force=True)
    clefkit.record_submission("mine", submission_id="1", scores={"f1": 0.5})
    [sent] = clefkit.list_uploads().uploads
    assert (sent.task, sent.is_current) == ("concepts", False)
    assert (sent.tune, sent.valid) == (run.tune_scores, run.scores.scores)
    assert "mine *" in cli("run", "uploads").out


def test_an_old_record_has_the_runs_scores_only_while_the_upload_is_the_same(run, sample):
    clefkit.record_submission("mine", submission_id="1")
    as_in_release_0_2(run)
    assert clefkit.list_uploads().uploads[0].valid == run.scores.scores
    build(sample, "frequent:threshold=0.05", name="mine", force=True)
    clefkit.record_submission("mine", submission_id="1", scores={"f1": 0.5})
    [sent] = clefkit.list_uploads().uploads
    assert (sent.tune, sent.valid, sent.test) == ({}, {}, {"f1": 0.5})


def test_old_names_and_values_open_whole_and_can_be_corrected(run):
    clefkit.record_submission("mine", submission_id="1", scores={"f1": 0.5})
    as_in_release_0_2(run)
    path = run.folder / "submissions.json"
    write(path, path.read_text().replace('"f1": 0.5', '"F1": 57.1, "rank": 3'))
    assert listed() == [("mine", "1", {"f1": 57.1, "rank": 3})]
    clefkit.record_submission("mine", scores={"f1": 0.571})
    assert listed() == [("mine", "1", {"f1": 0.571, "rank": 3})]


def test_the_records_of_stored_releases_are_listed():
    files = list(REPOSITORY.glob("tests/stored/*/runs/mean/submissions.json"))
    assert files
    for at, file in enumerate(files):
        shutil.copytree(file.parent, f"{at}/mean")
        [sent] = clefkit.list_uploads(runs=str(at)).uploads
        assert (sent.submission_id, sent.test) == ("17", {"f1": 0.5})
        assert sent.valid == clefkit.open_run(f"{at}/mean").scores.scores


def test_an_edited_upload_is_not_given_the_runs_scores(run):
    write(run.upload, b"other")
    assert clefkit.record_submission("mine", submission_id="1").valid == {}


@pytest.mark.parametrize(
    ("edition", "task", "typed", "name", "value"),
    [
        ("2026", "concepts", "F1-Score Manual", "f1_manual", 1),
        ("2026", "captions", "BERTScore", "bertscore", 0.6),
        ("2026", "captions", "BLEURT", "bleurt", -0.1),
        ("2026", "captions", "Similarity", "similarity", 1.02),
        ("2026", "captions", "Relevance Average", "relevance", 0.5),
        ("2024", "captions", "CIDEr", "cider", 1.8),
        ("2024", "captions", "ROUGE", "rouge1", 0.2),
        ("2025", "concepts", "F1 secondary", "f1_manual", 0.9),
        (None, "captions", "Mine", "Mine", 57.1),
    ],
)
def test_the_leaderboards_spellings_and_ranges_are_accepted(edition, task, typed, name, value):
    assert Leaderboard.of(edition, task).checked({typed: value}) == {name: value}


@pytest.mark.parametrize(
    ("task", "scores", "message"),
    [
        ("concepts", {"f1": 57.1}, "0 to 1. If it is a percentage, write f1=0.571."),
        ("concepts", {"f1": -0.1}, "outside its range, 0 to 1.$"),
        ("concepts", {"f1": 0.5, "F1": 0.6}, "given twice"),
        ("concepts", {"rouge1": 0.2}, "no score 'rouge1' for concepts. Choose from: f1, f1_manual"),
        ("captions", {"rogue1": 0.2}, "Did you mean 'rouge1'"),
        ("captions", {"overall": 34.3}, "write overall=0.343"),
    ],
)
def test_a_score_that_cannot_be_right_is_refused(task, scores, message):
    with pytest.raises(UsageError, match=message):
        Leaderboard.of("2026", task).checked(scores)


def test_the_id_of_another_run_is_refused_until_that_run_forgets_it(run, sample, cli):
    other = build(sample, "frequent:threshold=0.05", name="other")
    cli("run", "record", "mine", "--submission-id", 7)
    refused = cli("run", "record", "other", "--submission-id", 7)
    assert (refused.code, (other.folder / "submissions.json").exists()) == (1, False)
    assert cli(*refused.err.partition("run: clefkit ")[2].split()).code == 0
    assert cli("run", "record", "other", "--submission-id", 7).code == 0
    assert listed() == [("other", "7", {})]


def test_a_mistyped_id_is_replaced_and_keeps_its_record(run, cli):
    cli("run", "record", "mine", "--submission-id", 71, "--score", "f1=0.5", "--note", "kept")
    cli("run", "record", "mine", "--submission-id", 8)
    assert cli("run", "record", "mine", "--submission-id", 8, "--replaces", 71).code == 1
    assert cli("run", "record", "mine", "--submission-id", 17, "--replaces", 70).code == 1
    assert cli("run", "record", "mine", "--replaces", 71).code == 2
    assert cli("run", "record", "mine", "--forget", 71, "--note", "x").code == 2
    result = cli("run", "record", "mine", "--submission-id", 17, "--replaces", 71)
    assert result.out == "Submission 17: f1=0.5 (kept)\n"
    assert listed() == [("mine", "17", {"f1": 0.5}), ("mine", "8", {})]


def test_a_copy_of_a_run_counts_once_and_a_damaged_record_hides_no_other(run, cli):
    clefkit.record_submission("mine", submission_id="7")
    shutil.copytree(run.folder, "runs/copy")
    write(Path(shutil.copytree(run.folder, "runs/damaged"), "submissions.json"), "{")
    assert cli("run", "record", "mine", "--submission-id", 7, "--score", "f1=0.5").code == 0
    result = cli("run", "uploads", "--json")
    assert (len(result.json["uploads"]), result.json["counts"]["concepts"]) == (2, 1)
    assert "'damaged' are left out" in result.err


def test_a_users_text_stays_text(run, cli):
    clefkit.record_submission("mine", submission_id="@1", note="=1+1 | 5% & $x_$")
    [row] = csv.DictReader(io.StringIO(cli("run", "uploads", "--format", "csv").out))
    assert (row["ID"], row["note"], row["test f1"]) == ("'@1", "'=1+1 | 5% & $x_$", "")
    assert float(row["tune f1"]) == run.tune_scores["f1"]
    assert r"| \@1 | =1+1 \| 5% \& \$x\_\$ |" in cli("run", "uploads", "--format", "markdown").out
    assert r"=1+1 \textbar{} 5\% \& \$x\_\$ &" in cli("run", "uploads", "--format", "latex").out
