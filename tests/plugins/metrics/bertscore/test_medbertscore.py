"""`medbertscore`, on a tiny random encoder and the stand-in for MedCAT."""

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import clefkit
from clefkit.api import Evaluation, Reporter, UnavailableError
from clefkit_plugins.metrics.medbertscore import MedBertScore
from clefkit_plugins.metrics.medcat import PACK_VARIABLE
from support import TESTS
from support.tiny_metric_models.bertscore import DEBERTA, ROBERTA, write_model
from support.tiny_metric_models.medcat import CONCEPTS, install_stand_in, make_pack

# Stars enclose the entities. `arrow` is a concept of no medical type, and so is `man` here.
PAIRS = [
    ("*liver* with a *cyst*", "the *cyst* in the *liver*"),
    ("the arrow in a man", "no *pneumonia*"),
    ("  a *cyst* ", "the *cyst* in the *liver*"),
]


@pytest.fixture
def pack(tmp_path, monkeypatch):
    install_stand_in(monkeypatch)
    return make_pack(tmp_path / "pack", "own", [*CONCEPTS, ("C6", "man", "T098")])


def measure(metric, pairs):
    predicted, gold = (
        [text.replace("*", "") for text in side] for side in zip(*pairs, strict=True)
    )
    return metric.measure(Evaluation(ids=gold, predicted=predicted, gold=gold), Reporter())


def plain_f1(folder, pair, space):
    """Compute it from the definition, with each word tokenized alone."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    vectors, weights = [], []
    for text in pair:
        ids, own = [], []
        for at, word in enumerate(text.split()):
            spaced = (" " if at else space) + word.strip("*")
            for token in tokenizer.tokenize(spaced):
                ids.append(tokenizer.convert_tokens_to_ids(token))
                own.append(2.0 if "*" in word and token != "Ġ" else 1.0)
        ids = torch.tensor([[tokenizer.cls_token_id, *ids, tokenizer.sep_token_id]])
        vectors.append(model(ids, output_hidden_states=True).hidden_states[2][0, 1:-1].detach())
        weights.append(torch.tensor(own) / sum(own))
    cosines = torch.cosine_similarity(vectors[0][:, None], vectors[1][None], dim=2)
    precision, recall = cosines.amax(1) @ weights[0], cosines.amax(0) @ weights[1]
    return float(2 * precision * recall / (precision + recall))


@pytest.mark.parametrize(("architecture", "space"), [(DEBERTA, ""), (ROBERTA, " ")])
def test_it_agrees_with_a_plain_computation(tmp_path, pack, architecture, space):
    folder = write_model(tmp_path / "model", architecture)
    values = measure(MedBertScore(model=str(folder), layer=2, pack=pack), PAIRS)
    assert values == pytest.approx([plain_f1(folder, pair, space) for pair in PAIRS], abs=1e-5)


def test_empty_and_truncated_texts(tmp_path, pack):
    metric = MedBertScore(model=str(write_model(tmp_path / "model", ROBERTA)), layer=2, pack=pack)
    pairs = [("", "liver"), ("liver", " "), ("", ""), ("a cyst " * 40, "a cyst " * 50)]
    assert measure(metric, pairs) == pytest.approx([0, 0, 1, 1])


def test_without_a_pack_it_fetches_no_encoder(monkeypatch):
    monkeypatch.delenv(PACK_VARIABLE, raising=False)
    with pytest.raises(UnavailableError, match="medbertscore:pack=PATH"):
        measure(MedBertScore(), PAIRS)


def test_its_signature_names_both_models_and_is_unofficial(model, pack):
    gold, spec = TESTS / "inputs/captions/gold.csv", f"medbertscore:model={model},layer=2"
    result = clefkit.score(gold, gold=gold, edition=2027, metrics=[f"{spec},pack={pack}"])
    parts = [part.partition("-")[0] for part in result.signatures["medbertscore"].split("|")]
    assert parts[1:] == ["layer:2", "model:sha256", "pack:sha256", "revision:1", "unofficial"]
    assert MedBertScore.pickle_options == ("pack",)
