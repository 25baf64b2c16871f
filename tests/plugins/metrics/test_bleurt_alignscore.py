"""The two metrics that read a pair of texts at once, on tiny models in the published layouts."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import nltk
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from clefkit.api import Evaluation, Reporter, UnavailableError
from clefkit_plugins.metrics import alignscore, text_pairs
from clefkit_plugins.metrics.alignscore import AlignScore
from clefkit_plugins.metrics.bleurt import Bleurt
from support.tiny_metric_models.text_pairs import (
    CHECKPOINT,
    write_alignscore,
    write_bleurt,
    write_pieces,
    write_punkt,
)


def prose(seed, words, per_sentence=10**6, names="axial ct of the left lung with a mass cyst"):
    drawn = np.random.RandomState(seed).choice(names.split(), words)
    parts = (drawn[start : start + per_sentence] for start in range(0, words, per_sentence))
    return " ".join(" ".join(part).capitalize() + "." for part in parts)


# Reference, candidate. The tiny tokenizers give about one token for each character.
CASES = {
    "same": ("Chest CT", "Chest CT"),
    "cleaning": ("T2-weighted MRI: a 3.5 cm mass (arrow).", "t1 weighted mri, 12 mm"),
    "not ascii": ("Sjögren\u2019s, 20 \u00d7 15 µm", "sjogren's \ufb01brosis  on\tCT "),
    "sentences": ("Axial CT. A cyst vs. a mass.", "Left lung. A mass vs. a cyst! Is it CT?"),
    "special tokens": ("A <s> and [SEP] mark", "A </s> <pad> [CLS] mark"),
    "punctuation only": ("Knee MRI.", "..."),
    "empty reference": ("", "Plain radiograph."),
    "blank reference": ("\u202f", "Plain radiograph."),
    "long reference": (prose(1, 200), "A mass of the left lung."),
    "long candidate": ("A mass of the left lung.", prose(2, 200)),
    "both long": (prose(3, 150), prose(4, 200)),
    "both long, reference longer": (prose(4, 200), prose(3, 150)),
    "349 words": (prose(5, 349, 50, "the ct"), prose(6, 12, 4)),
    "350 words": (prose(5, 350, 50, "the ct"), prose(6, 12, 4)),
    "claim just fits": (prose(7, 100), "a" * 507),
    "claim just too long": (prose(7, 100), "a" * 508),
    "one claim too long": (prose(8, 150), f"{prose(9, 90)} {prose(10, 200)}"),
    "too long in another batch": (
        prose(8, 150),
        f"{prose(9, 90)} {prose(11, 62, 2)} {prose(10, 200)}",
    ),
}
EMPTY_CANDIDATES = [("Pelvic radiograph.", ""), ("Pelvic radiograph.", " \u202f")]

# What bleurt-pytorch 0.0.1 and AlignScore 0.1.3 gave for these models and cases, on
# transformers 4.49, called as in the organisers' evaluator.
UPSTREAM = {
    "bleurt": [
        1.226371, 1.157682, 1.223439, 1.213547, 1.251354, 1.154884, 1.352908, 1.352908, 0.743806,
        1.395348, 1.245977, 1.246205, 1.140984, 1.140984, 1.346215, 1.346215, 1.225086, 1.225086,
    ],
    "bleurt without a projection": [0.039662, -0.500983, -0.586975],
    "bleurt of empty candidates": [0.503201, 0.503201],
    "alignscore": [
        0.227382, 0.252233, 0.258444, 0.251279, 0.265313, 0.232678, 0.245892, 0.245892, 0.261491,
        0.269335, 0.268841, 0.267363, 0.268246, 0.270957, 0.203360, 0.259820, 0.267152, 0.270420,
    ],
}  # fmt: skip


@pytest.fixture(autouse=True)
def _punkt(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(nltk.data, "path", [str(write_punkt(tmp_path_factory.mktemp("nltk")))])


@pytest.fixture
def bleurt(tmp_path):
    return Bleurt(model=str(write_bleurt(tmp_path)))


@pytest.fixture
def align(tmp_path):
    return AlignScore(model=str(write_alignscore(tmp_path)))


@pytest.fixture(params=["bleurt", "align"])
def metric(request):
    return request.getfixturevalue(request.param)


class ProgressRecorder(Reporter):
    def __init__(self):
        self.warnings, self.steps, self.total = [], [], None

    def warn(self, message):
        self.warnings.append(message)

    @contextmanager
    def progress(self, description, total):
        self.total = total
        yield self.steps.append


def score(metric, pairs=(CASES["same"],), reporter=None):
    gold, predicted = zip(*pairs, strict=True)
    ids = [str(number) for number in range(len(gold))]
    evaluation = Evaluation(ids=ids, predicted=predicted, gold=gold)
    return metric.measure(evaluation, reporter or Reporter())


def upstream(name):
    return pytest.approx(UPSTREAM[name], abs=1e-5)


def weight_file(metric):
    return Path(metric.model) / ("pytorch_model.bin" if metric.name == "bleurt" else CHECKPOINT)


@contextmanager
def edited_weights(metric):
    stored = torch.load(weight_file(metric), weights_only=True)
    yield stored.get("state_dict", stored)
    torch.save(stored, weight_file(metric))


def test_values_are_those_of_upstream(metric):
    assert score(metric, CASES.values()) == upstream(metric.name)


def test_bleurt_without_a_projection(tmp_path):
    metric = Bleurt(model=str(write_bleurt(tmp_path, embedding_size=None)))
    assert score(metric, list(CASES.values())[:3]) == upstream("bleurt without a projection")


def test_bleurt_reads_safetensors(bleurt):
    old = weight_file(bleurt)
    save_file(torch.load(old, weights_only=True), old.with_name("model.safetensors"))
    old.unlink()
    assert score(bleurt, CASES.values()) == upstream("bleurt")


def test_bleurt_rates_an_empty_candidate_as_upstream_does(bleurt):
    assert score(bleurt, EMPTY_CANDIDATES) == upstream("bleurt of empty candidates")


def test_alignscore_gives_empty_candidates_zero_and_counts_them(align):
    reporter = ProgressRecorder()
    values = score(align, [*EMPTY_CANDIDATES, CASES["same"], ("", "")], reporter)
    assert values == pytest.approx([0, 0, UPSTREAM["alignscore"][0], 1], abs=1e-5)
    assert len(reporter.warnings) == 1
    assert "(2 of 4)" in reporter.warnings[0]
    assert score(align, EMPTY_CANDIDATES) == [0, 0]


def test_small_windows_and_batches_change_no_value(metric, monkeypatch):
    monkeypatch.setattr(text_pairs, "_WINDOW", 5)
    monkeypatch.setattr(text_pairs, "_BATCH_TOKENS", 512)
    reporter = ProgressRecorder()
    values = score(metric, [case for case in CASES.values() for _ in range(2)], reporter)
    assert values[::2] == upstream(metric.name)
    assert values[1::2] == upstream(metric.name)
    assert sum(reporter.steps) == reporter.total


def test_batches_are_bounded_tight_and_free_of_repeats():
    shapes = []

    class Length(torch.nn.Module):
        def forward(self, tokens, mask, types):
            shapes.append(tokens.shape)
            return mask.sum(dim=1)

    lengths = np.random.RandomState(0).randint(3, 513, 600).tolist()
    pairs = [text_pairs.Pair((7,) * length, 2) for length in lengths]
    assert list(text_pairs.score_pairs(Length(), pairs, 0, lambda count: None)) == lengths
    assert max(rows * width for rows, width in shapes) <= 4096
    assert sum(rows for rows, _ in shapes) == len(set(lengths))
    assert sum(rows * width for rows, width in shapes) < 1.1 * sum(set(lengths))


def test_pairs_are_not_all_held_at_once():
    class Zero(torch.nn.Module):
        def forward(self, tokens, mask, types):
            return torch.zeros(len(tokens))

    pairs = (text_pairs.Pair((number,), 1) for number in range(10**5))
    next(text_pairs.score_pairs(Zero(), pairs, 0, lambda count: None))
    assert next(pairs).tokens == (4096,)


def test_half_precision_weights_run_in_full_precision(metric):
    values = []
    for dtype in (torch.float16, torch.float32):
        with edited_weights(metric) as weights:
            weights.update({key: value.to(dtype) for key, value in weights.items()})
        values.append(score(metric))
    assert values[0] == values[1]


def test_a_missing_tensor_is_refused(metric):
    with edited_weights(metric) as weights:
        del weights[next(key for key in weights if key.endswith("pooler.dense.weight"))]
    with pytest.raises(UnavailableError, match=r"lacks \w+\.pooler\.dense\.weight"):
        score(metric)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 1}, "beyond what config.json describes"),
        ({"intermediate_size": 8}, "differs from config.json in the shape"),
        ({"vocab_size": 10}, r"(spm\.model|tokenizer\.json) cannot be used"),
    ],
)
def test_files_of_different_models_are_refused(metric, change, message):
    path = Path(metric.model) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UnavailableError, match=message):
        score(metric)


def test_each_damaged_file_is_named(metric):
    paths = list(Path(metric.model).iterdir())
    assert len(paths) == 3
    for path in paths:
        whole = path.read_bytes()
        for damaged in (b"", whole[: len(whole) // 2], b"version 1\noid sha256:0\nsize 9\n"):
            path.write_bytes(damaged)
            with pytest.raises(UnavailableError, match=f"{path.name} cannot be used.*model=FOLDER"):
                score(metric)
        path.write_bytes(whole)


def test_a_folder_without_weights_is_refused(metric):
    weight_file(metric).unlink()
    with pytest.raises(UnavailableError, match=f"has no {weight_file(metric).name}"):
        score(metric)


def test_objects_are_not_unpickled(metric):
    with edited_weights(metric) as weights:
        weights["extra"] = Fraction(1, 2)
    with pytest.raises(UnavailableError, match="more than tensors"):
        score(metric)


def test_bleurt_refuses_pieces_without_its_special_tokens(bleurt):
    write_pieces(Path(bleurt.model), control_symbols=["[MASK]"])
    with pytest.raises(UnavailableError, match=r"lacks \[CLS\]"):
        score(bleurt)


def test_alignscore_fetches_only_the_small_files_of_roberta(align, tmp_path_factory, monkeypatch):
    alone = tmp_path_factory.mktemp("checkpoint")
    shutil.move(weight_file(align), alone)
    asked = {}

    def fetch(source, reporter, *, weights, settings):
        asked[source] = {*weights, *settings}
        return alone if source == "yzha/AlignScore" else Path(align.model)

    monkeypatch.setattr(alignscore, "fetch_model", fetch)
    assert score(AlignScore(), CASES.values()) == upstream("alignscore")
    assert asked == {
        "yzha/AlignScore": {CHECKPOINT},
        "FacebookAI/roberta-base": {"config.json", "tokenizer.json"},
    }


def test_the_sentence_model_is_checked_before_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    with pytest.raises(UnavailableError, match=r"python -m nltk\.downloader punkt_tab"):
        score(AlignScore(model=str(tmp_path)))


@pytest.mark.parametrize(
    ("kind", "module"), [(Bleurt, "sentencepiece"), (AlignScore, "nltk.tokenize")]
)
def test_packages_are_checked_before_the_model(kind, module, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UnavailableError, match=f'pip install "?{module.partition(".")[0]}'):
        score(kind(model=str(tmp_path)))


def test_importing_the_metrics_loads_nothing_heavy():
    code = (
        "import sys, clefkit_plugins.metrics.bleurt\n"
        "import clefkit_plugins.metrics.alignscore\n"
        "print({'torch', 'transformers', 'nltk', 'sentencepiece'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_judge_needs_its_files_only_once(metric):
    gold, predicted = CASES["same"]
    expected, judge = score(metric), metric.judge([gold], Reporter())
    shutil.rmtree(metric.model)
    assert judge(Evaluation(ids=["1"], predicted=[predicted], gold=[gold])) == expected
