"""`clefkit score`: conformance, finding the gold labels, signatures and aggregates."""

import json
import shutil
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError, UnavailableError, UsageError
from clefkit.loader.registry import find
from support import TESTS, build, rows, write

CONCEPTS = TESTS / "conformance/concepts"
CAPTIONS = TESTS / "conformance/captions"
MODEL_METRICS = {
    "bertscore": 0.6,
    "bleurt": 0.3,
    "similarity": 1.1,
    "alignscore": 0.2,
    "medcat": 0.1,
}


@pytest.mark.parametrize("year", ["2024", "2026"])
def test_concept_scores_match_the_organisers(cli, year):
    result = cli(
        *("score", CONCEPTS / "run.csv", "--edition", year, "--json"),
        *("--gold", CONCEPTS / "gold.csv", "--manual-gold", CONCEPTS / "gold_manual.csv"),
    ).json
    expected = json.loads((CONCEPTS / "expected.json").read_text())[year]
    assert result["scores"] == pytest.approx(expected, abs=1e-12)
    assert (result["task"], result["edition"], result["images"]) == ("concepts", year, 12)
    assert all(signature.endswith("|official") for signature in result["signatures"].values())


@pytest.mark.parametrize(
    ("year", "metric", "key"),
    [(2021, "bleu", "bleu (2021)"), (2026, "rouge1", "rouge1 (2023-2026)")],
)
def test_caption_scores_match_the_organisers(year, metric, key):
    result = clefkit.score(
        CAPTIONS / "run.csv", gold=CAPTIONS / "gold.csv", edition=year, metrics=[metric]
    )
    expected = json.loads((CAPTIONS / "expected.json").read_text())[key]
    assert result.per_image[metric] == pytest.approx(expected["per_image"], abs=1e-6)
    assert result.scores[metric] == pytest.approx(expected["mean"], abs=1e-6)


def test_2021_leaves_out_images_with_no_gold_concept():
    gold = write("gold.csv", "a_1|C0000001\na_2|\n")
    run = write("run.csv", "a_1|C0000001;C0000002\na_2|\n")
    assert clefkit.score(run, gold=gold, edition=2021).per_image == {"f1": [2 / 3, None]}
    assert clefkit.score(run, gold=gold, edition=2022).per_image == {"f1": [2 / 3, 1]}


def test_a_missing_manual_table_costs_only_its_metric():
    result = clefkit.score(CONCEPTS / "run.csv", gold=shutil.copy(CONCEPTS / "gold.csv", "."))
    assert list(result.scores) == ["f1"]
    assert "--manual-gold" in result.unavailable["f1_manual"]


def test_a_changed_setting_is_unofficial():
    def signature(spec, year):
        files = {"gold": CONCEPTS / "gold.csv", "edition": year, "metrics": [spec]}
        return clefkit.score(CONCEPTS / "run.csv", **files).signatures["f1_manual"]

    assert signature("f1_manual", 2024) == "f1_manual|oct:false|revision:1|official"
    assert signature("f1_manual:oct=true", 2024) == "f1_manual|oct:true|revision:1|unofficial"
    assert signature("f1_manual", 2023).endswith("|unofficial")


def test_gold_is_found_through_the_run_the_configured_data_or_the_sample(data, monkeypatch):
    run = build(data, "frequent", name="mine")
    shutil.copy(run.folder / "run.csv", ".")
    assert clefkit.score("mine").scores == clefkit.score("run.csv").scores == run.scores.scores
    shutil.copy("run.csv", data / "valid_concepts.csv")
    monkeypatch.setenv("CLEFKIT_DATA", str(data))
    assert clefkit.score("run.csv").scores["f1"] == 1


def test_gold_that_was_cut_off_or_has_changed_gets_a_warning(data, reporter):
    run = build(data, "frequent")
    table = data / "valid_concepts.csv"
    table.write_text(table.read_text().rpartition(",")[0])
    clefkit.score(run.folder, reporter=reporter)
    assert "only an ID" in reporter.warnings[0]
    assert "differs from the labels" in reporter.warnings[1]


