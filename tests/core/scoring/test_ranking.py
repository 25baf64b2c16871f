"""`--metric ranking`: its parts, their weights, and its values for each image."""

from statistics import fmean, pstdev

import pytest
from huggingface_hub import constants

import clefkit
from clefkit.api import ClefkitError, Reporter, UnavailableError, UsageError
from clefkit.loader.registry import find
from clefkit.scoring.editions import choose_edition
from clefkit.scoring.measure import Gold, MetricSuite, measure
from clefkit.scoring.ranking import RankingPart, weighted_sum
from clefkit.store.steps import StepCache
from support import write

STAND_INS = {"bertscore": 0.6, "clipscore": 0.3, "entailment": 0.2}


@pytest.fixture
def models(monkeypatch, tmp_path):
    """The values of the metrics that can run. The hub's cache is empty."""
    values = dict(STAND_INS)

    def compare(metric, evaluation, reporter):
        if metric.name not in values:
            raise UnavailableError("It cannot run.")
        return [values[metric.name]] * len(evaluation.ids)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    for name in (*STAND_INS, "bleurt", "similarity", "alignscore", "medcat"):
        monkeypatch.setattr(find("metric", name).cls, "compare", compare)
    return values


@pytest.fixture
def score(models, sample):
    def score(*metrics, **arguments):
        file = sample / "valid_captions.csv"
        return clefkit.score(file, data=sample, metrics=["ranking", *metrics], **arguments)

    return score


@pytest.fixture
def estimate(models, tmp_path):
    def estimate(captions, labels, *metrics, names=lambda: {"C1": "cyst"}, tracks=()):
        gold = Gold(labels=labels, images=list, names=names, tracks=dict(tracks))
        suite = MetricSuite.choose(choose_edition(2026, ()), "captions", ["ranking", *metrics])
        return measure(captions, gold, suite, StepCache(tmp_path, Reporter()))

    return estimate


def used(result):
    return {
        part.name: (part.signature.partition("|")[0], round(part.weight * 24))
        for part in result.ranking
        if part.weight
    }


def test_stand_ins_replace_the_models_that_are_not_here(score, models):
    models["alignscore"] = 0.9  # It could run, but only after a download.
    result = score()
    assert used(result) == {
        "bertscore": ("bertscore", 4),
        "rouge1": ("rouge1", 4),
        "similarity": ("clipscore", 4),
        "alignscore": ("entailment", 6),
        "medcat": ("concept_f1", 6),
    }
    assert "distilbert" in result.ranking[0].signature
    assert result.scores == pytest.approx({"ranking": (0.6 + 1 + 0.3) / 6 + (0.2 + 1) / 4})
    assert result.signatures["ranking"].endswith("|unofficial")


def test_an_official_part_is_used_if_it_is_here_or_named(score, models):
    models |= {"bleurt": 0.5, "alignscore": 0.9}
    before = score()
    write("hub/models--lucadiliello--BLEURT-20-D12/refs/main", "abc")
    after = score("alignscore")
    assert used(after)["bleurt"] == ("bleurt", 3)
    assert after.scores["ranking"] == pytest.approx((0.6 + 1 + 0.5 + 0.3) / 8 + (0.9 + 1) / 4)
    assert after.signatures["ranking"] != before.signatures["ranking"]


def test_there_is_no_estimate_without_a_stand_in(score, models):
    del models["entailment"]
    result = score("rouge1")
    assert (list(result.scores), result.ranking) == (["rouge1"], [])
    assert result.unavailable["ranking"] == (
        "It needs the stand-in entailment:informative=true. It cannot run."
    )


def test_data_without_names_leaves_concept_f1_out_of_its_own_mean(estimate):
    result = estimate({"a": "A cyst."}, {"a": "A cyst."}, names=dict)
    assert used(result)["alignscore"] == ("entailment", 12)
    assert "Its stand-in, concept_f1: It needs a data folder" in result.ranking[5].reason


