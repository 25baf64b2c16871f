"""A table is never misread without a message: its columns, encoding, format and damage."""

import io
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clefkit
from clefkit.api import ClefkitError, Reporter
from clefkit.curation.sheet import read_sheet
from clefkit.data.tables import lookups
from clefkit.data.tables.lookups import read_cells
from clefkit.data.tables.reader import read_table
from support import TESTS, rows, write
from support.data_sets import ORIGINAL, baseline, by_split, csv_file, hashes, of, picture

FAULTS = TESTS / "faults"


@pytest.mark.parametrize(
    ("file", "gold", "metric", "column"),
    [
        ("gold_and_prediction.csv", "gold_captions.csv", "rouge1", "Prediction"),
        ("gold_and_predicted_cuis.csv", "gold_concepts.csv", "f1", "Predicted CUIs"),
    ],
)
def test_gold_beside_predictions_is_refused_until_a_column_is_chosen(
    cli, file, gold, metric, column
):
    file, scoring = FAULTS / file, ("--gold", FAULTS / gold, "--metric", metric, "--json")
    for command in (("score", file), ("compare", FAULTS / gold, file)):
        refused = cli(*command, *scoring)
        assert (refused.code, f", '{column}'" in refused.err) == (1, True)
        assert cli(*command, *scoring, "--column", column).code == 0
    assert cli("score", file, *scoring, "--column", column).json["scores"] == {metric: 0}
    assert "no column of the name" in cli("score", file, *scoring, "--column", "Pred").err
    assert (cli("validate", file, "--fix", "out.csv").code, Path("out.csv").exists()) == (1, False)
    assert cli("validate", file, "--fix", "out.csv", "--column", column).code == 0
    assert rows("out.csv")["img_2"] in ("Renal scan", "C0000009")


@pytest.mark.parametrize(
    "content",
    [
        "ID,Caption,blip2\na_1,Chest film,A knee scan\na_2,Liver,A renal scan",
        "ID,reference,Caption\na_1,Chest,Knee\na_2,Liver,Kidney",
        "ID,Caption,generated_caption\na_1,Chest,Knee\na_2,Liver,Kidney",
        "ID,CUIs,effnet\na_1,C0000001,\na_2,C0000002,['C0000009']",
        "ID,CUIs,pred\na_1,C0000001,[np.str_('C0000009')]\na_2,C0000002,[]",
        "ID,Caption,BLIP with prompt\na_1,Chest film,A knee scan\na_2,Liver,A renal scan",
        "a_1,C0000001;C0000002,C0000009\na_2,C0000002,",
        "ID,Caption,\na_1,Chest film,Knee\na_2,Liver,",
        'ID,Caption,score\na_1,"The "halo" sign.",0.93\na_2,Liver,0.5',
        "a_1,C0000001;C0000002,C0000009\na_2,C0000002,C0000009",
        "a_1\tChest film\tKnee scan\na_2\tLiver\tKidney",
        'ID,Caption\na_1,"Chest, left","Knee"\na_2,Liver,Kidney',
    ],
)
def test_other_pairs_of_label_columns_are_refused_too(content):
    result = clefkit.validate(write("run.csv", content), fix="out.csv")
    assert (result.written, "column" in str(result.findings[0])) == (False, True)


@pytest.mark.parametrize(
    ("heading", "cell"),
    [
        ("Score", "0.9"),
        ("caption_length", "12"),
        ("Notes", "look again"),
        ("Model", "BLIP large"),
        ("decoding", "beam search"),
        ("gen_time", "1.2 sec"),
        ("gender", "male"),
        ("ts", "12 Mar 2026"),
    ],
)
def test_a_column_that_is_plainly_no_prediction_is_accepted_and_named(cli, heading, cell):
    write("run.csv", f"ID,Caption,{heading}\na_1,Chest,{cell}\na_2,Knee,{cell}\n")
    result = cli("validate", "run.csv", "--fix", "out.csv")
    assert (result.code, f"'{heading}'" in result.out) == (0, True)
    assert rows("out.csv") == {"a_1": "Chest", "a_2": "Knee"}


@pytest.mark.parametrize("caption", ["CT, axial", "CT,axial"])
def test_one_caption_with_an_unquoted_comma_for_all_is_no_further_column(caption):
    table = read_table(write("run.csv", f"ID,Caption\na_1,{caption}\na_2,{caption}\n"))
    assert (table.findings.fatal, set(table.labels.values())) == ([], {caption})


