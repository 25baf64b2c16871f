"""The intervals and tests behind `compare`, against simulation and exact answers."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from clefkit.analysis.comparison.significance import Resampling, holm


def f1_of_systems(rng, skills, images=200):
    """Per-image F1 as it comes: few values, many ties, and hard images that are hard for all."""
    gold = rng.integers(1, 6, images)
    ease = rng.beta(2, 2, images)
    values = []
    for skill in skills:
        hits = rng.binomial(gold, np.clip(ease + skill, 0, 1))
        values.append(2 * hits / (gold + hits + rng.poisson(1, images)))
    return values


def p_values(skills, seed):
    baseline, *others = f1_of_systems(np.random.default_rng([1, seed]), skills)
    return [Resampling(resamples=199, seed=seed).p_value(one - baseline) for one in others]


def rejection_rate(skills, trials):
    return np.mean([min(holm(p_values(skills, seed))) <= 0.05 for seed in range(trials)])


def test_about_five_percent_of_true_nulls_are_rejected():
    assert rejection_rate([0, 0], trials=2000) == pytest.approx(0.05, abs=0.015)


def test_a_planted_difference_is_found_in_either_direction():
    assert rejection_rate([0, 0.12], trials=100) > 0.9
    assert rejection_rate([0.12, 0], trials=100) > 0.9


def test_holm_holds_a_family_of_nulls_to_five_percent():
    families = [p_values([0] * 6, seed) for seed in range(400)]
    assert np.mean([min(family) <= 0.05 for family in families]) > 0.12
    assert np.mean([min(holm(family)) <= 0.05 for family in families]) < 0.07


def test_intervals_cover_the_true_mean_about_95_times_in_100():
    rng = np.random.default_rng(0)
    intervals = [
        Resampling(resamples=499, seed=seed).interval(rng.beta(2, 6, 150)) for seed in range(500)
    ]
    covered = np.mean([low <= 0.25 <= high for low, high in intervals])
    assert covered == pytest.approx(0.95, abs=0.03)


@pytest.mark.parametrize(
    "tenths", [[1, 2, -3, 4, 1, 2, 3, -1, 7, 3], [1, 2, -3, 1, 2, -3, 7, -7], [0] * 5]
)
def test_the_p_value_is_that_of_the_exact_test_even_with_ties(tenths):
    exact = stats.permutation_test(
        (np.array(tenths),), np.sum, permutation_type="samples", n_resamples=np.inf
    )
    estimated = Resampling(resamples=50_000, seed=0).p_value(np.array(tenths) / 10)
    assert estimated == pytest.approx(exact.pvalue, abs=0.005)


def test_holm_by_hand():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.6, 0.7]) == [1, 1]
    assert holm([]) == []


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_holm_lies_between_no_correction_and_bonferroni(raw):
    assert all(p <= q <= min(1, p * len(raw)) for p, q in zip(raw, holm(raw), strict=True))


def test_resampling_holds_only_a_batch_in_memory():
    values = np.random.default_rng(0).random(20_000)
    resampling = Resampling(resamples=999, seed=0)
    tracemalloc.start()
    try:
        resampling.interval(values)
        resampling.p_value(values)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < values.nbytes * resampling.resamples / 10
