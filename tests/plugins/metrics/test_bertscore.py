import json
import os
import shutil
import sqlite3
import string
import weakref
from contextlib import closing

import numpy as np
import pytest
import torch

from clefkit import registry
from clefkit.api import Evaluation, Reporter, UnavailableError, UsageError
from clefkit.data.tables.reader import read_table
from clefkit_plugins.metrics.bertscore import matching
from clefkit_plugins.metrics.bertscore.encoder import TokenEncoder, batches
from clefkit_plugins.metrics.bertscore.metric import BertScore
from clefkit_plugins.metrics.cache import VectorCache
from support import TESTS, Recorder
from support.tiny_metric_models.bertscore import DEBERTA, ROBERTA, write_model

CONFORMANCE = TESTS / "conformance" / "captions"
PAIRS = [
    ("Chest X-ray showing pleural effusion", "Chest radiograph with a left pleural effusion."),
    ("A 12 mm nodule (arrow).", "A 3.5 cm mass in the right upper lobe (arrow)."),
    ("  the  liver , on CT ", "Ultrasound of the liver"),
    ("ct", "Knee MRI."),
    ("A cyst. " * 110 + "A stent in the artery.", "A stent in the artery"),  # Past 512 tokens.
]
CANDIDATES, REFERENCES = map(list, zip(*PAIRS, strict=True))


def score(model, predicted=CANDIDATES, gold=REFERENCES, cache=None, reporter=None, **options):
    ids = list(map(str, range(len(gold))))
    evaluation = Evaluation(ids=ids, predicted=predicted, gold=gold, cache=cache)
    metric = BertScore(model=str(model), **{"layer": 2} | options)
    return metric.measure(evaluation, reporter or Reporter())


def sentences(count, seed):
    random = np.random.RandomState(seed)
    letters = list(string.ascii_lowercase)
    return ["".join(random.choice(letters, random.randint(8, 20))) for _ in range(count)]


def query(cache, statement, *values):
    with closing(sqlite3.connect(cache / "references.sqlite")) as database, database:
        return database.execute(statement, values).fetchall()


def entries(cache):
    return query(cache, "SELECT key, vector FROM vectors")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("deberta"))


@pytest.fixture
def encoded(monkeypatch):
    """Every text that goes through a model."""
    texts = []
    encode_batch = TokenEncoder._encode_batch

    def spy(self, batch):
        texts.extend(batch)
        return encode_batch(self, batch)

    monkeypatch.setattr(TokenEncoder, "_encode_batch", spy)
    return texts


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


def test_idf_from_one_reference_scores_0_with_a_warning(model):
    reporter = Recorder()
    assert score(model, ["chest ct"], ["knee mri"], reporter=reporter) == [0]
    assert "idf=false" in reporter.warnings[0]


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
    weights = matching.TokenWeights({}, 1.0)
    assert matching.greedy_f1(((1,), (2, 3)), vectors, weights) == pytest.approx(-0.6)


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
    greedy_f1 = matching.greedy_f1

    def spy(pair, vectors, weights):
        alive.update({id(one): one for one in vectors.values()})
        held.append(sum(map(len, alive.values())))
        return greedy_f1(pair, vectors, weights)

    monkeypatch.setattr(matching, "greedy_f1", spy)
    monkeypatch.setattr(matching, "_TOKENS_IN_MEMORY", 200)
    assert score(model, predicted, gold, tmp_path) == pytest.approx(expected, abs=1e-6)
    assert len(encoded) == len({*predicted, *gold})
    assert max(held) < 450 < sum(map(len, encoded)) / 5


def test_cached_references_are_not_encoded_again(model, tmp_path, encoded):
    first = score(model, cache=tmp_path / "new")
    encoded.clear()
    assert score(model, cache=tmp_path / "new") == first
    assert len(encoded) == len(CANDIDATES)
    assert len(entries(tmp_path / "new")) == len(REFERENCES)


def test_the_cache_serves_no_other_layer_or_changed_model(tmp_path):
    model, cache = write_model(tmp_path / "model"), tmp_path / "cache"
    before = score(model, cache=cache)
    assert score(model, cache=cache, layer=1) == score(model, layer=1)
    # The same size and, as after `cp -p`, the same modification time.
    weights = model / "pytorch_model.bin"
    status = weights.stat()
    shutil.copyfile(write_model(tmp_path / "other", seed=1) / weights.name, weights)
    if os.name != "nt":
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert score(model, cache=cache) == score(model) != before


