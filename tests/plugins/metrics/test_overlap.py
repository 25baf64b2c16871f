"""The metrics that count shared words, against the organisers' values and the usual packages."""

import json
import subprocess
import sys
from itertools import takewhile
from types import SimpleNamespace

import nltk
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nltk.corpus.reader import WordNetCorpusReader
from nltk.corpus.util import LazyCorpusLoader
from nltk.stem.snowball import SnowballStemmer
from nltk.tokenize import TreebankWordTokenizer
from nltk.translate.bleu_score import sentence_bleu
from rouge_score.rouge_scorer import RougeScorer

from clefkit.api import Evaluation, Reporter, UnavailableError, clean_caption
from clefkit.data.tables.reader import read_table
from clefkit_plugins.metrics.overlap import Bleu, Bleu1, Cider, Meteor, Rouge1
from clefkit_plugins.metrics.text import STOP_WORDS, content_words, without_punctuation
from support import TESTS

CONFORMANCE = TESTS / "conformance" / "captions"

WORDS = ["CT", "ct.", "lesion", "lesions", "the", "T2-weighted", "3.5", "Sjögren", "µm", "cannot"]
captions = st.lists(
    st.sampled_from(WORDS[:4]) | st.sampled_from(WORDS) | st.text(max_size=4), max_size=14
).map(" ".join)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def measure(metric, predicted, gold):
    ids = [str(row) for row in range(len(gold))]
    return metric.measure(Evaluation(ids=ids, predicted=predicted, gold=gold), Reporter())


def measure_conformance_run(metric):
    run, gold = (read_table(CONFORMANCE / name).labels for name in ("run.csv", "gold.csv"))
    return measure(metric, [run[image] for image in gold], list(gold.values()))


def score(metric, predicted, gold):
    return measure(metric, [predicted], [gold])[0]


def rouge_score(predicted, gold):
    return RougeScorer(["rouge1"]).score(gold, predicted)["rouge1"].fmeasure


def cut_at_first_zero(precisions, **_):
    return list(takewhile(lambda precision: precision.numerator, precisions))


@pytest.mark.parametrize(
    ("metric", "key"), [(Bleu(), "bleu (2021)"), (Rouge1(), "rouge1 (2023-2026)")]
)
def test_matches_the_organisers_values(metric, key):
    expected = json.loads((CONFORMANCE / "expected.json").read_text())[key]
    values = measure_conformance_run(metric)
    assert values == pytest.approx(expected["per_image"], abs=1e-6)
    assert sum(values) / len(values) == pytest.approx(expected["mean"], abs=1e-6)


@seeded
@given(captions, captions.filter(bool))
def test_rouge1_equals_rouge_score(predicted, gold):
    expected = rouge_score(clean_caption(predicted), clean_caption(gold))
    assert score(Rouge1(), predicted, gold) == pytest.approx(expected, abs=1e-12)


@seeded
@given(captions, captions.filter(content_words))
def test_rouge1_of_2022_equals_rouge_score(predicted, gold):
    expected = rouge_score(" ".join(content_words(predicted)), " ".join(content_words(gold)))
    value = score(Rouge1(cleaning="stopwords"), predicted, gold)
    assert value == pytest.approx(expected, abs=1e-12)


def test_the_cleanings_differ_in_numbers_and_stop_words():
    assert score(Rouge1(), "the 3 cysts", "a 5 cysts") == pytest.approx(2 / 3)
    assert score(Rouge1(cleaning="stopwords"), "the 3 cysts", "a 5 cysts") == 0.5


def test_rouge1_loses_letters_outside_ascii_as_the_official_one_does():
    assert score(Rouge1(), "Sjögren µm", "sj gren m") == 1
    assert score(Rouge1(), "µ", "µ") == 0


@seeded
@given(captions, captions.filter(content_words), st.booleans())
def test_bleu_equals_nltk_cut_at_the_first_order_without_a_match(predicted, gold, stem):
    reduce = SnowballStemmer("english").stem if stem else str
    ours, theirs = (list(map(reduce, content_words(text))) for text in (predicted, gold))
    expected = sentence_bleu([theirs], ours, smoothing_function=cut_at_first_zero)
    assert score(Bleu(stem=stem), predicted, gold) == pytest.approx(expected, abs=1e-12)


@seeded
@given(st.lists(st.sampled_from([*WORDS, "Gonna", "wanna", "lemme", " ", " ", "“", "'", "—"])))
def test_content_words_are_treebank_tokens(pieces):
    tokens = TreebankWordTokenizer().tokenize(without_punctuation("".join(pieces).lower()))
    assert content_words("".join(pieces)) == [word for word in tokens if word not in STOP_WORDS]


