"""One label and one score for each patient, combined from all of the patient's rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, multimode

import numpy as np

from stainline.analysis.datasets.negatives import require_known_negatives
from stainline.analysis.datasets.reader import ScoreQuery, find_score_tables, read_score_rows
from stainline.analysis.datasets.rows import ScoreRow, parse_score
from stainline.engine.common.arrays import Floats, Mask
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import is_missing, normalise_label


@dataclass(frozen=True)
class ExcludedRow:
    table: str
    row: int
    name: str
    reason: str

    @staticmethod
    def from_rows(rows: Iterable[ScoreRow], reason: str = "") -> list["ExcludedRow"]:
        """A row's own exclusion reason overrides `reason`. A row with neither is skipped."""
        return [
            ExcludedRow(str(r.table), r.line_number, r.name, r.exclusion_reason or reason)
            for r in rows
            if r.exclusion_reason or reason
        ]


@dataclass(frozen=True)
class LabelledCase:
    name: str
    label: str
    is_positive: bool
    scores: dict[str, float]
    """By fold. A patient is in one fold of a cross-validation, and in all of an external one."""
    groups: dict[str, str]
    other_scores: dict[str, float]
    rows: list[ScoreRow]

    @property
    def score(self) -> float:
        return fmean(self.scores.values())


