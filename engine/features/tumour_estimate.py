"""Bounds on the number of tumour tiles, from a sample drawn without replacement."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection
from typing import Annotated

import msgspec
import numpy as np

from stainline.engine.common.arrays import Ints, Mask

LOWER_BOUND_ALPHA = 1e-4
UPPER_BOUND_ALPHA = 1e-3
"""The error rates of one evaluation of the bounds. 20,000 tiles have 21 evaluations at most."""

_FIRST_SAMPLE_SIZE = 8
_SAMPLE_GROWTH = 1.5


class TumourEstimate(msgspec.Struct, frozen=True):
    """A pixel classifier's result for one bag. Counts are of the classifier's own tiles."""

    classifier_sha256: str
    false_positive_rate: Annotated[float, msgspec.Meta(ge=0, lt=1)]
    bag_size: int
    """The number of feature rows, which shows whether another tool has since changed the bag."""
    cells_per_tile: int
    """How many of the classifier's tiles correspond to one scored tile."""
    population_count: int
    classified_count: int
    positive_count: int

    def __post_init__(self) -> None:
        max_count = self.bag_size * self.cells_per_tile
        counts = self.positive_count, self.classified_count, self.population_count
        if not (max_count > 0 and 0 <= counts[0] <= counts[1] <= counts[2] <= max_count):
            raise ValueError(f"the tumour estimate has inconsistent counts: {self}")

    @property
    def count_bounds(self) -> tuple[int, int]:
        return compute_count_bounds(
            self.population_count, self.classified_count, self.positive_count
        )


def sample_until_settled(
    order: Ints, classify: Callable[[Ints], Mask], thresholds: Collection[int]
) -> tuple[int, int]:
    """Classify a prefix of `order` until the positive count is on a known side of each threshold.

    Return the length of the prefix and its number of positives.
    """
    classified_count = positive_count = 0
    while True:
        lower, upper = compute_count_bounds(len(order), classified_count, positive_count)
        if not any(lower < threshold <= upper for threshold in thresholds):
            return classified_count, positive_count
        end = max(_FIRST_SAMPLE_SIZE, math.ceil(_SAMPLE_GROWTH * classified_count))
        batch = order[classified_count:end]
        positive_count += int(np.count_nonzero(classify(batch)))
        classified_count += len(batch)


def compute_count_bounds(population: int, drawn: int, positives: int) -> tuple[int, int]:
    """Return exact hypergeometric confidence bounds on the positives in `population`."""
    lower = _compute_lower_bound(population, drawn, positives, LOWER_BOUND_ALPHA)
    negatives = _compute_lower_bound(population, drawn, drawn - positives, UPPER_BOUND_ALPHA)
    return lower, population - negatives


def _compute_lower_bound(population: int, drawn: int, positives: int, alpha: float) -> int:
    log_factorials = np.concatenate([[0.0], np.log(np.arange(1, population + 1)).cumsum()])

    def compute_tail_probability(total: int) -> float:
        """P(X >= `positives`), if `total` of the population are positive."""
        rest = population - total
        counts = np.arange(max(positives, drawn - rest), min(drawn, total) + 1)
        log_terms = (
            log_factorials[[total, rest, drawn, population - drawn]].sum()
            - log_factorials[population]
            - log_factorials[[counts, total - counts, drawn - counts, rest - drawn + counts]].sum(0)
        )
        return float(np.exp(log_terms).sum())

    totals = range(positives, population - (drawn - positives) + 1)
    return totals[bisect_left(totals, alpha, key=compute_tail_probability)]
