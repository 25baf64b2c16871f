"""Explaining images of the run's own data: by ID, with gold labels, and with the right fit."""

import json
import shutil
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError
from support import build, rows, write
from support.browser import MARKUP, WIDTHS, shown
from support.squares import CYST, NODULE, SCAN, picture, write_rows

PLACES = "places:threshold=0.5"
UNLEARNED = "C0000009"


def explain(run, *images, **options):
    options = {"heat_maps": False, "neighbours": 0} | options
    return clefkit.explain(run, images, out="page.html", **options).images


def gold(image):
    return image.gold_concepts and {one.cui: one.predicted for one in image.gold_concepts}


def predicted(image):
    return {one.cui for one in image.concepts if one.status == "predicted"}


def relabel(table, **labels):
    write_rows(table, ("ID", "Label"), *(rows(table) | labels).items())


def test_an_id_of_any_split_is_found_and_test_labels_are_not_read(squares):
    write_rows(squares / "test_concepts.csv", ("ID", "CUIs"), ("test_3", SCAN))
    run = build(squares, PLACES)
    tune = next(iter(clefkit.predict(run, split="tune")))
    images = explain(run, "train_1", f"{tune}.png", "valid:valid_2.jpg", "test_3")
    assert [(one.id, one.split, one.fit, one.trained_on) for one in images] == [
        ("train_1", "train", "only", True),
        (tune, "tune", "only", False),
        ("valid_2", "valid", "only", False),
        ("test_3", "test", "only", False),
    ]
    assert gold(images[2]) == {SCAN: True, CYST: True}
    for image in (images[3], *explain(run, "data/test/test_3.png")):
        assert (gold(image), {one.in_gold for one in image.concepts}) == (None, {None})


def test_a_path_wins_and_a_file_is_known_by_its_pixels_and_not_its_name(squares):
    run = build(squares, PLACES)
    picture([CYST], 900).save("valid_1.png")
    shutil.copy(squares / "valid/valid_1.png", "renamed.png")
    namesake, renamed = explain(run, "valid_1.png", "renamed.png")
    assert (predicted(namesake), namesake.split, gold(namesake)) == ({SCAN, CYST}, None, None)
    assert (renamed.id, renamed.split) == ("renamed", "valid")
    assert gold(renamed) == {SCAN: True, NODULE: True}


def test_right_wrong_and_missed_concepts_are_marked(squares, cli, browser):
    relabel(squares / "valid_concepts.csv", valid_1=f"{SCAN};{CYST};{UNLEARNED}")
    write_rows(squares / "cui_mapping.csv", ("CUI", "Name"), (UNLEARNED, MARKUP), (SCAN, "Scan"))
    build(squares, PLACES, name="run")
    [image] = cli("explain", "run", "valid_1", "--out", "page.html", "--json").json["images"]
    assert {one["cui"]: (one["status"], one["in_gold"]) for one in image["concepts"]} == {
        SCAN: ("predicted", True),
        NODULE: ("predicted", False),
        CYST: ("missed", True),
    }
    assert {"cui": UNLEARNED, "name": MARKUP, "predicted": False} in image["gold_concepts"]
    for width in WIDTHS:
        with shown(browser, "page.html", width) as page:
            cells = [row.split("\t") for row in page.locator("tbody tr").all_inner_texts()]
            marks = {name: mark.strip() for name, _, mark in cells}
            assert marks == {"Scan": "right", NODULE: "wrong", CYST: "missed", MARKUP: "missed"}
            assert "The run predicts 1 of 3." in page.locator(".gold").inner_text()


def test_a_gold_caption_is_shown_as_text(squares):
    relabel(squares / "valid_captions.csv", valid_3="A <b>cyst</b>.")
    [image] = explain(build(squares, captioners=["describer"]), "valid_3")
    assert image.gold_caption == "A <b>cyst</b>."
    assert {one.text: one.in_gold for one in image.phrases[1:]} == {"nodule": False, "cyst": True}
    assert "A &lt;b&gt;cyst&lt;/b&gt;." in Path("page.html").read_text()


def test_valid_is_explained_with_the_fit_that_was_scored(squares):
    # Every image of train has a scan and none of valid, so the final fit scores it 60/64.
    relabel(squares / "valid_concepts.csv", **{f"valid_{n}": CYST for n in range(4)})
    run = build(squares, "frequent:threshold=0.99,min_concepts=0", split={"final": True})
    test, valid, file = explain(run, "test_0", "valid_0", "data/valid/valid_1.png")
    assert [(one.fit, one.trained_on) for one in (test, valid, file)] == [
        ("final", False),
        ("first", False),
        ("first", False),
    ]
    assert predicted(valid) == set(rows(run.folder / "run.csv")["valid_0"].split(";"))
    assert (predicted(valid), predicted(test)) == ({SCAN}, set())

    manifest = json.loads((run.folder / "manifest.json").read_text())
    write(run.folder / "manifest.json", json.dumps(manifest | {"first_fit": []}))
    [valid] = explain(run.folder, "valid_0")
    assert (valid.fit, valid.trained_on, predicted(valid)) == ("final", True, set())
    assert "may differ from the report" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["valid_003"], "Did you mean valid_3?"),
        (["59"], "Did you mean train_59?"),
        (["valid_33x"], "Did you mean valid_3?"),
        (["x/y.png"], "Its IDs are like train_0."),
        (["test:valid_3"], "valid_3 is in valid"),
        (["valid_3", "--track", "synthetic"], "on the original track"),
    ],
)
def test_an_unknown_id_gets_a_hint(squares, cli, arguments, hint):
    build(squares, PLACES, name="run")
    result = cli("explain", "run", *arguments, "--out", "page.html")
    assert (result.code, hint in result.err) == (1, True), result.err


def test_an_id_that_splits_share_needs_its_split(squares, cli):
    for file in squares.glob("*/*.png"):
        file.rename(file.with_name(f"image_{file.name.partition('_')[2]}"))
    for split in ("train", "valid"):
        table = squares / f"{split}_concepts.csv"
        write(table, table.read_text().replace(f"{split}_", "image_"))
    run = build(squares, PLACES, name="run")
    result = cli("explain", "run", "image_1", "--out", "page.html")
    assert result.code == 2
    assert "Write train:image_1 or valid:image_1 or test:image_1." in result.err
    assert explain(run, "valid:image_1")[0].path == squares / "valid/image_1.png"


def test_ids_are_found_in_zips_on_the_other_track_and_in_moved_or_changed_data(squares):
    for split in ("train", "valid"):
        key = f"synth_{split}_0"
        (squares / f"{split}_synth").mkdir()
        picture([CYST], 900 + len(key) + ord(split[0])).save(squares / f"{split}_synth/{key}.png")
        write_rows(squares / f"{split}_concepts_synth.csv", ("ID", "CUIs"), (key, NODULE))
    for folder in [path for path in squares.iterdir() if path.is_dir()]:
        shutil.make_archive(str(folder), "zip", squares, folder.name)
        shutil.rmtree(folder)
    run = build(squares, PLACES, track="original")
    moved = squares.rename("moved")
    with pytest.raises(ClefkitError, match=r"cannot be looked up as an ID.*--data DIR"):
        explain(run, "valid_1")
    expected = [("valid", {SCAN: True, NODULE: True}), ("valid", {NODULE: False}), ("test", None)]
    for _ in range(2):
        images = explain(run, "valid_1", "synth_valid_0", "test_0", data=moved)
        assert [(one.split, gold(one)) for one in images] == expected
        relabel(moved / "train_concepts.csv", train_0=CYST)
