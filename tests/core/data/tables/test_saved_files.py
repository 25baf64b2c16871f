"""Submissions as people really save them: the cases of `inputs/cases.csv`, and more."""

import csv
import io
import zipfile
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError
from clefkit.data.tables import text
from clefkit.data.tables.reader import read_table
from support import TESTS, write

INPUTS = TESTS / "inputs"
with (INPUTS / "cases.csv").open(newline="") as listing:
    CASES = [
        (row["file"], row["expected"], row["cause to name"]) for row in csv.DictReader(listing)
    ]

# Where a message says the cause in other words than the list of cases.
WORDS = {
    "UTF-16; tabs": ["UTF-16", "tabs"],
    "line above the header": ["above the header"],
    "pipes of an older edition": ["pipes"],
    "file ending on IDs": ["file ending"],
    "the missing ID": ["missing ID", "valid_10"],
    "the ID and both lines": ["valid_0", "line 6", "line 2"],
    "the ID and its line": ["test_7", "line 6"],
    "inner quotes not doubled": ["not doubled"],
}


@pytest.mark.parametrize(("name", "expected", "cause"), CASES, ids=[case[0] for case in CASES])
def test_case(cli, name, expected, cause):
    file = INPUTS / name
    gold, clean = file.parent / "gold.csv", file.parent / "clean.csv"
    metric = ("--metric", "f1" if name.startswith("concepts") else "rouge1")
    original = file.read_bytes()

    checked = cli("validate", file, "--ids", gold)
    assert checked.code == (0 if expected in ("valid", "warn") else 1)
    for words in WORDS.get(cause, [cause]):
        assert words in checked.out

    fixed, out = cli("validate", file, "--ids", gold, "--fix", "out.csv"), Path("out.csv")
    assert fixed.code == (1 if expected in ("error", "unscorable") else 0)
    assert file.read_bytes() == original
    if expected == "error":
        assert not out.exists()
    else:
        assert out.read_bytes() == (clean if expected in ("valid", "repair") else file).read_bytes()

    scored = cli("score", file, "--gold", gold, *metric, "--json", "--per-image", "each.csv")
    if name == "concepts/over_100.csv":  # It breaks only a rule for uploads.
        assert (scored.code, "cannot be uploaded" in scored.err) == (0, True)
        return
    assert scored.code == (1 if expected == "error" else 0)
    assert ("Warning" in scored.err) == (expected not in ("valid", "error"))
    if expected == "error":
        assert "scores" not in scored.json
    elif expected in ("valid", "repair"):
        assert scored.json == cli("score", clean, "--gold", gold, *metric, "--json").json
    elif expected == "unscorable":
        assert "would crash" in checked.out
        assert "valid_2,0.0\n" in Path("each.csv").read_text()


@pytest.mark.parametrize(
    "content",
    [
        "ID,CUIs\rimg_1,C0000001;C0000002\rimg_2,\r",
        "CUIs,ID\nC0000001;C0000002,img_1\n,img_2",
        "ID;CUIs\nimg_1;C0000001;C0000002\nimg_2;",
        "ID;CUIs;;\nimg_1;C0000001;C0000002;\nimg_2;;;",
        "My run 3\nimg_1,C0000001;C0000002\nimg_2,",
        "ID,CUIs\ntest/img_1.jpg,C0000001;C0000002\ntest\\img_2,",
        "ID,CUIs\nimg_1,C0000001,C0000002\nimg_2",
        'ID, CUIs\nimg_1, "C0000001; C0000002"\nimg_2, ',
        "ID,CUIs,,\nimg_1,C0000001;C0000002,,\nimg_2,,,",
        "ID,Note,CUIs\nimg_1,good,C0000001;C0000002\nimg_2,bad,",
        "image_id,prediction\nimg_1,C0000001;C0000002\nimg_2,[]",
        "img_1,C0000001;C0000002\nID,CUIs\nimg_2,",
        "img_1\t\tC0000001\tC0000002\nimg_2\t\t",
        "ID,CUIs\nimg_1,C0000001;C0000002\nimg_2,".encode("utf-16-be"),
        "ID,CUIs\nimg_1,C0000001;C0000002\nimg_2,".encode("utf-32"),
    ],
)
def test_other_ways_of_saving_read_the_same(content):
    table = read_table(write("run.csv", content))
    assert table.labels == {"img_1": ("C0000001", "C0000002"), "img_2": ()}
    assert not table.findings.fatal
    assert not clefkit.validate("run.csv").valid or content.count("\r") == 3


