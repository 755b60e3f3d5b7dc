"""The order statistic that becomes the threshold, and the confidence that it gives.

With the threshold at the k-th lowest of n exchangeable scores, the sensitivity on further positives
follows Beta(n + 1 - k, k). Ties only raise it, since a score at the threshold is not ruled out.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betainc, betaincinv

from stainline.analysis.stats.intervals import TAIL_QUANTILES, Interval
from stainline.analysis.stats.metrics import (
    TARGET_SENSITIVITY,
    compute_auroc,
    compute_confusion_matrix,
)
from stainline.engine.common.arrays import Floats, Ints

DEFAULT_CONFIDENCE = 0.95
MSINTUIT_POSITIVE_COUNT = 30
RESAMPLE_COUNT = 1000
MIN_TEST_POSITIVE_COUNT = 10
"""A resampled calibration must leave this many positives to estimate its sensitivity."""


@dataclass(frozen=True)
class ResamplingSummary:
    """Means and central 95% over the draws, measured on the patients who were not drawn."""

    draws: int
    n: int
    k: int
    threshold: Interval
    sensitivity: Interval
    specificity: Interval
    auroc: Interval


@dataclass(frozen=True)
class CalibrationRule:
    sensitivity: float = TARGET_SENSITIVITY
    confidence: float | None = DEFAULT_CONFIDENCE
    """None selects MSIntuit's rule: one false negative in every 30 positives."""

    @property
    def min_positive_count(self) -> int:
        if self.confidence is None:
            return MSINTUIT_POSITIVE_COUNT
        return math.ceil(round(math.log1p(-self.confidence) / math.log(self.sensitivity), 9))

    def select_rank(self, n: int) -> int:
        """Return the highest k that the rule allows. `n` must be at least `min_positive_count`."""
        if self.confidence is None:
            return 1 + n // MSINTUIT_POSITIVE_COUNT
        confidences = compute_confidence(n, np.arange(1, n + 1), self.sensitivity)
        return max(int(np.count_nonzero(confidences >= self.confidence)), 1)

    def resample_cohort(
        self, positives: Floats, negatives: Floats, used_count: int, seed: int
    ) -> ResamplingSummary | None:
        """Use the first n that leaves enough positives: `used_count`, the minimum, MSIntuit's."""
        sizes = [(n, self.select_rank(n)) for n in (used_count, self.min_positive_count)]
        for n, k in (*sizes, (MSINTUIT_POSITIVE_COUNT, 2)):
            if n + MIN_TEST_POSITIVE_COUNT <= len(positives):
                return resample_calibration(positives, negatives, n, k, seed)
        return None


def compute_confidence(n: int, k: int | Ints, sensitivity: float) -> Floats:
    """Return the probability that the true sensitivity is at least `sensitivity`."""
    return betainc(k, n + 1 - k, 1 - sensitivity)


def compute_sensitivity_interval(n: int, k: int) -> Interval:
    """Return the median and the central 95% of the true sensitivity."""
    return Interval(*betaincinv(n + 1 - k, k, (0.5, *TAIL_QUANTILES)).tolist())


def select_kth_lowest(scores: Floats, k: int) -> float:
    return float(np.partition(scores, k - 1)[k - 1])


def resample_calibration(
    positives: Floats, negatives: Floats, n: int, k: int, seed: int = 0
) -> ResamplingSummary:
    """In each draw, calibrate on `n` of `positives` and test on all other patients."""
    rng, positives = np.random.default_rng(seed), np.sort(positives)
    truth = np.arange(len(positives) - n + len(negatives)) < len(positives) - n
    metrics = np.empty((RESAMPLE_COUNT, 4))
    for row in metrics:
        drawn, held_out = np.split(rng.permutation(positives), [n])
        threshold, scores = select_kth_lowest(drawn, k), np.concatenate([held_out, negatives])
        matrix = compute_confusion_matrix(truth, scores, threshold)
        auroc = compute_auroc(truth, scores) if len(negatives) else math.nan
        row[:] = threshold, matrix.sensitivity, matrix.specificity, auroc
    lows, highs = np.quantile(metrics, TAIL_QUANTILES, axis=0).tolist()
    return ResamplingSummary(
        RESAMPLE_COUNT, n, k, *map(Interval, metrics.mean(axis=0).tolist(), lows, highs)
    )
