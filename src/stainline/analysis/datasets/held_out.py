"""Excluding the patients who set a site's threshold from the evaluation of that threshold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stainline.analysis.datasets.reader import ScoreQuery
from stainline.analysis.datasets.rows import (
    SCORE_DECIMALS,
    ScoreRow,
    ScoreTable,
    collect_identifiers,
    find_targets,
    get_bundle_paths,
    parse_score,
)
from stainline.analysis.datasets.sample import PatientSample, require_both_classes
from stainline.engine.bundle.calibration import (
    CalibrationRecord,
    get_score_column,
    load_calibration_record,
)
from stainline.engine.bundle.loader import Bundle, find_bundle
from stainline.engine.bundle.manifest import Target
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import normalise_key

EXCLUSION_REASON = "used for calibration"


@dataclass(frozen=True)
class CalibrationPatients:
    patient_keys: set[str] = field(default_factory=set)
    thresholds: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def require_other_positives(self, positive_keys: set[str], table: ScoreTable) -> None:
        if positive_keys and positive_keys <= self.patient_keys:
            raise StainlineError(
                f"all {len(positive_keys)} positives of {table} were {EXCLUSION_REASON}, so none "
                "is left to test the threshold; score other positives, or calibrate on fewer with "
                "--use N"
            )


def exclude_calibration_patients(
    sample: PatientSample, query: ScoreQuery, calibrated_bundle: Path | None
) -> tuple[PatientSample, list[float]]:
    """Return the sample without its calibration patients, and the site thresholds."""
    rows = {key: case.rows for key, case in sample.cases.items()}
    positive_keys = {key for key, case in sample.cases.items() if case.is_positive}
    excluded = find_calibration_patients(rows, positive_keys, query.score, calibrated_bundle)
    held_out = sample.select([k for k in rows if k not in excluded.patient_keys], EXCLUSION_REASON)
    held_out.notes.extend(excluded.notes)
    if table := next((rows[key][0].table for key in rows if key in excluded.patient_keys), None):
        excluded.require_other_positives(positive_keys, table)
        require_both_classes(held_out, query, f"{table}, without its calibration patients")
    return held_out, excluded.thresholds


def find_calibration_patients(
    patients: Mapping[str, Sequence[ScoreRow]],
    positive_keys: set[str],
    column: str,
    calibrated_bundle: Path | None,
) -> CalibrationPatients:
    """`column` is a target's score or call column. The default bundles are the tables' own."""
    all_rows, result = [row for rows in patients.values() for row in rows], CalibrationPatients()
    bundles = [Bundle.from_directory(calibrated_bundle)] if calibrated_bundle else []
    for digest, path in () if calibrated_bundle else get_bundle_paths(all_rows).items():
        if bundle := find_bundle(path, digest):
            bundles.append(bundle)
        else:
            result.notes.append(
                f"The bundle that made these scores is {f'not at {path}' if path else 'unknown'}. "
                "If it was calibrated, give --calibrated, to leave its calibration patients out."
            )
    calibrations = [
        (record, target)
        for bundle, target in find_targets(bundles, column)
        if (record := load_calibration_record(bundle, target))
    ]
    if calibrated_bundle and not calibrations:
        raise StainlineError(f"{calibrated_bundle} has no site calibration for {column}")
    for record, target in calibrations:
        keys = {k for k in patients if record.has_identifier(*collect_identifiers(patients[k]))}
        for table in () if record.knows_patients else sorted({row.table for row in all_rows}):
            rows = [r for key in positive_keys - keys for r in patients[key] if r.table == table]
            keys |= _match_by_score(record, [row for row in rows if not row.slide], target)
        note = f"{len(keys)} patients are left out, as they set the threshold of {record.source}."
        if len(keys) < record.n:
            note += f" The other {record.n - len(keys)} are absent, or have different ids."
        result.patient_keys.update(keys)
        result.notes.append(note)
        if normalise_key(get_score_column(target)) == normalise_key(column):
            result.thresholds.append(record.threshold)
    return result


def _match_by_score(record: CalibrationRecord, rows: list[ScoreRow], target: Target) -> set[str]:
    """Return the keys of the patients in `rows` whose score equals a calibration slide's.

    The score is the only link between a record without patient ids and a table without slide names.
    """
    if not (column := next((c for c in target.columns if rows and c in rows[0].cells), None)):
        return set()
    table = rows[0].table
    patient_scores = {
        row.key: round(parse_score(cell, column, str(table)), SCORE_DECIMALS)
        for row in rows
        if (cell := row.cells[column])
    }
    slide_scores, calibration_scores = set(), set()
    for slide in table.slides:
        slide_scores.add(score := round(slide.get_score(column), SCORE_DECIMALS))
        if record.has_identifier(slide.name, slide.content_digest):
            calibration_scores.add(score)
    table_scores = set(patient_scores.values())
    if calibration_scores - table_scores and table_scores - slide_scores:
        raise StainlineError(
            f"{table} does not say which patients the calibration slides belong to; give the "
            "slides.csv beside it with --slide-table, or calibrate with --slide-table"
        )
    return {key for key, score in patient_scores.items() if score in calibration_scores}
