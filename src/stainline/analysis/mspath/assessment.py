"""MSPath, alone and combined with the model's calls."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from stainline.analysis.datasets import held_out
from stainline.analysis.datasets.negatives import require_known_negatives
from stainline.analysis.datasets.reader import PATIENTS_FILENAME, ScoreQuery
from stainline.analysis.datasets.rows import (
    ScoreRow,
    ScoreTable,
    build_scoring_notes,
    has_reason_code,
)
from stainline.analysis.datasets.sample import ExcludedRow, count_classes
from stainline.analysis.datasets.training_overlap import check_training_overlap
from stainline.analysis.mspath.table import MSPATH_FEATURES, PathologyFindings, read_findings
from stainline.analysis.stats.intervals import OperatingPoint
from stainline.analysis.stats.logistic import Coefficient, fit_logistic
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.common.tables import (
    is_missing,
    normalise_key,
    normalise_label,
    read_numbered_rows,
)
from stainline.engine.results.reader import parse_row_codes

FORMAT = 1
CUT_OFF_POINTS = 1.0
NO_TEST_CALL, TEST_CALL = "No test needed", "Undetermined"

_CALLS_BY_KEY = {"mssai": "MSS-AI", "undetermined": TEST_CALL}


@dataclass(frozen=True)
class MspathAssessment:
    patient: str
    points: float
    """The sum over the known features."""
    mspath: str
    """positive, negative or unknown."""
    missing: str
    model: str
    """The model's call, or empty."""
    call: str
    label: str
    caveat: str
    """For display: that the model's call was made without QC, or was not accepted."""


@dataclass(frozen=True)
class MspathResult:
    n: int
    patients: list[MspathAssessment]
    rules: list[OperatingPoint]
    """Each is named by its `source`, and all are measured on the same patients."""
    logistic: list[Coefficient]
    left_out: list[ExcludedRow]
    """The patients who are excluded from `rules` and `logistic`."""
    notes: list[str]
    format: int = FORMAT


def evaluate_mspath(
    table: Path, query: ScoreQuery, *, scores: Path | None, calibrated_bundle: Path | None
) -> MspathResult:
    """`query.score` is the model's call column, in `scores` or else in `table`. It may be empty."""
    required = [name for name in (query.truth, "" if scores else query.score) if name]
    findings = read_findings(table, query.table_mapping, required, query.sheet)
    rows = {f.row.key: [f.row] for f in findings}
    if scores:
        patients_table = scores / PATIENTS_FILENAME if scores.is_dir() else scores
        rows = _read_model_rows(ScoreTable(patients_table), query, set(rows))
    patients = [_assess_patient(f, rows.get(f.row.key, []), query) for f in findings]
    model_rows = [rows[normalise_key(patient.patient)] for patient in patients if patient.model]
    notes = build_scoring_notes(model_rows, "patients")
    if count := sum(any(_lacks_evidence(r, query) for r in group) for group in model_rows):
        notes.append(
            f"{count} MSS-AI calls are read as {TEST_CALL}, because their rows lack the "
            f"reason code {ReasonCode.RULED_OUT}; run `score` again."
        )
    result = MspathResult(len(patients), patients, [], [], [], notes)
    if query.truth:
        return _add_accuracy_metrics(result, findings, rows, query, calibrated_bundle)
    return result


def _read_model_rows(
    table: ScoreTable, query: ScoreQuery, patients: set[str]
) -> dict[str, list[ScoreRow]]:
    if not table.path.is_file():
        raise StainlineError(f"{table} is missing; `score` writes it when given --slide-table")
    id_column, rows = query.table_mapping.get_column("PATIENT"), defaultdict(list)
    optional = ["status", "reason", "reason_codes"]
    # If a calibration has no patient ids, the probabilities link its slides to these rows.
    optional += table.slides[0].result.probabilities if table.slides else ()
    records = read_numbered_rows(table.path, [id_column, query.score], optional=optional)
    for line, record in records.items():
        if (key := normalise_key(record[id_column.key])) in patients:
            rows[key].append(ScoreRow(table, line, record[id_column.key], record))
    if not rows:
        raise StainlineError(f"no patient of {table} is in MSPath's table")
    return rows


