"""Matching the rows of score tables that are scans of the same glass slide."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stainline.analysis.datasets.reader import (
    ScoreQuery,
    find_score_tables,
    map_slides_to_patients,
    read_score_rows,
)
from stainline.analysis.datasets.rows import ScoreRow
from stainline.analysis.datasets.sample import ExcludedRow
from stainline.engine.common.arrays import Floats
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import normalise_key, read_table
from stainline.engine.inputs.discovery import strip_slide_suffix
from stainline.engine.inputs.table_mapping import TableMapping

MAX_SCANS = 50


@dataclass(frozen=True)
class MatchedScans:
    names: list[str]
    slides: dict[str, list[ScoreRow]]
    """By slide name: the slide's row in each scan."""
    exclusions: list[ExcludedRow]


@dataclass(frozen=True)
class TilePairs:
    """Tiles of a slide's first scan, and the same tissue in a later scan."""

    slide: str
    scan: str
    matched_fraction: float
    """The fraction of the first scan's tiles that were found in the later scan."""
    centres_px: Floats
    """(tiles, 4): x and y at level 0 of the first scan, then of the later scan."""
    scores: Floats
    """(tiles, 2)."""


def load_scans(
    paths: Sequence[Path], scan_names: Sequence[str], query: ScoreQuery, *, min_slide_count: int
) -> MatchedScans:
    """Each of `paths` is one scan of every slide. A single path is split by the column SCAN."""
    tables = [find_score_tables([path], prefer_slides=True)[0] for path in paths]
    if len({table.resolve() for table in tables}) < len(tables):
        raise StainlineError(f"a table is repeated in {', '.join(map(str, paths))}; give each once")
    groups = [read_score_rows([table], query) for table in tables]
    if table := next((rows[0].table for rows in groups if rows[0].patient is None), None):
        raise StainlineError(
            f"{table} has no column of slides; name it with --column PATIENT=HEADING"
        )
    exclusions = ExcludedRow.from_rows(row for rows in groups for row in rows)
    groups = [[row for row in rows if not row.exclusion_reason] for rows in groups]
    default_names = [str(path) for path in paths]
    if len(paths) == 1:
        default_names, groups = _split_by_scan(groups[0], query)
    names = list(scan_names or default_names)
    if not 2 <= len(set(names)) == len(names) == len(groups) <= MAX_SCANS:
        raise StainlineError(
            f"agreement takes 2 to {MAX_SCANS} scans with a different --name each, and there are "
            f"{len(groups)}: {', '.join(default_names[:MAX_SCANS])}"
        )
    scans = list(map(_index_by_slide, groups, names))
    keys = [key for key in scans[0] if all(key in scan for scan in scans)]
    if len(keys) < min_slide_count:
        raise StainlineError(
            f"{len(keys)} slides are scored in all of {', '.join(names)} ({len(exclusions)} rows "
            f"cannot be used), and the minimum is {min_slide_count}; if the file names differ, "
            "give --slide-table"
        )
    slides = {strip_slide_suffix(scans[0][key].name): [scan[key] for scan in scans] for key in keys}
    unmatched = (scan[key] for scan in scans for key in sorted(scan.keys() - keys))
    exclusions += ExcludedRow.from_rows(unmatched, "not scored in every scan")
    return MatchedScans(names, slides, exclusions)


def _split_by_scan(
    rows: list[ScoreRow], query: ScoreQuery
) -> tuple[list[str], list[list[ScoreRow]]]:
    table, mapping = query.slide_table, query.table_mapping
    assert table
    column = mapping.get_column("SCAN")
    for record in read_table(table, [mapping.get_column("FILENAME"), column]):
        if not record[column.key]:
            raise StainlineError(f"{table} gives no SCAN for {record['FILENAME']}")
    mapping = TableMapping({**mapping.columns, "PATIENT": column.name})
    scan_by_slide = map_slides_to_patients((r.slide for r in rows), table, mapping) if rows else {}
    groups = defaultdict(list)
    for row in rows:
        groups[scan_by_slide[row.slide]].append(row)
    return sorted(groups), [groups[name] for name in sorted(groups)]


def _index_by_slide(rows: list[ScoreRow], scan_name: str) -> dict[str, ScoreRow]:
    index: dict[str, ScoreRow] = {}
    for row in rows:
        if (first := index.setdefault(normalise_key(strip_slide_suffix(row.name)), row)) is not row:
            raise StainlineError(
                f"{row.table}: rows {first.line_number} and {row.line_number} are both {row.name} "
                f"in the scan {scan_name}; give each glass slide its own id in --slide-table"
            )
    return index
