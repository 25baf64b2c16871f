"""No run is scored on an image that it was fitted or tuned on."""

import csv
import io
import shutil
from pathlib import Path
from statistics import fmean

import pytest

import clefkit
from clefkit.api import ClefkitError
from stored import record, weights_data
from support import build, rows, write
from support.exports import copy_stored


@pytest.fixture
def leaky():
    """A stored run that used a final fit, and so has seen all of valid."""
    copy_stored("release-77f6d07")
    weights_data.write_data(Path("data"))
    return "nested-final"


@pytest.fixture
def uploads():
    """Two uploads, and labels for them. The second's run has seen the image `test_0`."""
    data = record.write_data(Path("data"))
    shutil.copy(data / "valid" / "valid_0.png", data / "test" / "test_0.png")
    gold = write("gold.csv", "ID,CUIs\ntest_0,C0000001\ntest_1,C0000010\ntest_2,C0000099\n")
    spec = "frequent:decide=top-k,top_k=3"
    final = build(data, spec, name="final", split={"final": True})
    return [build(data, spec, name="first").upload, final.upload], gold


def test_score_leaves_out_the_images_that_the_run_has_seen(uploads):
    (_, upload), gold = uploads
    whole = clefkit.score(shutil.copy(upload, "elsewhere.zip"), gold=gold)
    result = clefkit.score(upload, gold=gold)
    assert (whole.images, result.ids) == (3, ["test_1", "test_2"])
    assert result.scores["f1"] == fmean(whole.per_image["f1"][1:]) != whole.scores["f1"]


def test_a_comparison_leaves_them_out_for_every_system(uploads):
    files, gold = uploads
    result = clefkit.compare(files, gold=gold, resamples=99)
    assert result.images == 2
    assert [system.fitted_on for system in result.systems] == [[], ["test_0"]]
    assert "leave out the 1 images that final/submission.zip was" in result.render("markdown")
    listed = csv.DictReader(io.StringIO(result.render("csv")))
    assert {(row["images"], row["fitted_on"]) for row in listed} == {("2", "0"), ("2", "1")}
    report = clefkit.report(files, gold=gold, resamples=99, out="report.html")
    assert report.comparison.systems == result.systems


def test_a_run_that_has_seen_every_image_is_refused(leaky):
    with pytest.raises(ClefkitError, match="none is left to score"):
        clefkit.score(leaky)
    with pytest.raises(ClefkitError, match="none is left to score"):
        clefkit.compare(["cnn", leaky])
    shutil.rmtree("data")  # The scores of its build cannot stand in.
    with pytest.raises(ClefkitError, match="No gold labels"):
        clefkit.report([leaky], out="report.html")


def test_another_image_with_the_id_of_a_training_image_is_scored(reporter):
    data = record.write_data(Path("data"))
    for image in list(data.glob("valid/*.png")):
        image.rename(image.with_name(image.name.replace("valid", "train")))
    table = data / "valid_concepts.csv"
    write(table, table.read_text().replace("valid_", "train_"))
    run = build(data, "frequent", split={"final": True})
    result = clefkit.score(run.folder, reporter=reporter)
    assert (result.ids, reporter.warnings) == (list(rows(table)), [])
