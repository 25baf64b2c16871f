"""A table's header and its column of IDs are known by the data's IDs, or else by its other rows."""

from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError, Reporter
from clefkit.data.tables.reader import read_table
from clefkit.data.tables.wide import read_candidates
from support import TESTS, rows, write
from support.data_sets import ORIGINAL, baseline, by_split, csv_file, of

FAULTS = TESTS / "faults"
CAPTIONS = {
    "img_1": "CT of the chest with a nodule.",
    "img_2": "MRI of the brain with a cyst.",
    "img_3": "Ultrasound of the liver with a mass.",
}


def table(header, row="{id},{caption}", name="run.csv", captions=CAPTIONS):
    lines = [row.format(id=key, caption=captions[key], n=n) for n, key in enumerate(captions)]
    return write(name, "\n".join([*filter(None, [header]), *lines]) + "\n")


@pytest.fixture
def gold():
    return table("ID,Caption", name="gold.csv")


def rouge(file, gold, **arguments):
    return clefkit.score(file, gold=gold, metrics=["rouge1"], **arguments).scores["rouge1"]


def test_a_digit_in_a_heading_is_scored_and_fixed(gold):
    file = FAULTS / "digit_in_heading.csv"
    assert rouge(file, gold) == 1
    for ids in (gold, None):
        assert "header spelling" in str(clefkit.validate(file, ids=ids).findings[0])
        assert clefkit.validate(file, ids=ids, fix="out.csv").valid
        assert Path("out.csv").read_bytes() == gold.read_bytes()


def test_numbered_models_are_chosen_by_column_or_are_candidates(gold):
    file = FAULTS / "numbered_models.csv"
    assert rouge(file, gold, column="Caption_Model_2") == 1
    with pytest.raises(ClefkitError, match="'Caption_Model_1', 'Caption_Model_2'"):
        rouge(file, gold)
    found = read_candidates(file, "captions", None, Reporter())
    assert list(found) == list(CAPTIONS)
    assert found["img_1"] == ["Radiograph of the hand.", CAPTIONS["img_1"]]


@pytest.mark.parametrize(
    ("header", "candidates"),
    [
        ("ID,Modell 10,Modell 2,score_1,score_2", ["B b", "A a"]),
        ("ID,gold_caption_1,gold_caption_2,score_1,score_2", None),
        ("0,1,2,3,4", ["A a", "B b"]),
    ],
)
def test_any_numbered_headings_are_candidates_but_gold_and_scores(header, candidates):
    file = table(header, "{id},A a,B b,0.5,0.{n}")
    if candidates:
        assert read_candidates(file, "captions", None, Reporter())["img_2"] == candidates
    else:
        with pytest.raises(ClefkitError, match="several columns"):
            read_candidates(file, "captions", None, Reporter())


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Bild,Beschreibung", "{id},{caption}"),
        ("图像,描述", "{id},{caption}"),
        ("0,1", "{id},{caption}"),
        ("Results\nID,qwen3", "{id},{caption}"),
        (",0,1", "{n},{id},{caption}"),
        (",0", "{id},{caption}"),
        ("Column1;Column2", "{id};{caption}"),
        ("Run 3 of May\t\nimg\tblip2", "{id}\t{caption}"),
        ("image_1,Generated caption of model 3", "{id},{caption}"),
        ("nombre de la imagen,descripción generada por el modelo", "{id},{caption}"),
        ("qwen3,path", "{caption},my images/{id}.png"),
        ("Type,U_id,pic,Description.Caption", "CT,CASE1,{id},{caption}"),
        ("pic,qwen3,seconds", "{id},{caption},1.{n}"),
        (None, "{caption},{id}"),
    ],
)
def test_any_header_is_read_with_and_without_the_ids(gold, header, row):
    file = table(header, row)
    assert read_table(file).labels == CAPTIONS
    assert rouge(file, gold) == rouge(gold, file) == 1
    assert clefkit.validate(gold, ids=file).valid


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,image,Caption", "{n},{id},{caption}"),
        ("case,pic,text", "CASE{n},{id},{caption}"),
        (None, "{n},{id},{caption}"),
        ("sha256,caption_v2", "{id},{caption}"),
    ],
)
def test_the_ids_decide_between_two_columns_that_look_like_ids(gold, header, row):
    file = table(header, row)
    assert rouge(file, gold) == rouge(gold, file) == 1
    assert clefkit.validate(file, ids=gold, fix="out.csv").valid
    assert rows("out.csv") == CAPTIONS
    assert clefkit.compare([gold, file], gold=gold, metrics=["rouge1"]).images == 3


def test_the_ids_tell_a_header_from_rows_whose_ids_are_words(reporter):
    captions = dict(zip(("chest", "brain", "liver"), CAPTIONS.values(), strict=True))
    gold = table("ID,Caption", name="gold.csv", captions=captions)
    assert rouge(table(None, captions=captions), gold) == 1
    assert rouge(table("Bild,Befund", captions=captions), gold, reporter=reporter) == 1
    assert "read as the header, as it is unlike the rows (line 1: Bild,Befund)" in " ".join(
        reporter.warnings
    )


