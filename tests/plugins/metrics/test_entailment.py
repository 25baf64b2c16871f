"""`entailment`, on a tiny random classifier."""

from statistics import fmean

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from clefkit.api import Evaluation, Reporter, UnavailableError, UsageError
from clefkit_plugins.metrics.entailment import Entailment
from support.tiny_metric_models.text_pairs import write_nli


def measure(folder, *pairs, **options):
    gold, predicted = zip(*pairs, strict=True)
    evaluation = Evaluation(ids=gold, predicted=predicted, gold=gold)
    return Entailment(model=str(folder), **options).measure(evaluation, Reporter())


def plainly(folder, index=1):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def probability(premise, claim):
        with torch.no_grad():
            logits = model(**tokenizer(premise, claim, return_tensors="pt")).logits
        return logits.softmax(dim=-1)[0, index].item()

    return probability


@pytest.mark.parametrize(
    ("classes", "label", "index"),
    [
        (("contradiction", "entailment", "neutral"), "auto", 1),
        (("CONTRADICTION", "NEUTRAL", "ENTAILMENT"), "auto", 2),
        (("not_entailment", "Entailment"), "auto", 1),
        (("LABEL_0", "LABEL_1"), "label_0", 0),
    ],
)
def test_the_value_is_the_mean_over_the_captions_sentences(tmp_path, classes, label, index):
    entails = plainly(write_nli(tmp_path, classes), index)
    pairs = [("ct of a lung", "A cyst. No mass."), ("mri", "head"), ("mri", " "), ("", "ct")]
    both = fmean(entails("ct of a lung", claim) for claim in ("A cyst.", "No mass."))
    expected = [both, entails("mri", "head"), 0, entails("", "ct")]
    assert measure(tmp_path, *pairs, label=label) == pytest.approx(expected, abs=1e-6)


def test_long_texts_are_split_so_that_no_token_is_lost(tmp_path):
    entails = plainly(write_nli(tmp_path))
    letters = list("thequickbrownfoxjumpsoverthelazydogandrunsfaraway")

    def text(start, end):
        return " ".join(letters[start:end])

    # Of 37 free positions, `cysts` leaves 32 for chunks, which overlap by 8.
    best = max(entails(text(0, 32), "cysts"), entails(text(24, None), "cysts"))
    mean = fmean(entails("ct", text(start, start + 18)) for start in (0, 18, 36))
    values = measure(tmp_path, (text(0, None), "cysts"), ("ct", text(0, None)))
    assert values == pytest.approx([best, mean], abs=1e-6)


@pytest.mark.parametrize("classes", [("LABEL_0", "LABEL_1"), ("entailment",)])
def test_a_model_without_a_class_for_entailment_is_refused(tmp_path, classes):
    with pytest.raises(UsageError, match=rf"they are {classes[0]}.*label=NAME"):
        measure(write_nli(tmp_path, classes), ("ct", "ct"))


def test_a_model_without_its_head_is_refused(tmp_path):
    file = write_nli(tmp_path) / "pytorch_model.bin"
    torch.save({key: value for key, value in torch.load(file).items() if "bert" in key}, file)
    with pytest.raises(UnavailableError, match=r"missing, such as classifier\.bias"):
        measure(tmp_path, ("ct", "ct"))
