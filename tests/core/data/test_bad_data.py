"""Faults in a data set stop a build before training, all at once."""

import shutil

import pytest
from PIL import Image

import clefkit
from clefkit.api import ClefkitError, Example
from clefkit.data.splits import SplitOptions, train_and_tune
from support import build, rows

pytestmark = pytest.mark.usefixtures("toys")


def cut_off(path):
    path.write_bytes(path.read_bytes()[:900])


@pytest.fixture
def damaged(data):
    cut_off(data / "train/synthetic_train_000001.jpg")
    (data / "train/synthetic_train_000002.jpg").unlink()
    (data / "valid/synthetic_valid_000003.jpg").write_text("<html>404</html>")
    cut_off(data / "test/synthetic_test_000004.jpg")
    return data


def test_every_fault_is_listed_before_training(damaged, cli, toys):
    with (damaged / "train_concepts.csv").open("a") as table:
        table.write("synthetic_train_000005,C0000001\n")
    Image.new("L", (8, 8)).save(damaged / "test/synthetic_test_000006.png")
    result = cli("run", "build", "--data", damaged, "--tagger", "nearest")
    assert (result.code, toys) == (1, [])
    for expected in (
        "train_000001.jpg cannot be decoded",
        "train_000002 has no image",
        "valid_000003.jpg cannot be decoded",
        "test_000004.jpg cannot be decoded",
        "line 482: synthetic_train_000005, first on line 6",
        "test_000006.png",
        "--skip-bad-images",
    ):
        assert expected in result.err


def test_skipped_images_still_get_a_row_from_the_baseline(damaged):
    run = build(damaged, "nearest", skip_bad_images=True)
    baseline = build(damaged, "frequent", skip_bad_images=True)
    ours, theirs = (rows(one.folder / "submission.csv") for one in (run, baseline))
    assert len(ours) == 80
    assert ours != theirs
    assert ours["synthetic_test_000004"] == theirs["synthetic_test_000004"] != ""
    assert any("synthetic_test_000004" in warning for warning in run.manifest.warnings)
    assert run.manifest.data.sizes["train"] + run.manifest.data.sizes["tune"] == 478
    assert clefkit.score(run.folder).scores == run.scores.scores

    with pytest.raises(ClefkitError, match="test_000004"):
        clefkit.predict(run, damaged / "test")
    predicted = clefkit.predict(run, damaged / "test", skip_bad_images=True)
    assert {key: ";".join(label) for key, label in predicted.items()} == ours


def test_skipping_images_does_not_excuse_a_repeated_id(data):
    table = data / "train_concepts.csv"
    table.write_text(table.read_text() + table.read_text().splitlines()[1])
    with pytest.raises(ClefkitError, match="repeated ID"):
        build(data, "frequent", skip_bad_images=True)


def test_an_image_damaged_after_a_build_is_noticed(data):
    build(data, "frequent")
    cut_off(data / "train/synthetic_train_000009.jpg")
    with pytest.raises(ClefkitError, match="train_000009"):
        build(data, "frequent")


def test_a_run_without_a_test_split_says_so(data):
    shutil.rmtree(data / "test")
    run = build(data, "frequent")
    assert run.upload is None
    assert "no submission" in " ".join(run.manifest.warnings)


def test_a_wrong_data_folder_says_what_was_looked_for(tmp_path):
    with pytest.raises(ClefkitError, match=r"train_concepts\.csv, train/concepts\.csv"):
        build(tmp_path, "frequent")


def test_splits_are_seeded_ignore_order_and_keep_copies_together(tmp_path):
    examples = [Example(id=str(n), path=tmp_path, digest=str(n // 2)) for n in range(400)]
    split = train_and_tune(examples, SplitOptions(), {})
    assert (len(split[0]), len(split[1])) == (360, 40)
    assert not {one.digest for one in split[0]} & {one.digest for one in split[1]}
    assert train_and_tune(examples[::-1], SplitOptions(), {}) == split
    assert train_and_tune(examples, SplitOptions(seed=1), {}) != split
