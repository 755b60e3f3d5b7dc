"""What `evaluate` reports beside the overall metrics: subgroups, errors, correlations and shift."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np

from stainline.analysis.datasets.sample import PatientSample, count_classes
from stainline.analysis.stats.intervals import Interval, OperatingPoint, bootstrap_areas
from stainline.analysis.stats.metrics import CurveAreas
from stainline.engine.common.arrays import Floats, Mask
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import normalise_label, parse_number

MAX_GROUPS = 200
MAX_NUMERIC_GROUPS = 10
MISSING_GROUP = "(missing)"


@dataclass(frozen=True)
class Subgroup:
    column: str
    value: str
    n: int
    positives: int
    median_score: float
    bootstrap: CurveAreas[Interval] | None
    """None if the subgroup has only one class."""
    calls: OperatingPoint


@dataclass(frozen=True)
class Misclassification:
    patient: str
    error: str
    label: str
    score: float
    groups: dict[str, str]


@dataclass(frozen=True)
class Correlation:
    column: str
    n: int
    pearson: Interval
    p: float
    spearman: float


@dataclass(frozen=True)
class DomainShift:
    """One class's scores, against the same class's in the reference cohort."""

    patients: str
    n: int
    reference_n: int
    median: float
    reference_median: float
    ks: float
    p: float


def evaluate_subgroups(
    sample: PatientSample, column: str, point: OperatingPoint, draw_count: int, seed: int
) -> Iterator[Subgroup]:
    groups = _assign_subgroups([case.groups[column] for case in sample.cases.values()])
    names = sorted(set(groups), key=lambda name: (name == MISSING_GROUP, name))
    if len(names) > MAX_GROUPS:
        raise StainlineError(
            f"--by {column} makes {len(names)} subgroups, and the limit is {MAX_GROUPS}"
        )
    all_truth, all_scores = sample.truth_and_scores
    for name in names:
        is_member = [group == name for group in groups]
        truth, scores, areas = all_truth[is_member], all_scores[is_member], None
        if truth.any() and not truth.all():
            areas = bootstrap_areas(truth, scores, draw_count=draw_count, seed=seed)
        calls = OperatingPoint.from_scores(truth, scores, point.threshold, point.source)
        median_score = float(np.median(scores))
        yield Subgroup(column, name, len(truth), int(truth.sum()), median_score, areas, calls)


def list_misclassifications(sample: PatientSample, threshold: float) -> list[Misclassification]:
    """False negatives come first, and within each class, the score furthest from `threshold`."""
    cases = [
        case for case in sample.cases.values() if case.is_positive != (case.score >= threshold)
    ]
    cases.sort(key=lambda case: (not case.is_positive, -abs(case.score - threshold), case.name))
    errors = {True: "false negative", False: "false positive"}
    return [
        Misclassification(c.name, errors[c.is_positive], c.label, c.score, c.groups) for c in cases
    ]


def get_paired_scores(sample: PatientSample, column: str) -> tuple[Mask, Floats, Floats]:
    """Return the truth, scores and `column` values of the patients who have a value in `column`."""
    truth, scores = sample.truth_and_scores
    other_scores = np.array([case.other_scores[column] for case in sample.cases.values()])
    has_value = ~np.isnan(other_scores)
    return truth[has_value], scores[has_value], other_scores[has_value]


def correlate_column(sample: PatientSample, column: str) -> Correlation:
    from stainline.analysis.stats import significance  # Importing scipy.stats takes 0.5 s.

    _, scores, other_scores = get_paired_scores(sample, column)
    return Correlation(column, len(scores), *significance.compute_correlation(scores, other_scores))


def compute_domain_shifts(sample: PatientSample, reference: PatientSample) -> Iterator[DomainShift]:
    from scipy.stats import ks_2samp

    cohorts = sample.truth_and_scores, reference.truth_and_scores
    for name, positive in (("positive", True), ("negative", False)):
        first, second = (scores[truth == positive] for truth, scores in cohorts)
        medians = float(np.median(first)), float(np.median(second))
        test = map(float, ks_2samp(first, second))
        yield DomainShift(name, len(first), len(second), *medians, *test)


def _assign_subgroups(cells: list[str]) -> list[str]:
    """Return each cell's subgroup. A numeric column with many values is split at its median."""
    spellings = {normalise_label(name): name for name in count_classes(filter(None, cells))}
    try:
        values = [parse_number(cell) for cell in cells if cell]
    except ValueError:
        values = []
    if len(set(values)) <= MAX_NUMERIC_GROUPS:
        return [spellings[normalise_label(cell)] if cell else MISSING_GROUP for cell in cells]
    cutoff = median(values)
    return [
        f"{'<=' if parse_number(cell) <= cutoff else '>'} {cutoff:g}" if cell else MISSING_GROUP
        for cell in cells
    ]
