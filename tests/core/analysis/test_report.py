"""`clefkit report`: what the page says, and how a browser shows it."""

import shutil
from pathlib import Path

import matplotlib as mpl
import pytest

import clefkit
from support import build, rows, write
from support.reports import (
    CT,
    LIVER,
    RARE,
    XRAY,
    browsed,
    cells,
    chart_labels,
    report,
    section,
    table,
    text,
)


@pytest.fixture
def by_hand():
    """Three images whose every figure can be worked out on paper. They have no image files."""
    table("few/train_concepts.csv", "CUIs", [f"{CT};{XRAY}"] * 10 + [LIVER], "train")
    table("few/valid_concepts.csv", "CUIs", [f"{CT};{LIVER}", f"{CT};{LIVER};{RARE}", XRAY])
    table("few/valid_captions.csv", "Caption", ["The liver cyst", "A liver lesion", "Chest film"])
    write("few/cui_mapping.csv", f"CUI,Name\n{CT},CT scan\n{XRAY},Plain film\n{LIVER},Liver\n")
    return "few"


def test_concept_figures_by_hand(by_hand):
    result = report(table("a.csv", "CUIs", [f"{CT};{LIVER}", CT, CT]), data=by_hand)
    assert cells("by-modality")[1:] == [["CT", "2", "0.7500"], ["X-ray", "1", "0.0000"]]
    assert cells("by-concept-frequency")[1:] == [
        ["10 to 99", "3", "0.6667"],
        ["1 to 9", "2", "0.6667"],
        ["never", "1", "0.0000"],
    ]
    heading = ["concept", "in gold", "a.csv"]
    missed = [[RARE, "1", "1"], ["Liver", "2", "1"], ["Plain film", "1", "1"]]
    assert cells("commonest-misses") == [heading, *missed, heading, ["CT scan", "2", "1"]]
    assert [row["scores"] for row in browsed()["rows"]] == [[1], [0.5], [0]]
    assert "missing or cannot be decoded: im_0" in result.left_out["Predictions"]


def test_the_gain_of_each_group_and_concept_by_hand(by_hand):
    """The images score 1, 1/2 and 0. With Liver or the rare one, the second would score 4/5."""
    result = report(table("a.csv", "CUIs", [f"{CT};{LIVER}", CT, CT]), data=by_hand)
    assert cells("where-the-score-is-lost")[1:] == [
        ["modalities", "1", "1", "+0.3333"],
        ["concepts that 1 to 9 training images have", "1", "0", "+0.1000"],
        ["concepts that no training image has", "1", "0", "+0.1000"],
        ["concept", "missed", "wrongly added", "F1 to gain"],
        ["Plain film", "1", "0", "+0.2222"],
        [f"{RARE}", "1", "0", "+0.1000"],
        ["Liver", "1", "0", "+0.1000"],
        ["CT scan", "0", "1", "+0.0000"],
    ]
    assert result.findings == [
        "a.csv loses most on modalities: 1 missed and 1 wrongly added, worth 0.3333 of F1."
    ]
    assert result.findings[0] in text(section("findings"))


def test_faulty_predictions_and_confusions_by_hand():
    pet = "C0032743"
    gold = table("gold.csv", "CUIs", [CT, CT, CT, XRAY, f"{CT};{pet}", CT])
    predicted = ["", f"{CT};{XRAY}", XRAY, LIVER, f"{CT};{pet}", f"{CT};{pet}"]
    report(table("a.csv", "CUIs", predicted), gold=gold)
    assert cells("faulty-predictions")[1:] == [
        ["empty", "1", "0.0000", "+0.1667"],
        ["contradictory modalities", "1", "0.6667", "+0.0556"],
        ["wrong modality", "1", "0.0000", "+0.1667"],
        ["no modality", "1", "0.0000", "+0.1111"],
        ["none of these", "2", "0.8333", ""],
    ]
    assert cells("modality-confusions") == [
        ["gold", "X-ray", "several", "none given"],
        ["CT", "1", "2", "1"],
        ["X-ray", "", "", "1"],
        ["several", "", "1", ""],
    ]


