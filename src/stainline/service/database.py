"""Connections to the service's SQLite database, and the lock on the output directory."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from stainline.engine.common.directory_lock import lock_directory, make_removal_error
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import require_format
from stainline.engine.results.writers import SERVICE_DATABASE_FILENAME
from stainline.service.migrations import upgrade_schema
from stainline.service.schema import FORMAT

DATABASE_FILENAME = SERVICE_DATABASE_FILENAME


class Database:
    """A connection for one thread. Unless `durable`, a power cut may undo its last commits."""

    def __init__(self, output_directory: Path, *, durable: bool = True) -> None:
        path = output_directory / DATABASE_FILENAME
        self.connection = sqlite3.connect(path, timeout=60, isolation_level=None)
        self._path, self._file_status = path, path.stat()
        self.connection.row_factory = sqlite3.Row
        self.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        self.execute("PRAGMA foreign_keys = ON")

    def require_file(self) -> None:
        """Raise if the file was removed, because SQLite would continue to write to it."""
        with suppress(FileNotFoundError):
            if os.path.samestat(self._path.stat(), self._file_status):
                return
        raise make_removal_error(self._path)

    @contextmanager
    def begin_transaction(self) -> Iterator[None]:
        with self.connection:
            self.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def begin_snapshot(self) -> Iterator[None]:
        """Make every query see the same commit, without blocking a writer."""
        with self.connection:
            self.execute("BEGIN")
            yield

    def execute(self, query: str, *values: object) -> int:
        """Return the number of changed rows."""
        return self.connection.execute(query, values).rowcount

    def fetch_rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        return self.connection.execute(query, values).fetchall()

    def fetch_row(self, query: str, *values: object) -> sqlite3.Row | None:
        return next(iter(self.fetch_rows(query, *values)), None)

    def fetch_column(self, query: str, *values: object) -> list[Any]:
        return [row[0] for row in self.fetch_rows(query, *values)]

    def fetch_value(self, query: str, *values: object) -> Any:
        """Return the first value of the first row, or None if there is no row."""
        return next(iter(self.fetch_column(query, *values)), None)

    def insert_row(self, table: str, **columns: object) -> int:
        """Return the new rowid."""
        names, placeholders = ", ".join(columns), ", ".join("?" * len(columns))
        query = f"INSERT INTO {table} ({names}) VALUES ({placeholders}) RETURNING rowid"
        return self.fetch_value(query, *columns.values())

    def update_row(self, table: str, rowid: int, **columns: object) -> None:
        assignments = ", ".join(f"{name} = ?" for name in columns)
        self.execute(f"UPDATE {table} SET {assignments} WHERE rowid = ?", *columns.values(), rowid)

    def close(self) -> None:
        self.connection.close()


@contextmanager
def open_database(output_directory: Path) -> Iterator[Database]:
    """Lock `output_directory`, and create, migrate or validate its database."""
    path = output_directory / DATABASE_FILENAME
    with (
        lock_directory(output_directory, "serve"),
        (output_directory / "service.lock").open("w") as lock,
    ):
        try:  # A running service of release 0.3 holds only this lock.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StainlineError(f"another `stainline serve` is using {output_directory}") from None
        try:
            with closing(Database(output_directory)) as database:
                _prepare_database(database, path)
                yield database
        except sqlite3.DatabaseError as error:
            raise StainlineError(f"cannot use {path}: {error}") from error


def _prepare_database(database: Database, path: Path) -> None:
    stored_format = database.fetch_value("PRAGMA user_version")
    require_format(stored_format, FORMAT, path)
    database.execute("PRAGMA journal_mode = WAL")
    upgrade_schema(database.connection, stored_format)
