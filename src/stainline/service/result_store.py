"""The table `results`, and each `result.json`, which follows it once a transaction commits."""

import threading
import time
from pathlib import Path

import msgspec

from stainline.engine.common.storage import write_json
from stainline.engine.results.decision import UNDETERMINED
from stainline.engine.results.reader import decode_result
from stainline.engine.results.result import RESULT_FORMAT, ResultRecord, SlideResult, join_text
from stainline.service import audit
from stainline.service.database import Database
from stainline.service.slide_rows import SlideRow

_write_lock = threading.Lock()


def get_details_directory(output_directory: Path, slide_id: int, version: int) -> Path:
    return output_directory / "results" / str(slide_id) / str(version)


def add_result(
    database: Database, slide: SlideRow, key: str, result: SlideResult, start_time: float
) -> int:
    """Insert `result` as the slide's next version, make it current, and return its id."""
    query = "INSERT INTO results VALUES (NULL, ?, ?, ?, ?, ?, ?, ?) RETURNING id"
    times, encoded = (slide.since, start_time, time.time()), msgspec.json.encode(result)
    result_id = database.fetch_value(query, slide.id, slide.version + 1, key, *times, encoded)
    make_current(database, slide.id, result_id, result)
    detail = join_text(result.status, *result.reason_codes[: 0 if result.ok else 1])
    audit.record_event(database, "result", slide, detail, result_id=result_id)
    return result_id


def update_result(database: Database, slide: SlideRow, result: SlideResult) -> None:
    """Replace the slide's latest result. If it differs, a trigger adds it to `stale_details`."""
    if retracted := dict(get_rule_outs(slide.result).items() - result.calls.items()):
        audit.record_event(database, "retraction", slide, audit.format_calls(retracted))
    query = "UPDATE results SET result = ? WHERE id = ?"
    database.execute(query, msgspec.json.encode(result), slide.result_id)


def get_rule_outs(result: SlideResult | None) -> dict[str, str]:
    calls = result.calls if result else {}
    return {target: call for target, call in calls.items() if call != UNDETERMINED}


def make_current(database: Database, slide_id: int, result_id: int, result: SlideResult) -> None:
    content = result.typed_provenance.bytes_digest if result.status != "failed" else None
    query = """UPDATE slides SET state = ?, result_id = ?, excluded = ?, content = ?, since = ?,
        note = '', urgent = 0, submitted = 0 WHERE id = ?"""
    values = (result.status, result_id, result.is_excluded, content, time.time())
    database.execute(query, *values, slide_id)


def mark_details_stale(database: Database, slide_id: int) -> None:
    query = """INSERT OR IGNORE INTO stale_details
        SELECT result_id FROM slides WHERE id = ? AND result_id NOT NULL"""
    database.execute(query, slide_id)


def refresh_details(database: Database, output_directory: Path) -> None:
    for result_id in database.fetch_column("SELECT result_id FROM stale_details"):
        refresh_result_file(database, output_directory, result_id)


def refresh_result_file(database: Database, output_directory: Path, result_id: int) -> None:
    """Rewrite the file if `stale_details` lists it. It stays listed if it changes meanwhile."""
    select_query = """SELECT slide_id, version, key, result
        FROM stale_details JOIN results ON id = result_id WHERE result_id = ?"""
    delete_query = """DELETE FROM stale_details
        WHERE result_id = ?1 AND (SELECT result FROM results WHERE id = ?1) = ?2"""
    with _write_lock:
        for slide_id, version, key, encoded in database.fetch_rows(select_query, result_id):
            path = get_details_directory(output_directory, slide_id, version) / "result.json"
            write_json(path, ResultRecord(RESULT_FORMAT, key, decode_result(encoded)))
            database.execute(delete_query, result_id, encoded)