def test_a_chosen_column_that_the_file_lacks_gets_a_warning(reporter):
    gold = FAULTS / "gold_concepts.csv"
    clefkit.score(gold, gold=gold, column="Prediction", reporter=reporter)
    assert "its only one is read (line 1: 'CUIs')" in reporter.warnings[0]


@pytest.mark.parametrize(
    "content",
    [
        "CUI,Preferred,Semantic type label\nC0000001,Vitamin B12 level,Finding",
        "CUI,Name,Type\nC0000001,Vitamin B12,Finding",
        "CUI,Semantic type name,Canonical name\nC0000001,Finding,Vitamin B12",
    ],
)
def test_concept_names_are_not_taken_from_a_column_of_types(content):
    names = lookups.concept_names(read_cells(write("names.csv", content)))
    assert names["C0000001"].startswith("Vitamin")


def test_in_gold_labels_the_usual_heading_is_taken_and_both_are_named(reporter):
    expected = hashes(by_split("d"), "captions")
    lines = [(one.id, one.caption, "a scan") for one in of(ORIGINAL, "train")]
    csv_file("d/train_captions.csv", [("ID", "Caption", "clean_caption"), *lines])
    assert baseline("d", "captions", reporter).manifest.data.hashes == expected
    assert "'Caption', 'clean_caption', the first is taken" in reporter.warnings[0]


def test_a_members_column_of_scores_is_named(reporter):
    lines = [(one.id, one.concepts, "C0000001:0.9") for one in ORIGINAL if one.split != "train"]
    csv_file("own.csv", [("ID", "CUIs", "scores"), *lines])
    baseline(by_split("d"), reporter=reporter, taggers=["@own.csv"])
    assert "not used: 'scores'" in " ".join(reporter.warnings)


@pytest.mark.parametrize(
    "content",
    [
        (FAULTS / "paths.jsonl").read_text(),
        (FAULTS / "run.jsonl").read_text(),
        '[\n  {\n    "ID": "a_1",\n    "Caption": "Chest"\n  }\n]',
        '{"a_1": ["C0000001"], "a_2": []}',
        '[["a_1", "Chest"], ["a_2", "Knee"]]',
        "{'a_1': 'Chest', 'a_2': 'Knee'}",
    ],
)
def test_json_is_named_as_json(content):
    result = clefkit.validate(write("run.csv", content), fix="out.zip")
    assert (["JSON" in str(one) for one in result.findings], result.written) == ([True], False)


@pytest.mark.parametrize(
    "row", ['a_2",Knee', '"a_2"x,Knee', '"a_2,Knee "left" side"', "'a_2',Knee"]
)
def test_an_id_with_a_stray_quote_is_never_repaired(row):
    result = clefkit.validate(write("run.csv", f"ID,Caption\na_1,Chest\n{row}\n"), fix="out.csv")
    assert ("stray quote" in str(result.findings[0]), result.written) == (True, False)


def test_a_guessed_encoding_shows_its_words_and_a_stated_one_reads_right(cli):
    file = FAULTS / "greek_cp1253.csv"
    assert "--encoding (line 2: \xecm)" in cli("validate", file, "--fix", "out.csv").out
    assert cli("validate", file, "--fix", "out.csv", "--encoding", "windows-1253").code == 0
    assert "5 \u03bcm" in Path("out.csv").read_text(encoding="utf-8")
    # The gold labels are UTF-8, and stay so.
    stated = ("--encoding", "cp1253", "--metric", "bleu1", "--json")
    assert cli("score", file, "--gold", "out.csv", *stated).json["scores"] == {"bleu1": 1}
    assert cli("validate", file, "--encoding", "greek-ish").code == 2
    assert cli("validate", "out.csv", "--encoding", "utf-8-sig").code == 0
    assert "not in utf-8" in cli("validate", file, "--encoding", "utf-8").out


def test_the_data_commands_take_an_encoding(cli):
    write(by_split("d") / "cui_mapping.csv", "CUI,Name\nC0000001,Печень\n".encode("cp1251"))
    assert "pass --encoding" in cli("data", "check", "d").err
    assert "Печень" in cli("data", "check", "d", "--encoding", "cp1251").out
    write("x.png", picture(1))
    write("set.csv", "file,label\nx.png,Почка\n".encode("cp1251"))
    assert cli("data", "merge", "set.csv", "--out", "m", "--encoding", "cp1251").code == 0
    assert "Почка" in Path("m/cui_mapping.csv").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@given(caption=st.text(st.characters(codec="utf-8", exclude_categories=["Cc", "Z"]), min_size=1))
