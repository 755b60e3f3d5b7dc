"""Agreement of repeated measurements. Arrays are (slides, scans); undefined values are NaN."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import stats

from stainline.analysis.stats.intervals import (
    NORMAL_QUANTILE,
    TAIL_QUANTILES,
    Interval,
    compute_mean_interval,
)
from stainline.engine.common.arrays import Floats, Mask

_AGREEMENT_LIMIT_SD = 1.96


@dataclass(frozen=True)
class FTest:
    f: float
    df1: int
    df2: int
    p: float


@dataclass(frozen=True)
class Icc:
    icc: Interval
    slides: FTest
    """Tests whether the ICC is above 0."""
    scans: FTest
    """Tests whether some scans score higher than others."""
    form: str = "ICC(A,1)"


@dataclass(frozen=True)
class BlandAltman:
    bias: Interval
    lower_limit: float
    upper_limit: float


def compute_icc(scores: Floats) -> Icc:
    """Two-way, absolute agreement, single measurement, with McGraw and Wong's interval."""
    n, k = scores.shape
    by_slide, by_scan = scores.mean(axis=1), scores.mean(axis=0)
    df = (n - 1) * (k - 1)
    # The mean squares of a two-way ANOVA.
    ms_slides, ms_scans = k * by_slide.var(ddof=1), n * by_scan.var(ddof=1)
    differences = scores - scores[:, :1]  # Exactly 0 for equal scans, unlike subtracted means.
    differences -= differences.mean(axis=0)
    ms_error = differences.var(axis=1).sum() * k / df
    if not np.ptp(scores):
        ms_slides = np.float64(0)
    with np.errstate(divide="ignore", invalid="ignore"):
        value = (ms_slides - ms_error) / (
            ms_slides + (k - 1) * ms_error + k * (ms_scans - ms_error) / n
        )
        a, b = k * value / n, 1 - value + k * value * (n - 1) / n
        v = (a * ms_scans + b * ms_error) ** 2 / (
            (a * ms_scans) ** 2 / (k - 1) + (b * ms_error) ** 2 / df
        )
        f_lower = stats.f.ppf(TAIL_QUANTILES[1], n - 1, v)
        f_upper = stats.f.ppf(TAIL_QUANTILES[1], v, n - 1)
        scan_term = k * ms_scans + (k * n - k - n) * ms_error
        low = n * (ms_slides - f_lower * ms_error) / (f_lower * scan_term + n * ms_slides)
        high = n * (f_upper * ms_slides - ms_error) / (scan_term + n * f_upper * ms_slides)
        slides, scans = [
            FTest(float(ms / ms_error), df1, df, float(stats.f.sf(ms / ms_error, df1, df)))
            for ms, df1 in ((ms_slides, n - 1), (ms_scans, k - 1))
        ]
    return Icc(Interval(float(value), float(low), float(high)), slides, scans)


def compute_cohen_kappa(first: Mask, second: Mask) -> Interval:
    """Kappa, with the large-sample interval of Fleiss, Cohen and Everitt."""
    proportions = np.bincount(2 * first + second, minlength=4).reshape(2, 2) / len(first)
    first_marginal, second_marginal = proportions.sum(axis=1), proportions.sum(axis=0)
    if (chance := float(first_marginal @ second_marginal)) == 1:
        return Interval(math.nan)
    kappa = (float(proportions.trace()) - chance) / (1 - chance)
    weights = np.eye(2) - (second_marginal[:, None] + first_marginal) * (1 - kappa)
    variance = (proportions * weights**2).sum() - (kappa - chance * (1 - kappa)) ** 2
    margin = NORMAL_QUANTILE * math.sqrt(max(variance, 0) / len(first))
    margin /= 1 - chance
    return Interval(kappa, max(kappa - margin, -1), min(kappa + margin, 1))


def compute_fleiss_kappa(calls: Mask) -> float:
    k, votes, prevalence = calls.shape[1], calls.sum(axis=1), float(calls.mean())
    if prevalence in (0, 1):
        return math.nan
    return 1 - float((votes * (k - votes)).mean()) / (k * (k - 1) * prevalence * (1 - prevalence))


def compute_bland_altman(first: Floats, second: Floats) -> BlandAltman:
    """Return the bias and the limits of agreement of `first - second`."""
    bias = compute_mean_interval((first - second).tolist())
    margin = _AGREEMENT_LIMIT_SD * float((first - second).std(ddof=1))
    return BlandAltman(bias, bias.value - margin, bias.value + margin)
