"""Scores files, as researchers save them."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.lib import format as npy

import clefkit
from clefkit.api import ClefkitError, UsageError
from clefkit.data.tables import text
from clefkit.data.tables.wide import open_scores
from support import write

IDS, CUIS = ["a_1", "a_2", "007"], ["C0000002", "C0000001"]
VALUES = np.array([[0.5, 0.25], [0, 1], [0.125, 0.75]], dtype=np.float32)
CLEAN = {"ids": IDS, "concepts": CUIS, "scores": VALUES}


def saved(**changes):
    np.savez("s.npz", **{k: v for k, v in (CLEAN | changes).items() if v is not None})
    return "s.npz"


def assert_clean(read):
    assert (list(read.ids), list(read.concepts)) == (IDS, CUIS)
    np.testing.assert_array_equal(read.scores, VALUES, strict=True)


@pytest.mark.parametrize(
    "changes",
    [
        {"ids": [one.encode() for one in IDS], "concepts": [one.encode() for one in CUIS]},
        {"ids": ["test/a_1.jpg", "C:\\test\\a_2.PNG", "007.jpg"]},
        {"ids": [[one] for one in IDS]},
        {"concepts": ["c0000002", "prob_C0000001"]},
        {"scores": VALUES.astype(np.float16)},
        {"scores": np.asfortranarray(VALUES.astype(">f8"))},
        {"scores": np.where(VALUES == 1, 1.0004, VALUES)},
        {"ids": [*IDS, "a_1"], "scores": [*VALUES, VALUES[0] + 1e-4]},
        {"notes": np.array([{"unread": "pickle"}])},
    ],
)
def test_arrays_in_other_forms_are_read_alike(changes):
    assert_clean(clefkit.read_scores(saved(**changes)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ids": np.array(IDS, dtype=object)}, r"ids=np.array\(ids, dtype=str\)"),
        ({"scores": VALUES.astype(object)}, "dtype=float"),
        ({"scores": VALUES * 8 - 4}, "from -4 to 4.*sigmoid"),
        ({"scores": np.where(VALUES == 1, np.nan, VALUES)}, "rows of a_2 hold NaN"),
        ({"scores": VALUES.T}, "transposed"),
        ({"scores": VALUES[:2]}, "each of the 3 ids"),
        ({"scores": VALUES.astype(str)}, "must hold numbers"),
        ({"scores": None, "probs": VALUES}, "no array 'scores', only: ids, concepts, probs"),
        ({"ids": ["a_1", "a_1.jpg", "b"]}, "repeated with different rows: a_1"),
        ({"ids": ["a_1", "", "b"]}, "row 2 has no ID"),
        ({"ids": [0.5, 1.5, 2.5]}, "list of text"),
        ({"concepts": [0, 1]}, "must be a CUI"),
        ({"concepts": ["C0000001"] * 2}, "several columns: C0000001"),
    ],
)
def test_faulty_arrays_are_named(changes, message):
    with pytest.raises(ClefkitError, match=message):
        clefkit.read_scores(saved(**changes))


def test_a_damaged_file_gives_its_scores_or_a_plain_error():
    errors = []
    np.savez_compressed("packed.npz", **CLEAN)
    for whole in (Path(saved()).read_bytes(), Path("packed.npz").read_bytes()):
        for at in range(0, len(whole), 3):
            flipped = whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]
            try:
                assert_clean(clefkit.read_scores(write("s.npz", flipped)))
            except ClefkitError as error:
                errors.append(str(error))
        assert all("s.npz" in error for error in errors)
        with pytest.raises(ClefkitError, match="cut off"):
            clefkit.read_scores(write("s.npz", whole[:-30]))


def test_an_array_is_not_unpacked_past_the_limit(monkeypatch):
    monkeypatch.setattr("clefkit.data.arrays.MAX_UNPACKED", 10_000)
    arrays = {"ids": np.arange(100), "concepts": [f"C{n}" for n in range(100)]}
    np.savez_compressed("s.npz", **arrays, scores=np.zeros((100, 100)))
    with pytest.raises(ClefkitError, match="unpacks to more than the limit"):
        clefkit.read_scores("s.npz")
    assert len(clefkit.read_scores(saved(**arrays, scores=np.zeros((100, 100)))).ids) == 100


@pytest.mark.parametrize(("kind", "message"), [("<U9", "damaged"), ("<U0", "too long")])
def test_a_header_cannot_claim_memory(kind, message):
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": kind, "fortran_order": False, "shape": (2**40,)})
    with zipfile.ZipFile("s.npz", "w") as archive:
        archive.writestr("ids.npy", header.getvalue())
    with pytest.raises(ClefkitError, match=message):
        clefkit.read_scores("s.npz")


@pytest.mark.parametrize(
    "content",
    [
        "ID,C0000002,C0000001\na_1,0.5,0.25\na_2,0,1\n007,1.25e-1,.75",
        ",C0000002,C0000001\na_1.jpg,0.5,0.25\na_2.jpg,0,1\n007.jpg,0.125,0.75\n",
        ",image_path,C0000002,C0000001\n0,t/a_1.jpg,0.5,0.25\n1,a_2,0,1\n2,007,0.125,0.75\n",
        "\ufeffID;C0000002;C0000001;\r\na_1;0,5;0,25;\r\na_2;0;1;\r\n007;0,125;0,75;\r\n;;;\r\n",
        "p_C0000002\tp_C0000001\tid\n0.5\t0.25\ta_1\n0\t1\ta_2\n0.125\t0.75\t007\n",
        '"ID","C0000002","C0000001"\n"a_1",0.5,0.25\n"a_2",0,1\n"007",0.125,0.75\n',
        "ID,C0000002,C0000001\na_1,0.5,0.25\nID,C0000002,C0000001\na_2,0,1\n007,0.125,0.75\n",
    ],
    ids=["clean", "index", "row numbers", "spreadsheet", "ID last", "quoted", "shards"],
)
def test_tables_in_other_forms_are_read_alike(content, reporter, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 10)  # The limit is for tables of labels.
    assert_clean(clefkit.read_scores(write("s.csv", content), reporter=reporter))
    assert reporter.warnings == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ID,C01,C02\na,0.5,\n", "line 2 has nothing under C02"),
        ("ID,C01,C02\na,0.5,0.5\nb,50%,0\n", "line 3 has '50%' under C01"),
        ("ID,C01,C02\na,0,5,0,5\n", "more cells than the header"),
        ("ID,C01,C02\n", "no images"),
        ("C01,C02\n0.5,0.5\n", "give it the heading ID"),
        ("ID,C01\na,0.5\nID,C02\nb,0.5\n", "line 3 has 'C02'"),
    ],
)
def test_faulty_tables_are_named(content, message):
    with pytest.raises(ClefkitError, match=message):
        clefkit.read_scores(write("s.csv", content))


@pytest.mark.parametrize(
    "content",
    ["a_1,C01,C02\na_2,C02,\n", "C12,C0000001\n13,C0000002\n", "ID,CUIs,C01\na_1,C01,0.5\n"],
)
def test_a_table_of_labels_is_not_taken_for_scores(content):
    assert open_scores(write("s.csv", content), None) is None


def test_a_written_file_is_plain_numpy_and_replaces_only_its_like():
    clefkit.write_scores("out/s.npz", **CLEAN | {"scores": VALUES / 2})
    clefkit.write_scores("out/s.npz", **CLEAN | {"ids": np.array(IDS, dtype=object)})
    with np.load("out/s.npz", allow_pickle=False) as arrays:
        assert_clean(clefkit.ImageScores(**arrays))
    with pytest.raises(ClefkitError, match=r"was not written.*sigmoid"):
        clefkit.write_scores("out/s.npz", **CLEAN | {"scores": -VALUES})
    assert_clean(clefkit.read_scores("out/s.npz"))
    theirs = Path(saved()).read_bytes()
    for name, message in (
        ("s.npz", "did not write"),
        ("s.npy", r"Name an \.npz"),
        ("out", "folder"),
    ):
        with pytest.raises(UsageError, match=message):
            clefkit.write_scores(name, **CLEAN)
    assert Path("s.npz").read_bytes() == theirs


def test_a_newer_format_is_refused():
    with zipfile.ZipFile(saved(), "a") as archive:
        archive.comment = b"clefkit scores, format 3"
    with pytest.raises(ClefkitError, match="Upgrade"):
        clefkit.read_scores("s.npz")