@dataclass(frozen=True)
class PatientSample:
    cases: dict[str, LabelledCase]
    """By `normalise_key` of the patient id."""
    exclusions: list[ExcludedRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def select(self, keys: Iterable[str], reason: str = "") -> "PatientSample":
        """Return the cases of `keys`, in that order. The other cases are excluded with `reason`."""
        cases = {key: self.cases[key] for key in keys}
        rows = (row for key, case in self.cases.items() if key not in cases for row in case.rows)
        exclusions = self.exclusions + ExcludedRow.from_rows(rows, reason)
        return PatientSample(cases, exclusions, list(self.notes))

    @property
    def truth_and_scores(self) -> tuple[Mask, Floats]:
        cases = self.cases.values()
        return np.array([c.is_positive for c in cases], bool), np.array([c.score for c in cases])

    @property
    def folds(self) -> dict[str, tuple[Mask, Floats]]:
        """The truth and scores of each fold or model. Empty if there is only one."""
        truth, scores = defaultdict(list), defaultdict(list)
        for case in self.cases.values():
            for name, score in case.scores.items():
                truth[name].append(case.is_positive)
                scores[name].append(score)
        names = sorted(truth, key=lambda name: (len(name), name)) if len(truth) > 1 else []
        return {name: (np.array(truth[name]), np.array(scores[name])) for name in names}

    @property
    def model_count(self) -> int:
        """The number of scores that are averaged for each patient."""
        return len(next(iter(self.cases.values())).scores)

    @property
    def rows_by_name(self) -> dict[str, list[ScoreRow]]:
        return {case.name: case.rows for case in self.cases.values()}

    @property
    def has_ids(self) -> bool:
        return next(iter(self.cases.values())).rows[0].patient is not None

    @property
    def class_counts(self) -> dict[str, int]:
        return count_classes(case.label for case in self.cases.values())


def load_sample(paths: Sequence[Path], query: ScoreQuery) -> PatientSample:
    """Each table, and each value of a `fold` column, is a fold or a model of an ensemble."""
    tables = find_score_tables(paths, prefer_slides=bool(query.slide_table))
    by_patient: dict[str, list[ScoreRow]] = defaultdict(list)
    rows_without_id: list[ScoreRow] = []
    for row in read_score_rows(tables, query):
        (rows_without_id if row.patient == "" else by_patient[row.key]).append(row)
    model_count = _count_models_per_patient(by_patient.values())
    cases, exclusions = {}, ExcludedRow.from_rows(rows_without_id)
    for key, rows in by_patient.items():
        case = build_case(rows, query, include_table_names=len(tables) > 1)
        if case.label and len(case.scores) == model_count:
            cases[key] = case
            exclusions += ExcludedRow.from_rows(rows)
        else:
            reason = "not scored by every model" if case.label else "no label"
            exclusions += ExcludedRow.from_rows(rows, reason)
    sample = PatientSample(cases, exclusions)
    require_both_classes(sample, query, str(paths[0]))
    source = f"{paths[0]}: {query.truth}"
    require_known_negatives(sample.class_counts, query.positive, query.negatives, source)
    if count := sum(len(case.rows) > len(case.scores) for case in cases.values()):
        sample.notes.append(f"{count} patients have several rows in a table, which are averaged.")
    return sample


def require_both_classes(sample: PatientSample, query: ScoreQuery, source: str) -> None:
    truth, _ = sample.truth_and_scores
    reasons = Counter(row.reason for row in sample.exclusions).most_common(3)
    hint = "".join(f"; {count} rows left out: {reason}" for reason, count in reasons)
    classes = ", ".join(f"{name} ({n})" for name, n in list(sample.class_counts.items())[:20])
    if not len(truth):
        raise StainlineError(f"{source} has no patient with both a label and a score{hint}")
    if not truth.any():
        raise StainlineError(
            f"{source}: no patient has {query.truth} = {query.positive}; give --positive one of "
            f"its classes: {classes}{hint}"
        )
    if truth.all():
        raise StainlineError(f"{source}: {query.truth} needs a second class beside {classes}{hint}")


def count_classes(labels: Iterable[str]) -> dict[str, int]:
    """Return the count of each class, keyed by its most common spelling."""
    names: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for label, count in Counter(labels).most_common():
        counts[names.setdefault(normalise_label(label), label)] += count
    return dict(counts)


def _count_models_per_patient(patients: Iterable[list[ScoreRow]]) -> int:
    """Return the most common number of folds per patient. A patient in more folds has leaked."""
    folds = {rows[0].name: {(r.table, normalise_label(r.fold)) for r in rows} for rows in patients}
    mode = max(multimode(map(len, folds.values())), default=1)
    for name, patient_folds in folds.items():
        if len(patient_folds) > mode:
            listed = ", ".join(f"{table}{f and f' fold {f}'}" for table, f in sorted(patient_folds))
            raise StainlineError(
                f"{name} is in {len(patient_folds)} folds ({listed}), and most patients are in "
                f"{mode}; give folds that share no patient, or models that all scored the same "
                "patients"
            )
    return mode


def build_case(
    rows: list[ScoreRow], query: ScoreQuery, *, include_table_names: bool = False
) -> LabelledCase:
    """Combine one patient's rows. `include_table_names` makes each table a separate fold."""
    name, mapping = rows[0].name, query.table_mapping
    usable_rows, scores = [row for row in rows if not row.exclusion_reason], defaultdict(list)
    for row in usable_rows:
        table = str(row.table) if include_table_names else ""
        fold = f"fold {normalise_label(row.fold)}" if row.fold else ""
        scores[" ".join(filter(None, (table, fold)))].append(row.score)

    def iterate_cells(column: str) -> Iterator[tuple[Path, str]]:
        return ((path, c[column]) for row in rows for path, c in row.all_cells if column in c)

    def get_unique_value(column: str, map_cell: Callable[[str, str], str]) -> str:
        paths = {map_cell(column, cell): path for path, cell in iterate_cells(column)}
        values = {normalise_label(text): text for text in paths if not is_missing(text)}
        if len(values) > 1:
            conflict = " and ".join(f"{text} in {paths[text]}" for text in values.values())
            raise StainlineError(f"{name} has conflicting labels for {column}: {conflict}")
        return next(iter(values.values()), "")

    def compute_mean(column: str) -> float:
        values = (parse_score(c, column, f"{path}, {name}") for path, c in iterate_cells(column))
        return fmean([value for value in values if not math.isnan(value)] or [math.nan])

    label = get_unique_value(query.truth, mapping.map_label)
    return LabelledCase(
        name,
        label,
        is_positive=normalise_label(label) == normalise_label(query.positive),
        scores={fold: fmean(values) for fold, values in scores.items()},
        groups={c: get_unique_value(c, mapping.map_value) for c in query.subgroup_columns},
        other_scores={column: compute_mean(column) for column in query.correlation_columns},
        rows=usable_rows,
    )