def test_the_modality_of_a_caption_is_in_its_words():
    gold = table("gold.csv", "Caption", ["Axial CT scan", "Chest X-ray", "A fracture"])
    captions = ["axial MRI scan", "chest x-ray", "a fracture"]
    result = report(table("a.csv", "Caption", captions), gold=gold)
    assert cells("modality-confusions") == [
        ["gold", "X-ray", "MRI", "none given"],
        ["CT", "", "1", ""],
        ["X-ray", "1", "", ""],
        ["none given", "", "", "1"],
    ]
    assert ["wrong modality", "1", "0.6667", "+0.1111"] in cells("faulty-predictions")
    assert result.findings[0].endswith("1 missed and 1 wrongly added, worth 0.1111 of word F1.")


def test_each_concepts_precision_and_recall_by_hand(by_hand, cli):
    files = table("a.csv", "CUIs", [f"{CT};{LIVER}", CT, CT]), table("=b.csv", "CUIs", [XRAY] * 3)
    report(*files, data=by_hand, concept_table="concepts.csv")
    assert cells("by-concept")[1:] == [
        ["Liver", LIVER, "2", "1", "1.000", "0.500", "0", "", "0.000"],
        ["CT scan", CT, "2", "3", "0.667", "1.000", "0", "", "0.000"],
        [RARE, RARE, "1", "0", "", "0.000", "0", "", "0.000"],
        ["Plain film", XRAY, "1", "0", "", "0.000", "3", "0.333", "1.000"],
    ]
    lines = Path("concepts.csv").read_text().splitlines()
    assert lines[:3] == [
        "system,cui,name,gold,predicted,correct,precision,recall,f1",
        f"a.csv,{LIVER},Liver,2,1,1,1.0,0.5,{2 / 3}",
        f"'=b.csv,{LIVER},Liver,2,0,0,,0.0,0.0",
    ]
    assert len(lines) == 9
    line = ["--data", by_hand, "--out", "report.html", "--concept-table"]
    assert cli("report", "a.csv", *line, "concepts.csv").code == 0
    assert "an input" in cli("report", "a.csv", *line, "a.csv").err
    assert cli("report", table("c.csv", "Caption", "xyz"), *line, "concepts.csv").code == 2


def test_caption_figures_by_hand(by_hand):
    captions = ["the cyst, the cyst", "The cyst the cyst.", "chest film"]
    report(table("a.csv", "Caption", captions), data=by_hand)
    assert cells("caption-style")[1:] == [
        ["a.csv", "3.3", "66.7%", "40.0%", "33.3%"],
        ["(gold captions)", "2.7", "100.0%", "0.0%", "0.0%"],
    ]
    assert cells("where-the-score-is-lost")[1:3] == [
        ["the other words", "3", "3", "+0.2857"],
        ["function words", "1", "3", "+0.1429"],
    ]
    assert cells("by-modality")[1:] == [["CT", "2", "0.2857"], ["X-ray", "1", "1.0000"]]
    assert [row[0] for row in cells("by-concept-frequency")[1:]] == ["10 to 99", "1 to 9", "never"]
    assert cells("commonest-misses") == [
        ["concept", "in gold", "a.csv"],
        ["Liver", "2", "2"],
        ["word", "in gold", "a.csv"],
        ["liver", "2", "2"],
        ["lesion", "1", "1"],
    ]


TRAINED = """
from clefkit.api import hookimpl
from support.toy_plugins import Nearest

class Trained(Nearest):
    name = "trained"

    def fit(self, data, folder, context):
        super().fit(data, folder, context)
        losses = [{"epoch": n, "train_loss": 1 / n, "tune_loss": 2 / n} for n in (1, 2, 3)]
        scores = [{"epoch": 0, "tune_score": 0.1}, {"epoch": 1, "tune_score": None}]
        context.record(history=losses, best_epoch=3, history_again=scores, history_note="text")

@hookimpl
def clefkit_plugins():
    return [Trained]
"""


