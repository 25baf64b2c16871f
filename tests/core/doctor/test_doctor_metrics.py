"""`clefkit doctor --metric`."""

from pathlib import Path

import nltk
import pytest
from huggingface_hub import constants

import clefkit
from clefkit_plugins.metrics import hub
from support import write
from support.tiny_metric_models.text_pairs import write_alignscore, write_nli, write_punkt


@pytest.fixture(autouse=True)
def _empty_hub(_offline_hub, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.delenv("CLEFKIT_MEDCAT_PACK", raising=False)


def states(*metrics, **arguments):
    found = clefkit.diagnose(metrics=metrics, **arguments).metrics
    return {needs.metric: needs.ready or needs.problem for needs in found}


def test_ranking_and_overall_stand_for_their_parts(cli):
    assert states("ranking", "f1") == {
        **dict.fromkeys(["bertscore", "clipscore", "entailment"]),
        **dict.fromkeys(["rouge1", "concept_f1", "f1"], True),
    }
    assert "CLEFKIT_MEDCAT_PACK" in states("overall")["medcat"]
    (needs,) = cli("doctor", "--metric", "ranking", "--edition", "2024", "--json").json["metrics"]
    assert needs["models"] == ["distilbert/distilbert-base-uncased"]


def test_only_download_fetches_a_model_even_if_a_part_is_here(monkeypatch):
    model = Path("hub/models--cross-encoder--nli-MiniLM2-L6-H768")
    write(model / "refs/main", "abc")
    write(model / "snapshots/abc/config.json", "{}")
    real = hub._download

    def download(*arguments):
        if constants.HF_HUB_OFFLINE:
            return real(*arguments)
        return write_nli(model / "snapshots/abc")

    monkeypatch.setattr(hub, "_download", download)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert states("entailment") == {"entailment": None}
    assert states("entailment", download=True) == {"entailment": True}
    assert states("entailment") == {"entailment": True}


def test_download_fetches_nltks_data_once(monkeypatch, tmp_path):
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    spec = f"alignscore:model={write_alignscore(tmp_path)}"
    assert "punkt_tab" in states(spec)["alignscore"]

    def refuse(name, **options):
        raise ValueError("no network")

    monkeypatch.setattr(nltk, "download", refuse)
    assert "no network" in states(spec, download=True)["alignscore"]
    for download in (lambda name, **options: write_punkt(tmp_path), refuse):
        monkeypatch.setattr(nltk, "download", download)
        assert states(spec, download=True) == {"alignscore": True}


def test_a_recipe_lists_the_models_of_its_objective_for_the_edition_of_its_data(cli):
    def listed(*flags):
        flags += ("--captioner", "constant", "--ensemble", "consensus:tune_for=objective")
        return [needs["metric"] for needs in cli("doctor", *flags, "--json").json["metrics"]]

    write("data/train_captions.csv", "ID,Caption\nImageCLEFmedical_Caption_2023_train_000001,CT.\n")
    assert listed() == ["bertscore", "clipscore", "entailment"]
    assert listed("--data", "data") == listed("--edition", "2023") == ["bertscore"]
    assert listed("--set", "objective=rouge1") == []


def test_download_fetches_an_objectives_model_again_though_the_stage_is_prepared(monkeypatch):
    model = Path("hub/models--cross-encoder--nli-MiniLM2-L6-H768")
    fetched = []

    def download(source, *_):
        fetched.append(source)
        write(model / "snapshots/abc/config.json", "{}")
        return write_nli(model / "snapshots/abc")

    monkeypatch.setattr(hub, "_download", download)
    recipe = clefkit.Recipe(captioners=["constant"], ensemble="consensus:tune_for=entailment")
    for _ in range(2):
        fetched.clear()
        assert [needs.ready for needs in clefkit.diagnose(recipe, download=True).metrics] == [True]
        assert fetched