def test_row_numbers_do_not_stand_in_for_wrong_ids():
    gold = table("ID,Caption", "{n},{caption}", name="gold.csv")
    with pytest.raises(ClefkitError, match=r"unknown IDs.*img_1"):
        rouge(table(",ID,Caption", "{n},{id},{caption}"), gold)


@pytest.mark.parametrize(
    "first",
    [
        "img_9,Normal",
        "img_l,Normal",
        "zzz9,Normal",
        "oops,CT of the left knee",
        "oops,Normal.",
        "zzz9,Target lesion",
        "knee_image,Normal.",
    ],
)
def test_a_first_row_with_an_unknown_id_is_no_header(gold, first):
    with pytest.raises(ClefkitError, match=rf"unknown IDs.*line 1: {first.split(',')[0]}"):
        rouge(table(first), gold)
    assert len(read_table(Path("run.csv")).labels) == 4


@pytest.mark.parametrize("content", ["A0|ID\n0|Knee", "0|1\n1|Knee", "a_1|caption\na_2|A knee"])
def test_a_caption_that_reads_like_a_heading_keeps_its_row(content):
    assert len(read_table(write("run.csv", content)).labels) == 2


def test_a_line_of_a_caption_is_no_header():
    found = read_table(write("run.csv", 'ID,qwen3\na_1,"CT\nimage, axial"\na_2,A knee'))
    assert (found.shape.header_line, found.labels["a_1"]) == (1, "CT image, axial")


@pytest.mark.parametrize("row", ["{id},{caption},Knee", "{id},C0000001,[]"])
def test_gold_labels_are_not_taken_for_the_predictions_beside_them(row):
    assert "several columns" in str(read_table(table("ID,gt,qwen3", row)).findings.fatal[0])


def test_a_header_alone_is_an_empty_file():
    assert "no rows" in str(read_table(write("run.csv", "ID,qwen3\n")).findings.fatal[0])


def test_joined_shards_may_repeat_any_header(gold):
    first, *rest = table("pic,qwen3").read_text().splitlines()
    assert rouge(write("run.csv", "\n".join([first, rest[0], first, *rest[1:]])), gold) == 1


def test_the_ids_of_a_later_split_find_the_column_of_a_pooled_table(gold):
    pooled = {f"img_train_{n}": "A scan." for n in range(300)}
    valid = {f"img_valid_{n}": "A knee." for n in range(20)}
    file = table("case,pic,text", "CASE{n},{id},{caption}", "all.csv", pooled | valid)
    assert rouge(table("ID,Caption", captions=valid), file) == 1


def test_members_are_read_by_the_ids_of_the_data():
    some = list(enumerate(of(ORIGINAL, "valid", "test")))
    labels = [(f"P{n}", one.id, f"C000000{n % 2}") for n, one in some]
    csv_file("labels.csv", [("case", "pic", "effnet_b0"), *labels])
    scores = [(f"P{n}", one.id, 1 - n % 2, n % 2) for n, one in some]
    csv_file("scores.csv", [("case", "pic", "C0000000", "C0000001"), *scores])
    for member in ("@labels.csv", "@scores.csv:threshold=0.5"):
        run = baseline(by_split("d"), taggers=[member])
        assert rows(run.folder / "run.csv") == {key: cui for _, key, cui in labels[:4]}
    assert clefkit.validate("labels.csv", ids="d").rows == len(some)


def test_a_rule_for_uploads_does_not_stop_scoring(reporter):
    file, gold = FAULTS / "concepts_111.csv", write("gold.csv", "img_1,C0040405\nimg_2,C0024485")
    scores = clefkit.score(file, gold=gold, reporter=reporter).scores
    assert scores["f1"] == pytest.approx(0.5089, abs=5e-5)
    assert "cannot be uploaded: more than 100 concepts" in reporter.warnings[0]
    assert clefkit.compare([gold, file], gold=gold).images == 2
    checked = clefkit.validate(file, ids=gold, fix="out.csv")
    assert (checked.valid, checked.written) == (False, False)


@pytest.mark.parametrize("heading", ["nearest_image", "file"])
def test_a_second_column_of_images_does_not_take_the_rows(gold, heading):
    nearest = ("img_2", "img_3", "img_1")
    records = [(*row, other) for row, other in zip(CAPTIONS.items(), nearest, strict=True)]
    csv_file("run.csv", [("query", "pred", heading), *records])
    with pytest.raises(ClefkitError, match=rf"heading ID \(line 1: 'query', '{heading}'\)"):
        rouge("run.csv", gold)
    csv_file("run.csv", [("ID", "pred", heading), *records])
    assert rouge("run.csv", gold) == 1
    assert rouge(table(f"query,pred,{heading}", "{id},{caption},{id}.png"), gold) == 1


def test_json_lines_names_a_first_line_that_is_no_json():
    file = write("run.jsonl", '# by Ann\n{"image": "img_1", "caption": "A knee."}')
    assert "not one JSON object (line 1)" in str(read_table(file).findings.fatal[0])
