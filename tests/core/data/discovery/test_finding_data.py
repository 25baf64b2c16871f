"""The data is found however it is laid out, or a message says why not."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import clefkit
import clefkit.api.images
from clefkit.api import ClefkitError
from support import REPOSITORY, python, rows, write
from support.data_sets import (
    ORIGINAL,
    SIZES,
    baseline,
    by_split,
    csv_file,
    download_2026,
    hashes,
    ids,
    images,
    items,
    of,
    picture,
    table,
    zip_up,
)
from support.reports import browsed

SHARED = REPOSITORY.parent / "shared"
DEV = of(ORIGINAL, "train", "valid")
WRONG = [replace(item, concepts="C0000009") for item in ORIGINAL]
SHRUNK = [replace(item, image=picture(at, side=9)) for at, item in enumerate(ORIGINAL)]


@pytest.fixture
def expected():
    return hashes(by_split("clean"))


@pytest.mark.parametrize("task", ["concepts", "captions"])
@pytest.mark.parametrize("zipped", [False, True], ids=["unpacked", "zipped"])
def test_the_download_of_2026_is_the_same_data_as_a_folder_for_each_split(task, zipped):
    run = baseline(download_2026(zipped=zipped), task)
    assert run.manifest.data.hashes == hashes(by_split("clean"), task)
    assert list(rows(run.folder / "submission.csv")) == ids(ORIGINAL, "test")
    assert run.manifest.warnings == []


@pytest.mark.skipif(not (SHARED / "data/roco-mini").is_dir(), reason="needs roco-mini")
@pytest.mark.parametrize("form", ["2022", "2023", "2025", "2026", "2026-zipped"])
def test_real_images_check_and_build_in_each_form_that_teams_have(form):
    assert python(SHARED / "tools/lay_out.py", form, "d", 16).returncode == 0
    checked = clefkit.check_data("d")
    assert (checked.usable, checked.images) == (True, dict.fromkeys(SIZES, 16))
    run = baseline("d")
    assert (run.manifest.edition, run.manifest.data.sizes["valid"]) == (form[:4], 16)
    assert clefkit.validate(run.upload, ids="d").valid


def test_the_build_and_the_check_say_which_files_became_which_split(cli):
    download_2026(zipped=True)
    built = cli("run", "build", "--data", "d", "--captioner", "constant")
    folder = "dev_caption.zip/dev_caption"
    assert (
        f"valid: captions from {folder}/captions.csv (4); images from {folder}/images" in built.err
    )
    assert "test: images from test.zip/test/images (11)" in built.err
    shown = [line.split() for line in cli("data", "check", "d").out.splitlines()]
    assert ["train", "captions", f"{folder}/captions.csv", "12"] in shown
    listed = cli("data", "check", "d", "--json").json["sources"]["concepts"]
    assert {
        "split": "test",
        "content": "images",
        "path": "test.zip/test/images",
        "count": 11,
    } in listed


def test_the_folders_of_2021_are_found_below_another():
    some = items("synpic{serial}")
    for split, name in (("train", "Training"), ("valid", "Validation")):
        folder = f"d/x/ImageCLEF2021_ConceptDetection_{name}-Set"
        images(f"{folder}/{name}-Images", of(some, split))
        lines = (f"{item.id}\t{item.concepts}\n" for item in of(some, split))
        write(f"{folder}/{name}_Set_Concepts.csv", "\ufeff" + "".join(lines))
    images("d/x/ImageCLEF2021_CaptionPrediction_TestSet_444_Images", of(some, "test"))
    assert hashes("d") == hashes(by_split("other", some))


def test_a_column_can_tell_the_split():
    some = items("scan{serial}")
    images("d/images", of(some, "train", "valid"))
    images("d/test", of(some, "test"))
    lines = [(item.id, item.concepts, item.split) for item in of(some, "train", "valid")]
    csv_file("d/labels.csv", [("ID", "CUIs", "Split"), *lines])
    assert hashes("d") == hashes(by_split("clean", some))
    csv_file("d/labels.csv", [("ID", "CUIs", "Split"), *lines[1:], (*lines[0][:2], "holdout")])
    with pytest.raises(ClefkitError, match=r"unknown split.*line 17: holdout"):
        baseline("d")


def test_a_split_may_come_in_parts_and_through_links(expected):
    table("d/concepts.csv", DEV)
    for at in range(3):
        images(f"elsewhere/part{at}", ORIGINAL[at::3])
    zip_up("elsewhere/part1")
    Path("d/images").symlink_to(Path("elsewhere").resolve())
    Path("d/loop").symlink_to(Path("d").resolve())
    assert hashes("d") == expected


def test_a_folder_that_was_unzipped_half_way_is_completed_from_its_zip(expected):
    download_2026(zipped=True)
    images("d/dev_concept/images", DEV[:3])
    images("d/test/images", of(ORIGINAL, "test")[:3])
    assert hashes("d") == expected


def test_runs_in_the_data_folder_and_other_years_test_images_are_not_data(expected, reporter):
    root = download_2026()
    merged = clefkit.Recipe(data=root, taggers=["frequent"], split={"scheme": "merged"})
    clefkit.build_run(merged, runs=root / "experiments")
    table(root / "effnet.csv", of(WRONG, "valid"))
    table(root / "valid_concepts_knn.csv", of(WRONG, "valid"))
    images(root / "test_2025", of(items("ImageCLEFmedical_Caption_2025_{split}_{number}"), "test"))
    assert baseline(root, reporter=reporter).manifest.data.hashes == expected
    assert ["11 in" in one and "test_2025" in one for one in reporter.warnings] == [True]


def test_a_layout_wins_over_whatever_lies_beside_it(expected):
    root = by_split("d")
    table(root / "backup/train_concepts.csv", of(WRONG, "train"))
    table(root / "concepts.csv", of(WRONG, "train", "valid"))
    images(root / "train_small", of(SHRUNK, "train"))
    images(root / "test_small", of(SHRUNK, "test"))
    write(root / "test.txt", ORIGINAL[-1].id)
    assert hashes(root) == expected


def test_what_a_layout_lacks_is_found_but_never_guessed(expected, reporter):
    root = by_split("d")
    (root / "valid_concepts.csv").rename(root / "val_labels.csv")
    (root / "test").rename(root / "Test Images")
    assert hashes(root) == expected
    (root / "val_labels.csv").rename(root / "valid_concepts_knn.csv")
    assert baseline(root, reporter=reporter).scores.scores == {}
    assert (
        "valid_concepts_knn.csv could be the valid concepts or something else"
        in reporter.warnings[0]
    )


@pytest.mark.parametrize(
    ("add_fault", "first", "second"),
    [
        (
            lambda: table("d/fixed/concepts.csv", WRONG[:9]),
            "dev_concept/concepts",
            "fixed/concepts",
        ),
        (
            lambda: images("d/dev_concept/small", of(SHRUNK, "train")),
            "dev_concept/images",
            "dev_concept/small",
        ),
        (lambda: images("d/test/small", of(SHRUNK, "test")), "test/images", "test/small"),
    ],
    ids=["tables", "images", "test images"],
)
def test_two_readings_stop_the_build_and_both_are_named(cli, add_fault, first, second):
    download_2026()
    add_fault()
    for command in (("run", "build", "--tagger", "frequent", "--data"), ("data", "check")):
        result = cli(*command, "d")
        assert result.code == 1
        assert all(part in result.err for part in (first, second, "[files]")), result.err


def test_an_equal_copy_of_a_table_is_no_second_reading(expected):
    table(download_2026() / "copy/concepts.csv", DEV)
    assert hashes("d") == expected


def test_a_missing_part_comes_with_a_list_of_what_was_seen():
    root = download_2026()
    for name in ("dev_concept", "dev_concept_synth"):
        shutil.rmtree(root / name)
    write(root / "dev_concept.tar.gz", b"")
    write(root / "concepts.xlsx", b"")
    with pytest.raises(ClefkitError, match="has no training concepts") as caught:
        baseline(root)
    for seen in (
        "dev_caption/captions.csv: captions",
        "test/images: 11 images",
        "dev_concept.tar.gz was not opened",
        "concepts.xlsx was not read",
    ):
        assert seen in str(caught.value)


def test_a_damaged_pooled_table_is_named_with_its_fault():
    write(download_2026() / "dev_concept/concepts.csv", "")
    with pytest.raises(ClefkitError, match=r"dev_concept/concepts\.csv: empty file"):
        baseline("d")


def test_an_image_of_another_split_never_stands_in_for_its_namesake():
    root = by_split("d/x", items("{number}"))
    (root / "valid/1.png").unlink()
    (root / "train/2.png").unlink()
    with pytest.raises(ClefkitError, match=r"(?s)2 faults.*2 has no image.*1 has no image"):
        baseline("d")


def test_train_and_valid_in_one_folder_are_decoded_once(monkeypatch):
    decoded, decode = [], clefkit.api.images.decode
    monkeypatch.setattr(
        clefkit.api.images, "decode", lambda path: decoded.append(path) or decode(path)
    )
    baseline(download_2026())
    baseline("d")
    assert len(decoded) == len(ORIGINAL)


def test_test_labels_are_not_opened_wherever_they_lie(monkeypatch, expected):
    table(download_2026() / "test/deep/concepts.csv", of(ORIGINAL, "test"))
    table("d/Test_Set_Labels.csv", of(ORIGINAL, "test"))
    opened, original = [], Path.open
    monkeypatch.setattr(Path, "open", lambda p, *a, **k: opened.append(p) or original(p, *a, **k))
    assert hashes("d") == expected
    assert not [path for path in opened if "deep" in path.parts or "Labels" in path.name]


def test_the_test_rows_of_a_pooled_table_are_not_trained_on(expected):
    table(download_2026() / "dev_concept/concepts.csv", ORIGINAL)
    assert hashes("d") == expected


def test_a_pooled_table_that_is_named_train_is_divided_unless_a_layout_names_it(expected):
    table("d/train_data/concepts.csv", DEV)
    images("d/train_data/images", DEV)
    images("d/test", of(ORIGINAL, "test"))
    assert hashes("d") == expected
    Path("d/train_data").rename("d/train")
    assert "some of its IDs say valid" in " ".join(baseline("d").manifest.warnings)


def test_predictions_under_the_usual_name_never_replace_the_pooled_gold_labels():
    table(download_2026() / "valid_concepts.csv", of(WRONG, "valid"))
    with pytest.raises(
        ClefkitError, match=r"(?s)dev_concept/concepts.*valid_concepts.*as concepts"
    ):
        baseline("d")


@pytest.mark.parametrize(
    "name",
    ["val.csv", "valid_concepts_2.csv", "resnet/valid_concepts.csv", "backup/val_concepts.csv"],
)
def test_no_doubtful_file_stands_in_for_a_missing_validation_table(name):
    (by_split("d") / "valid_concepts.csv").unlink()
    file = table(f"d/{name}", of(WRONG, "valid"))
    assert baseline("d").scores.scores == {}
    with pytest.raises(ClefkitError, match="no gold concepts"):
        clefkit.score(file, data="d")


def test_a_file_is_never_found_as_its_own_gold_labels():
    (by_split("d") / "valid_concepts.csv").rename("d/val_concepts.csv")
    with pytest.raises(ClefkitError, match="that file itself"):
        clefkit.score("d/val_concepts.csv", data="d")


def test_a_download_that_a_layouts_table_hides_is_named():
    by_split(download_2026(), items("ROCOv2_2023_{split}_{number}", seed=2))
    assert "dev_concept/concepts.csv is not used" in " ".join(baseline("d").manifest.warnings)


@pytest.mark.parametrize(
    "clutter",
    [
        lambda: table("d/valid_concepts_curated.csv", of(ORIGINAL, "valid") * 2),
        lambda: table("d/old/valid_concepts_manual_old.csv", of(ORIGINAL, "valid")),
        lambda: write("d/cui_mapping.csv", "CUI\nC0000001\nC0000002\n"),
        lambda: os.mkfifo("d/pipe.txt"),
        lambda: csv_file(
            "d/valid_concepts.csv",
            [("ID", "CUIs", "track")]
            + [
                (i.id, i.concepts, ("real", "gan")[n % 2])
                for n, i in enumerate(of(ORIGINAL, "valid"))
            ],
        ),
    ],
    ids=["faulty manual table", "old manual table", "no names", "pipe", "other tracks"],
)
def test_nothing_beside_a_layouts_files_changes_or_stops_its_run(clutter):
    before = baseline(by_split("d"), name="a")
    clutter()
    assert baseline("d", name="a").manifest.identity == before.manifest.identity
    assert clefkit.score("a").scores == before.scores.scores


def test_images_that_were_set_aside_stay_out():
    root = by_split("d")
    for item, folder in ((ORIGINAL[0], "train_removed"), (ORIGINAL[-1], "test/bad")):
        (root / folder).mkdir()
        (root / item.split / f"{item.id}.png").rename(root / folder / f"{item.id}.png")
    sizes = baseline(root, skip_bad_images=True).manifest.data.sizes
    assert (sizes["train"] + sizes["tune"], sizes["test"]) == (11, 10)


NAMES = [("C0000001", "Lung, left"), ("C0000002", "Type 2 cyst"), ("C0000003", "CT")]


@pytest.mark.parametrize(
    ("name", "lines", "delimiter"),
    [
        ("cui_names.csv", [("CUI", "Name"), *NAMES], ","),
        ("concepts.csv", [("concept", "concept_name"), *NAMES], "\t"),
        ("x/ImageCLEFmedical_Caption_2023_cui_mapping.csv", NAMES, "\t"),
        ("cui_to_name_synth_2026.csv", [("cui", "name"), *NAMES], ","),
        ("umls.csv", [("My export",), (), ("CUI", "Name"), ("code", "text"), *NAMES], ","),
        ("cui_mapping.csv", [("Name", "CUI"), *(row[::-1] for row in NAMES)], ","),
        ("cui_mapping.csv", [("", "CUI", "Name"), *((n, *r) for n, r in enumerate(NAMES))], ","),
    ],
)
def test_concept_names_are_found_by_their_content(name, lines, delimiter):
    csv_file(download_2026() / name, lines, delimiter)
    csv_file("d/a_types.csv", [("CUI", "Type"), *((cui, "Finding") for cui, _ in NAMES)])
    commonest = clefkit.check_data("d").concepts["all"].commonest
    assert [(one.cui, one.name) for one in commonest if one.name] == NAMES


def test_the_manual_concepts_are_found_in_a_folder_of_their_own():
    manual = [replace(item, concepts="C0040405") for item in of(ORIGINAL, "valid")]
    table(download_2026() / "manuel_concepts/valid_concepts_manual.csv", manual)
    run = baseline("d")
    assert list(run.scores.scores) == ["f1", "f1_manual"]
    assert clefkit.score(run.folder).scores == run.scores.scores


def test_the_report_gives_each_picture_its_attribution():
    clefkit.report([baseline(download_2026(zipped=True), "captions").folder], out="report.html")
    credits = [row["credit"] for row in browsed()["rows"] if row["picture"]]
    assert ["CC BY [<b>valid</b> et al.]" in credit for credit in credits] == [True] * 4
