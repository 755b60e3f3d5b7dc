"""Reading score tables, joined with the slide table and the clinical tables."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from stainline.analysis.datasets.rows import SLIDES_FILENAME, ScoreRow, ScoreTable, parse_score
from stainline.engine.bundle.calibration import get_score_column
from stainline.engine.bundle.manifest import Target
from stainline.engine.common.columns import FILENAME_COLUMN, PATIENT_COLUMN, Column
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import normalise_key, read_numbered_rows, read_table
from stainline.engine.inputs.cohort import read_patients
from stainline.engine.inputs.discovery import Source, strip_slide_suffix
from stainline.engine.inputs.table_mapping import DEFAULT_MAPPING, TableMapping

PATIENTS_FILENAME = "patients.csv"

_TABLE_PATTERNS = (
    "fold-*.csv",
    "patient-preds.csv",
    PATIENTS_FILENAME,
    SLIDES_FILENAME,
    "*/patient-preds.csv",
)
_METADATA_COLUMNS = ("fold", "status", "reason", "reason_codes")
_STAINLINE_STATUSES = ("scored", "not-assessable")


@dataclass(frozen=True)
class ScoreQuery:
    """What to read from score tables. Any column but the score may be in `clini_tables` instead."""

    truth: str
    """Empty if no labels are needed."""
    positive: str
    score: str
    negatives: Sequence[str] = ()
    """The labels that were declared to count as negative."""
    subgroup_columns: Sequence[str] = ()
    correlation_columns: Sequence[str] = ()
    clini_tables: Sequence[Path] = ()
    slide_table: Path | None = None
    sheet: str | None = None
    table_mapping: TableMapping = DEFAULT_MAPPING
    optional_columns: Sequence[str] = ()
    """Further columns of the score tables, which are read if present."""

    def apply_target(self, target: Target) -> Self:
        """Return the query for `target`'s score, with its labels as the default."""
        truth, positive = self.truth or target.biomarker, self.positive or target.positive
        return replace(self, truth=truth, positive=positive, score=get_score_column(target))


def find_score_tables(paths: Sequence[Path], *, prefer_slides: bool = False) -> list[Path]:
    """Replace each directory in `paths` with its files that match the first matching pattern."""
    patterns = (SLIDES_FILENAME, *_TABLE_PATTERNS) if prefer_slides else _TABLE_PATTERNS
    tables: list[Path] = []
    for path in paths:
        candidates = (sorted(path.glob(p)) for p in patterns) if path.is_dir() else [[path]]
        if not (matches := next(filter(None, candidates), None)):
            raise StainlineError(
                f"{path} holds none of {', '.join(_TABLE_PATTERNS)}; give the table's path"
            )
        tables += matches
    return list({table.resolve(): table for table in tables}.values())


def read_score_rows(tables: Sequence[Path], query: ScoreQuery) -> list[ScoreRow]:
    names = filter(None, (query.truth, *query.subgroup_columns, *query.correlation_columns))
    columns = [query.table_mapping.get_column(name) for name in names]
    rows = [
        row
        for table in tables
        for row in _read_score_table(ScoreTable(table), query, columns, require_ids=len(tables) > 1)
    ]
    if query.slide_table:
        patients = map_slides_to_patients(
            (row.name for row in rows), query.slide_table, query.table_mapping
        )
        rows = [
            replace(row, patient=patients[row.name])
            if row.name in patients
            else replace(row, exclusion_reason=row.exclusion_reason or "not in the slide table")
            for row in rows
        ]
    id_column = get_id_column(query.table_mapping)
    for table in query.clini_tables:
        required = _find_missing_columns(columns, rows) if table == query.clini_tables[-1] else []
        rows = _join_clinical_table(rows, table, id_column, required, columns)
    if _find_missing_columns(columns, rows):
        raise StainlineError(
            f"no patient of {tables[0]}, such as {rows[0].name}, is in {query.clini_tables[-1]}; "
            "if its rows are slides, give --slide-table"
        )
    return rows


def _read_score_table(
    table: ScoreTable, query: ScoreQuery, clinical_columns: list[Column], *, require_ids: bool
) -> Iterator[ScoreRow]:
    get_column = query.table_mapping.get_column
    id_column = get_column("FILENAME") if query.slide_table else get_id_column(query.table_mapping)
    required = [get_column(query.score)]
    if query.clini_tables or query.slide_table or id_column.name != PATIENT_COLUMN.key:
        required.append(id_column)
    if not query.clini_tables:
        required += clinical_columns
    optional = [id_column, *map(get_column, _METADATA_COLUMNS), *clinical_columns]
    optional += map(get_column, query.optional_columns)
    if not query.slide_table:
        optional.append(replace(get_column("FILENAME"), aliases=("slide",)))
    records = read_numbered_rows(table.path, required, optional=optional, sheet=query.sheet)
    if not records:
        raise StainlineError(f"{table} has no rows under its header")
    statuses = {normalise_key(record.get("status", "")) for record in records.values()}
    is_score_output = not statuses.isdisjoint(_STAINLINE_STATUSES)
    for line, record in records.items():
        patient, cell = record.get(id_column.key), record[query.score]
        if patient is None and require_ids:
            raise StainlineError(
                f"{table} has no column of patients, so it cannot be combined with another table; "
                "name the column with --column PATIENT=HEADING"
            )
        score, reason = math.nan, ""
        if patient == "":
            reason = "no id"
        elif is_score_output and normalise_key(record["status"]) != "scored":
            stated = filter(None, [record["status"], record.get("reason")])
            reason = ": ".join(stated) or "no status"
        elif math.isnan(score := parse_score(cell, query.score, f"{table}, row {line}")):
            reason = f"no score ({cell or 'empty'})"
        yield ScoreRow(table, line, patient, record, score, reason)


def get_id_column(table_mapping: TableMapping) -> Column:
    """Return the patient column. Unless the user named it, a slide column may replace it."""
    if (column := table_mapping.get_column("PATIENT")) == PATIENT_COLUMN:
        return replace(column, aliases=(*column.aliases, *FILENAME_COLUMN.aliases))
    return column


def _find_missing_columns(columns: list[Column], rows: list[ScoreRow]) -> list[Column]:
    present = {key for row in rows for _, cells in row.all_cells for key in cells}
    return [column for column in columns if column.key not in present]


def _join_clinical_table(
    rows: list[ScoreRow],
    table: Path,
    id_column: Column,
    required: list[Column],
    optional: list[Column],
) -> list[ScoreRow]:
    records = defaultdict(list)
    for record in read_table(table, [id_column, *required], optional=optional):
        records[normalise_key(record[id_column.key])].append((table, record))
    joined = []
    for row in rows:
        patient, stem = row.patient, strip_slide_suffix(row.name)
        is_unmatched = not row.exclusion_reason and row.key not in records
        if is_unmatched and normalise_key(stem) in records:
            patient = stem
        matches = records.get(normalise_key(patient), []) if patient else []
        joined.append(replace(row, patient=patient, clinical_cells=[*row.clinical_cells, *matches]))
    return joined


def map_slides_to_patients(
    slides: Iterable[str], slide_table: Path, table_mapping: TableMapping
) -> dict[str, str]:
    """Return the patient id of each of `slides` that `slide_table` lists."""
    names = list(dict.fromkeys(slides))
    sources = [Source(name, Path(name)) for name in names]
    patients = read_patients(slide_table, sources, table_mapping)
    return {names[index]: patient.id for patient in patients for index in patient.slide_indices}