def test_cells_stay_text():
    table = read_table(write("run.csv", "ID,Caption\n007,NA\nCOVID_1,None\n1e3,=SUM(A1)\n"))
    assert table.labels == {"007": "NA", "COVID_1": "None", "1e3": "=SUM(A1)"}


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('ID,Caption\na_1,"open\na_2,a 12"\na_3,fine', "never closed"),
        ("ID,Caption\na_1,\xe9\n".encode() + b"a_2,\xe9", "encoding is mixed"),
        ("ID,CUIs,Caption\na_1,C0000001,text", "several columns"),
        ("ID,Caption,Score\na_1,one, two,0.5", "more cells than the header"),
        ("ID,CUIs\n,C0000001", "no ID"),
        ("ID,CUIs\n", "no rows"),
        ("a_1\tChest CT\t0.93\na_2\tKnee\t0.5", "add a header"),
        ("ID\na_1\na_2\n", "only one column"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\r", "not a text file"),
        (b"ID,Caption\na_1,Chest.\0\na_2,Knee.\n\n", "zero bytes"),
        (zipped({"[Content_Types].xml": ""}), "save it as CSV"),
        (zipped({"a.csv": "", "b.csv": ""}), "exactly one table"),
        (zipped({"submission.csv": "ID,CUIs\n" * 99})[:-30], "damaged"),
        (zipped({f"{number}.txt": "" for number in range(101)}), "limit of 100 files"),
        ("ID,Caption\na_1," + "x" * 100_001, "limit of 100,000 characters"),
        ('ID,Caption\na_1,"' + "word\n" * 30_000 + '"', "limit of 100,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_an_ambiguous_or_oversized_file_is_refused_with_its_cause(content, cause):
    file = write("run.csv", content)
    result = clefkit.validate(file, fix="out.csv")
    assert cause in str(result.findings[0])
    assert (result.valid, Path("out.csv").exists()) == (False, False)
    with pytest.raises(ClefkitError, match=cause):
        clefkit.score(file)


def test_size_limits_hold_for_files_lines_and_what_a_zip_unpacks_to(monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 1000)
    monkeypatch.setattr(text, "MAX_LINES", 10)
    for content, cause in (
        (b"x" * 1001, text.TOO_LARGE),
        (zipped({"submission.csv": "x" * 100_000}), text.TOO_LARGE),
        (b"\n" * 11, text.TOO_MANY_LINES),
    ):
        assert [one.cause for one in read_table(write("run.csv", content)).findings] == [cause]


def test_thousands_of_like_faults_make_one_entry(cli):
    write("run.csv", "ID,CUIs\n" + "".join(f"a_{n}.jpg,c0000001\n" for n in range(19_000)))
    assert len(cli("validate", "run.csv").out.splitlines()) < 8
    findings = cli("validate", "run.csv", "--json").json["findings"]
    assert [[place["line"] for place in one["places"]] for one in findings] == [
        list(range(2, 19_002))
    ] * 2


def test_text_from_a_file_is_not_markup_and_cannot_steer_the_terminal(cli):
    write("run.csv", "ID,CUIs\na_1,[/red]\x1b[2J\n")
    assert "[/red]\\x1b[2J" in cli("validate", "run.csv").out


@pytest.mark.parametrize(
    "content",
    [
        "Bild,Befund\na_1,Chest\na_2,Knee",
        "ID,Caption\na_1,Chest CT\nArrow shows a mass, left\na_2,Knee",
        "0,a_1,Chest\n1,a_2,Knee",
    ],
)
def test_with_no_list_of_ids_fix_writes_no_row_that_looks_like_junk(content):
    result = clefkit.validate(write("run.csv", content), fix="out.csv")
    assert any("do not look like IDs" in str(finding) for finding in result.findings)
    assert not Path("out.csv").exists()


def test_fix_never_touches_its_input(cli):
    file = write("run.csv", "id,cuis\na_1,C0000001\n")
    Path("link.csv").symlink_to(file)
    for out in ("run.csv", "link.csv"):
        assert cli("validate", "run.csv", "--fix", out).code == 2
    assert file.read_text() == "id,cuis\na_1,C0000001\n"


def test_validate_says_what_it_could_not_check(cli):
    result = cli("validate", INPUTS / "concepts/text_sorted.csv")
    assert result.code == 0
    assert "Not checked" in result.out
    assert "row order" in result.out
