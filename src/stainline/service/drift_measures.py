"""The drift measures, each of which is one number per slide, and their statistical tests.

Every measure is tested after every slide, for months, so the limits are far above the usual 2
standard errors. Both tests are distribution-free, and treat the calibration period as a sample too.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import xlogy

from stainline.engine.common.arrays import Floats
from stainline.engine.results.decision import UNDETERMINED
from stainline.engine.results.result import SlideResult

MeasureKind = Literal["appearance", "score", "rate"]
"""`appearance` measures the stain or the focus. The readings of a `rate` are 0 or 1."""

STAIN_VECTORS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]], np.float32)
"""Ruifrok and Johnston's haematoxylin and eosin."""
_UNMIXING_MATRIX = np.linalg.inv([*STAIN_VECTORS, np.cross(*STAIN_VECTORS)])
"""The third component is the residual colour, which changes with the scanner's lamp."""

PERIOD_SLIDE_COUNT = 200
WINDOW_SIZES = (50, 200)
"""The short window detects a large change quickly, and the long one detects a smaller change."""
ALARM_LIMITS: dict[MeasureKind, float] = {"appearance": 7.0, "score": 5.5, "rate": 5.5}
"""In standard errors. `appearance` has a higher one, as a day's slides share a staining run."""
ALARM_CLEAR_RATIO = 0.5
"""An alarm clears below this fraction of its limit. The hysteresis prevents repeated alarms."""

_RUN_LENGTH = 25
_ALLOWED_VARIANCE_RATIO = 1.5


@dataclass(frozen=True)
class DriftMeasure:
    name: str
    kind: MeasureKind


def compute_readings(result: SlideResult) -> dict[DriftMeasure, float]:
    """Include blurred slides, which reveal a failing scanner, but not slides of other stains."""
    readings, quality = {}, result.qc
    if quality or not result.ok:
        readings[DriftMeasure("not-assessable rate", "rate")] = float(not result.ok)
    if quality and not (quality.failure and quality.failure.check == "stain"):
        if quality.density_rgb:
            amounts = (quality.density_rgb @ _UNMIXING_MATRIX).tolist()
            for name, amount in zip(("haematoxylin", "eosin", "tint"), amounts, strict=True):
                readings[DriftMeasure(name, "appearance")] = amount
        if quality.sharpness is not None:
            readings[DriftMeasure("sharpness", "appearance")] = quality.sharpness
    for target, call in result.calls.items():
        score = result.probabilities[f"{target}_{result.rules[target].positive}"]
        readings[DriftMeasure(f"{target} score", "score")] = score
        readings[DriftMeasure(f"{target} rule-out rate", "rate")] = float(call != UNDETERMINED)
    return readings


def compute_deviations(kind: MeasureKind, period: Floats, later: Floats) -> Floats:
    """Return signed fractions of the alarm limit, with shape (window sizes, later readings).

    `period` has the readings of the calibration period. A value is 0 until its window is full.
    """
    period_count, is_rate = len(period), kind == "rate"
    scores = np.zeros((len(WINDOW_SIZES), len(later)))
    values = later if is_rate else _compute_percentile_ranks(period, later)
    for row, window in zip(scores, WINDOW_SIZES, strict=True):
        sums = _compute_rolling_sums(values, window)
        if is_rate:
            row[window - 1 :] = _compute_g_statistic(period, sums, window)
        else:  # The Mann-Whitney test. Ignoring ties only delays an alarm.
            variance = (period_count + window + 1) / (12 * period_count * window)
            row[window - 1 :] = (sums / window - 0.5) / np.sqrt(variance)
    overdispersion = 1 if is_rate else _compute_overdispersion(period)
    return scores / ALARM_LIMITS[kind] / overdispersion


def _compute_overdispersion(period: Floats) -> float:
    """Return a factor above 1 if runs of slides in `period` vary more than the limits allow for."""
    runs = _compute_rolling_sums(_compute_percentile_ranks(period, period) - 0.5, _RUN_LENGTH)
    expected_variance = _RUN_LENGTH * (1 - _RUN_LENGTH / len(period)) / 12
    variance_ratio = float(np.mean(runs**2)) / expected_variance
    return float(np.sqrt(max(variance_ratio / _ALLOWED_VARIANCE_RATIO, 1)))


def _compute_rolling_sums(values: Floats, window: int) -> Floats:
    totals = np.concatenate([[0], np.cumsum(values)])
    return totals[window:] - totals[:-window]


def _compute_percentile_ranks(period: Floats, later: Floats) -> Floats:
    """Return the fraction of `period` that is below each value of `later`."""
    ordered = np.sort(period)
    return (ordered.searchsorted(later) + ordered.searchsorted(later, "right")) / (2 * len(period))


def _compute_g_statistic(period: Floats, window_sums: Floats, window: int) -> Floats:
    """Return the signed root of G. A rank test would alarm on a few occurrences of a rare event."""
    period_sum, period_count = float(period.sum()), len(period)

    def compute_log_likelihood(count: Floats | float, total: int) -> Floats:
        return xlogy(count, count / total) + xlogy(total - count, 1 - count / total)

    gain = (
        compute_log_likelihood(period_sum, period_count)
        + compute_log_likelihood(window_sums, window)
        - compute_log_likelihood(period_sum + window_sums, period_count + window)
    )
    return np.sign(window_sums / window - period_sum / period_count) * np.sqrt(2 * gain.clip(0))
