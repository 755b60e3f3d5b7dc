"""Reading text tables and workbooks, and writing CSV that is safe to open in a spreadsheet."""

import csv
import io
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from stainline.engine.common.columns import FILENAME_COLUMN, Column
from stainline.engine.common.columns import normalise_key as normalise_key
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import write_file_atomically
from stainline.engine.common.table_files import (
    SEPARATORS,
    NumberedRows,
    RowReader,
    open_row_readers,
    require_single_record,
)

log = logging.getLogger(__name__)

_FORMULA_PATTERN = re.compile(r"[\s']*[=+\-@]|'*[\t\r]")
"""It also matches escaped text, so that escaping is reversible."""
_MISSING_PATTERN = re.compile(r"|#?n/?a|<na>|nan|null|unknown|not (available|provided)|\[.*\]")
"""The last alternative is TCGA's notation, as in [Not Available]."""
_INVISIBLE_CHARACTERS = "\0\N{ZERO WIDTH SPACE}\N{BYTE ORDER MARK}"
_INVISIBLE_PATTERN = re.compile(f"[{_INVISIBLE_CHARACTERS}]")
_MAX_HEADER_ROW = 100

Cell = str | int | float | None
ColumnSpecs = Sequence[str | Column]


def read_table(
    path: Path, columns: ColumnSpecs, *, optional: ColumnSpecs = (), sheet: str | None = None
) -> list[dict[str, str]]:
    """Return the given columns of a text table or workbook as stripped text, without empty rows.

    The header is the first row that has all of `columns`, in any letter case. It determines the
    separator or the sheet, and the rows above it are skipped. Pass a `Column`, such as
    `PATIENT_COLUMN`, for a column that has alternative headings.
    """
    return list(read_numbered_rows(path, columns, optional=optional, sheet=sheet).values())


def read_numbered_rows(
    path: Path, columns: ColumnSpecs, *, optional: ColumnSpecs = (), sheet: str | None = None
) -> dict[int, dict[str, str]]:
    """Like `read_table`, but key the records by their row number, from 1."""
    all_columns = [Column(c) if isinstance(c, str) else c for c in (*columns, *optional)]
    required_columns = all_columns[: len(columns)]
    scanned_rows: list[tuple[int, list[str]]] = []
    matches, quoting_errors = [], []
    for reader in open_row_readers(path, sheet):
        try:
            if start := _find_header(reader, required_columns, scanned_rows):
                matches.append((reader, *start))
        except csv.Error as error:  # With the wrong separator, valid quoting raises too.
            quoting_errors.append(error)
    if not matches:
        if len(quoting_errors) == len(SEPARATORS) and not _is_binary(scanned_rows):
            raise _make_quoting_error(path, quoting_errors[0])
        raise _make_header_error(path, required_columns, scanned_rows)
    (reader, header, rows), *others = matches
    if reader.sheet and others:
        other_titles = ", ".join(other[0].sheet for other in others)
        message = "%s: reading the sheet %s; these sheets also have the columns: %s"
        log.warning(message, path, reader.sheet, other_titles)
    indices_by_column = _locate_columns(path, header, all_columns, required_columns)
    try:
        return _parse_records(path, header, replace(reader, rows=rows), indices_by_column)
    except csv.Error as error:
        raise _make_quoting_error(path, error) from error


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    with (
        write_file_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_escape_formula, header))
        writer.writerows(map(_escape_formula, row) for row in rows)


def format_csv_row(cells: Iterable[Cell]) -> str:
    """Return one row as `write_table` writes it, without the line terminator."""
    csv.writer(text := io.StringIO()).writerow(map(_escape_formula, cells))
    return text.getvalue().removesuffix("\r\n")


def parse_number(cell: str) -> float:
    """Parse a number with a decimal point or a decimal comma. Raises ValueError."""
    return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def is_missing(label: str) -> bool:
    return bool(_MISSING_PATTERN.fullmatch(normalise_key(label)))


def normalise_label(label: str) -> str:
    """MSI-H, msi h and MSIH are one class, and so are 1, 1.0 and 1,0."""
    text = re.sub(r"^(-?\d+)(\.0+|,00?)$", r"\1", normalise_key(label))
    return re.sub(r"(?<=[^\W\d])[-_ ](?=\w)|\.$", "", text)


def normalise_cell(text: str) -> str:
    """Return a form of `text` that is unchanged by `write_table` and `read_table`."""
    escaped = text.encode(errors="backslashreplace").decode()
    return " ".join(_INVISIBLE_PATTERN.sub("", escaped).split())


def _escape_formula(cell: Cell) -> Cell:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell


