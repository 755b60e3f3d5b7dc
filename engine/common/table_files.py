"""The rows of a workbook or a delimited text file, as lists of strings."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import python_calamine as calamine

from stainline.engine.common.columns import normalise_key
from stainline.engine.common.errors import StainlineError

MAX_TABLE_BYTES = 200_000_000
SEPARATORS = ",;\t|"

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
"""ZIP (xlsx, xlsb and ods) and OLE (xls). Some programs give text files the extension .xls."""

type NumberedRows = Iterator[tuple[int, list[str]]]


@dataclass(frozen=True)
class RowReader:
    """One sheet of a workbook, or a text file as split at one separator."""

    rows: NumberedRows
    sheet: str = ""
    separator: str = ""


def open_row_readers(path: Path, sheet: str | None) -> list[RowReader]:
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise ValueError(f"a table may be at most {MAX_TABLE_BYTES // 10**6} MB")
        data = path.read_bytes()
        if data.startswith(_WORKBOOK_SIGNATURES):
            return _open_sheets(data, sheet)
        from bs4 import UnicodeDammit  # Deferred, because the import takes 0.1 s.

        decoded = UnicodeDammit(data or b"\n", user_encodings=["utf-8", "cp1252"])
        lines = io.StringIO(decoded.unicode_markup, newline=None).readlines()
        return [RowReader(_iterate_text_rows(lines, s), separator=s) for s in SEPARATORS]
    except Exception as error:
        raise StainlineError(f"cannot read the table {path}: {error}") from error


def require_single_record(row_number: int, row: list[str], separator: str, width: int) -> None:
    """Raise `csv.Error` if `row` has a quoted cell that spans other records of `width` cells.

    Two stray quotation marks are valid CSV. Unlike a note with line breaks, they give a row that
    has the wrong width, or several lines that are each as wide as the header.
    """
    if separator and len(lines := separator.join(row).split("\n")) > 1:
        record_count = sum(line.count(separator) >= width - 1 for line in lines)
        if record_count > 1 or len(row) != width:
            raise csv.Error(f"in row {row_number}, which makes one row of {len(lines)} lines")


def _iterate_text_rows(lines: list[str], separator: str) -> NumberedRows:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    row_number = 0
    try:
        for row_number, row in enumerate(reader, 1):
            yield row_number, row
    except csv.Error as error:
        raise csv.Error(f"in row {row_number + 1} ({error})") from error


def _open_sheets(data: bytes, sheet: str | None) -> list[RowReader]:
    try:
        workbook = calamine.load_workbook(io.BytesIO(data))
    except calamine.CalamineError as error:
        raise ValueError(f"it is damaged, encrypted or not a workbook ({error})") from error
    titles = [s.name for s in workbook.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
    selected = [t for t in titles if not sheet or normalise_key(t) == normalise_key(sheet)]
    if not selected:
        raise ValueError(f"it has no sheet {sheet}; it has {', '.join(titles)}")
    sheets = (workbook.get_sheet_by_name(title, load_merged_cells=False) for title in selected)
    return [RowReader(_iterate_sheet_rows(item), item.name) for item in sheets]


def _iterate_sheet_rows(sheet: calamine.CalamineSheet) -> NumberedRows:
    rows: Iterator[Sequence[object]] = sheet.iter_rows(preserve_errors=True)
    for row_number, row in enumerate(rows, 1):
        if row.count("") < len(row):
            yield row_number, [*map(_format_sheet_cell, row)]


def _format_sheet_cell(cell: object) -> str:
    if isinstance(cell, calamine.CellError):
        return cell.value
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
