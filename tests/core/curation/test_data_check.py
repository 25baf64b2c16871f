"""`data check`: faults, duplicates and statistics."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import clefkit
import clefkit.api.images
from clefkit.api import ClefkitError, ImageFile, Reporter
from clefkit.data import duplicates
from support import REPOSITORY, build, write

ROCO = REPOSITORY.parent / "shared/data/roco-mini"


@pytest.fixture
def tiny():
    """Five training, two validation and one test image, all unlike each other."""
    rng = np.random.default_rng(0)
    for name in (
        "train/1",
        "train/2",
        "train/3",
        "train/4",
        "train/5",
        "valid/6",
        "valid/7",
        "test/8",
    ):
        noise = Image.fromarray(rng.integers(0, 256, (12, 12), dtype=np.uint8))
        split, number = name.split("/")
        noise.resize((160, 120)).save(write(f"d/{split}/im_{number}.jpg", ""))
    concepts = "im_1,C0000001;C0000002\nim_2,C0000001\nim_3,C0000001\nim_4,C0000003\nim_5,C0000001"
    write("d/train_concepts.csv", f"ID,CUIs\n{concepts}\n")
    write("d/valid_concepts.csv", "ID,CUIs\nim_6,C0000002\nim_7,C0000001\n")
    captions = "im_1,CT scan\nim_2,CT scan\nim_3,The CT of a 3 cm mass.\nim_4,X-ray\nim_5,Mass"
    write("d/train_captions.csv", f"ID,Caption\n{captions}\n")
    write("d/cui_mapping.csv", 'CUI,Canonical name\nC0000001,"[bold]Lung, left"\n')
    return Path("d")


def edit(path, old, new):
    write(path, Path(path).read_text().replace(old, new))


def test_statistics_are_those_counted_by_hand(tiny, cli):
    result = cli("data", "check", tiny, "--json")
    found = result.json
    assert (result.code, found["faults"], found["duplicates"]) == (0, [], [])
    assert ["valid_captions.csv" in doubt["items"][0] for doubt in found["doubts"]] == [True]
    assert found["images"] == {"train": 5, "valid": 2, "test": 1}
    concepts, captions = found["concepts"]["all"], found["captions"]["all"]
    assert (concepts["distinct"], concepts["mean_per_image"]) == (3, pytest.approx(8 / 7))
    assert concepts["commonest"][0] == {"cui": "C0000001", "name": "[bold]Lung, left", "images": 5}
    assert [tuple(band.values()) for band in concepts["long_tail"]] == [
        (1, 1, 1),
        (2, 4, 1),
        (5, 5, 1),
    ]
    lengths = [captions[f"{key}_words"] for key in ("fewest", "median", "mean", "most")]
    assert (lengths, captions["unique_share"]) == ([1, 2, 2.6, 7], 0.8)
    assert captions["commonest"] == {"CT scan": 2}
    assert captions["commonest_words"] == {"ct": 3, "scan": 2, "mass": 2, "cm": 1, "x-ray": 1}
    assert "[bold]Lung, left" in cli("data", "check", tiny).out


def cut(path):
    write(path, Path(path).read_bytes()[:-500])


def list_but_lack_the_test_images():
    write("d/test_ids.csv", "ID\nim_8\n")
    shutil.rmtree("d/test")


PROBLEMS = {
    "cut off": (lambda: cut("d/train/im_2.jpg"), "im_2.jpg", True),
    "cut-off test image": (lambda: cut("d/test/im_8.jpg"), "im_8.jpg", True),
    "missing": (lambda: Path("d/valid/im_6.jpg").unlink(), "im_6", True),
    "missing in test": (lambda: write("d/test_ids.csv", "ID\nim_8\nim_9\n"), "im_9", True),
    "two files": (lambda: shutil.copy("d/test/im_8.jpg", "d/train/im_1.png"), "im_1.png", True),
    "two rows": (lambda: edit("d/train_concepts.csv", "im_5", "im_4"), "repeated ID", True),
    "no images": (lambda: shutil.rmtree("d/valid"), "im_7", True),
    "extra": (lambda: shutil.copy("d/test/im_8.jpg", "d/train/im_0.jpg"), "im_0", False),
    "broken extra": (lambda: write("d/train/im_0.jpg", "text"), "not an image", False),
    "blank": (lambda: edit("d/train_captions.csv", "X-ray", "\u202f"), "im_4", False),
    "no concept": (lambda: edit("d/train_concepts.csv", "C0000003", ""), "im_4", False),
    "unseen": (lambda: edit("d/valid_concepts.csv", "C0000002", "C0000009"), "C0000009", False),
    "no valid table": (lambda: Path("d/valid_concepts.csv").unlink(), "valid_concepts.csv", False),
    "test not yet out": (list_but_lack_the_test_images, "im_8", False),
    "shared ID": (lambda: Path("d/test/im_8.jpg").rename("d/test/im_1.jpg"), "im_1", False),
}


@pytest.mark.parametrize(("damage", "named", "stops"), PROBLEMS.values(), ids=PROBLEMS)
def test_a_problem_is_named_and_is_a_fault_only_if_it_stops_a_build(
    tiny, cli, damage, named, stops
):
    damage()
    result = clefkit.check_data(tiny)
    problems = result.faults if stops else result.doubts
    assert any(named in item for problem in problems for item in problem.items)
    shown = cli("data", "check", tiny)
    assert (shown.code, named in shown.out) == (stops, True)
    assert cli("run", "build", "--data", tiny, "--tagger", "frequent", "--dry-run").code == stops


def test_test_labels_are_never_opened(tiny, monkeypatch):
    for table in ("concepts", "concepts_manual", "captions"):
        write(f"d/test_{table}.csv", "ID,CUIs\nim_8,C0000007\n")
    opened, original = [], Path.open
    monkeypatch.setattr(
        Path, "open", lambda p, *a, **k: opened.append(p.name) or original(p, *a, **k)
    )
    clefkit.check_data(tiny)
    assert "valid_concepts.csv" in opened
    assert not [name for name in opened if name.startswith("test_")]


def test_exact_and_near_copies_are_found_across_splits(tiny, cli):
    Image.open("d/train/im_1.jpg").save("d/test/im_10.png")
    Image.open("d/train/im_2.jpg").resize((64, 64)).save("d/valid/im_6.jpg", quality=30)
    for name, grey in (("train/im_4", 0), ("train/im_5", 0), ("valid/im_7", 200)):
        Image.new("L", (40, 40), grey).save(f"d/{name}.jpg")
    pairs = [(one.id, one.other_id, one.exact) for one in clefkit.check_data(tiny).duplicates]
    assert pairs == [("im_10", "im_1", True), ("im_6", "im_2", False), ("im_5", "im_4", True)]
    assert "valid/im_6.jpg" in cli("data", "check", tiny).out


def test_each_image_is_decoded_once_for_checks_and_builds(tiny, monkeypatch):
    decoded, decode = [], clefkit.api.images.decode
    monkeypatch.setattr(
        clefkit.api.images, "decode", lambda path: decoded.append(path) or decode(path)
    )
    assert clefkit.check_data(tiny) == clefkit.check_data(tiny)
    build(tiny, "frequent")
    assert len(decoded) == 8


@given(st.lists(st.lists(st.integers(0, 5), max_size=9), min_size=2, max_size=3))
def test_the_search_in_blocks_finds_what_comparing_all_pairs_does(splits):
    images = {
        str(at): [ImageFile(id=str(n), path=Path(), digest=f"{at} {n}") for n in range(len(split))]
        for at, split in enumerate(splits)
    }
    vectors = {str(at): np.eye(6, dtype=np.float32)[split] for at, split in enumerate(splits)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(duplicates, "_BLOCK", 4)
        found = duplicates.find_duplicates(images, vectors, Reporter())
    assert {tuple(map(int, (d.split, d.id, d.other_split, d.other_id))) for d in found} == {
        (at, row, earlier, splits[earlier].index(picture))
        for at, split in enumerate(splits)
        for row, picture in enumerate(split)
        for earlier in range(at + 1)
        if picture in (split[:row] if earlier == at else splits[earlier])
    }


@pytest.mark.skipif(not ROCO.is_dir(), reason="needs roco-mini")
def test_real_images_match_their_shrunken_copies_and_no_other():
    paths = sorted((ROCO / "train").iterdir())[:200]
    originals = np.array([duplicates.sketch(clefkit.api.images.decode(path)) for path in paths])
    for at, path in enumerate(paths):
        clefkit.api.images.decode(path).reduce(2).save("copy.jpg", quality=40)
        cosines = originals @ duplicates.sketch(clefkit.api.images.decode(Path("copy.jpg")))
        assert np.flatnonzero(cosines >= duplicates.NEAR_COSINE).tolist() == [at]


def test_a_folder_that_is_no_data_set_is_named(tmp_path):
    with pytest.raises(ClefkitError, match=r"train_concepts\.csv"):
        clefkit.check_data(tmp_path)
