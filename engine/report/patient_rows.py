"""Reading patients.csv. The table can be edited, so each row is verified against stored results."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import parse_number, read_table
from stainline.engine.report.case_view import lacks_tumour_evidence
from stainline.engine.results.cases import CaseResult
from stainline.engine.results.decision import UNDETERMINED
from stainline.engine.results.result import SlideResult
from stainline.engine.results.writers import PATIENT_COLUMNS

type PatientRow = Mapping[str, str]

_ROUNDING_TOLERANCE = 1e-6
"""Allows for the rounding in a table that a spreadsheet has saved."""


def read_patient_rows(path: Path, results: Sequence[SlideResult]) -> Sequence[PatientRow]:
    if not path.is_file():
        return []
    scores = sorted({column for result in results for column in result.probabilities})
    calls = sorted({f"{target}_call" for result in results for target in result.bags})
    rows = read_table(path, PATIENT_COLUMNS, optional=[*scores, *calls, "reason_codes"])
    try:
        for row in rows:
            _parse_scores(row, scores)
    except ValueError as error:
        raise StainlineError(f"{path} is damaged: {error}") from error
    return rows


def matches_case(row: PatientRow, case: CaseResult) -> bool:
    """Compare `row` with the case's pooled scores, and with the calls stored in each slide."""
    if "scored" not in (row["status"], case.status):
        return True
    scored = [slide for slide in case.slides if slide.status == "scored"]
    return (
        row["status"] == case.status
        and row["slides"] == str(len(case.pooled_slides))
        and all(_matches_outcome(row, slide.calls, case.probabilities) for slide in scored)
    )


def restore_format_1_case(row: PatientRow, results: Sequence[SlideResult]) -> CaseResult | None:
    """Return a `scored` row's decision, or None if it contradicts the scored `results`.

    Format 1 did not record a slide's patient. The row of one slide must therefore match any one
    result, and the row of several slides is checked only against the threshold. The decision has
    one representative slide, which lacks tumour evidence if any possible slide does.
    """
    if row["slides"] == "1":
        results = [result for result in results if str(result.tiles) == row["tiles"]]
    if not results:
        return None
    slide = max(results, key=lacks_tumour_evidence)
    calls = {target: row.get(f"{target}_call", "") for target in slide.calls}
    scores = _parse_scores(row, [*slide.probabilities])
    if row["slides"] == "1":
        is_valid = any(_matches_outcome(row, r.calls, r.probabilities) for r in results)
    else:
        is_valid = all(_follows_rule(slide, target, calls[target], scores) for target in calls)
    return CaseResult("scored", row["reason"], (), scores, calls, [slide]) if is_valid else None


def _parse_scores(row: PatientRow, columns: Sequence[str]) -> dict[str, float]:
    return {column: parse_number(row[column]) for column in columns if row.get(column)}


def _follows_rule(slide: SlideResult, target: str, call: str, scores: Mapping[str, float]) -> bool:
    """Whether `call` is consistent with `scores` and the threshold of `slide`."""
    rule = slide.rules.get(target)
    if not (rule and call) or (score := scores.get(f"{target}_{rule.positive}")) is None:
        return False
    return (rule.threshold is not None and 0 <= score < rule.threshold) == (call != UNDETERMINED)


def _matches_outcome(
    row: PatientRow, calls: Mapping[str, str], probabilities: Mapping[str, float]
) -> bool:
    scores = _parse_scores(row, [*probabilities])
    return all(row.get(f"{target}_call") == call for target, call in calls.items()) and all(
        column in scores and abs(scores[column] - expected) <= _ROUNDING_TOLERANCE
        for column, expected in probabilities.items()
    )
