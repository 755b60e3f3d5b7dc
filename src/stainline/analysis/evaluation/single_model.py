"""The `evaluate` command: the metrics of one model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stainline.analysis.datasets.held_out import exclude_calibration_patients
from stainline.analysis.datasets.reader import ScoreQuery
from stainline.analysis.datasets.rows import build_scoring_notes
from stainline.analysis.datasets.sample import ExcludedRow, PatientSample, load_sample
from stainline.analysis.datasets.training_overlap import check_training_overlap
from stainline.analysis.evaluation.breakdowns import (
    Correlation,
    DomainShift,
    Misclassification,
    Subgroup,
    compute_domain_shifts,
    correlate_column,
    evaluate_subgroups,
    list_misclassifications,
)
from stainline.analysis.stats.intervals import (
    Interval,
    OperatingPoint,
    average_fold_areas,
    bootstrap_areas,
)
from stainline.analysis.stats.metrics import (
    TARGET_SENSITIVITY,
    CurveAreas,
    compute_areas,
    find_threshold_at_sensitivity,
)
from stainline.analysis.stats.training_threshold import derive_threshold
from stainline.engine.common.arrays import Floats
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import normalise_label

FORMAT = 1

_FIXED_THRESHOLDS = (0.25, 0.5, 0.75)
_INVERTED_AUROC_LIMIT = 0.4


@dataclass(frozen=True)
class Discrimination:
    """The top-level metrics are of all patients pooled, each counted once."""

    n: int
    positives: int
    auroc: float
    auprc_positive: float
    auprc_negative: float
    bootstrap: CurveAreas[Interval]
    folds: dict[str, CurveAreas[float]]
    across_folds: CurveAreas[Interval] | None
    scores_per_patient: int


@dataclass(frozen=True)
class Evaluation(Discrimination):
    truth: str
    positive: str
    score: str
    classes: dict[str, int]
    draws: int
    seed: int
    thresholds: list[OperatingPoint]
    working_threshold: float
    """The threshold of `subgroups` and `misclassified`."""
    subgroups: list[Subgroup]
    misclassified: list[Misclassification]
    correlations: list[Correlation]
    domain_shift: list[DomainShift]
    training_patients: list[str]
    """The evaluated patients whom the model was trained on."""
    left_out: list[ExcludedRow]
    notes: list[str]
    format: int = FORMAT


def evaluate_model(
    tables: Sequence[Path],
    query: ScoreQuery,
    *,
    thresholds: Sequence[float],
    references: Sequence[Path],
    calibrated_bundle: Path | None,
    logits: bool,
    draw_count: int,
    seed: int,
) -> tuple[Evaluation, PatientSample, PatientSample | None]:
    """Return the evaluation, its sample, and the sample of `references`."""
    sample = load_sample(tables, query)
    sample, site_thresholds = exclude_calibration_patients(sample, query, calibrated_bundle)
    external = [(t, "given") for t in thresholds] + [(t, "site") for t in site_thresholds]
    reference = _load_reference(references, query, sample) if references else None
    if reference:
        external.append(_fit_threshold(reference, "in the reference"))
    points, working_point = _compute_operating_points(sample, external, logits=logits)
    overall = compute_discrimination(sample, draw_count, seed)
    training_patients, notes = check_training_overlap(
        sample.rows_by_name, query.score, calibrated_bundle, references
    )
    notes += build_notes(sample, overall, query)
    notes.append(
        "The threshold for 95% sensitivity here was fitted on these patients, so its figures are "
        "optimistic. Take one from another cohort with --threshold or --reference."
    )
    if not logits and not is_in_unit_interval(sample.truth_and_scores[1]):
        notes.append(
            f"{query.score} is not between 0 and 1, so the thresholds 0.25, 0.5 and 0.75 do not "
            "apply. If it holds logits, add --logits."
        )
    if reference and (derived := derive_threshold(*reference.truth_and_scores)).value is None:
        notes.append(f"`train` would give the reference no threshold: {derived.source}.")
    subgroups: list[Subgroup] = []
    for column in query.subgroup_columns:
        subgroups += evaluate_subgroups(sample, column, working_point, draw_count, seed)
    result = Evaluation(
        **vars(overall),
        truth=query.truth,
        positive=query.positive,
        score=query.score,
        classes=sample.class_counts,
        draws=draw_count,
        seed=seed,
        thresholds=points,
        working_threshold=working_point.threshold,
        subgroups=subgroups,
        misclassified=list_misclassifications(sample, working_point.threshold),
        correlations=[correlate_column(sample, column) for column in query.correlation_columns],
        domain_shift=list(compute_domain_shifts(sample, reference)) if reference else [],
        training_patients=training_patients,
        left_out=sample.exclusions + (reference.exclusions if reference else []),
        notes=notes,
    )
    return result, sample, reference


def compute_discrimination(sample: PatientSample, draw_count: int, seed: int) -> Discrimination:
    truth, scores = sample.truth_and_scores
    folds = {
        name: compute_areas(t, s) for name, (t, s) in sample.folds.items() if 0 < t.sum() < len(t)
    }
    return Discrimination(
        n=len(truth),
        positives=int(truth.sum()),
        **vars(compute_areas(truth, scores)),
        bootstrap=bootstrap_areas(truth, scores, draw_count=draw_count, seed=seed),
        folds=folds,
        across_folds=average_fold_areas(list(folds.values())) if len(folds) > 1 else None,
        scores_per_patient=sample.model_count,
    )


def build_notes(sample: PatientSample, overall: Discrimination, query: ScoreQuery) -> list[str]:
    notes = sample.notes + build_scoring_notes([*sample.rows_by_name.values()], "patients")
    if skipped := [name for name in sample.folds if name not in overall.folds]:
        notes.append(f"The mean of folds omits those with only one class: {', '.join(skipped)}.")
    other_classes = {*map(normalise_label, sample.class_counts)} - {normalise_label(query.positive)}
    if normalise_label(query.score.rpartition("_")[2]) in other_classes:
        notes.append(
            f"By its name, {query.score} is another class's score: give --score the column of "
            f"{query.positive}."
        )
    elif overall.auroc < _INVERTED_AUROC_LIMIT or overall.bootstrap.auroc.high < 0.5:
        notes.append(f"{query.score} is lower for {query.positive}: is it another class's score?")
    if (count := min(overall.positives, overall.n - overall.positives)) < 10:
        notes.append(
            f"A class has only {count} patients, so bootstrap intervals may be too narrow."
        )
    return notes


def is_in_unit_interval(scores: Floats) -> bool:
    return bool(scores.min() >= 0 and scores.max() <= 1)


def _load_reference(
    tables: Sequence[Path], query: ScoreQuery, sample: PatientSample
) -> PatientSample:
    reference = load_sample(
        tables, replace(query, subgroup_columns=(), correlation_columns=(), slide_table=None)
    )
    overlap = [case.name for key, case in sample.cases.items() if key in reference.cases]
    if overlap and sample.has_ids:
        raise StainlineError(
            f"{len(overlap)} patients are in both the test cohort and its reference, {tables[0]}: "
            f"{', '.join(overlap[:10])}. Remove them from one"
        )
    return reference


def _compute_operating_points(
    sample: PatientSample, external: list[tuple[float, str]], *, logits: bool
) -> tuple[list[OperatingPoint], OperatingPoint]:
    """Return the point of every threshold, and the working point. A threshold is (value, source).

    The working point is that of the first external threshold, else of probability 0.5, else of the
    threshold fitted on `sample`.
    """
    truth, scores = sample.truth_and_scores
    fixed = [(p, "fixed") for p in _FIXED_THRESHOLDS if is_in_unit_interval(scores)]
    if logits:
        fixed = [(math.log(p / (1 - p)), f"probability {p}") for p in _FIXED_THRESHOLDS]
    fitted = [_fit_threshold(sample, "here")]
    points = {t: OperatingPoint.from_scores(truth, scores, *t) for t in external + fixed + fitted}
    return list(points.values()), points[(external or fixed[1:] or fitted)[0]]


def _fit_threshold(sample: PatientSample, cohort_name: str) -> tuple[float, str]:
    """Pool the folds' scores, as `train` does."""
    truth, scores = sample.truth_and_scores
    source = f"{TARGET_SENSITIVITY:.0%} sensitivity {cohort_name}"
    return find_threshold_at_sensitivity(scores[truth]), source