def _clean_cell(cell: str) -> str:
    """Strip `cell`, and remove the apostrophe that `_escape_formula` adds."""
    cell = cell.strip(_INVISIBLE_CHARACTERS)
    return (cell[1:] if cell[:1] == "'" and _FORMULA_PATTERN.match(cell, 1) else cell).strip()


def _find_header(
    reader: RowReader, required_columns: list[Column], scanned_rows: list[tuple[int, list[str]]]
) -> tuple[list[str], NumberedRows] | None:
    """Return the header and the rows below it, and append each row read to `scanned_rows`.

    A row that starts with `#` is the header only if no other row has the required columns.
    """
    header, below = None, []
    for line, row in islice(reader.rows, _MAX_HEADER_ROW):
        scanned_rows.append((line, cells := [_clean_cell(cell) for cell in row]))
        below.append((line, row))
        if cells and all(column.find_indices(cells) for column in required_columns):
            header, below = cells, [(line, row)]  # `_parse_records` skips copies of the header.
            if not cells[0].startswith("#"):
                break
    return (header, chain(below, reader.rows)) if header else None


def _is_binary(scanned_rows: list[tuple[int, list[str]]]) -> bool:
    return any(re.search(r"[\x01-\x08]", cell) for _, row in scanned_rows for cell in row)


def _make_quoting_error(path: Path, error: csv.Error) -> StainlineError:
    return StainlineError(
        f"{path} has an unmatched quotation mark {error}; remove it, or use a workbook"
    )


def _make_header_error(
    path: Path, required_columns: list[Column], scanned_rows: list[tuple[int, list[str]]]
) -> StainlineError:
    if _is_binary(scanned_rows):
        return StainlineError(f"{path} is a binary file; save the table as CSV or xlsx")

    def list_absent_names(row: list[str]) -> list[str]:
        return [column.name for column in required_columns if not column.find_indices(row)]

    best = min(
        (row for _, row in scanned_rows),
        key=lambda row: (len(list_absent_names(row)), -sum(map(bool, row))),
        default=[],
    )
    headings = ", ".join(c for c in best[:20] if c and c.isprintable()) + ", ..." * (len(best) > 20)
    names, absent = (", ".join(list_absent_names(row)) for row in ([], best))
    cause = f"lacks {absent}, and seems to have: {headings[:400]}" if any(best) else "is empty"
    if any(line >= _MAX_HEADER_ROW for line, _ in scanned_rows):
        names += f" in its first {_MAX_HEADER_ROW} rows"
    return StainlineError(f"{path} has no header row with the columns {names}; it {cause}")


def _locate_columns(
    path: Path, header: list[str], columns: list[Column], required_columns: list[Column]
) -> dict[Column, list[int]]:
    """A heading that is one column's own name cannot also be another column's alias."""
    reserved_names = {normalise_key(column.name) for column in columns}
    indices_by_column = {}
    for column in columns:
        other_names = reserved_names - {normalise_key(column.name)}
        headings = ["" if normalise_key(cell) in other_names else cell for cell in header]
        if indices := column.find_indices(headings):
            indices_by_column[column] = indices
    if absent := [column for column in required_columns if column not in indices_by_column]:
        headings = [cell for cell in header if normalise_key(cell) not in reserved_names]
        raise _make_header_error(path, absent, [(1, headings)])
    return indices_by_column


def _parse_records(
    path: Path, header: list[str], reader: RowReader, indices_by_column: dict[Column, list[int]]
) -> dict[int, dict[str, str]]:
    records = {}
    for line, row in reader.rows:
        require_single_record(line, row, reader.separator, len(header))
        if any(cell.strip() for cell in row[len(header) :]):
            raise StainlineError(f"{path} has more cells in row {line} than in its header: {row}")
        row += [""] * (len(header) - len(row))
        if all(_clean_cell(row[i]) == header[i] for i in range(len(header))):
            continue
        record = {}
        for column, indices in indices_by_column.items():
            record[column.key], *others = {_clean_cell(row[i]) for i in indices}
            if others:
                raise StainlineError(
                    f"{path} has more than one column that could be {column.name}: "
                    f"{', '.join(header[i] for i in indices)}; name the right one, or rename it"
                )
        if any(record.values()):
            records[line] = record
    for column, (first, *_) in indices_by_column.items():
        is_own_heading = column.key == FILENAME_COLUMN.key and header[first] == "slide"
        if normalise_key(header[first]) != normalise_key(column.name) and not is_own_heading:
            log.info("%s: using the column %s for %s", path, header[first], column.key)
    return records