def test_damaged_entries_are_encoded_again_and_mended(model, tmp_path, encoded):
    expected = score(model, cache=tmp_path)
    emptied, cut, zeroed, swapped, whole = entries(tmp_path)
    damage = {emptied: b"", cut: cut[1][:100], zeroed: bytes(len(zeroed[1])), swapped: whole[1]}
    for (key, _), vector in damage.items():
        query(tmp_path, "UPDATE vectors SET vector = ? WHERE key = ?", vector, key)
    for encoded_again in (4, 0):
        encoded.clear()
        assert score(model, cache=tmp_path) == pytest.approx(expected, abs=1e-6)
        assert len(encoded) == len(CANDIDATES) + encoded_again


def test_a_full_cache_keeps_what_fits(model, tmp_path, encoded):
    predicted, gold, reporter = ["ct"] * 10, sentences(10, seed=1), Recorder()
    score(model, predicted, gold, tmp_path, reporter, cache_gb=31e-6)  # Six entries of 5,000 bytes.
    assert "Raise cache_gb" in reporter.notes[0]
    encoded.clear()
    score(model, predicted, gold, tmp_path, cache_gb=31e-6)
    assert (len(entries(tmp_path)), len(encoded)) == (6, 1 + 4)
    score(model, predicted, gold, tmp_path, cache_gb=11e-6)
    assert len(entries(tmp_path)) == 2


def test_the_longest_unused_references_make_room(model, tmp_path, encoded):
    def encodes(seed):
        encoded.clear()
        score(model, ["ct"] * 3, sentences(3, seed), tmp_path, cache_gb=31e-6)
        return len(encoded) - 1

    assert [encodes(seed) for seed in (1, 2, 1, 3, 1, 2)] == [3, 3, 0, 3, 0, 3]


def test_a_size_of_0_turns_the_cache_off(model, tmp_path):
    assert score(model, cache=tmp_path / "cache", cache_gb=0) == score(model)
    assert not (tmp_path / "cache").exists()


def test_a_second_scorer_uses_the_cache_while_the_first_has_it_open(model, tmp_path, encoded):
    score(model, CANDIDATES[:2], REFERENCES[:2], tmp_path)
    expected, reporter = score(model), Recorder()
    encoded.clear()
    with closing(VectorCache(tmp_path / "references.sqlite", 10**9, "other", [], Reporter())):
        assert score(model, cache=tmp_path, reporter=reporter) == pytest.approx(expected, abs=1e-6)
    assert (len(encoded), len(entries(tmp_path)), reporter.warnings) == (5 + 3, 5, [])


def test_a_cache_that_cannot_be_made_does_not_lose_the_score(model, tmp_path):
    (tmp_path / "file").touch()
    reporter = Recorder()
    assert score(model, cache=tmp_path / "file" / "cache", reporter=reporter) == score(model)
    (warning,) = reporter.warnings
    assert "cannot be written" in warning


def test_a_full_disk_does_not_lose_the_score(model, tmp_path, monkeypatch):
    def connect(*arguments, connect=sqlite3.connect, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA max_page_count = 8")  # Room for the empty tables only.
        return database

    monkeypatch.setattr(sqlite3, "connect", connect)
    reporter = Recorder()
    assert score(model, cache=tmp_path, reporter=reporter) == score(model)
    (warning,) = reporter.warnings
    assert "disk is full" in warning


def test_a_damaged_file_does_not_lose_the_score(model, tmp_path):
    expected, reporter = score(model, cache=tmp_path), Recorder()
    os.truncate(tmp_path / "references.sqlite", 5000)
    assert score(model, cache=tmp_path, reporter=reporter) == expected
    (warning,) = reporter.warnings
    assert "delete it" in warning


def test_the_cache_files_of_the_first_release_are_removed(model, tmp_path):
    for name in ("0123.vectors", "writer.lock"):
        (tmp_path / name).touch()
    score(model, cache=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["references.sqlite"]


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