def _assess_patient(
    findings: PathologyFindings, rows: Sequence[ScoreRow], query: ScoreQuery
) -> MspathAssessment:
    """A rule-out needs all six features, and the model's call too if `query.score` is set."""
    points = round(sum(f.points for f in MSPATH_FEATURES if findings.present[f.name]), 1)
    missing = [name for name, present in findings.present.items() if present is None]
    mspath = "positive" if points >= CUT_OFF_POINTS else "unknown" if missing else "negative"
    calls = {_parse_model_call(row, query) for row in rows} if query.score else set()
    lacks_evidence = bool(query.score) and any(_lacks_evidence(row, query) for row in rows)
    if lacks_evidence:
        calls.add(TEST_CALL)
    model = min(calls, key=["", TEST_CALL, "MSS-AI"].index, default="")  # The most cautious call.
    is_complete = not missing and (model or not query.score)
    ruled_out = is_complete and (mspath == "negative" or model == "MSS-AI")
    label_cell = findings.row.cells.get(query.truth, "")
    label = query.table_mapping.map_label(query.truth, label_cell)
    call = NO_TEST_CALL if ruled_out else TEST_CALL
    caveat = "QC was off" if model and has_reason_code(ReasonCode.QC_OFF, rows) else ""
    if lacks_evidence:
        caveat = f"its MSS-AI lacks the reason code {ReasonCode.RULED_OUT}"
    return MspathAssessment(
        findings.row.name, points, mspath, ", ".join(missing), model, call, label, caveat
    )


def _lacks_evidence(row: ScoreRow, query: ScoreQuery) -> bool:
    """Whether a row of `score` has a rule-out that `decide_call` did not give, as before 0.3.0."""
    return (
        ("status" in row.cells or "reason_codes" in row.cells)
        and _parse_model_call(row, query) == "MSS-AI"
        and ReasonCode.RULED_OUT not in parse_row_codes(row.cells)
    )


def _parse_model_call(row: ScoreRow, query: ScoreQuery) -> str:
    cell = query.table_mapping.map_value(query.score, row.cells[query.score])
    if is_missing(cell) or normalise_key(row.cells.get("status", "scored")) != "scored":
        return ""
    if normalise_label(cell) not in _CALLS_BY_KEY:
        raise StainlineError(
            f"{row.location}: {query.score} is {cell[:60]!r}; MSPath is combined with an MSI "
            "model's calls, MSS-AI and Undetermined"
        )
    return _CALLS_BY_KEY[normalise_label(cell)]


def _add_accuracy_metrics(
    result: MspathResult,
    findings: list[PathologyFindings],
    rows: dict[str, list[ScoreRow]],
    query: ScoreQuery,
    calibrated_bundle: Path | None,
) -> MspathResult:
    table, positive = findings[0].row.table, normalise_label(query.positive)
    positives = {
        normalise_key(p.patient) for p in result.patients if normalise_label(p.label) == positive
    }
    calibration = held_out.find_calibration_patients(
        rows, positives & rows.keys(), query.score, calibrated_bundle
    )
    calibration.require_other_positives(positives, table)
    included, left_out = [], []
    for patient, patient_findings in zip(result.patients, findings, strict=True):
        reasons = {
            "no label": not patient.label,
            held_out.EXCLUSION_REASON: patient_findings.row.key in calibration.patient_keys,
            "a feature is not known": patient.missing,
            "no call from the model": query.score and not patient.model,
        }
        if reason := next(filter(reasons.get, reasons), None):
            left_out += ExcludedRow.from_rows([patient_findings.row], reason)
        else:
            included.append(patient)
    classes = count_classes(p.label for p in included)
    require_known_negatives(classes, query.positive, query.negatives, f"{table}: {query.truth}")
    truth = np.array([normalise_label(p.label) == positive for p in included], bool)
    if truth.all() or not truth.any():
        raise StainlineError(
            f"{table}: the figures need {query.truth} = {query.positive} and another class, but "
            f"the complete rows have: {', '.join(list(classes)[:20]) or 'no labels'}"
        )
    predictions = {"MSPath": np.array([p.mspath == "positive" for p in included], float)}
    logistic, notes = [], result.notes + calibration.notes
    if query.score:
        included_rows = {p.patient: rows[normalise_key(p.patient)] for p in included}
        notes += check_training_overlap(included_rows, query.score, calibrated_bundle)[1]
        predictions["Model"] = np.array([p.model == TEST_CALL for p in included], float)
        if not (logistic := fit_logistic(truth, predictions)):
            notes.append("The logistic model has no finite fit: the calls separate the classes.")
        predictions["Either negative"] = np.array([p.call == TEST_CALL for p in included], float)
    rules = [
        OperatingPoint.from_scores(truth, values, 1, name) for name, values in predictions.items()
    ]
    return replace(result, rules=rules, logistic=logistic, left_out=left_out, notes=notes)
