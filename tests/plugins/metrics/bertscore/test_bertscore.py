import json
import os
import shutil
import weakref

import numpy as np
import pytest
import torch

from clefkit.api import Evaluation, UnavailableError, UsageError
from clefkit.data.tables.reader import read_table
from clefkit.loader import registry
from clefkit_plugins.metrics import bertscore_network
from clefkit_plugins.metrics.bertscore import BertScore
from clefkit_plugins.metrics.bertscore_network import TokenEncoder, batches
from support import TESTS, Recorder
from support.bertscore import PAIRS, REFERENCES, score, sentences
from support.tiny_metric_models.bertscore import DEBERTA, ROBERTA, write_model

CONFORMANCE = TESTS / "conformance" / "captions"


@pytest.mark.parametrize("idf", [False, True])
@pytest.mark.parametrize(
    ("name", "layer"), [("FacebookAI/roberta-base", 10), ("distilbert/distilbert-base-uncased", 5)]
)
def test_conformance(name, layer, idf):
    gold = read_table(CONFORMANCE / "gold.csv").labels
    run = read_table(CONFORMANCE / "run.csv").labels
    try:
        values = score(name, [run[key] for key in gold], list(gold.values()), layer="auto", idf=idf)
    except UnavailableError as reason:
        pytest.skip(str(reason))
    setting = "idf (2025-2026)" if idf else "no idf (2023-2024)"
    expected = json.loads((CONFORMANCE / "expected.json").read_text())
    per_image = expected[f"bertscore {name} layer {layer} {setting}"]["per_image"]
    assert values == pytest.approx(per_image, abs=1e-5)


# From bert-score 0.3.13 on transformers 4.49, called pair by pair as the organisers do. RoBERTa
# takes a leading space and is cut at its 64 positions; DeBERTa takes none and is not cut at 512.
@pytest.mark.parametrize(
    ("architecture", "idf", "expected"),
    [
        (DEBERTA, False, [0.9711612, 0.9454132, 0.8968414, 0.5212846, 0.895829]),
        (DEBERTA, True, [0.9431639, 0.9275655, 0.8251193, 0.5214903, 0.8784688]),
        (ROBERTA, False, [0.8548255, 0.8777081, 0.7976528, 0.5837944, 0.8389103]),
        (ROBERTA, True, [0.8405566, 0.8700753, 0.8023232, 0.5538378, 0.8465421]),
    ],
)
def test_tiny_models_match_bert_score(tmp_path, architecture, idf, expected):
    assert score(write_model(tmp_path, architecture), idf=idf) == pytest.approx(expected, abs=1e-5)


def test_both_spellings_of_a_model_have_one_signature():
    expected = {"model": "FacebookAI/roberta-base", "layer": 10, "idf": True}
    assert BertScore(model="roberta-base").settings() == expected
    assert BertScore(model="FacebookAI/roberta-base", layer="10", cache_gb=1).settings() == expected
    official = {"model": "microsoft/deberta-xlarge-mnli", "layer": 40, "idf": True}
    assert BertScore().settings() == official


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "someone/roberta-base"}, "No layer is known .* layer=N"),
        ({"layer": 0}, "whole number from 1, or auto"),
        ({"layer": "last"}, "whole number from 1, or auto"),
    ],
)
def test_a_layer_that_cannot_be_told_is_refused_before_any_work(options, message):
    with pytest.raises(UsageError, match=message):
        registry.configure(BertScore, options)


def test_layers_above_the_needed_one_are_dropped(model):
    assert len(TokenEncoder(model, 2).model.encoder.layer) == 2
    with pytest.raises(UsageError, match="has 3 layers"):
        score(model, layer=4)


def test_empty_texts_score_0_and_are_counted(model):
    reporter = Recorder()
    predicted, gold = ["", "ct", "...", " ", ""], ["ct", "\u202f", "mri", " ", ""]
    assert score(model, predicted, gold, reporter=reporter) == [0, 0, 0, 0, 1]
    (warning,) = reporter.warnings
    assert "4 of 5 pairs, a text is empty" in warning


def test_idf_gives_no_score_for_one_image(model):
    with pytest.raises(UnavailableError, match="idf=false"):
        score(model, ["chest ct"], ["knee mri"])


def test_a_text_with_only_tokens_of_every_reference_scores_0_with_a_warning(model):
    reporter = Recorder()
    assert score(model, ["ct", "ct mri"], ["ct", "ct mri"], reporter=reporter)[0] == 0
    assert "in 1 of 2 pairs, a text has only tokens" in reporter.warnings[0]


def test_a_tokenizer_without_a_limit_gets_a_finite_one(model):
    encoder = TokenEncoder(model, 1)
    assert [len(text) for text in encoder.tokenize(["x" * 600, "x" * 9000])] == [602, 4096]


