"""The panels of `evaluate`'s and `compare`'s plots. scikit-learn is slow, so it is deferred."""

from collections.abc import Iterator, Mapping
from textwrap import fill
from typing import Any

import numpy as np

from stainline.analysis.datasets.sample import PatientSample
from stainline.analysis.evaluation.breakdowns import Correlation, get_paired_scores
from stainline.analysis.evaluation.single_model import (
    Discrimination,
    Evaluation,
    is_in_unit_interval,
)
from stainline.analysis.output.directory import GUIDE_LINE_STYLE, SCATTER_STYLE, Panel, label_axes
from stainline.engine.common.arrays import Floats, Mask

_UNIT_LIMITS: dict[str, Any] = {"xlim": (-0.02, 1.02), "ylim": (-0.02, 1.02)}

type Models = Mapping[str, tuple[PatientSample, Discrimination]]


def plot_roc(models: Models, title: str, axes: Panel) -> None:
    from sklearn.metrics import roc_curve

    axes.plot([0, 1], [0, 1], **GUIDE_LINE_STYLE)
    for truth, scores, style in _generate_curves(models, "auroc"):
        axes.plot(*roc_curve(truth, scores)[:2], **style)
    axes.set(**_UNIT_LIMITS)
    label_axes(axes, title, "1 - specificity", "Sensitivity")


def plot_precision_recall(models: Models, title: str, positive: bool, axes: Panel) -> None:
    """Plot the curves of one class, with a dotted line at its prevalence."""
    from sklearn.metrics import precision_recall_curve

    metric, sign = ("auprc_positive", 1) if positive else ("auprc_negative", -1)
    for truth, scores, style in _generate_curves(models, metric):
        precision, recall, _ = precision_recall_curve(truth == positive, sign * scores)
        axes.step(recall, precision, where="post", **style)
    axes.axhline(float(np.mean(truth == positive)), **GUIDE_LINE_STYLE)
    axes.set(**_UNIT_LIMITS)
    label_axes(axes, _format_class_title(title, positive), "Recall", "Precision")


def plot_distribution(
    cohorts: Mapping[str, PatientSample],
    result: Evaluation,
    title: str,
    positive: bool,
    axes: Panel,
) -> None:
    """Plot a histogram of one class's scores in each cohort, with the working threshold."""
    pooled = np.concatenate([sample.truth_and_scores[1] for sample in cohorts.values()])
    bins = np.histogram_bin_edges(pooled, 20, (0, 1) if is_in_unit_interval(pooled) else None)
    for name, sample in cohorts.items():
        truth, scores = sample.truth_and_scores
        scores = scores[truth == positive]
        fractions = np.histogram(scores, bins)[0] / len(scores)
        axes.stairs(fractions, bins, fill=True, alpha=0.5, label=f"{name} (n = {len(scores)})")
    threshold = result.working_threshold
    axes.axvline(threshold, color="black", ls="--", lw=1, label=f"Threshold {threshold:.3g}")
    label_axes(axes, _format_class_title(title, positive), result.score, "Share of patients")


def plot_correlation(
    sample: PatientSample, score_column: str, correlation: Correlation, title: str, axes: Panel
) -> None:
    truth, scores, other_scores = get_paired_scores(sample, correlation.column)
    for positive in (False, True):
        in_class, label = truth == positive, _format_class_title(title, positive)
        axes.scatter(scores[in_class], other_scores[in_class], label=label, **SCATTER_STYLE)
    heading = f"Pearson's r = {correlation.pearson.value:.2f} (n = {correlation.n})"
    label_axes(axes, heading, score_column, correlation.column)


def _generate_curves(models: Models, metric: str) -> Iterator[tuple[Mask, Floats, dict[str, Any]]]:
    """Yield the truth, scores and line style of each model, after its folds' if it is the only one.

    `metric` is the field of `CurveAreas` that the legend shows.
    """
    for index, (name, (sample, result)) in enumerate(models.items()):
        colour, line_style = f"C{index % 10}", ("-", "--", "-.")[index // 10 % 3]
        for fold_index, fold in enumerate(result.folds if len(models) == 1 else ()):
            label = "" if fold_index else "Each fold"
            yield *sample.folds[fold], {"color": colour, "alpha": 0.3, "lw": 0.8, "label": label}
        area = getattr(result.bootstrap, metric)
        label = f"{metric.partition('_')[0].upper()} {area.value:.3f} "
        label += f"({area.low:.3f}-{area.high:.3f})  {fill(name, 30)}"
        style = {"color": colour, "ls": line_style, "lw": 1.8, "label": label}
        yield *sample.truth_and_scores, style


def _format_class_title(title: str, positive: bool) -> str:
    return f"Positives ({title})" if positive else "Negatives"
