"""Metrics for one set of patients. `truth` marks the positives, who should score higher."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stainline.engine.common.arrays import Floats, Ints, Mask

TARGET_SENSITIVITY = 0.95


@dataclass(frozen=True)
class CurveAreas[T]:
    """One value for each curve. An AUPRC is the average precision, for one class or the other."""

    auroc: T
    auprc_positive: T
    auprc_negative: T


class ConfusionMatrix(NamedTuple):
    """A rate is NaN if its denominator is 0."""

    tp: int
    fp: int
    fn: int
    tn: int

    @property
    def sensitivity(self) -> float:
        return self.tp / (self.tp + self.fn or math.nan)

    @property
    def specificity(self) -> float:
        return self.tn / (self.tn + self.fp or math.nan)


def compute_areas(truth: Mask, scores: Floats) -> CurveAreas[float]:
    """Raises ValueError unless both classes occur and every score is finite."""
    ranks, level_count = rank_scores(truth, scores)
    counts = (np.bincount(class_ranks, minlength=level_count) for class_ranks in ranks)
    return CurveAreas(*compute_areas_from_counts(*counts).tolist())


def compute_auroc(truth: Mask, scores: Floats) -> float:
    return compute_areas(truth, scores).auroc


def find_threshold_at_sensitivity(
    positive_scores: Floats, sensitivity: float = TARGET_SENSITIVITY
) -> float:
    """Return the highest threshold that the fraction `sensitivity` of `positive_scores` reach."""
    _require_finite(positive_scores)
    true_positive_count = math.ceil(round(len(positive_scores) * sensitivity, 9))
    return float(np.sort(positive_scores)[-max(true_positive_count, 1)])


def compute_confusion_matrix(truth: Mask, scores: Floats, threshold: float) -> ConfusionMatrix:
    """A score at the threshold is positive."""
    _require_finite(scores)
    tn, fp, fn, tp = np.bincount(2 * truth + (scores >= threshold), minlength=4).tolist()
    return ConfusionMatrix(tp, fp, fn, tn)


def rank_scores(truth: Mask, scores: Floats) -> tuple[tuple[Ints, Ints], int]:
    """Return the dense ranks of the positives and of the negatives, and the number of ranks.

    Both arrays are sorted, so that a bootstrap does not depend on the order of a table's rows.
    """
    _require_finite(scores)
    truth = np.asarray(truth, bool)
    if truth.all() or not truth.any():
        raise ValueError("both classes are needed")
    levels, ranks = np.unique(scores, return_inverse=True)
    return (np.sort(ranks[truth]), np.sort(ranks[~truth])), len(levels)


def compute_areas_from_counts(positive_counts: Ints, negative_counts: Ints) -> Floats:
    """Return (..., 3) areas, ordered as in `CurveAreas`, from (..., ranks) counts.

    scikit-learn gives the same values, but would sort again for each bootstrap draw.
    """
    # Allocate once. Smaller arrays return to the OS after each call, which doubles the run time.
    pos, neg, pos_up_to, neg_up_to, pos_from, neg_from = np.empty((6, *positive_counts.shape))
    pos[:], neg[:] = positive_counts, negative_counts
    pos_up_to[:], neg_up_to[:] = positive_counts.cumsum(-1), negative_counts.cumsum(-1)
    n_pos, n_neg = pos_up_to[..., -1], neg_up_to[..., -1]
    np.subtract(n_pos[..., None] + pos, pos_up_to, out=pos_from)
    np.subtract(n_neg[..., None] + neg, neg_up_to, out=neg_from)
    sums = [
        (_compute_dot_product(pos, neg_up_to) - _compute_dot_product(pos, neg) / 2) / n_neg / n_pos,
        _compute_dot_product(pos, pos_from / np.maximum(pos_from + neg_from, 1)) / n_pos,
        _compute_dot_product(neg, neg_up_to / np.maximum(pos_up_to + neg_up_to, 1)) / n_neg,
    ]
    return np.stack(sums, axis=-1)


def _compute_dot_product(first: Floats, second: Floats) -> Floats:
    """Avoid BLAS, whose threads make this many times slower on a busy machine."""
    return np.einsum("...i,...i", first, second)


def _require_finite(scores: Floats) -> None:
    """NaN compares below any threshold, so it would count as a negative."""
    if not np.isfinite(scores).all():
        raise ValueError("a score is not a finite number")