def test_unicode_is_never_taken_for_another_encoding(encoding, caption):
    content = 'ID,Caption\na_1,"{}"\n'.format(caption.replace('"', '""'))
    assert read_table(write("run.csv", content.encode(encoding))).labels == {"a_1": caption}


@pytest.mark.parametrize("form", ["no_header", "pandas_index", "swapped"])
def test_concept_names_lose_no_row_however_they_were_saved(form):
    names = lookups.concept_names(read_cells(FAULTS / f"cui_mapping_{form}.csv"))
    assert list(names.items())[:2] == [
        ("C1306645", "Plain x-ray"),
        ("C0040405", "X-Ray Computed Tomography"),
    ]


def packed(name, content, method):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize("method", [zipfile.ZIP_LZMA, zipfile.ZIP_BZIP2, zipfile.ZIP_DEFLATED])
def test_a_damaged_zip_is_named_whatever_its_compression(cli, method):
    assert "zip is damaged" in cli("validate", FAULTS / "damaged_lzma.zip").out
    table = by_split("d") / "train_concepts.csv"
    content = bytearray(packed(table.name, table.read_bytes(), method))
    content[60:80] = b"\xff" * 20
    table.unlink()
    write("d/tables.zip", bytes(content))
    assert "zip is damaged" in cli("validate", "d/tables.zip").out
    with pytest.raises(ClefkitError, match=r"tables\.zip is damaged"):
        baseline("d")


def test_the_row_limit_holds_for_a_quoted_row_of_many_lines():
    content = 'ID,Caption\na_1,"' + "a caption line\n" * 7467 + '"\n'
    assert "limit of 100,000" in str(clefkit.validate(write("run.csv", content)).findings[0])


def test_a_sound_file_is_validated_beside_a_damaged_manifest(cli):
    run = baseline(by_split("d"))
    manifest = run.folder / "manifest.json"
    manifest.write_text(manifest.read_text()[:400])
    result = cli("validate", run.upload, "--ids", "d")
    assert (result.code, "manifest.json cannot be read" in result.err) == (0, True)
    assert (
        cli("score", shutil.copy(run.folder / "run.csv", run.folder / "x.csv"), "--data", "d").code
        == 0
    )


SEED_FILES = [path.read_bytes() for path in sorted((TESTS / "inputs").glob("*/*"))]
SEED_FILES += [
    packed("submission.csv", SEED_FILES[0], one) for one in (zipfile.ZIP_LZMA, zipfile.ZIP_BZIP2)
]
SEED_FILES += [
    (FAULTS / "cui_mapping_swapped.csv").read_bytes(),
    b"file,a,b\nx.png,1,0\ny.png,0,1\n",
]
INSERTS = st.binary(max_size=4) | st.sampled_from([b'"', b",", b"\t", b"\r", b"\n", b"ID", b"\xff"])


@st.composite
def damaged(draw):
    content = bytearray(draw(st.sampled_from(SEED_FILES)))
    for _ in range(draw(st.integers(1, 5))):
        start = draw(st.integers(0, len(content)))
        content[start : start + draw(st.sampled_from([0, 1, 1, 4, 40, 4000]))] = draw(INSERTS)
    return bytes(content)


@settings(max_examples=1000)
@given(content=damaged())
def test_damaged_input_gives_a_result_or_a_plain_error(content):
    file = write("run.csv", content)
    table = read_table(file)
    assert table.labels or table.findings.fatal
    for read in (
        lambda: clefkit.validate(file, fix="out.csv"),
        lambda: read_sheet(file, None, Reporter()),
        lambda: lookups.concept_names(read_cells(file)),
        lambda: lookups.attributions(read_cells(file)),
    ):
        with suppress(ClefkitError):
            read()


def test_a_build_reads_its_data_and_members_in_the_stated_encoding_and_remembers_it(cli):
    lines = "".join(f"{one.id},Печень {at}\n" for at, one in enumerate(of(ORIGINAL, "valid")))
    for name in (by_split("d") / "valid_captions.csv", "own.csv"):
        write(name, f"ID,Caption\n{lines}".encode("cp1251"))
    command = ("run", "build", "--data", "d", "--captioner", "@own.csv", "--name")
    assert "pass --encoding" in cli(*command, "guessed").err
    assert "--encoding" not in cli(*command, "stated", "--encoding", "cp1251").err
    assert "Печень 3" in Path("runs/stated/run.csv").read_text(encoding="utf-8")
    assert cli("score", "stated", "--metric", "bleu1", "--json").json["scores"] == {"bleu1": 1}