def test_a_cut_text_is_reported(tmp_path):
    reporter = Recorder()
    score(write_model(tmp_path, ROBERTA), reporter=reporter)
    assert "1 of 5 pairs, a text reaches the limit of 64 tokens" in reporter.warnings[0]


def test_an_fp16_checkpoint_runs_in_fp32(tmp_path):
    write_model(tmp_path, DEBERTA | {"torch_dtype": "float16"}, dtype=torch.float16)
    assert {one.dtype for one in TokenEncoder(tmp_path, 2).model.parameters()} == {torch.float32}


def test_a_callers_autocast_changes_nothing(model):
    expected = score(model)
    with torch.autocast("cpu"):
        assert score(model) == expected


def test_a_pair_scores_the_same_alone_as_in_a_padded_batch(model):
    alone = [score(model, [one], [other], idf=False)[0] for one, other in PAIRS]
    assert score(model, idf=False) == pytest.approx(alone, abs=1e-6)


def test_a_negative_match_stays_negative():
    vectors = {(1,): torch.tensor([[1.0, 0]]), (2, 3): torch.tensor([[-0.6, 0.8], [-0.6, -0.8]])}
    weights = bertscore_network.TokenWeights({}, 1.0)
    assert bertscore_network.greedy_f1(((1,), (2, 3)), vectors, weights) == pytest.approx(-0.6)


def without_a_tensor(folder):
    weights = torch.load(folder / "pytorch_model.bin", weights_only=True)
    del weights["deberta.encoder.layer.1.output.dense.weight"]
    torch.save(weights, folder / "pytorch_model.bin")


def with_other_sizes(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 8}))


def without_a_tokenizer(folder):
    (folder / "vocab.json").unlink()
    (folder / "merges.txt").unlink()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_a_tensor, "missing or misshapen, such as encoder.layer.1.output"),
        (with_other_sizes, "missing or misshapen"),
        (without_a_tokenizer, "tokenizer files"),
        (lambda folder: os.truncate(folder / "pytorch_model.bin", 500), "could not be loaded"),
        (lambda folder: (folder / "config.json").unlink(), "could not be loaded"),
    ],
)
def test_an_incomplete_model_is_unavailable(tmp_path, damage, message):
    damage(write_model(tmp_path))
    with pytest.raises(UnavailableError, match=message):
        score(tmp_path)


def test_loading_prints_nothing(model, capfd):
    score(model)
    assert capfd.readouterr() == ("", "")


def test_batches_keep_to_their_budget():
    lengths = [300, *np.random.RandomState(0).randint(3, 90, 400)]
    texts = [(index,) * length for index, length in enumerate(lengths)]
    alone, *others = batches(texts, 256, 20)
    assert alone == texts[:1]
    assert sorted(text for batch in others for text in batch) == texts[1:]
    assert len(others) < 120
    for batch in others:
        padded = len(batch) * max(map(len, batch))
        assert padded <= min(256, sum(map(len, batch)) + 20)


def test_repeated_texts_are_encoded_once(model, encoded):
    score(model, ["Chest CT", "chest ct.", "knee", "hip"], ["knee", "spine", "spine", "Hip"])
    assert len(encoded) == 4


def test_memory_is_bounded_and_texts_are_still_encoded_once(model, tmp_path, encoded, monkeypatch):
    gold = sentences(150, seed=1) * 2
    predicted = sentences(60, seed=2) * 3 + ["the usual"] * 100 + gold[:20]
    expected = score(model, predicted, gold)
    encoded.clear()
    alive, held = weakref.WeakValueDictionary(), []
    greedy_f1 = bertscore_network.greedy_f1

    def spy(pair, vectors, weights):
        alive.update({id(one): one for one in vectors.values()})
        held.append(sum(map(len, alive.values())))
        return greedy_f1(pair, vectors, weights)

    monkeypatch.setattr(bertscore_network, "greedy_f1", spy)
    monkeypatch.setattr(bertscore_network, "_TOKENS_IN_MEMORY", 200)
    assert score(model, predicted, gold, tmp_path) == pytest.approx(expected, abs=1e-6)
    assert len(encoded) == len({*predicted, *gold})
    assert max(held) < 450 < sum(map(len, encoded)) / 5


def test_a_judge_loads_once_and_takes_idf_from_its_corpus(model, tmp_path):
    copy, reporter = shutil.copytree(model, tmp_path / "copy"), Recorder()
    judge = BertScore(model=str(copy), layer=2).judge(REFERENCES, reporter)
    shutil.rmtree(copy)
    singly = [
        value
        for predicted, gold in PAIRS
        for value in judge(Evaluation(ids=["1"], predicted=[predicted], gold=[gold]))
    ]
    assert singly == pytest.approx(score(model), abs=1e-5)
    assert not reporter.warnings
