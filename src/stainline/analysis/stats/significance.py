"""Significance tests and correlations. An undefined value is NaN."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

from stainline.analysis.stats.intervals import NORMAL_QUANTILE, Interval
from stainline.engine.common.arrays import Floats, Mask


def run_delong_test(truth: Mask, first: Floats, second: Floats) -> tuple[Interval, float]:
    """Return the AUROC of `first` minus that of `second`, and the two-sided p-value."""
    placements = (_compute_placement_values(truth, scores) for scores in (first, second))
    deltas = [a - b for a, b in zip(*placements, strict=True)]
    difference = float(deltas[0].mean())
    if min(map(len, deltas)) < 2:
        return Interval(difference), math.nan
    error = math.sqrt(sum(delta.var(ddof=1) / len(delta) for delta in deltas))
    interval = Interval.from_margin(difference, NORMAL_QUANTILE * error)
    if error < 1e-12:
        return interval, math.nan if difference else 1.0
    return interval, float(2 * stats.norm.sf(abs(difference) / error))


def run_anova(groups: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Return the one-way F and its p-value."""
    if min(map(len, groups)) < 2 or not any(np.ptp(group) for group in groups):
        return math.nan, math.nan
    result = stats.f_oneway(*groups)
    return float(result.statistic), float(result.pvalue)


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1).tolist()


def compute_correlation(first: Floats, second: Floats) -> tuple[Interval, float, float]:
    """Return Pearson's r with its interval, its p-value, and Spearman's rho."""
    if len(first) < 3 or not (np.ptp(first) and np.ptp(second)):
        return Interval(math.nan), math.nan, math.nan
    pearson = stats.pearsonr(first, second)
    interval = Interval(*map(float, (pearson.statistic, *pearson.confidence_interval())))
    return interval, float(pearson.pvalue), float(stats.spearmanr(first, second).statistic)


def _compute_placement_values(truth: Mask, scores: Floats) -> tuple[Floats, Floats]:
    """Return the fraction of negatives below each positive, and of positives above a negative."""
    ranks = stats.rankdata(scores)
    positives, negatives = (ranks[c] - stats.rankdata(scores[c]) for c in (truth, ~truth))
    return positives / len(negatives), 1 - negatives / len(positives)
