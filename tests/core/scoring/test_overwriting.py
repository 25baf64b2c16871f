"""No command writes over its inputs, a run or a data set, and each can repeat its own output."""

import os
import shutil
from pathlib import Path

import pytest

import clefkit
from support import build, write
from support.data_sets import (
    ORIGINAL,
    baseline,
    by_split,
    csv_file,
    download_2026,
    images,
    of,
    table,
)

WRITERS = {
    "fix": ("validate", "mine.csv", "--ids", "d", "--fix"),
    "fix with no data": ("validate", "mine.csv", "--fix"),
    "per-image": ("score", "a", "--per-image"),
    "predict": ("run", "predict", "a", "d/test", "--out"),
}
PROTECTED = [
    *("d/valid_concepts.csv", "d/train_captions.csv", "d/test_concepts.csv", "d/cui_mapping.csv"),
    *("other/dev_concept/concepts.csv", "other/dev_concept/attribution.csv"),
    *("runs/a/submission.csv", "runs/b/run.csv", "runs/b/submission.csv"),
    *("to_data/valid_concepts.csv", "to_run.csv", "zipped/test.zip"),
]


def snapshot():
    files = (path for path in Path().rglob("*") if path.is_file() and ".cache" not in path.parts)
    return {path: path.read_bytes() for path in files}


@pytest.fixture
def work():
    table(by_split("d") / "test_concepts.csv", of(ORIGINAL, "test"))
    csv_file("d/cui_mapping.csv", [("CUI", "Name"), ("C0000001", "Lung")])
    download_2026("other")
    download_2026("zipped", zipped=True)
    for name in "ab":
        baseline("d", name=name)
    shutil.copy("runs/a/run.csv", "mine.csv")
    Path("to_data").symlink_to("d")
    Path("to_run.csv").symlink_to("runs/b/run.csv")


@pytest.mark.parametrize("command", WRITERS.values(), ids=WRITERS)
def test_data_and_runs_are_refused_also_through_links(work, cli, command):
    before = snapshot()
    cached = next(Path("runs/.cache/fit").glob("*/files/concepts.json"))
    for target in (*PROTECTED, shutil.copy(cached, cached.with_suffix(".csv"))):
        assert cli(*command, target).code == 2, target
    assert snapshot() == before


@pytest.mark.parametrize("command", WRITERS.values(), ids=WRITERS)
def test_an_earlier_output_is_written_again(work, cli, command):
    for target in ("out.csv", "concepts.csv", "d/fixed.csv", "d/preds", "runs/a/extra.csv"):
        assert [cli(*command, target).code for _ in range(2)] == [0, 0], target


def test_predictions_beside_their_images_are_written_again(work, cli):
    images("new/images", ORIGINAL[:3])
    for at, file in enumerate(list(Path("new/images").iterdir())):
        file.rename(file.with_stem(f"scan{at}"))
    command = ("run", "predict", "a", "new/images", "--out", "new/concepts.csv")
    assert [cli(*command).code for _ in range(2)] == [0, 0]


def test_tables_that_are_stated_or_have_names_of_their_own_are_refused(work, cli):
    Path("other/dev_concept/concepts.csv").rename("other/dev_concept/tabelle.csv")
    assert cli(*WRITERS["fix"][:3], "other", "--fix", "other/dev_concept/tabelle.csv").code == 2
    write("clefkit.toml", f'[files]\nvalid_concepts = "{shutil.copy("mine.csv", "x.csv")}"\n')
    assert cli(*WRITERS["fix with no data"], "x.csv").code == 2


def test_a_zip_that_holds_the_gold_labels_is_an_input(work, cli):
    shutil.make_archive("gold", "zip", "d", "valid_concepts.csv")
    assert cli("validate", "mine.csv", "--ids", "gold.zip/valid_concepts.csv").code == 0
    assert (
        cli(
            "validate", "mine.csv", "--ids", "gold.zip/valid_concepts.csv", "--fix", "gold.zip"
        ).code
        == 2
    )


