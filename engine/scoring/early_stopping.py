"""The sequential test of triage: sample sizes, the score interval at each, and the stopping rule.

A pooled score is a ratio of two sums, so a sample estimates it. docs/triage.md gives the method
and its error rates.
"""

import math
from collections.abc import Callable, Iterator
from statistics import NormalDist

import numpy as np

from stainline.engine.bundle.manifest import Target
from stainline.engine.common.arrays import Floats, Ints, compute_sigmoid
from stainline.engine.features.sampling import TileSample
from stainline.engine.inference.pooling import softmax

ScoreInterval = tuple[float, float]

RISK_ABOVE, RISK_BELOW = 0.001, 0.05
"""The probability that the whole bag's score is above, or below, any sample's interval."""

_FIRST_SAMPLE_SIZE, _SAMPLE_GROWTH, _MAX_SAMPLE_FRACTION = 128, 1.3, 0.5
_MIN_RULE_OUT_TILES, _MIN_RULE_OUT_FRACTION = 256, 1 / 8
"""An interval cannot account for a focus outside the sample, so a rule-out needs this density."""
_UNSEEN_TILE_COUNT = 2
_MIN_BAG_SIZE = 64


def get_sample_sizes(candidate_count: int) -> list[int]:
    """Return the sample sizes at which to test. Beyond half of the slide, stopping saves little."""
    dense = _get_rule_out_sample_size(candidate_count)
    doubling_count = int(math.log2(dense / _FIRST_SAMPLE_SIZE))
    sparse = [_FIRST_SAMPLE_SIZE << step for step in range(doubling_count)]
    steps = range(int(math.log(1 / _MIN_RULE_OUT_FRACTION, _SAMPLE_GROWTH)))
    sizes = [*sparse, *(round(dense * _SAMPLE_GROWTH**step) for step in steps)]
    return [size for size in sizes if size <= _MAX_SAMPLE_FRACTION * candidate_count]


def iterate_samples(order: Ints, should_stop: Callable[[], bool]) -> Iterator[Ints]:
    """Yield the sorted tile indices to read before each test, and finally all remaining ones."""
    read_count = 0
    for size in get_sample_sizes(len(order)):
        yield np.sort(order[read_count:size])
        if should_stop():
            return
        read_count = size
    yield np.sort(order[read_count:])


def compute_score_interval(
    target: Target, attention: Floats, logits: Floats, sample: TileSample | None
) -> ScoreInterval:
    """Return the interval for the whole bag's score, from the sample's `compute_tile_outputs`.

    Both bounds come from the jackknife on log-odds, with the risk divided among the sample sizes.
    The upper bound decides a rule-out, so it is stricter. It assumes that the folds' errors are
    fully correlated, and adds hypothetical tiles with the sample's highest attention and score. A
    few such tiles can decide a bag, and a sample without them underestimates its own variance.
    """
    positive, averaged = target.positive_index, target.pooling == "mean"
    weights = softmax(attention, axis=0)[..., None]
    values = softmax(logits, axis=2) if averaged else logits
    pooled = (weights * values).sum(axis=0)

    def compute_probability(bags: Floats) -> Floats:
        return (bags if averaged else softmax(bags, axis=-1))[..., positive]

    score = float(compute_probability(pooled).mean())
    if sample is None:
        return score, score
    if len(logits) < _MIN_BAG_SIZE or weights.max() > 0.5:
        return 0.0, 1.0
    unread_fraction, test_count = 1 - sample.fraction, len(get_sample_sizes(sample.candidate_count))

    def compute_margin(leave_one_out: Floats, risk: float) -> Floats:
        variance = unread_fraction * len(leave_one_out) * _compute_logit(leave_one_out).var(axis=0)
        return NormalDist().inv_cdf(1 - risk / test_count) * np.sqrt(variance)

    leave_one_out = compute_probability((pooled - weights * values) / (1 - weights))
    worst = values[compute_probability(values).argmax(axis=0), np.arange(values.shape[1])]
    unseen_weight = _UNSEEN_TILE_COUNT * unread_fraction * weights.max(axis=0)
    pessimistic_score = compute_probability((pooled + unseen_weight * worst) / (1 + unseen_weight))
    low = _compute_logit(np.array(score)) - compute_margin(leave_one_out.mean(axis=1), RISK_BELOW)
    high = _compute_logit(pessimistic_score) + compute_margin(leave_one_out, RISK_ABOVE)
    return float(compute_sigmoid(low)), float(compute_sigmoid(high).mean())


def is_call_certain(
    target: Target, score_interval: ScoreInterval, sample: TileSample | None
) -> bool:
    """Return whether `score_interval` determines the call; True if there is no threshold."""
    if target.threshold is None or score_interval[0] >= target.threshold:
        return True
    dense = sample is None or sample.read_count >= _get_rule_out_sample_size(sample.candidate_count)
    return dense and score_interval[1] < target.threshold


def _get_rule_out_sample_size(candidate_count: int) -> int:
    return max(_MIN_RULE_OUT_TILES, math.ceil(_MIN_RULE_OUT_FRACTION * candidate_count))


def _compute_logit(probability: Floats) -> Floats:
    return np.log(probability.clip(1e-12) / (1 - probability).clip(1e-12))