@pytest.fixture
def runs(data, install):
    install("trained", "trained_plugin", TRAINED)
    build(data, "frequent", name="_base")
    build(data, "trained", name="a_long_name_with_nowhere_to_break_that_a_phone_must_still_show")
    return [run.name for run in clefkit.list_runs()]


def test_a_report_of_runs_has_every_part_and_pdf_figures(runs, cli):
    settings = dict(mpl.rcParams.copy().items())
    result = cli("report", *runs, "--out", "report.html", "--figures", "figures", "--json").json
    assert list(result["left_out"]) == ["Doubtful training labels"]
    assert result["comparison"] == cli("compare", *runs, "--json").json
    losses, scores = chart_labels("learning-curves")
    assert {"loss", "epoch", "trained"} <= losses
    assert {"score on tune", "trained again"} <= scores
    assert {"F1 on tune", "trained"} <= chart_labels("f1-against-threshold")[1]
    assert {"_base", "CT", "MRI"} <= chart_labels("by-modality")[0]
    assert section("predictions").count("data:image/jpeg") == result["comparison"]["images"]
    assert sorted(map(Path, result["figures"])) == sorted(Path("figures").iterdir())
    assert len(result["figures"]) == 6
    for figure in Path("figures").iterdir():
        assert figure.read_bytes().startswith(b"%PDF")
        assert b"/Type3" not in figure.read_bytes()
    assert dict(mpl.rcParams.copy().items()) == settings


def test_without_the_data_it_says_what_is_left_out_and_why(runs, data, by_hand, cli, monkeypatch):
    monkeypatch.setenv("CLEFKIT_DATA", by_hand)  # Else the built-in sample would stand in.
    moved = data.rename("moved")
    result = report(*runs)
    assert list(result.left_out) == [
        "Intervals and tests",
        "Where the score is lost",
        "Next steps",
        "Faulty predictions",
        "Modality confusions",
        "By modality",
        "By concept frequency",
        "By concept",
        "Commonest misses",
        "Doubtful training labels",
        "Predictions",
    ]
    for part, reason in result.left_out.items():
        assert f"not found at {data}" in reason
        assert f"{part}: {reason}" in text(section("left-out"))
    stored = clefkit.open_run(runs[1]).scores.scores["f1"]
    assert cells("comparison")[2] == [runs[1], f"{stored:.4f}", "", ""]
    assert chart_labels("learning-curves")

    with_gold = report(*runs, gold=moved / "valid_concepts.csv")
    assert list(with_gold.left_out) == [
        "Next steps",
        "By concept frequency",
        "Commonest misses",
        "Doubtful training labels",
        "Predictions",
    ]
    assert CT in text(section("commonest-misses"))
    assert len(browsed()["rows"]) == with_gold.comparison.images
    assert list(report(*runs, data=moved).left_out) == ["Doubtful training labels"]
    assert cli("report", *runs, "--out", "other.html", "--metric", "f1").code == 1


def test_stored_scores_of_other_signatures_are_refused_too(data, cli):
    build(data, "frequent", name="old", edition="2024")
    build(data, "frequent", name="new")
    shutil.rmtree(data)
    assert "signatures" in cli("report", "old", "new", "--out", "report.html").err
    assert not Path("report.html").exists()


def test_the_merged_split_finds_its_images_and_concepts(sample):
    recipe = clefkit.Recipe(data=sample, captioners=["constant"], split={"scheme": "merged"})
    result = report(clefkit.build_run(recipe).folder)
    assert list(result.left_out) == ["Learning curves", "Doubtful training labels"]
    assert sum(int(row[1]) for row in cells("by-modality")[1:]) == result.comparison.images


