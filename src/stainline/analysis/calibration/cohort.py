"""Loading the calibration scores: one for each patient, all made in the same way."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

from stainline.analysis.datasets.negatives import require_known_negatives
from stainline.analysis.datasets.reader import ScoreQuery, find_score_tables, read_score_rows
from stainline.analysis.datasets.rows import ScoreRow, has_reason_code
from stainline.analysis.datasets.sample import ExcludedRow, PatientSample, build_case
from stainline.engine.bundle.calibration import CalibrationUnit
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.reason_codes import ReasonCode


@dataclass(frozen=True)
class CalibrationCohort:
    source: Path
    """The path that error messages name."""
    rows: list[ScoreRow]
    """The rows that have a score, including those without a label."""
    sample: PatientSample
    unit: CalibrationUnit
    has_patient_ids: bool
    decimal_count: int
    significant_digit_count: int
    """These two are the precision of the scores in the most coarsely rounded table."""

    def has_reason_code(self, code: ReasonCode) -> bool:
        return any(has_reason_code(code, case.rows) for case in self.sample.cases.values())

    def compute_rounding_error(self, score: float) -> float:
        """Return the most that rounding in the table can have added to `score`."""
        last_digit_exponent = Decimal(score).adjusted() + 1 - self.significant_digit_count
        return 0.5 * 10.0 ** max(-self.decimal_count, last_digit_exponent)


def load_calibration_cohort(
    paths: Sequence[Path], query: ScoreQuery, *, all_positive: bool, one_slide_each: bool
) -> CalibrationCohort:
    tables = find_score_tables(paths, prefer_slides=bool(query.slide_table))
    truth = "" if all_positive else query.truth
    optional = [query.truth, "slides", "precision", "tiles", "scanner_model"]
    all_rows = read_score_rows(tables, replace(query, truth=truth, optional_columns=optional))
    rows = [row for row in all_rows if not row.exclusion_reason]
    if len({bool(row.slide) for row in rows}) > 1:
        raise StainlineError(f"{tables[0]} and the other tables mix slides' and patients' scores")
    has_patient_ids = all(r.patient and (query.slide_table or r.patient != r.slide) for r in rows)
    if not (has_patient_ids or query.clini_tables or one_slide_each):
        raise StainlineError(
            f"{tables[0]} does not say whose slides these are, and two slides of one patient would "
            "overstate the confidence; give --slide-table, or assert --one-slide-each"
        )
    sample = _build_sample(all_rows, query, all_positive=all_positive)
    unit: CalibrationUnit = "slides" if any(row.slide for row in rows) else "patients"
    if len({has_reason_code(ReasonCode.TUMOUR_ONLY, c.rows) for c in sample.cases.values()}) > 1:
        raise StainlineError(
            f"{paths[0]}: only some slides were scored with --tumour-only; score all with it, or "
            "all without it"
        )
    rounding = _infer_rounding(rows, query.score)
    cohort = CalibrationCohort(paths[0], rows, sample, unit, has_patient_ids, *rounding)
    if cohort.has_reason_code(ReasonCode.TRIAGE_ESTIMATE):
        raise StainlineError(
            f"{paths[0]}: some scores are triage's estimates, which are only valid for the current "
            "threshold; score the slides without --triage"
        )
    return cohort


def _build_sample(rows: list[ScoreRow], query: ScoreQuery, *, all_positive: bool) -> PatientSample:
    rows_by_patient = defaultdict(list)
    for row in rows:
        if not row.exclusion_reason:
            rows_by_patient[row.key].append(row)
    sample = PatientSample({}, ExcludedRow.from_rows(rows))
    for key, (row, *duplicates) in rows_by_patient.items():
        if duplicates:
            raise StainlineError(
                f"{row.name} has several scores ({row.location} and {duplicates[0].location}), and "
                "a calibration needs one for each patient; keep one slide of each, or give the "
                "patients.csv that `score` writes"
            )
        case = build_case([row], query)
        if all_positive and case.label and not case.is_positive:
            raise StainlineError(
                f"{row.table} gives {row.name} the label {case.label}, so not all are "
                f"{query.positive}; omit --all-positive"
            )
        if all_positive:
            sample.cases[key] = replace(case, label=query.positive, is_positive=True)
        elif case.label:
            sample.cases[key] = case
        else:
            sample.exclusions.extend(ExcludedRow.from_rows([row], "no label"))
        if not 0 <= row.score <= 1:
            raise StainlineError(f"{row.location}: {row.score:g} is not a probability")
    source = f"{rows[0].table}: {query.truth}"
    require_known_negatives(sample.class_counts, query.positive, query.negatives, source)
    return sample


def _infer_rounding(rows: list[ScoreRow], column: str) -> tuple[int, int]:
    """Return the decimal count and significant digit count of the most coarsely rounded table.

    A spreadsheet may drop trailing zeros, so a table's count is the maximum over its cells.
    """
    decimal_count = digit_count = 99
    for table in {row.table for row in rows}:
        cells = [row.cells[column].replace(",", ".") for row in rows if row.table == table]
        numbers = [Decimal(cell).as_tuple() for cell in cells]
        decimal_count = min(decimal_count, max(-int(number.exponent) for number in numbers))
        digit_count = min(digit_count, max(len(number.digits) for number in numbers))
    return decimal_count, digit_count