def test_no_output_becomes_the_missing_gold_table(work, cli):
    Path("d/valid_concepts.csv").unlink()
    for writer, name in (("predict", "concepts"), ("fix with no data", "concepts_manual")):
        result = cli(*WRITERS[writer], f"d/valid_{name}.csv")
        assert (result.code, Path(f"d/valid_{name}.csv").exists()) == (2, False)


def test_zipped_labels_and_a_download_of_valid_alone_are_refused(work, cli):
    shutil.make_archive("labels", "zip", "d", "valid_concepts.csv")
    shutil.copytree("d/valid", "part/valid")
    for target in ("labels.zip", shutil.copy("d/valid_concepts.csv", "part")):
        assert cli(*WRITERS["fix with no data"], target).code == 2


def test_predictions_under_a_tables_usual_name_are_written_again(work, cli):
    assert [cli(*WRITERS["predict"], "d/concepts.csv").code for _ in range(2)] == [0, 0]


def test_a_path_that_leads_nowhere_gives_no_traceback(work, cli):
    Path("loop.csv").symlink_to("loop.csv")
    assert cli(*WRITERS["fix"], "loop.csv").code == 0
    assert "mine.csv is a file" in cli(*WRITERS["fix"], "mine.csv/p.csv").err


def test_a_report_is_guarded_too(work, cli):
    assert (
        cli(
            "report", shutil.copy("mine.csv", "mine.html"), "--data", "d", "--out", "mine.html"
        ).code
        == 2
    )
    Path("figures").mkdir()
    Path("figures/frequency.pdf").symlink_to("../d/valid_concepts.csv")
    result = cli("report", "a", "--out", "r.html", "--figures", "figures", "--resamples", 99)
    assert (result.code, Path("r.html").exists()) == (2, False)


@pytest.mark.parametrize("command", WRITERS.values(), ids=WRITERS)
def test_csv_text_never_goes_under_another_formats_name(work, cli, command):
    assert "use `clefkit run predict --scores FILE.npz`" in cli(*command, "p.npy").err
    assert [cli(*command, name).code for name in ("p.npy", "p.json", "p.xlsx")] == [2, 2, 2]
    assert not list(Path().glob("p.*"))


@pytest.mark.parametrize("can_link", [True, False])
def test_a_run_predicts_from_a_read_only_runs_folder(monkeypatch, toys, can_link):
    def refuse(*arguments):
        raise OSError("A required privilege is not held by the client")  # As on Windows.

    if not can_link:
        monkeypatch.setattr(Path, "symlink_to", refuse)
    data = by_split("d")
    first = baseline(data, name="first", taggers=["nearest"])
    clefkit.build_run(clefkit.Recipe.load(first.folder), name="a", refit=True)
    baseline(data, name="b", taggers=["@a", "frequent"], ensemble="union")
    run = baseline(data, name="c", taggers=["@b", "frequent"], ensemble="union")
    before = sorted(Path("runs").rglob("*"))
    # Permissions do not bind root, as whom tests may run.
    monkeypatch.setattr(os, "access", lambda path, mode: "runs" not in Path(path).parts)
    predicted = clefkit.predict(run, data / "train", out="train.csv")
    assert sorted(Path("runs").rglob("*")) == before
    monkeypatch.setattr(os, "access", lambda path, mode: True)
    assert predicted == clefkit.predict(run, data / "train")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="It needs pipes and symbolic links.")
def test_a_link_is_written_through_and_a_pipe_is_refused(sample, cli):
    build(sample, "frequent", name="a")
    os.mkfifo("pipe.csv")
    Path("link.csv").symlink_to("real.csv")
    for command in (
        ("run", "predict", "a", "--split", "valid", "--out"),
        ("score", "a", "--per-image"),
    ):
        assert "pipe.csv is a pipe or a device" in cli(*command, "pipe.csv").err
        assert cli(*command, "link.csv").code == 0
        assert Path("pipe.csv").is_fifo()
        assert Path("link.csv").is_symlink()
        Path("real.csv").unlink()
