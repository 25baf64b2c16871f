"""Each year's format and layout."""

import shutil
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import clefkit
from clefkit.api import ClefkitError
from clefkit.data.tables.reader import read_table
from clefkit.data.tables.writer import write_table
from clefkit.loader import registry
from support import TESTS, build, rows, write

YEARS = [str(year) for year in range(2021, 2028)]

IDS = st.from_regex(r"[A-Za-z_-]{0,8}[0-9]{1,4}", fullmatch=True)
CONCEPTS = st.lists(st.integers(0, 9_999_999).map("C{:07}".format), unique=True, max_size=5)
AWKWARD = st.sampled_from(['"', ",", ";", "|", "\t", "\n", "\r", "\u2028", " ", "ID", "Caption"])
CHARACTERS = st.characters(codec="utf-8", exclude_characters="\0")
CAPTIONS = st.lists(AWKWARD | CHARACTERS).map("".join).filter(str.split)


def written_and_read_back(year, task, labels):
    form = registry.create("edition", year).submission
    path = Path("upload.zip" if form.zip_member else "upload.csv")
    write_table(path, task, labels, form)
    ids = write("ids.csv", "\n".join(["ID", *labels]))
    assert clefkit.validate(path, ids=ids, edition=year).valid
    return list(read_table(path).labels.items())


@pytest.mark.parametrize("year", YEARS)
@given(labels=st.dictionaries(IDS, CONCEPTS.map(tuple), min_size=1))
def test_written_concepts_read_back_equal_and_validate(year, labels):
    assert written_and_read_back(year, "concepts", labels) == list(labels.items())


@pytest.mark.parametrize("year", YEARS)
@given(labels=st.dictionaries(IDS, CAPTIONS, min_size=1))
def test_written_captions_read_back_equal_and_validate(year, labels):
    pipe = "/" if year < "2024" else "|"
    expected = [(key, " ".join(text.split()).replace("|", pipe)) for key, text in labels.items()]
    assert written_and_read_back(year, "captions", labels) == expected


@pytest.mark.parametrize(
    ("content", "accepted"),
    [
        ("a_1|C0000001\n", {"2021", "2022", "2023"}),
        ("ID|CUIs\na_1|C0000001\n", {"2023"}),
        ('"a_1"|"C0000001"\n', set()),
        ("a_1\tC0000001\n", {"2023"}),
        ("a_1|one | two\n", set()),
        ("a_1,C0000001\n", {"2024"}),
        ("ID,CUIs\na_1,c0000001 \n", {"2024", "2025"}),
        ("ID,CUIs\na_1,C0000001\n", {"2024", "2025", "2026", "2027"}),
    ],
)
def test_each_year_accepts_its_own_format(content, accepted):
    file = write("run.csv", content)
    assert {year for year in YEARS if clefkit.validate(file, edition=year).valid} == accepted


def test_fix_converts_between_years_and_lists_what_it_changed(cli):
    write("new.csv", 'ID,Caption\na_1,"CT | MRI, ""axial"""\n')
    result = cli("validate", "new.csv", "--edition", 2022, "--fix", "old.csv")
    assert Path("old.csv").read_text() == 'a_1|CT / MRI, "axial"\n'
    assert "now a slash (line 2)" in result.out
    assert cli("validate", "old.csv", "--edition", 2026, "--fix", "new.zip").code == 0
    with zipfile.ZipFile("new.zip") as upload:
        assert upload.read("submission.csv") == b'ID,Caption\na_1,"CT / MRI, ""axial"""\n'


@pytest.mark.parametrize(
    ("image_id", "year"),
    [
        ("ImageCLEFmedCaption_2022_valid_000001", "2022"),
        ("ImageCLEFmedical_Caption_2027_valid_1", "2027"),
        ("ROCOv2_2023_valid_000001", "2026"),
    ],
)
def test_the_edition_is_the_year_in_the_ids_else_the_newest_settled(image_id, year):
    assert clefkit.validate(write("run.csv", f"{image_id},C0000001")).edition == year


def test_scores_of_2027_say_that_its_metrics_are_not_settled(reporter):
    gold = TESTS / "inputs/captions/gold.csv"
    result = clefkit.score(gold, gold=gold, edition=2027, metrics=["rouge1"], reporter=reporter)
    assert result.signatures["rouge1"].endswith("|unofficial")
    assert "not settled" in reporter.warnings[0]


def test_2027_offers_the_metrics_of_its_readme_and_ranks_as_2026():
    old, new = (registry.create("edition", year).captions for year in ("2026", "2027"))
    assert new.metrics[:2] == ("bertscore", "rouge1")
    assert set(new.metrics) == set(new.unconfirmed) == {*old.metrics, "medbertscore", "bleu1"}
    assert new.ranking() == old.ranking()


def write_layout(sample, images, table, line, header="", names=None, file_name="{}"):
    """Write a part of the sample in the layout of an edition's download."""
    for split in ("train", "valid", "test"):
        name = (names or {}).get(split, split)
        folder = Path("shipped") / images.format(name)
        folder.mkdir(parents=True)
        files = sorted((sample / split).iterdir())[:12]
        for file in files:
            shutil.copy(file, folder / file_name.format(file.name))
        if split == "test":
            write(Path("shipped") / table.format(name), b"\0 labels that must never be read")
        else:
            labels = rows(sample / f"{split}_concepts.csv")
            lines = "".join(line(file.stem, labels[file.stem]) for file in files)
            write(Path("shipped") / table.format(name), header + lines)
    return Path("shipped")


