"""`[files]` names tables and image folders outright."""

from dataclasses import replace
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError
from support import write
from support.data_sets import (
    ORIGINAL,
    baseline,
    by_split,
    download_2026,
    hashes,
    images,
    items,
    of,
    table,
)


def state(text, file="clefkit.toml", data=""):
    write(file, f"{data}\n[files]\n{text}\n")


@pytest.mark.parametrize("file", ["clefkit.toml", "d/clefkit.toml"])
def test_a_stated_table_settles_which_of_two_is_meant(file):
    expected = hashes(by_split("clean"))
    table(download_2026(zipped=True) / "concepts_v2.csv", of(ORIGINAL, "train", "valid")[1:])
    with pytest.raises(ClefkitError, match="Two tables that differ"):
        baseline("d")
    state('concepts = "dev_concept.zip/dev_concept/concepts.csv"', file)
    assert hashes("d") == expected


def test_files_outside_the_data_folder_serve_a_run_from_anywhere(tmp_path, monkeypatch):
    some = items("scan{serial}")
    expected = hashes(by_split("clean", some))
    images("input/one", of(some, "train", "valid"))
    images("input/two", of(some, "test")[:5])
    images("elsewhere/three", of(some, "test")[5:])
    table("mine/a.csv", of(some, "train"))
    table("mine/b.csv", of(some, "valid"))
    before = sorted(Path("input").rglob("*"))
    state(
        'train_concepts = "mine/a.csv"\nvalid_concepts = "mine/b.csv"\n'
        'test_images = ["input/two", "elsewhere"]',
        data='data = "input"',
    )
    run = baseline(None)
    assert (run.manifest.data.hashes, sorted(Path("input").rglob("*"))) == (expected, before)

    monkeypatch.chdir(tmp_path / "clean")
    assert clefkit.score(run.folder).scores == run.scores.scores
    assert clefkit.validate(run.upload).split == "test"
    assert clefkit.build_run(clefkit.Recipe.load(run.folder)).manifest.data.hashes == expected


def test_they_win_over_the_layout_but_only_for_their_own_data_folder():
    changed = [replace(item, concepts="C0000007") for item in of(ORIGINAL, "valid")]
    expected = hashes(by_split("d"))
    state(f'valid_concepts = "{table("fixed.csv", changed)}"', data='data = "d"')
    assert baseline("d").scores.scores == {"f1": 0}
    assert hashes(by_split("other")) == expected


def test_they_need_no_data_folder():
    expected = hashes(by_split("clean"))
    files = {"concepts": table("x/train.csv", of(ORIGINAL, "train", "valid")), "images": "y"}
    images("y", ORIGINAL)
    assert hashes(None, files=files) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('train_image = "x"', "no key 'train_image'. Did you mean 'train_images'"),
        ('concepts = "gone.csv"', r"gone\.csv as concepts, and that does not exist"),
        ('concepts = "d/test"', "is not a file"),
        ('test_images = "d/dev_concept/concepts.csv"', "holds no images"),
        ('train_concepts = "d/dev_caption/captions.csv"', "holds captions"),
        ("concepts = 3", "'files'"),
    ],
)
def test_a_wrong_entry_is_named(text, message):
    download_2026()
    state(text)
    with pytest.raises(ClefkitError, match=message):
        baseline("d")


def test_a_pooled_table_that_is_stated_as_train_is_refused():
    state(f'train_concepts = "{download_2026()}/dev_concept/concepts.csv"')
    with pytest.raises(ClefkitError, match="same rows to train and to valid"):
        baseline("d")


def test_a_pooled_folder_that_is_stated_as_test_gives_only_test():
    expected = hashes(by_split("clean"))
    images(download_2026() / "dev_concept/images", ORIGINAL)
    state('test_images = "d/dev_concept/images"')
    assert hashes("d") == expected


def test_a_data_folders_own_entries_move_with_it():
    state('concepts = "dev_concept/concepts.csv"', download_2026() / "clefkit.toml")
    run = baseline("d")
    moved = clefkit.Recipe.load(run.folder).model_copy(update={"data": Path("d").rename("e")})
    assert clefkit.build_run(moved).manifest.identity == run.manifest.identity


def test_they_do_not_make_a_faulty_table_beside_a_layout_an_error(reporter):
    table(by_split("d") / "valid_concepts_curated.csv", of(ORIGINAL, "valid") * 2)
    state('test_images = "d/test"')
    assert list(baseline("d", reporter=reporter).scores.scores) == ["f1"]
    assert "A table is not used" in " ".join(reporter.warnings)
    state('valid_manual_concepts = "d/valid_concepts_curated.csv"')
    with pytest.raises(ClefkitError, match="repeated ID"):
        baseline("d")
