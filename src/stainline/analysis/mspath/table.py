"""MSPath's six features, as a pathology table holds them (Jenkins et al., 2007)."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from stainline.analysis.datasets.rows import ScoreRow, ScoreTable
from stainline.engine.common.columns import Column
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import (
    is_missing,
    normalise_key,
    normalise_label,
    read_numbered_rows,
)
from stainline.engine.inputs.clinical import parse_number_or_nan
from stainline.engine.inputs.table_mapping import TableMapping

_MAX_LISTED_ERRORS = 50
_AGE_THRESHOLD_YEARS = 50
_AGE_RANGE_YEARS = (10, 120)
_TRUE_TERMS, _FALSE_TERMS = "yes y true present", "no n false absent"


@dataclass(frozen=True)
class MspathFeature:
    name: str
    headings: tuple[str, ...]
    points: float
    present_terms: str
    absent_terms: str
    """Space-separated terms without punctuation. A number is a term only if it is unambiguous."""


MSPATH_FEATURES = (
    MspathFeature("AGE", ("ageatdiagnosis diagnosisage",), 0.7, "<50", ">=50 ≥50"),
    MspathFeature(
        "SITE",
        ("anatomicalsite tumoursite tumorsite proximal", "leftright sidedness side location"),
        1.6,
        "proximal right rightsided r caecum cecum ascending hepaticflexure transverse",
        "distal left leftsided l descending sigmoid rectosigmoid rectosigmoidjunction rectum",
    ),
    MspathFeature(
        "HISTOLOGY",
        ("histologicaltype histologictype", "mucinous type"),
        1.1,
        "mucinous mucinousadenocarcinoma signetring signetringcell medullary mucinousorother",
        "adenocarcinoma adenocarcinomanos conventional nos nonmucinous",
    ),
    MspathFeature(
        "GRADE",
        ("differentiation poordifferentiation poorlydifferentiated",),
        0.6,
        "poor poorly poorlydifferentiated undifferentiated high highgrade g3 g4",
        "well moderate moderately welldifferentiated moderatelydifferentiated low lowgrade g1 g2",
    ),
    MspathFeature(
        "CROHN", ("crohnlike crohnlikereaction crohnslike crohnslikereaction",), 0.5, "1", "0"
    ),
    MspathFeature(
        "TIL", ("tils tumourinfiltratinglymphocytes tumorinfiltratinglymphocytes",), 2.1, "1", "0"
    ),
)


@dataclass(frozen=True)
class PathologyFindings:
    row: ScoreRow
    present: dict[str, bool | None]
    """By feature name. None means unknown."""


def read_findings(
    table: Path, table_mapping: TableMapping, required_columns: list[str], sheet: str | None
) -> list[PathologyFindings]:
    """Return each patient's findings. Their rows also hold the cells of `required_columns`."""
    get_column = table_mapping.get_column
    id_column = get_column("PATIENT")
    columns = [id_column]
    for feature in MSPATH_FEATURES:
        heading = get_column(feature.name).user_heading
        columns.append(replace(Column(feature.name, feature.headings), user_heading=heading))
    columns += map(get_column, required_columns)
    records = read_numbered_rows(table, columns, optional=["reason", "reason_codes"], sheet=sheet)
    if not records:
        raise StainlineError(f"{table} has no rows under its header")
    grades = {
        normalise_label(table_mapping.map_value("GRADE", r["GRADE"])) for r in records.values()
    }
    is_three_tier = "3" in grades and "0" not in grades  # Otherwise 1 may mean "yes, poor".
    score_table = ScoreTable(table)
    by_patient: dict[str, PathologyFindings] = {}
    errors: dict[str, list[int]] = defaultdict(list)
    for line, record in records.items():
        if not (patient := record[id_column.key]):
            errors["it has no PATIENT"].append(line)
        cells = {f.name: table_mapping.map_value(f.name, record[f.name]) for f in MSPATH_FEATURES}
        if is_three_tier and normalise_label(cells["GRADE"]).isdigit():
            cells["GRADE"] = f"G{normalise_label(cells['GRADE'])}"
        findings = PathologyFindings(ScoreRow(score_table, line, patient, record), {})
        for feature in MSPATH_FEATURES:
            try:
                findings.present[feature.name] = _parse_feature(feature, cells[feature.name])
            except StainlineError as error:
                errors[str(error)].append(line)
        first = by_patient.setdefault(normalise_key(patient), findings)
        if patient and first is not findings:
            errors[f"{patient} is also in row {first.row.line_number}; keep one"].append(line)
    if errors:
        raise StainlineError(_format_row_errors(table, errors))
    return list(by_patient.values())


def _format_row_errors(table: Path, errors: dict[str, list[int]]) -> str:
    lines = [
        f"{table}, row {first}{f' and {len(more)} more' * bool(more)}: {message}"
        for message, (first, *more) in errors.items()
    ]
    if len(lines) > _MAX_LISTED_ERRORS:
        lines[_MAX_LISTED_ERRORS:] = [f"and {len(lines) - _MAX_LISTED_ERRORS} other errors"]
    return "\n".join(lines)


def _parse_feature(feature: MspathFeature, cell: str) -> bool | None:
    if is_missing(cell):
        return None
    age = parse_number_or_nan(cell) if feature.name == "AGE" else math.nan
    if _AGE_RANGE_YEARS[0] <= age <= _AGE_RANGE_YEARS[1]:
        return age < _AGE_THRESHOLD_YEARS
    term = re.sub(r"(?<!\d)[-_ ,](?!\d)|(?<=[<=≥]) |colon$", "", normalise_label(cell))
    if term in f"{feature.present_terms} {_TRUE_TERMS}".split():
        return True
    if term in f"{feature.absent_terms} {_FALSE_TERMS}".split():
        return False
    raise StainlineError(
        f"{feature.name} is {cell[:60]!r}, which MSPath cannot read. Give --map "
        f"'{feature.name}:{cell[:60]}=X', where X is {feature.present_terms.split()[0]}, "
        f"{feature.absent_terms.split()[0]}, or nothing if it is not known"
    )