def test_each_dead_end_names_the_way_out(sample, cli):
    run = build(sample, "frequent")
    for arguments, message in (
        ([CONCEPTS / "run.csv"], "--gold FILE"),
        ([CONCEPTS / "run.csv", "--data", sample], "no gold concepts for the IDs"),
        ([run.upload], "test split"),
        (["run.csv"], f"Did you mean {run.folder / 'run.csv'}"),
        ([CONCEPTS / "run.csv", "--gold", CAPTIONS / "gold.csv"], "holds captions"),
    ):
        result = cli("score", *arguments)
        assert (result.code, message in result.err) == (1, True), result.err
    with pytest.raises(UsageError, match="does not score concepts"):
        clefkit.score(run.folder, metrics=["rouge1"])


def test_per_image_values_never_overwrite_an_input_or_become_formulas():
    gold = write("gold.csv", "ID,CUIs\n=1+1,C0000001\n")
    run = shutil.copy(gold, "run.csv")
    with pytest.raises(ClefkitError, match="overwrite"):
        clefkit.score(run, gold=gold, per_image=gold)
    clefkit.score(run, gold=gold, per_image="each.csv")
    assert rows("each.csv") == {"'=1+1": "1.0"}


@pytest.fixture
def scored_with(monkeypatch, sample):
    """Score the sample's references, with fixed values in place of the models."""

    def scored_with(values, **arguments):
        def compare(self, evaluation, reporter):
            if self.name not in values:
                raise UnavailableError("No model.")
            assert not self.needs_images or evaluation.images[-1].id == evaluation.ids[-1]
            return [values[self.name]] * len(evaluation.ids)

        for name in MODEL_METRICS:
            monkeypatch.setattr(find("metric", name).cls, "compare", compare)
        return clefkit.score(sample / "valid_captions.csv", **{"data": sample} | arguments)

    return scored_with


def test_aggregates_are_means_of_means(scored_with):
    result = scored_with(MODEL_METRICS)
    expected = {"relevance": 0.75, "factuality": 0.15, "overall": 0.45}
    assert result.scores == pytest.approx(MODEL_METRICS | {"rouge1": 1} | expected)
    assert result.signatures["relevance"].endswith("|official")
    assert list(scored_with(MODEL_METRICS, metrics=["factuality"]).scores) == [
        *("alignscore", "medcat", "factuality")
    ]


def test_no_aggregate_is_given_without_all_its_parts(scored_with):
    result = scored_with({key: MODEL_METRICS[key] for key in list(MODEL_METRICS)[:-1]})
    assert list(result.unavailable) == ["medcat", "factuality", "overall"]
    assert result.scores["relevance"] == pytest.approx(0.75)


def test_a_substituted_model_makes_its_aggregate_unofficial(scored_with):
    result = scored_with(MODEL_METRICS, metrics=["relevance", "bertscore:model=roberta-base"])
    official = [name for name, text in result.signatures.items() if text.endswith("|official")]
    assert official == ["rouge1", "bleurt", "similarity"]


def test_a_medcat_pack_from_the_environment_can_be_a_substitute(scored_with, monkeypatch):
    monkeypatch.setenv("CLEFKIT_MEDCAT_PACK", "pack")
    for pack_id, verdict in (("3760d588371755d0", "|official"), ("other", "|unofficial")):
        write("pack/model_card.json", json.dumps({"Model ID": pack_id}))
        assert scored_with(MODEL_METRICS).signatures["medcat"].endswith(verdict)


def test_a_metric_that_needs_images_asks_for_the_data(scored_with, sample):
    Path("tables").mkdir()
    gold = shutil.copy(sample / "valid_captions.csv", "tables")
    result = scored_with(MODEL_METRICS, gold=gold, data="tables")
    assert "--data DIR" in result.unavailable["similarity"]


def test_precision_and_recall_are_reported_for_2027_and_agree_with_f1():
    gold = write("gold.csv", "ID,CUIs\na_1,C0000001;C0000002\na_2,\na_3,\na_4,C0000001\n")
    guess = "a_1,C0000001;C0000003;C0000004;C0000005\na_2,\na_3,C0000001\na_4,\n"
    result = clefkit.score(write("run.csv", f"ID,CUIs\n{guess}"), gold=gold, edition=2027)
    assert result.per_image == {
        "f1": [pytest.approx(1 / 3), 1, 0, 0],
        "precision": [0.25, 1, 0, 0],
        "recall": [0.5, 1, 0, 0],
    }
    assert result.signatures["recall"].endswith("|unofficial")