def test_the_merged_split_counts_concepts_in_the_images_that_it_trains_on(data):
    def counted_as_never_seen():
        report(build(data, "frequent", split={"scheme": "merged"}, name="a", force=True).folder)
        return {row[0]: int(row[1]) for row in cells("by-concept-frequency")[1:]}.get("never", 0)

    before, train = counted_as_never_seen(), data / "train_concepts.csv"
    labels = rows(train)
    scored = next(image_id for image_id in rows("runs/a/run.csv") if image_id in labels)
    write(train, train.read_text().replace(f"{scored},", f"{scored},{RARE};"))
    assert counted_as_never_seen() == before + 1


def test_a_runs_submission_has_its_curves_pictures_and_flags(data, install):
    install("trained", "trained_plugin", TRAINED)
    copy = min((data / "test").iterdir())
    shutil.copy(min((data / "valid").iterdir()), copy)
    run = build(data, "trained", split={"final": True})
    made_up = "".join(f"{image_id},{CT}\n" for image_id in rows(run.folder / "submission.csv"))
    result = report(run.upload, gold=write("gold.csv", f"ID,CUIs\n{made_up}"))
    assert result.comparison.systems[0].fitted_on == [copy.stem]
    assert not {"Learning curves", "Predictions"} & set(result.left_out)


def test_damaged_gold_labels_are_not_passed_off_as_missing_data(runs, data):
    gold = data / "valid_concepts.csv"
    write(gold, gold.read_text() + gold.read_text().splitlines()[1].split(",")[0] + f",{RARE}\n")
    assert "repeated ID" in report(*runs).left_out["Intervals and tests"]
    assert "not found" not in section("left-out")
    assert "\\n" not in section("left-out")


def test_a_damaged_table_costs_only_the_part_that_reads_it(by_hand):
    table("few/train_concepts.csv", "CUIs", ["liver"], "train")
    result = report(table("a.csv", "CUIs", [CT] * 3), data=by_hand)
    assert "train_concepts.csv" in result.left_out["By concept frequency"]
    assert cells("by-modality")


def test_the_same_inputs_give_the_same_page(by_hand):
    path = table("a.csv", "CUIs", [CT] * 3)
    first = report(path, data=by_hand).file.read_bytes()
    assert report(path, data=by_hand).file.read_bytes() == first


def test_a_name_is_no_formula_and_missing_letters_are_pointed_out(by_hand, reporter):
    name = "$x^$ <&> 影.csv"
    report(table(name, "CUIs", [CT] * 3), data=by_hand, figures="figures", reporter=reporter)
    assert name in chart_labels("by-modality")[0]
    assert ["font lacks" in warning for warning in reporter.warnings] == [True]


@pytest.mark.parametrize("options", [["--out", "a.csv"], ["--out", "r.html", "--figures", "a.csv"]])
def test_no_input_is_overwritten(by_hand, cli, options):
    before = rows(table("a.csv", "CUIs", [CT] * 3))
    assert cli("report", "a.csv", "--data", by_hand, *options).code == 2
    assert rows("a.csv") == before


def test_training_captions_count_though_valid_has_the_same_ids():
    table("few/train_captions.csv", "Caption", ["liver"] * 2)
    table("few/valid_captions.csv", "Caption", ["liver"] * 2)
    result = report(table("a.csv", "Caption", ["", "liver"]), data="few")
    assert "words that 1 to 9 training images have" in result.findings[0]


def test_other_processes_make_the_same_pictures(sample, monkeypatch):
    build(sample, "frequent", name="a")
    alone = report("a").file.read_bytes()
    monkeypatch.setattr("clefkit.analysis.thumbnails._MANY", 1)
    assert report("a").file.read_bytes() == alone


def test_a_runs_style_is_that_of_its_file_also_once_edited(sample):
    run = build(sample, captioners=["constant"], name="a")
    report("a", shutil.copy(run.folder / "run.csv", "copy.csv"))
    stored, measured, gold = cells("caption-style")[1:4]
    assert stored[1:] == measured[1:]
    write(
        run.folder / "run.csv", "ID,Caption\n" + "".join(f"{key},a\n" for key in rows("copy.csv"))
    )
    report("a")
    edited, measured_gold = cells("caption-style")[1:3]
    assert (edited[1], measured_gold) == ("1.0", gold)
