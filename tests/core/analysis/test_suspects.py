"""Doubtful training labels."""

import csv
from pathlib import Path

import numpy as np
import pytest

from clefkit.analysis.reporting.label_noise import doubts
from support import build, rows, write
from support.reports import CT, XRAY, report, section, table, text

KNN = "knn:backbone=test_resnet,weights=none,image_size=32"


def suspects():
    with Path("suspects.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def in_folds(count):
    return [list(range(start, count, 5)) for start in range(5)]


@pytest.fixture
def swapped(data):
    """Five CT images are labelled as X-rays, in their concepts and in their captions."""
    concepts, captions = (data / f"train_{task}.csv" for task in ("concepts", "captions"))
    labels = dict(line.split(",") for line in concepts.read_text().splitlines())
    chosen = [key for key, cuis in labels.items() if CT in cuis][:5]
    labels |= {key: labels[key].replace(CT, XRAY) for key in chosen}
    write(concepts, "".join(f"{key},{cuis}\n" for key, cuis in labels.items()))
    with captions.open(newline="") as file:
        texts = dict(csv.reader(file)) | dict.fromkeys(chosen, "=Ultrasound <b>")
    with captions.open("w", newline="") as file:
        csv.writer(file).writerows(texts.items())
    return set(chosen)


def test_flipped_labels_are_doubted_and_labels_that_no_image_shows_are_not():
    rng = np.random.default_rng(0)
    features = rng.standard_normal((1000, 20), np.float32)
    shown, unshown = rng.random((2, 1000)) < [[0.3], [0.02]]
    features[:, 0] += 6 * shown
    shown[:10] ^= True
    found = doubts(features, np.column_stack([shown, unshown]), in_folds(1000))
    assert set(np.argsort(-found[:, 0])[:10]) == set(range(10))
    assert found[:, 1].max() < 1 < found[:10, 0].min()


def test_no_image_is_judged_by_a_model_that_saw_it():
    """With more features than images, such a model would know every label, and doubt the flips."""
    rng = np.random.default_rng(0)
    features = np.hstack([np.eye(200, dtype=np.float32) * 3, np.zeros((200, 1), np.float32)])
    labels = rng.random(200) < 0.5
    features[:, -1] = np.where(labels, 1, -1)
    labels[:5] ^= True
    assert doubts(features, labels[:, None], in_folds(200))[:5].min() > 2


def test_a_frozen_backbone_s_report_has_the_suspects_unasked(data, swapped, cli):
    build(data, KNN, name="near")
    assert "Doubtful training labels" not in report("near").left_out
    assert all(key in text(section("doubtful-training-labels")) for key in swapped)
    assert cli("report", "near", "--out", "report.html", "--suspects", "suspects.csv").code == 0
    ranked = suspects()
    assert {row["ID"] for row in ranked[:5]} == swapped
    assert XRAY in ranked[0]["doubted"]
    assert CT in ranked[0]["suggested"]
    assert sorted(row["ID"] for row in ranked) == sorted(rows(data / "train_concepts.csv"))


def test_a_fine_tuned_run_computes_features_only_when_asked(data, swapped):
    build(data, "cnn:backbone=test_resnet,weights=none,image_size=32,epochs=1", name="tuned")
    assert "--suspects" in report("tuned").left_out["Doubtful training labels"]
    report("tuned", suspects="suspects.csv")
    assert {row["ID"] for row in suspects()[:5]} == swapped


def test_captions_are_doubted_by_their_words_and_stay_text(data, swapped, reporter):
    gold = rows(data / "valid_captions.csv")
    file = write("a.csv", "ID,Caption\n" + "".join(f"{key},a scan\n" for key in gold))
    report(file, data=data, suspects="suspects.csv", reporter=reporter)
    assert any("thumbnails" in warning for warning in reporter.warnings)
    first = [row for row in suspects()[:20] if row["ID"] in swapped]
    assert len(first) == len(swapped)
    assert (first[0]["doubted"], first[0]["label"]) == ("ultrasound", "'=Ultrasound <b>")
    assert "=Ultrasound &lt;b&gt;" in section("doubtful-training-labels")


def test_suspects_overwrite_nothing_and_need_the_data(data, cli):
    build(data, "frequent", name="base")
    line = ["report", "base", "--out", "report.html", "--suspects"]
    assert cli(*line, data / "train_concepts.csv").code == 2
    assert cli(*line, "both.csv", "--concept-table", "both.csv").code == 2
    alone = table("a.csv", "CUIs", [CT]), "--gold", table("gold.csv", "CUIs", [CT])
    assert "--data" in cli("report", *alone, *line[2:], "suspects.csv").err
    assert not Path("report.html").exists()
