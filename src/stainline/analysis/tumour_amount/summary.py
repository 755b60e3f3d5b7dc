"""Summary statistics of the subset scores, for each subset area."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from stainline.analysis.datasets.sample import ExcludedRow
from stainline.analysis.stats.metrics import compute_auroc, compute_confusion_matrix

FORMAT = 1


@dataclass(frozen=True)
class SubsetTrial:
    slide: str
    tiles: int
    draw: int
    score: float
    whole_score: float
    positive: bool | None


@dataclass(frozen=True)
class AreaSummary:
    """The slides that have at least this area. Each metric is a mean over the draws, or NaN."""

    area_mm2: float
    tiles: int
    slides: int
    mean_change: float
    """The absolute difference from the whole slide's score."""
    calls_changed: float
    newly_ruled_out: float
    """The fraction of slides that are ruled out by the subset but not by the whole slide."""
    auroc: float
    whole_auroc: float
    sensitivity: float
    specificity: float


@dataclass(frozen=True)
class TumourAmountResult:
    n: int
    score: str
    of: str
    """tumour or tissue."""
    threshold: float | None
    draws: int
    seed: int
    amounts: list[AreaSummary]
    left_out: list[ExcludedRow]
    notes: list[str]
    format: int = FORMAT


def summarise_trials(
    area_mm2: float, trials: Sequence[SubsetTrial], threshold: float | None
) -> AreaSummary:
    by_draw = defaultdict(list)
    for trial in trials:
        by_draw[trial.draw].append(trial)
    metrics = (_compute_draw_metrics(draw, threshold) for draw in by_draw.values())
    means = map(fmean, zip(*metrics, strict=True))
    return AreaSummary(area_mm2, trials[0].tiles, len(by_draw[0]), *means)


def _compute_draw_metrics(trials: Sequence[SubsetTrial], threshold: float | None) -> list[float]:
    subset, whole = np.array([(trial.score, trial.whole_score) for trial in trials]).T
    has_label = np.array([trial.positive is not None for trial in trials])
    truth = np.array([bool(trial.positive) for trial in trials])[has_label]
    changes = rates = areas = [math.nan] * 2
    if threshold is not None:
        subset_calls, whole_calls = subset < threshold, whole < threshold
        matrix = compute_confusion_matrix(truth, subset[has_label], threshold)
        changes = [
            float((subset_calls != whole_calls).mean()),
            float((subset_calls & ~whole_calls).mean()),
        ]
        rates = [matrix.sensitivity, matrix.specificity]
    if 0 < truth.sum() < len(truth):
        areas = [compute_auroc(truth, subset[has_label]), compute_auroc(truth, whole[has_label])]
    return [float(np.abs(subset - whole).mean()), *changes, *areas, *rates]