def test_curly_quotes_and_dashes_stay_inside_words_as_in_nltk_3_2_2():
    assert content_words("The “halo” of L4\u2013L5 cannot") == ["“halo”", "l4\u2013l5"]


@seeded
@given(captions, captions.filter(bool))
def test_bleu1_equals_nltk(predicted, gold):
    expected = sentence_bleu(
        [clean_caption(gold).split()], clean_caption(predicted).split(), weights=(1,)
    )
    assert score(Bleu1(), predicted, gold) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("metric", "emptied_by_cleaning"),
    [(Bleu(), 1), (Rouge1(cleaning="stopwords"), 1), (Rouge1(), 0), (Bleu1(), 0)],
)
def test_empty_texts(metric, emptied_by_cleaning):
    values = measure(metric, ["", "", "cyst", "..."], ["", "cyst", "", "\u202f"])
    assert values == [1, 0, 0, emptied_by_cleaning]


def test_bleu_needs_no_nltk_data_and_the_others_no_nltk():
    script = """
import sys
from clefkit.api import Evaluation, Reporter
from clefkit_plugins.metrics.overlap import Bleu, Bleu1
from clefkit_plugins.metrics.overlap import Rouge1

pair = Evaluation(ids=["a"], predicted=["The cysts."], gold=["A cyst."])
for metric in Rouge1(), Rouge1(cleaning="stopwords"), Bleu1(), Bleu(stem=False):
    metric.measure(pair, Reporter())
assert "nltk" not in sys.modules
import nltk
nltk.data.path.clear()
assert Bleu().measure(pair, Reporter()) == [1]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_cider_matches_the_coco_evaluator():
    # From pycocoevalcap 1.2, on the cleaned texts.
    expected = [
        10.0, 1.6425037, 1.7902039, 1.5432973, 0.2810456, 0.0, 0.0, 0.0, 0.0, 2.6081125, 1.9010006,
        5.0, 2.5, 0.9977317, 0.3482808, 0.8353721, 0.0019251, 0.0253623, 0.5273349, 7.0474161,
    ]  # fmt: skip
    assert measure_conformance_run(Cider()) == pytest.approx(expected, abs=1e-6)


def test_cider_gives_no_score_for_one_image():
    with pytest.raises(UnavailableError, match="several images"):
        score(Cider(), "a liver cyst", "a liver cyst")


def test_meteor_matches_words_then_stems_then_synonyms(monkeypatch):
    tumor = SimpleNamespace(lemmas=lambda: [SimpleNamespace(name=lambda: "tumor")])
    wordnet = SimpleNamespace(
        ensure_loaded=lambda: None, synsets=lambda word: [tumor] if word == "neoplasm" else []
    )
    monkeypatch.setitem(vars(sys.modules["nltk.corpus"]), "wordnet", wordnet)
    values = measure(Meteor(), ["2 Cysts, neoplasm", "", ""], ["3 cyst tumor seen", "cyst", ""])
    precision, recall, chunks_per_match = 3 / 3, 3 / 4, 1 / 3
    mean = precision * recall / (0.9 * precision + 0.1 * recall)
    assert values == pytest.approx([mean * (1 - 0.5 * chunks_per_match**3), 0, 1])


@pytest.mark.parametrize("damaged", [False, True])
def test_meteor_asks_for_wordnet_before_any_word_needs_it(monkeypatch, tmp_path, damaged):
    if damaged:
        (tmp_path / "corpora").mkdir()
        (tmp_path / "corpora" / "wordnet.zip").write_bytes(b"PK cut off")
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    not_yet_loaded = LazyCorpusLoader("wordnet", WordNetCorpusReader, None)
    monkeypatch.setitem(vars(sys.modules["nltk.corpus"]), "wordnet", not_yet_loaded)
    with pytest.raises(UnavailableError, match=r"python -m nltk\.downloader wordnet"):
        score(Meteor(), "cyst", "cyst")


def test_a_cider_judge_takes_rarity_from_its_corpus():
    gold = ["Chest X-ray shows a mass", "CT shows a cyst", "MRI of the knee", ""]
    predicted = ["Chest film shows a mass", "CT of a cyst", "", ""]
    judge = Cider().judge(gold, Reporter())
    pairs = zip(predicted, gold, strict=True)
    singly = [judge(Evaluation(ids=["1"], predicted=[a], gold=[b]))[0] for a, b in pairs]
    assert singly == measure(Cider(), predicted, gold)
    assert min(singly[:2]) > 0