def write_roco(sample):
    root = write_layout(
        *(sample, "data/{}/radiology/images", "data/{}/radiology/cuis.txt"),
        line=lambda key, cuis: "\t".join([key, "", *cuis.split(";")]) + "\t\n",
        names={"valid": "validation"},
        file_name="PMC_{}",
    )
    for folder in root.glob("data/*/radiology"):
        lines = [f"{file.stem[4:]},{file.name},CC BY\n" for file in sorted(folder.glob("images/*"))]
        write(folder / "licences.txt", "".join(["ROCO_ID,PMC_ID,CC\n", *lines]))
    return root


def write_2021(sample):
    root = write_layout(
        *(sample, "ImageCLEF2021_{0}-Set/{0}-Images", "ImageCLEF2021_{0}-Set/{0}_Set_Concepts.csv"),
        line="{}\t{}\n".format,
        header="\ufeff",
        names={"train": "Training", "valid": "Validation", "test": "x"},
    )
    (root / "ImageCLEF2021_x-Set/x-Images").rename(root / "ImageCLEF2021_TestSet_444_Images")
    return root


TABS = {"line": "{}\t{}\n".format, "header": "ID\tcuis\n"}
COMMAS = {"line": "{},{}\n".format, "header": "ID,CUIs\n"}
LAYOUTS = {
    "2021": write_2021,
    "2022": lambda sample: write_layout(
        sample, "{0}/{0}", "0a1b_ImageCLEFmedCaption_2022_concept_detection_{}.csv", **TABS
    ),
    "2023": lambda sample: write_layout(
        sample, "{}", "ImageCLEFmedical_Caption_2023_concept_detection_{}_labels.csv", **TABS
    ),
    "2024": lambda sample: write_layout(sample, "{}", "{}_concepts.csv", **COMMAS),
    "2026": lambda sample: write_layout(sample, "{}/images", "{}/concepts.csv", **COMMAS),
    "roco": write_roco,
}


@pytest.mark.parametrize("packed", [False, True], ids=["unpacked", "zipped"])
@pytest.mark.parametrize("year", LAYOUTS)
def test_a_run_builds_from_each_layout(sample, year, packed):
    root = LAYOUTS[year](sample)
    for folder in [path for path in root.iterdir() if packed and path.is_dir()]:
        shutil.make_archive(f"{folder.resolve()}_images", "zip", root, folder.name)
        shutil.rmtree(folder)
    run = build(root, "frequent", edition=year)
    assert run.manifest.data.sizes == {"train": 11, "tune": 1, "valid": 12, "test": 12}
    assert run.upload.suffix == (".csv" if year < "2025" else ".zip")
    assert clefkit.score(run.folder).scores == run.scores.scores
    checked = clefkit.validate(run.upload, ids=root)
    assert (checked.valid, checked.edition, checked.split) == (True, year, "test")
    assert build(root, "frequent").manifest.data.hashes == run.manifest.data.hashes


def test_test_rows_follow_the_list_of_ids_else_their_numbers(sample):
    root = LAYOUTS["2026"](sample)
    for number, file in enumerate(sorted(root.glob("test/images/*"))):
        file.rename(file.with_name(f"test_{number}.jpg"))
    by_number = [f"test_{number}" for number in range(12)]
    assert list(rows(build(root, "frequent").folder / "submission.csv")) == by_number
    write(root / "test/ids.csv", "\n".join(["ID", *by_number[::-1]]))
    run = build(root, "frequent")
    assert list(rows(run.folder / "submission.csv")) == by_number[::-1]
    assert clefkit.validate(run.upload, ids=root / "test/images").valid


def test_a_part_of_the_test_images_is_never_taken_for_all(sample):
    root = LAYOUTS["2024"](sample)
    shutil.make_archive(root.resolve() / "test_images", "zip", root, "test")
    for file in sorted((root / "test").iterdir())[3:]:
        file.unlink()
    assert build(root, "frequent").manifest.data.sizes["test"] == 12
    shutil.copy(sample / "test/synthetic_test_000080.jpg", root / "test")
    with pytest.raises(ClefkitError, match="test images are in several places"):
        build(root, "frequent")


def test_a_cut_off_data_zip_is_named(sample):
    root = LAYOUTS["2024"](sample)
    archive = Path(shutil.make_archive(root.resolve() / "train_images", "zip", root, "train"))
    shutil.rmtree(root / "train")
    archive.write_bytes(archive.read_bytes()[:5000])
    with pytest.raises(ClefkitError, match=r"train_images\.zip is damaged"):
        build(root, "frequent")


def test_a_stray_quote_in_a_table_of_tabs_swallows_no_row():
    table = read_table(write("captions.txt", 'a_1\t"Halo sign\na_2\t A 2" mass\na_3\t"Q, ""R"""\n'))
    assert table.labels == {"a_1": '"Halo sign', "a_2": 'A 2" mass', "a_3": 'Q, "R"'}
