"""95% confidence intervals: across folds, by bootstrap, and for a proportion."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Self

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit  # It imports twice as fast as scipy.stats.

from stainline.analysis.stats.metrics import (
    CurveAreas,
    compute_areas,
    compute_areas_from_counts,
    compute_confusion_matrix,
    rank_scores,
)
from stainline.engine.common.arrays import Floats, Ints, Mask

BOOTSTRAP_DRAW_COUNT = 10_000
TAIL_QUANTILES = (0.025, 0.975)
NORMAL_QUANTILE = float(ndtri(TAIL_QUANTILES[1]))

_BLOCK_ELEMENT_COUNT = 16_000
"""Draws are computed in blocks, so that their arrays stay in the CPU cache."""


@dataclass(frozen=True)
class Interval:
    value: float
    low: float = math.nan
    high: float = math.nan

    @classmethod
    def from_margin(cls, value: float, margin: float) -> Self:
        return cls(value, value - margin, value + margin)

    @property
    def margin(self) -> float:
        """Half the width, which Table 1 of Niehues et al. (2023) gives after the ±."""
        return (self.high - self.low) / 2


@dataclass(frozen=True)
class OperatingPoint:
    """The confusion matrix and its rates at one threshold."""

    threshold: float
    source: str
    tp: int
    fp: int
    fn: int
    tn: int
    sensitivity: Interval
    specificity: Interval
    ppv: Interval
    npv: Interval

    @classmethod
    def from_scores(cls, truth: Mask, scores: Floats, threshold: float, source: str) -> Self:
        tp, fp, fn, tn = compute_confusion_matrix(truth, scores, threshold)
        rates = map(compute_proportion_interval, (tp, tn, tp, tn), (fn, fp, fp, fn))
        return cls(threshold, source, tp, fp, fn, tn, *rates)


def compute_mean_interval(values: Sequence[float]) -> Interval:
    """Return the mean with Student's t interval, which is not clipped, and NaN for one value."""
    mean, n = float(np.mean(values)), len(values)
    if n < 2:
        return Interval(mean)
    margin = float(stdtrit(n - 1, TAIL_QUANTILES[1]) * np.std(values, ddof=1) / math.sqrt(n))
    return Interval.from_margin(mean, margin)


def average_fold_areas(folds: Sequence[CurveAreas[float]]) -> CurveAreas[Interval]:
    return CurveAreas(*map(compute_mean_interval, zip(*map(astuple, folds), strict=True)))


def bootstrap_areas(
    truth: Mask, scores: Floats, *, draw_count: int = BOOTSTRAP_DRAW_COUNT, seed: int = 0
) -> CurveAreas[Interval]:
    """Return the areas with percentile intervals, from a bootstrap stratified by class."""
    ranks, level_count = rank_scores(truth, scores)
    rng, block_size = np.random.default_rng(seed), max(_BLOCK_ELEMENT_COUNT // len(truth), 1)
    areas = np.empty((draw_count, 3))
    for start in range(0, draw_count, block_size):
        rows = areas[start : start + block_size]
        rows[:] = compute_areas_from_counts(
            *(_resample_rank_counts(r, level_count, len(rows), rng) for r in ranks)
        )
    lows, highs = np.quantile(areas, TAIL_QUANTILES, axis=0).tolist()
    return CurveAreas(*map(Interval, astuple(compute_areas(truth, scores)), lows, highs))


def compute_proportion_interval(success_count: int, failure_count: int) -> Interval:
    """Return the success rate with the exact Clopper-Pearson interval; NaN if both counts are 0."""
    if not success_count + failure_count:
        return Interval(math.nan)
    low = betaincinv(success_count, failure_count + 1, TAIL_QUANTILES[0]) if success_count else 0
    high = betaincinv(success_count + 1, failure_count, TAIL_QUANTILES[1]) if failure_count else 1
    return Interval(success_count / (success_count + failure_count), float(low), float(high))


def _resample_rank_counts(
    ranks: Ints, level_count: int, draw_count: int, rng: np.random.Generator
) -> Ints:
    """Return (draw_count, level_count): the number of resampled patients at each rank."""
    bins = ranks.take(rng.integers(len(ranks), size=(draw_count, len(ranks))))
    bins += level_count * np.arange(draw_count)[:, None]
    return np.bincount(bins.ravel(), minlength=draw_count * level_count).reshape(draw_count, -1)
