"""Confidence intervals and paired tests on per-image values. Every call restarts from the seed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from clefkit.analysis.comparison.results import CONFIDENCE, Interval
from clefkit.api.limits import RESAMPLING_SEED, RESAMPLINGS
from clefkit.scoring.measure import Scores

Values = NDArray[np.float64]

_VALUES_PER_BATCH = 250_000


@dataclass(frozen=True, kw_only=True)
class Resampling:
    resamples: int
    seed: int

    def __post_init__(self) -> None:
        RESAMPLINGS.check(self.resamples)
        RESAMPLING_SEED.check(self.seed)

    def interval(self, values: Values) -> Interval:
        """Return the percentile bootstrap interval of the mean."""
        # BCa would add a jackknife, whose time grows with the square of the number of images.
        low, high = stats.bootstrap(
            (values,),
            np.mean,
            method="percentile",
            confidence_level=CONFIDENCE,
            n_resamples=self.resamples,
            batch=_batch_size(values),
            rng=np.random.default_rng(self.seed),
        ).confidence_interval
        return float(low), float(high)

    def p_value(self, differences: Values) -> float:
        """Return the two-sided p-value of the paired randomisation test of the mean."""
        rng = np.random.default_rng(self.seed)

        # Swapping two systems on an image flips the sign of their difference. SciPy's
        # `permutation_test` does the same, but loops over the images in Python.
        def swapped(size: tuple[int, int]) -> Values:
            return differences * (2 * rng.integers(2, size=size, dtype=np.int8) - 1)

        # F1 takes few values, so ties are common, and rounding errors must not break them.
        def distance(sample: Values, axis: int) -> Values:
            rounded: Values = np.round(np.abs(sample.mean(axis=axis)), 12)
            return rounded

        result = stats.monte_carlo_test(
            differences,
            swapped,
            distance,
            alternative="greater",
            n_resamples=self.resamples,
            batch=_batch_size(differences),
        )
        return float(result.pvalue)


def paired_test(
    metric: str, seeds: Sequence[Scores], baseline: Sequence[Scores], resampling: Resampling
) -> tuple[Values, float] | None:
    """Return each image's difference from the baseline and its p-value, or None for too few."""
    differences = without_nan(per_image_means(metric, seeds) - per_image_means(metric, baseline))
    if len(differences) < 2:
        return None
    by_seed = ([seed.scores[metric] for seed in side] for side in (seeds, baseline))
    # A difference must stand out from the variation of both the images and the seeds.
    return differences, max(resampling.p_value(differences), p_value_over_seeds(*by_seed))


def per_image_means(metric: str, seeds: Sequence[Scores]) -> Values:
    """Return each image's mean over seeds, by ID, so that a file's order changes nothing."""
    by_seed = np.array([seed.per_image[metric] for seed in seeds], dtype=np.float64)
    means: Values = by_seed.mean(axis=0)[np.argsort(seeds[0].ids)]
    return means


def without_nan(values: Values) -> Values:
    """Drop the NaNs, which mark the images that the metric leaves out."""
    return values[~np.isnan(values)]


def p_value_over_seeds(scores: Sequence[float], baseline: Sequence[float]) -> float:
    """Return the two-sided p-value of Welch's t-test. A side with one score counts as a constant.

    Where neither side varies, the seeds cast no doubt on a difference, and this gives 0.
    """
    varying = [side for side in (scores, baseline) if len(set(side)) > 1]
    if not varying:
        return 0.0
    # SciPy's `ttest_ind` gives NaN for a side with one score.
    errors = np.array([np.var(side, ddof=1) / len(side) for side in varying])
    freedom = errors.sum() ** 2 / (errors**2 / [len(side) - 1 for side in varying]).sum()
    statistic = abs(np.mean(scores) - np.mean(baseline)) / np.sqrt(errors.sum())
    return float(2 * stats.t.sf(statistic, freedom))


def holm(p_values: Sequence[float]) -> list[float]:
    """Return Holm's (1979) adjusted p-values, in the order given."""
    order = np.argsort(p_values)
    scaled = np.take(p_values, order) * np.arange(len(order), 0, -1)
    adjusted = np.minimum(np.maximum.accumulate(scaled), 1)
    return [float(value) for value in adjusted[np.argsort(order)]]


def _batch_size(values: Values) -> int:
    return max(1, _VALUES_PER_BATCH // len(values))
