"""Exact search, and the `knn` tagger and `retrieval` captioner that use it."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from clefkit.api import ClefkitError, Example, TrainingData
from clefkit.data.sample import draw_cases
from clefkit.loader import registry
from clefkit.nn import neighbours
from clefkit.nn.neighbours import l2_normalise, nearest
from support import build, rows
from support.tagging import in_step

TINY = "backbone=test_resnet,weights=none,image_size=32"


@pytest.fixture(params=["faiss", "torch"])
def library(request, monkeypatch):
    if request.param == "faiss":
        pytest.importorskip("faiss")
        monkeypatch.setattr(sys, "platform", "linux")
        monkeypatch.delattr(neighbours, "torch_search")
    else:
        monkeypatch.setitem(sys.modules, "faiss", None)


@settings(max_examples=25)
@given(st.integers(0, 99), st.integers(1, 60), st.sampled_from([1, 7, 600]), st.integers(1, 70))
def test_search_is_exact_for_any_k(library, seed, n_stored, n_queries, k):
    rng = np.random.default_rng(seed)
    vectors, queries = (l2_normalise(rng.normal(size=(n, 12))) for n in (n_stored, n_queries))
    truth = queries.astype(np.float64) @ vectors.T
    positions, products = map(np.array, zip(*nearest(vectors, queries, k), strict=True))
    best = -np.sort(-truth, axis=1)[:, :k]
    assert all(len(set(row)) == min(k, n_stored) for row in positions.tolist())
    assert positions.min() >= 0
    np.testing.assert_allclose(products, best, atol=1e-6)
    np.testing.assert_allclose(np.take_along_axis(truth, positions, 1), best, atol=1e-6)


def test_equal_neighbours_come_in_stored_order(library):
    vectors = l2_normalise(np.array([[0, 1], [1, 0], [1, 0], [1, 0]]))
    ((positions, _),) = nearest(vectors, vectors[1:2], 3)
    assert positions.tolist() == [1, 2, 3]


def test_macos_never_imports_faiss(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.delattr(neighbours, "faiss_search")
    vectors = np.eye(2, dtype=np.float32)
    assert [found[0].tolist() for found in nearest(vectors, vectors, 1)] == [[0], [1]]


@pytest.mark.parametrize(
    ("builds", "capability", "k", "serves"),
    [
        (["faiss-gpu"], (9, 0), 2048, True),
        (["faiss_gpu"], (7, 5), 5, True),
        (["faiss-gpu"], (9, 0), 2049, False),
        (["faiss-gpu"], (6, 0), 5, False),
        (["faiss-gpu-cu12"], (9, 0), 5, False),
        (["faiss-gpu", "faiss-gpu-cu12"], (9, 0), 5, False),
        (["faiss-cpu"], (8, 0), 5, False),
    ],
)
def test_on_cuda_only_metas_build_searches_and_on_the_processes_own_card(
    monkeypatch, builds, capability, k, serves
):
    faiss, cards = pytest.importorskip("faiss"), []
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(neighbours, "best_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(neighbours, "packages_distributions", lambda: {"faiss": builds})
    monkeypatch.setattr(neighbours, "torch_search", lambda stored, k: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 4)
    monkeypatch.setattr(
        faiss, "index_cpu_to_gpus_list", lambda index, gpus: cards.extend(gpus) or index
    )
    stored = np.ones((3000, 2), dtype=np.float32)
    assert list(nearest(stored, stored[:0], k)) == []
    assert cards == ([3] if serves else [])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_features_that_are_not_finite_are_refused(bad):
    with pytest.raises(ClefkitError, match="not finite"):
        l2_normalise(np.array([[1, bad]]))


@pytest.fixture
def at_angles(monkeypatch):
    """Make examples whose features are unit vectors at given angles. The digest holds the angle."""

    def features(backbone, pooling, images, context):
        angles = np.radians([float(image.digest) for image in images])
        return np.column_stack([np.cos(angles), np.sin(angles)]).astype(np.float32)

    monkeypatch.setattr(neighbours, "frozen_features", features)
    return lambda labels: [
        Example(id=label, path=Path(), digest=str(angle), concepts=(label,), caption=label.strip())
        for label, angle in labels.items()
    ]


def fit_and_predict(kind, spec, train, queries, reporter, concepts=()):
    plugin = registry.create(kind, f"{spec},{TINY}")
    data = TrainingData(train=train, tune=[], concepts=concepts)

    def work(folder, step):
        plugin.fit(data, folder, step)
        return list((plugin.score if kind == "tagger" else plugin.caption)(queries, folder, step))

    return in_step(work, reporter)


@pytest.mark.parametrize(
    ("vote", "angle", "weights"),
    [
        ("plain", 0, [1, 1, 1, 0]),
        ("rank", 0, [3, 2, 1, 0]),
        ("similarity,similarity_power=2", 0, [0.75, 0.25, 0, 0]),
        ("similarity", 275, [1, 0, 1, 1]),  # No neighbour is similar at all.
    ],
)
def test_votes_are_weighted_as_named(at_angles, reporter, vote, angle, weights):
    train, queries = at_angles({"a": 30, "b": 60, "c": 140, "d": 170}), at_angles({"x": angle})
    spec = f"knn:neighbours=3,vote={vote},centre=false"
    (scores,) = fit_and_predict("tagger", spec, train, queries, reporter, tuple("abcde"))
    np.testing.assert_allclose(scores, np.array([*weights, 0]) / sum(weights), atol=1e-6)


def test_centred_cosines_are_taken_about_the_training_mean(at_angles, reporter):
    train, queries = at_angles({"a": -10, "b": 10}), at_angles({"x": 2})
    (centred,) = fit_and_predict("tagger", "knn:neighbours=2", train, queries, reporter)
    (plain,) = fit_and_predict("tagger", "knn:neighbours=2,centre=false", train, queries, reporter)
    assert centred.tolist() == [0, 1]
    assert plain[0] > 0.4


def test_neither_an_image_nor_its_copy_is_its_own_neighbour(at_angles, library, reporter):
    train = at_angles({"a": 0, "copy": 0, "b": 20, "c": 50})
    queries = [replace(train[0], id="renamed"), train[2]]
    captions = fit_and_predict("captioner", "retrieval:neighbours=2", train, queries, reporter)
    assert captions == [["b", "c"], ["a", "copy"]]


def test_with_more_neighbours_than_images_all_others_vote(at_angles, library, reporter):
    train = at_angles({"a": 0, "b": 20, "c": 50})
    (scores,) = fit_and_predict("tagger", "knn:neighbours=9,vote=plain", train, train[:1], reporter)
    assert scores.tolist() == [0, 0.5, 0.5]
    assert not reporter.warnings


def test_retrieval_passes_over_blank_captions_and_needs_two_images(at_angles, reporter):
    train, queries = at_angles({" ": 1, "b": 20, "c": 50}), at_angles({"x": 0})
    assert fit_and_predict("captioner", "retrieval:neighbours=1", train, queries, reporter) == [
        ["b"]
    ]
    with pytest.raises(ClefkitError, match="two different"):
        fit_and_predict("captioner", "retrieval:neighbours=1", train[:2], queries, reporter)


def test_retrieval_puts_the_most_typical_caption_first_and_offers_the_others(at_angles, reporter):
    near = {"rare cyst": 1, "chest film": 2, "chest film with a mass": 3, "a chest film": 4}
    train = at_angles(near | {f"far{angle}": angle for angle in range(50, 66)})
    [ranked] = fit_and_predict(
        "captioner", "retrieval:seed=0", train, at_angles({"x": 0}), reporter
    )
    assert ranked == ["a chest film", "rare cyst", "chest film", "chest film with a mass"]
    spec = "retrieval:consensus=none"
    assert fit_and_predict("captioner", spec, train, at_angles({"x": 0}), reporter) == [list(near)]


def test_retrieval_beats_the_constant_caption_but_guesses_its_findings(sample):
    run = build(sample, captioners=[f"retrieval:{TINY}"])
    assert run.scores.scores["rouge1"] > run.scores.baseline.valid["rouge1"] + 0.05
    # A backbone with random weights sees the modality, and not the finding.
    [warning] = run.manifest.warnings
    assert "names findings far more often than the references" in warning


def test_knn_learns_and_a_new_vote_fits_nothing(sample):
    run, other = build(sample, f"knn:{TINY}"), build(sample, f"knn:{TINY},neighbours=5,vote=plain")
    assert run.scores.scores["f1"] > run.scores.baseline.valid["f1"] + 0.25
    assert run.manifest.stages[0].fit_id == other.manifest.stages[0].fit_id
    assert rows(run.folder / "run.csv") != rows(other.folder / "run.csv")


def test_retrieval_finds_captions_of_the_same_modality(sample, reporter):
    examples = [
        Example(id=c.id, path=sample / f"train/{c.id}.jpg", digest=c.id, caption=c.concepts[0])
        for c in draw_cases("train")[:80]
    ]
    found = fit_and_predict("captioner", "retrieval:neighbours=1", examples, examples, reporter)
    assert len({one.caption for one in examples}) == 4
    assert (
        sum(captions == [one.caption] for captions, one in zip(found, examples, strict=True)) > 70
    )