def test_a_vague_caption_keeps_its_plain_entailment_but_not_in_the_estimate(estimate):
    result = estimate({"a": "An image."}, {"a": "A cyst."}, "entailment")
    assert (result.scores["entailment"], result.ranking[4].score) == (0.2, 0)


def test_a_stand_in_takes_the_options_that_its_metric_is_named_with(estimate):
    part = estimate({"a": "CT."}, {"a": "CT."}, "entailment:model=mine").ranking[4]
    assert part.stand_in == "entailment:informative=true,model=mine"
    assert "model:mine" in part.signature


def test_an_edition_without_aggregates_ranks_by_its_first_metric(score, models):
    assert "idf:false" in score(edition=2024).ranking[0].signature
    del models["bertscore"]
    assert list(score(edition=2024).unavailable) == ["ranking"]
    with pytest.raises(UsageError, match="no options"):
        clefkit.score(write("a.csv", "ID,Caption\na,CT.\n"), metrics=["ranking:idf=false"])


def test_images_that_a_part_leaves_out_change_neither_its_mean_nor_its_standard_error():
    values = weighted_sum([RankingPart(name="a", weight=1)], {"a": [0.0, None, 1.0, None, None]})
    assert fmean(values) == pytest.approx(0.5)
    assert pstdev(values) / 5**0.5 == pytest.approx(pstdev([0, 1]) / 2**0.5)


def test_a_track_is_estimated_from_its_own_images(estimate):
    labels = {"a": "A cyst.", "b": "CT.", "c": "A cyst.", "d": "CT."}
    tracks = {"a": "one", "b": "one", "c": "two", "d": "three"}
    assert estimate(labels | {"c": "None."}, labels, tracks=tracks).tracks == {
        "one": {"ranking": pytest.approx((0.6 + 1 + 0.3) / 6 + (0.2 + 1) / 4)},
        "two": {"ranking": pytest.approx((0.6 + 0.3) / 6)},
        "three": {},  # No reference names a concept.
    }


def test_the_commands_name_the_parts(cli, models, sample):
    gold = sample / "valid_captions.csv"
    assert "--metric ranking" in clefkit.score(gold, data=sample).unavailable["overall"]
    parts = cli("score", gold, "--data", sample, "--metric", "ranking", "--json").json["ranking"]
    assert (parts[4]["stand_in"], parts[4]["weight"]) == ("entailment:informative=true", 0.25)

    ids = clefkit.score(gold, data=sample, metrics=["rouge1"]).ids
    vague = write("vague.csv", "ID,Caption\n" + "".join(f"{key},An image.\n" for key in ids))
    result = clefkit.compare([gold, vague], data=sample, metrics=["ranking"], resamples=200)
    best, worst = (system.estimates["ranking"] for system in result.systems)
    assert worst.difference == pytest.approx(worst.score - best.score)
    assert worst.difference_interval[1] < 0
    for form in ("markdown", "latex"):
        table = result.render(form).replace("\\", "")
        assert "0.250 x entailment:informative=true for alignscore" in table
        assert "for medcat, without bleurt." in table


def test_a_report_ranks_the_images_by_the_estimate_if_that_is_named_first(models, sample):
    gold, metrics = sample / "valid_captions.csv", ["ranking", "rouge1"]
    page = clefkit.report([gold], data=sample, metrics=metrics, resamples=200, out="a.html").file
    assert "Each image&#39;s ranking," in page.read_text()


def test_estimates_with_different_parts_are_not_compared(models, sample, monkeypatch):
    def only_once(metric, evaluation, reporter):
        if models.pop("bleurt", None) is None:
            raise UnavailableError("It cannot run.")
        return [0.2] * len(evaluation.ids)

    models["bleurt"] = 0.2
    write("hub/models--lucadiliello--BLEURT-20-D12/refs/main", "abc")
    monkeypatch.setattr(find("metric", "bleurt").cls, "compare", only_once)
    gold = sample / "valid_captions.csv"
    with pytest.raises(ClefkitError, match="signatures of ranking differ"):
        clefkit.compare([gold, write("b.csv", gold.read_text())], data=sample, metrics=["ranking"])
