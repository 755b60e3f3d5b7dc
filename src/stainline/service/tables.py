"""The service's CSV files. Rows are stored preformatted, so a rewrite only concatenates them."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import write_file_atomically
from stainline.engine.common.tables import Cell, format_csv_row
from stainline.engine.results import writers
from stainline.engine.results.cases import CaseResult
from stainline.engine.results.result import SlideResult
from stainline.engine.scoring.scorer_info import ScorerInfo
from stainline.service.database import Database

log = logging.getLogger(__name__)

_COLUMN_TABLES = {"slides": "columns", "cases": "case_columns"}
_ID_BATCH_SIZE = 2000
_LINE_TERMINATOR = "\r\n"


class ResultTables:
    """slides.csv, and with `has_cases` patients.csv."""

    def __init__(
        self, database: Database, output_directory: Path, info: ScorerInfo, *, has_cases: bool
    ) -> None:
        self._targets = targets = info.manifest.targets
        columns = writers.list_slide_columns(targets, triage=info.config.triage)
        self._slides = _TableFile(database, output_directory / "slides.csv", "slides", columns)
        path, columns = output_directory / "patients.csv", writers.list_patient_columns(targets)
        self._patients = _TableFile(database, path, "cases", columns) if has_cases else None

    def format_slide_row(self, label: str, result: SlideResult) -> str:
        cells = writers.format_slide_row(result, self._targets) | {"slide": label}
        return self._slides.format_row(cells | _get_target_cells(result))

    def format_case_row(self, accession: str | None, case: CaseResult) -> str | None:
        if not (accession and self._patients):
            return None
        cells = writers.format_patient_row(accession, case, self._targets)
        return self._patients.format_row(cells | _get_target_cells(case))

    def refresh_files(self, database: Database) -> None:
        """A file that cannot be written does not keep the other out of date."""
        try:
            self._slides.refresh_file(database)
        finally:
            if self._patients:
                self._patients.refresh_file(database)


def _get_target_cells(result: SlideResult | CaseResult) -> dict[str, Cell]:
    """A result of an earlier bundle may have other targets than the current one."""
    calls = result.calls if result.status == "scored" else {}
    return {**result.probabilities, **{f"{target}_call": call for target, call in calls.items()}}


class _TableFile:
    """A CSV file with the column `line` of the database table `table`."""

    def __init__(self, database: Database, path: Path, table: str, required: list[str]) -> None:
        """A new bundle's columns are added at the end, and earlier results keep theirs."""
        self._path, self._table, column_table = path, table, _COLUMN_TABLES[table]
        with database.begin_transaction():
            existing = database.fetch_column(f"SELECT name FROM {column_table} ORDER BY rowid")
            if path.exists() and not existing:
                raise StainlineError(f"{path} is not this service's; move it, or choose another -o")
            if added := [name for name in required if name not in existing]:
                query = f"INSERT INTO {column_table} VALUES (?)"
                database.connection.executemany(query, zip(added))
                database.execute(f"UPDATE {table} SET line = line || ?", "," * len(added))
        self._columns = [*existing, *added]
        self._version: int | None = None

    def format_row(self, cells: Mapping[str, Cell]) -> str:
        return format_csv_row([cells.get(name) for name in self._columns])

    def refresh_file(self, database: Database) -> None:
        """Write the file if the rows have changed."""
        version = database.fetch_value("SELECT version FROM table_version")
        if version == self._version and self._path.exists():
            return
        self._back_up_edited_file()
        with write_file_atomically(self._path) as temporary_path, temporary_path.open("wb") as file:
            file.write((format_csv_row(self._columns) + _LINE_TERMINATOR).encode())
            max_id = database.fetch_value(f"SELECT coalesce(max(id), 0) FROM {self._table}")
            query = f"""SELECT CAST(group_concat(line || ?1, '') AS BLOB) FROM {self._table}
                WHERE id >= ?2 AND id < ?2 + {_ID_BATCH_SIZE}"""
            for first_id in range(0, max_id + 1, _ID_BATCH_SIZE):
                file.write(database.fetch_value(query, _LINE_TERMINATOR, first_id) or b"")
        self._version = version

    def _back_up_edited_file(self) -> None:
        """Keep a file whose header differs, since a user may have added a column of notes."""
        if self._path.exists():
            with self._path.open(encoding="utf-8", errors="replace") as file:
                header = file.readline().rstrip()
            if not format_csv_row(self._columns).startswith(header):
                backup_path = self._path.with_stem(f"{self._path.stem}-edited-{time.time_ns()}")
                log.warning("%s was edited, and is kept as %s", self._path, backup_path.name)
                self._path.rename(backup_path)
