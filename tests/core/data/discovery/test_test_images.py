"""No test image is left out of a submission without a message, and no other image joins it."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

import clefkit
from clefkit.api import ClefkitError
from support import rows, write
from support.data_sets import (
    ORIGINAL,
    baseline,
    by_split,
    csv_file,
    download_2026,
    ids,
    images,
    items,
    of,
    table,
)

TEST_IDS = ids(ORIGINAL, "test")
DAMAGED_ID = TEST_IDS[3]


def pooled(root):
    for split in ("train", "valid", "test"):
        images(by_split(root) / "images", of(ORIGINAL, split))
    for split in ("train", "valid", "test"):
        shutil.rmtree(Path(root) / split)
    return Path(root)


def file_of(image_id):
    return next(Path("d").rglob(f"{image_id}.png"))


def rename(ending):
    return lambda: file_of(DAMAGED_ID).rename(file_of(DAMAGED_ID).with_suffix(ending))


def list_and_delete(name, lines):
    return lambda: (csv_file(name, lines), file_of(DAMAGED_ID).unlink())


FAULTS = {
    "jfif": (rename(".jfif"), "ending is unknown"),
    "dicom": (rename(".dcm"), "DICOM"),
    "no ending": (rename(""), "ending is unknown"),
    "unfinished download": (rename(".png.part"), "ending is unknown"),
    "in the list of IDs": (
        list_and_delete("d/test_ids.csv", [["ID"], *zip(TEST_IDS)]),
        "no image|no test image",
    ),
    "in the attributions": (
        list_and_delete(
            "d/test_attribution.csv", [("ID", "Attribution"), *((i, "CC BY") for i in TEST_IDS)]
        ),
        "no image|no test image",
    ),
}


@pytest.mark.parametrize("lay_out", [by_split, download_2026, pooled])
@pytest.mark.parametrize(("add_fault", "cause"), FAULTS.values(), ids=FAULTS)
def test_one_that_is_absent_or_has_an_unknown_ending_is_a_fault(lay_out, add_fault, cause):
    lay_out("d")
    add_fault()
    with pytest.raises(ClefkitError, match=cause) as caught:
        baseline("d")
    assert DAMAGED_ID in str(caught.value)
    assert [DAMAGED_ID in one.items[0] for one in clefkit.check_data("d").faults] == [True]
    run = baseline("d", skip_bad_images=True)
    assert list(rows(run.folder / "submission.csv")) == TEST_IDS


@pytest.mark.parametrize("root", ["d", "d/roco-dataset"])
def test_one_that_rocos_table_of_file_names_lists_is_a_fault(root):
    for split, name in (("train", "train"), ("valid", "validation"), ("test", "test")):
        some, folder = of(ORIGINAL, split), Path(root, "data", name, "radiology")
        files = {f"ROCO_{len(name)}{at}": f"PMC{at}_{split[:2]}.png" for at in range(len(some))}
        for file, item in zip(files.values(), some, strict=True):
            write(folder / "images" / file, item.image)
        write(folder / "cuis.txt", "".join(f"{key}\t\tC0000001\tC0000002\n" for key in files))
        lines = [("ROCO_ID", "PMC_ID", "CC"), *((*pair, "CC BY") for pair in files.items())]
        csv_file(folder / "licences.txt", lines)
    assert list(rows(baseline("d").folder / "submission.csv")) == list(files)
    (folder / "images/PMC7_te.png").unlink()
    with pytest.raises(ClefkitError, match="ROCO_47 has no image"):
        baseline("d")


def test_files_that_are_no_images_are_no_faults():
    root = by_split("d")
    for name in ("README", "Thumbs.db", f"{DAMAGED_ID}.json", f"{DAMAGED_ID}.png:Zone.Identifier"):
        write(root / "test" / name, "text")
    assert baseline(root).manifest.warnings == []


def test_a_folder_of_dicom_files_is_named():
    for file in (by_split("d") / "train").iterdir():
        file.rename(file.with_suffix(".dcm"))
    with pytest.raises(ClefkitError, match="DICOM is not read"):
        baseline("d")


def test_those_in_a_folder_below_are_taken_and_those_elsewhere_are_named():
    root = by_split("d")
    (root / "test/late").mkdir()
    file_of(DAMAGED_ID).rename(root / f"test/late/{DAMAGED_ID}.png")
    assert list(rows(baseline(root).folder / "submission.csv")) == TEST_IDS
    (root / "test/late").rename(root / "late")
    assert DAMAGED_ID in " ".join(baseline(root).manifest.warnings)


def test_a_build_with_no_submission_says_so_last(cli):
    shutil.rmtree(download_2026() / "test")
    write("d/test.rar", b"")
    command = ("run", "build", "--data", "d", "--tagger", "frequent")
    result = cli(*command)
    assert "no submission, as no test images were found" in result.out.splitlines()[-1]
    assert "test.rar was not opened" in result.err
    assert "no submission" in cli(*command, "--dry-run").out.splitlines()[-1]


@pytest.mark.parametrize("name", ["ids.csv", "test_image_names.txt"])
def test_a_list_is_known_by_its_ids_or_its_name(name):
    download_2026()
    list_and_delete(f"d/{name}", list(zip(TEST_IDS)))()
    with pytest.raises(ClefkitError, match=f"{DAMAGED_ID} has no image"):
        baseline("d")


@pytest.mark.parametrize("name", ["splits/test.txt", "test_ids.csv"])
def test_a_teams_own_hold_out_is_not_the_test_split(name):
    csv_file(download_2026() / name, list(zip(ids(ORIGINAL, "train")[:5])))
    assert list(rows(baseline("d").folder / "submission.csv")) == TEST_IDS


@pytest.mark.parametrize(
    ("add_fault", "warning"),
    [
        (lambda: file_of(DAMAGED_ID).unlink(), f"no row for {DAMAGED_ID}"),
        (lambda: images("d/test/run2", of(ORIGINAL, "test")[-1:]), None),
        (lambda: shutil.copy(file_of(DAMAGED_ID), "d/test/images/overview.png"), "a row: overview"),
        (lambda: write("d/test/part2.tar.gz", b""), "part2.tar.gz was not opened"),
    ],
    ids=["a gap", "a copy in an output folder", "a stray", "an archive"],
)
def test_with_no_list_a_lost_or_stray_one_gets_a_warning(add_fault, warning):
    download_2026()
    add_fault()
    assert [warning in one for one in baseline("d").manifest.warnings] == [True] * bool(warning)


def with_one_table(root, some):
    by_split(root, some)
    for file in Path(root).glob("*.csv"):
        file.unlink()
    table(Path(root) / "concepts.csv", of(some, "train", "valid"))


@pytest.mark.parametrize(
    ("lay_out", "some"),
    [
        (by_split, ORIGINAL),
        (lambda root, _: download_2026(root), ORIGINAL),
        (by_split, items("ROCO_{serial:05}")),
        (with_one_table, items("ROCO_{serial:05}")),
        (by_split, items("scan{serial}x")),
    ],
    ids=["2024", "2026", "IDs with no split", "one table", "IDs with no pattern"],
)
def test_copies_of_other_images_stay_out_and_are_named(lay_out, some):
    lay_out("d", some)
    train, valid, test = (ids(some, split) for split in ("train", "valid", "test"))
    folder = file_of(test[0]).parent
    shutil.copy(file_of(train[5]), file_of(test[5]))  # A true test image, with the same pixels.
    strays = {
        f"{train[0]}.png": train[0],
        f"{valid[0]}.jpg": valid[0],
        f"{train[1]} copy.png": train[1],
        f"{test[1]} (1).png": test[1],
        f"{test[2]} - Kopie (2).png": test[2],
    }
    for name, original in strays.items():
        Image.open(file_of(original)).save(folder / name)
    run = baseline("d")
    assert list(rows(run.folder / "submission.csv")) == test
    assert run.manifest.data.sizes == {"train": 11, "tune": 1, "valid": 4, "test": 11}
    (warning,) = run.manifest.warnings
    assert all(Path(name).stem in warning for name in strays)
    checked = clefkit.check_data("d")
    assert (checked.images["test"], [one.items for one in checked.doubts]) == (11, [[warning]])
    upload = (run.folder / "submission.csv").read_text()
    longer = write("submission.csv", f"{upload}{train[0]},C0000001\n")
    for source in ("d", folder):
        assert clefkit.validate(run.upload, ids=source).valid
        assert train[0] in str(clefkit.validate(longer, ids=source).findings)


def test_where_each_split_numbers_its_own_only_a_copy_past_the_last_stays_out():
    root = by_split("d", items("{number}"))
    for name in ("3.png", "11.png"):
        shutil.copy(root / "train" / name, root / "test")
    assert list(rows(baseline(root).folder / "submission.csv")) == list(map(str, range(11)))


def test_one_that_is_named_unlike_the_rest_gets_a_row_only_if_it_is_listed():
    shutil.copy(by_split("d") / f"train/{ORIGINAL[0].id}.png", "d/test/overview.png")
    assert list(rows(baseline("d").folder / "submission.csv")) == TEST_IDS
    csv_file("d/test_ids.csv", [["ID"], *zip([*TEST_IDS, "overview"])])
    assert list(rows(baseline("d").folder / "submission.csv")) == [*TEST_IDS, "overview"]


def test_those_in_a_folder_that_is_named_like_an_output_are_named():
    (download_2026() / "test").rename("d/test_for_submission")
    assert "test_for_submission" in " ".join(baseline("d").manifest.warnings)


def test_another_data_sets_are_not_submitted():
    shutil.rmtree(download_2026() / "test")
    images("d/rocov2_test", of(items("ROCOv2_2023_{split}_{number}"), "test"))
    run = baseline("d")
    assert (run.upload, "rocov2_test" in " ".join(run.manifest.warnings)) == (None, True)


def test_a_run_predicts_for_a_test_split_that_comes_later_in_its_zip(cli):
    (download_2026(zipped=True) / "test.zip").rename("later.zip")
    run = baseline("d")
    assert list(clefkit.predict(run, "later.zip")) == TEST_IDS
    Path("later.zip").rename("d/test.zip")
    assert cli("run", "predict", run.name, "d", "--track", "both", "--out", "s.zip").code == 0
    assert clefkit.validate("s.zip", ids="d", track="both").valid


def test_two_lists_beside_a_layout_cost_the_submission_but_not_the_build():
    (by_split("d") / "test").rename("d/Test Images")
    for folder, listed in (("a", TEST_IDS), ("b", TEST_IDS[1:])):
        csv_file(f"d/{folder}/test_ids.csv", [["ID"], *zip(listed)])
    run = baseline("d")
    assert (run.upload, "Two lists that differ" in " ".join(run.manifest.warnings)) == (None, True)
