"""The steps from each earlier format of the database. No step changes a stored result."""

import os
import sqlite3

from stainline.engine.results.decision import UNDETERMINED
from stainline.service import schema

_FORMAT_2_START = """
ALTER TABLE slides ADD COLUMN accession TEXT COLLATE NOCASE;
ALTER TABLE slides ADD COLUMN case_summary BLOB;
ALTER TABLE slides ADD COLUMN has_tumour INTEGER;
ALTER TABLE slides ADD COLUMN filtered INTEGER NOT NULL DEFAULT 0;
ALTER TABLE slides ADD COLUMN excluded INTEGER NOT NULL DEFAULT 0;
ALTER TABLE slides ADD COLUMN renamed INTEGER NOT NULL DEFAULT 0;
ALTER TABLE slides ADD COLUMN file_identity TEXT;
ALTER TABLE slides ADD COLUMN content TEXT;
ALTER TABLE outbox ADD COLUMN rule_out INTEGER NOT NULL DEFAULT 0;
CREATE TABLE format_1_notices AS SELECT * FROM notices ORDER BY rowid;
DROP TABLE notices;
"""

_FORMAT_2_END = f"""
INSERT INTO notices (id, slide_id, slide, series, accession, message)
SELECT old.id, slide_id, slide, series, accession, message
FROM format_1_notices AS old JOIN results ON results.id = result_id ORDER BY old.rowid;
DROP TABLE format_1_notices;

UPDATE slides SET accession = (
    SELECT accession FROM notices WHERE slide_id = slides.id ORDER BY rowid DESC LIMIT 1);

UPDATE outbox SET rule_out = EXISTS (
    SELECT 1 FROM notices, json_each(CAST(message AS TEXT), '$.calls') AS call
    WHERE notices.id = outbox.id AND json_extract(call.value, '$.call') != '{UNDETERMINED}');
UPDATE outbox SET state = 'outdated' WHERE rule_out AND state = 'waiting';
"""

_FORMAT_3_COLUMNS = """
ALTER TABLE slides ADD COLUMN name BLOB;
ALTER TABLE slides ADD COLUMN modified REAL;
ALTER TABLE slides ADD COLUMN mpp REAL;
ALTER TABLE slides ADD COLUMN case_id INTEGER;
UPDATE slides SET name = basename(place), modified = parse_mtime(file_identity);
"""

_FORMAT_3_EVENTS = f"""
WITH messages AS (
    SELECT id, slide_id, accession, {schema.MESSAGE_RESULT_SQL} AS result_id,
        {schema.MESSAGE_CALLS_SQL} AS calls, rowid AS number,
        json_extract(CAST(message AS TEXT), '$.case.provisional') AS provisional,
        (julianday(json_extract(CAST(message AS TEXT), '$.time')) - julianday('1970-01-01')) * 86400
        AS time,
        (SELECT group_concat(key || ': ' || json_extract(value, '$.call'), ', ')
            FROM json_each(CAST(message AS TEXT), '$.calls')
            WHERE json_extract(value, '$.call') != '{UNDETERMINED}') AS rule_outs
    FROM notices
), changes AS (
    SELECT *, lag(rule_outs) OVER series AS old_rule_outs, lag(result_id) OVER series AS old_id
    FROM messages WINDOW series AS (PARTITION BY slide_id ORDER BY number)
)
INSERT INTO events (time, kind, slide_id, accession, result_id, detail, channel, message_id)
SELECT finished, 'result', slide_id, accession, results.id,
    json_extract(CAST(result AS TEXT), '$.status'), NULL, NULL
FROM results JOIN slides ON slides.id = slide_id
UNION ALL SELECT time, 'retraction', slide_id, accession, old_id, old_rule_outs, NULL, NULL
FROM changes WHERE old_rule_outs NOT NULL AND rule_outs IS NULL
UNION ALL SELECT time, 'call', slide_id, accession, result_id, calls, NULL, NULL
FROM changes WHERE calls != 'no call' AND provisional IS NOT 1
UNION ALL SELECT due, state, slide_id, accession, result_id, calls, channel, id
FROM messages JOIN outbox USING (id) WHERE state = 'delivered'
ORDER BY 1;
"""
"""The events whose times an earlier format stored. A delivered message's `due` is that time."""

_FORMAT_2_TABLES = schema.CASE_TABLES + schema.OUTBOX_TABLES + schema.DRIFT_TABLES
_FORMAT_3_TABLES = schema.AUDIT_TABLES + schema.WORKLIST_TABLES
_FROM_FORMAT_2 = _FORMAT_3_COLUMNS + _FORMAT_3_TABLES + _FORMAT_3_EVENTS
_SCRIPTS_BY_FORMAT = {
    0: schema.SLIDE_TABLES + _FORMAT_2_TABLES + _FORMAT_3_TABLES,
    1: _FORMAT_2_START + _FORMAT_2_TABLES + _FORMAT_2_END + _FROM_FORMAT_2,
    2: _FROM_FORMAT_2,
}


def upgrade_schema(connection: sqlite3.Connection, stored_format: int) -> None:
    """Upgrade in one transaction. `stored_format` is 0 for a new database."""
    if not (script := _SCRIPTS_BY_FORMAT.get(stored_format)):
        return
    connection.create_function("basename", 1, os.path.basename)
    connection.create_function("parse_mtime", 1, _parse_mtime)
    connection.execute("PRAGMA foreign_keys = OFF")  # The migration replaces a parent table.
    connection.executescript(f"BEGIN; {script} PRAGMA user_version = {schema.FORMAT}; COMMIT")
    connection.execute("PRAGMA foreign_keys = ON")


def _parse_mtime(file_identity: str | None) -> float | None:
    return int(file_identity.rpartition(":")[2]) / 1e9 if file_identity else None
