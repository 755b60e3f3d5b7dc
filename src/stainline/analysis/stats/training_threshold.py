"""The threshold that a model's pooled out-of-fold scores support, if they support one."""

from dataclasses import dataclass

from stainline.analysis.stats.intervals import bootstrap_areas, compute_proportion_interval
from stainline.analysis.stats.metrics import compute_confusion_matrix, find_threshold_at_sensitivity
from stainline.engine.common.arrays import Floats, Mask

MIN_POSITIVE_COUNT = 20
"""The fewest positives among which one false negative is at most 5%."""


@dataclass(frozen=True)
class TrainingThreshold:
    value: float | None
    source: str
    """For display: the evidence for `value`, or why it is None."""


def derive_threshold(is_positive: Mask, scores: Floats) -> TrainingThreshold:
    """Return the highest threshold that 95% of the positives reach. Both classes must occur."""
    positive_count = int(is_positive.sum())
    if positive_count < MIN_POSITIVE_COUNT:
        requirement = f"a threshold needs {MIN_POSITIVE_COUNT}"
        source = f"training had {positive_count} positive patients, and {requirement}"
        return TrainingThreshold(None, source)
    auroc = bootstrap_areas(is_positive, scores).auroc
    auroc_text = f"{auroc.value:.2f}, 95% CI {auroc.low:.2f} to {auroc.high:.2f}"
    if auroc.low <= 0.5:
        return TrainingThreshold(
            None, f"the out-of-fold AUROC ({auroc_text}) is not clearly above 0.5"
        )
    threshold = find_threshold_at_sensitivity(scores[is_positive])
    counts = compute_confusion_matrix(is_positive, scores, threshold)
    sensitivity = compute_proportion_interval(counts.tp, counts.fn)
    return TrainingThreshold(
        threshold,
        f"training (keeps {counts.tp} of {positive_count} positive patients out of fold: "
        f"sensitivity {sensitivity.value:.1%}, 95% CI {sensitivity.low:.1%} to "
        f"{sensitivity.high:.1%})",
    )
