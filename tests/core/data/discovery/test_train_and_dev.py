"""Data sets with their own headings, a split named dev, or tables in JSON Lines."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError
from support import TESTS, rows, write
from support.data_sets import (
    ORIGINAL,
    baseline,
    by_split,
    csv_file,
    hashes,
    images,
    items,
    of,
    table,
)

PLAIN = items("scan_{serial}")


def as_json_lines(file, records):
    lines = (
        json.dumps({"Type": kind, "U_id": case, "image": image, "Description": {"Caption": text}})
        for kind, case, image, text in records[1:]
    )
    write(file.with_suffix(".jsonl"), "\n".join(lines))
    file.unlink()


def with_files(file, records):
    files = 'train_captions = "descriptions_train.csv"\nvalid_captions = "descriptions_dev.csv"'
    write("d/clefkit.toml", f"[files]\n{files}\n")


FORMS = {
    "as given": lambda file, records: None,
    "two columns": lambda file, records: csv_file(file, [row[2:] for row in records]),
    "no header": lambda file, records: csv_file(file, records[1:]),
    "German": lambda file, records: csv_file(
        file, [("Art", "Fall", "Bild", "Befund"), *records[1:]], ";"
    ),
    "[files]": with_files,
    "JSON Lines": as_json_lines,
}


@pytest.mark.parametrize("form", FORMS)
def test_train_and_dev_is_found_and_built(form):
    shutil.copytree(TESTS / "faults/train_and_dev", "d")
    expected = {}
    for split, name in (("train", "train"), ("valid", "dev")):
        file = Path(f"d/descriptions_{name}.csv")
        records = list(csv.reader(file.read_text().splitlines()))
        expected[split] = [row[2] for row in records[1:]]
        FORMS[form](file, records)
    checked = clefkit.check_data("d")
    assert checked.usable
    assert checked.images == {split: len(ids) for split, ids in expected.items()} | {"test": 0}
    run = baseline("d", "captions")
    assert list(rows(run.folder / "run.csv")) == expected["valid"]


def test_dev_is_valid_in_folders_and_ids_too():
    expected = hashes(by_split("plain", PLAIN))
    for split, name in (("train", "Train"), ("valid", "Dev"), ("test", "Test")):
        images(f"d/{name}/images", of(PLAIN, split))
    table("d/concepts.csv", of(PLAIN, "train", "valid"))
    assert hashes("d") == expected
    named = [replace(one, id=one.id.replace("valid", "dev")) for one in items("x_{split}_{number}")]
    images("e/images", named)
    table("e/concepts.csv", of(named, "train", "valid"))
    assert clefkit.check_data("e").images == {"train": 12, "valid": 4, "test": 11}


def test_json_lines_holds_lists_of_cuis_and_names_a_faulty_line():
    expected = hashes(by_split("plain"))
    images("d/images", ORIGINAL)
    lines = [
        json.dumps({"file_name": f"images/{one.id}.png", "cui": one.concepts.split(";")})
        for one in of(ORIGINAL, "train", "valid")
    ]
    write("d/metadata.jsonl", "\n".join(lines))
    assert hashes("d") == expected
    write("d/metadata.jsonl", "\n".join([*lines[:2], "[" * 5000, *lines[2:]]))
    with pytest.raises(ClefkitError, match=r"not one JSON object \(line 3\)"):
        hashes("d")


def test_a_json_lines_export_is_no_rival_of_its_table():
    images("d/images", ORIGINAL)
    table("d/my_captions.csv", of(ORIGINAL, "train", "valid"), "captions")
    expected = hashes("d", "captions")
    write("d/my_captions.jsonl", json.dumps({"image": ORIGINAL[0].id, "caption": "Other words."}))
    assert hashes("d", "captions") == expected


def test_extra_data_and_a_list_of_test_ids_may_have_any_header():
    data, extra = by_split("d"), of(items("other_{serial}", seed=2), "train")
    test = [one.id for one in reversed(of(ORIGINAL, "test"))]
    csv_file("d/test_ids.csv", [["0"], *([key] for key in test)])
    images("x/images", extra)
    labels = [(f"P{n}", one.id, one.concepts) for n, one in enumerate(extra)]
    csv_file("x/tags.csv", [("patient", "pic", "umls2"), *labels])
    run = baseline(data, extra_train=["x"])
    assert list(rows(run.folder / "submission.csv")) == test
    assert run.manifest.data.extra[0].added == len(extra)


@pytest.mark.parametrize("key", ["{number}", "R_{split}_{number}"], ids=["counted", "own"])
def test_ids_beside_the_files_names_are_kept_unless_they_count_rows(key):
    images("d/images", of(PLAIN, "train", "valid"))
    for split in ("train", "valid"):
        files = {
            key.format(split=split, number=n): one.id for n, one in enumerate(of(PLAIN, split))
        }
        records = ({"id": at, "image": f"{files[at]}.png", "caption": "A knee."} for at in files)
        write(f"d/{split}.jsonl", "\n".join(map(json.dumps, records)))
    assert clefkit.check_data("d").images == {"train": 12, "valid": 4, "test": 0}
    expected = files.values() if key == "{number}" else files
    assert list(rows(baseline("d", "captions").folder / "run.csv")) == list(expected)


@pytest.mark.parametrize(
    ("heading", "text"), [("Journal", "Annals of Radiology"), ("article_title", "A rare case.")]
)
def test_notes_on_the_images_do_not_stand_in_for_captions(heading, text):
    images("d/images", ORIGINAL)
    notes = [(one.id, f"{n} {text}") for n, one in enumerate(of(ORIGINAL, "train", "valid"))]
    csv_file("d/info.csv", [("ID", heading), *notes])
    with pytest.raises(ClefkitError, match="captions"):
        baseline("d", "captions")
