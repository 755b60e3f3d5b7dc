"""The database's tables."""

FORMAT = 3

SLIDE_TABLES = """
CREATE TABLE slides (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    place BLOB NOT NULL UNIQUE,  -- Directory and name. A later file at this path is a rescan.
    path BLOB NOT NULL,
    label TEXT NOT NULL,
    folded TEXT NOT NULL,  -- The normalised label, for searching.
    state TEXT NOT NULL,  -- A pending state, or the status of the current result.
    note TEXT NOT NULL DEFAULT '',
    stamp TEXT NOT NULL DEFAULT '',  -- The combined signature of its files.
    since REAL NOT NULL,  -- When it entered this state.
    due REAL NOT NULL DEFAULT 0,  -- The next check of its files, if arriving or unreachable.
    urgent INTEGER NOT NULL DEFAULT 0,
    submitted INTEGER NOT NULL DEFAULT 0,
    tries INTEGER NOT NULL DEFAULT 0,
    busy INTEGER NOT NULL DEFAULT 0,  -- A thread has claimed it, even if its files changed since.
    result_id INTEGER REFERENCES results,  -- The latest result.
    line TEXT,  -- That result's row of slides.csv, while it is current.
    accession TEXT COLLATE NOCASE,
    case_summary BLOB,  -- NULL for a slide of format 1 whose case has not changed since.
    has_tumour INTEGER,  -- The submitter's statement about these files.
    filtered INTEGER NOT NULL DEFAULT 0,  -- --include or --exclude rejects it.
    excluded INTEGER NOT NULL DEFAULT 0,  -- The latest result is an exclusion.
    renamed INTEGER NOT NULL DEFAULT 0,  -- It replaces another slide, by a rename or a rescan.
    file_identity TEXT,  -- Inode, size and mtime, which a rename leaves unchanged.
    content TEXT,  -- The latest result's Provenance.bytes_digest.
    name BLOB,  -- The last part of `place`.
    modified REAL,  -- The file's mtime.
    mpp REAL,  -- The resolution that a user gave for these files.
    case_id INTEGER  -- NULL until `startup` has indexed a migrated slide.
);
CREATE INDEX slides_in_turn ON slides (state, urgent DESC, tries, since);
CREATE INDEX slides_by_result ON slides (result_id, state, folded);
CREATE INDEX slides_by_name ON slides (folded);
CREATE INDEX slides_busy ON slides (tries) WHERE busy;
CREATE INDEX slides_submitted ON slides (id) WHERE submitted;

CREATE TABLE counts (state TEXT PRIMARY KEY, slides INTEGER NOT NULL);
CREATE TRIGGER slide_added AFTER INSERT ON slides BEGIN
    INSERT INTO counts VALUES (new.state, 1) ON CONFLICT DO UPDATE SET slides = slides + 1;
END;
CREATE TRIGGER slide_moved AFTER UPDATE OF state ON slides BEGIN
    UPDATE counts SET slides = slides - 1 WHERE state = old.state;
    INSERT INTO counts VALUES (new.state, 1) ON CONFLICT DO UPDATE SET slides = slides + 1;
END;
CREATE TRIGGER slide_removed AFTER DELETE ON slides BEGIN
    UPDATE counts SET slides = slides - 1 WHERE state = old.state;
END;

CREATE TABLE files (
    path BLOB PRIMARY KEY,
    slide_id INTEGER NOT NULL REFERENCES slides ON DELETE CASCADE,
    signature TEXT NOT NULL
) WITHOUT ROWID;
CREATE INDEX files_by_slide ON files (slide_id);

CREATE TABLE results (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    slide_id INTEGER NOT NULL REFERENCES slides,
    version INTEGER NOT NULL,
    key TEXT NOT NULL,
    complete REAL NOT NULL,
    started REAL NOT NULL,
    finished REAL NOT NULL,
    result BLOB NOT NULL,
    UNIQUE (slide_id, version)
);

CREATE TABLE columns (name TEXT NOT NULL UNIQUE);  -- The columns of slides.csv, in rowid order.
CREATE TABLE table_version (version INTEGER NOT NULL);
INSERT INTO table_version VALUES (0);
CREATE TRIGGER line_changed AFTER UPDATE OF line ON slides WHEN old.line IS NOT new.line
BEGIN UPDATE table_version SET version = version + 1; END;
"""

CASE_TABLES = """
CREATE INDEX slides_by_accession ON slides (accession) WHERE accession NOT NULL;
CREATE INDEX slides_by_identity ON slides (file_identity);
CREATE INDEX slides_by_content ON slides (content);
CREATE INDEX slides_excluded ON slides (state) WHERE excluded;

CREATE TABLE open_cases (
    accession TEXT PRIMARY KEY COLLATE NOCASE,
    quiet_since REAL,  -- By quiet_time.read_clock. NULL while a slide waits or is uploaded.
    upload_count INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX open_cases_by_time ON open_cases (quiet_since);

CREATE TABLE stale_details (result_id INTEGER PRIMARY KEY);  -- Its result.json is to be rewritten.
CREATE TRIGGER result_changed AFTER UPDATE OF result ON results WHEN old.result != new.result
BEGIN INSERT OR IGNORE INTO stale_details VALUES (new.id); END;

CREATE TABLE options (name TEXT PRIMARY KEY, value TEXT NOT NULL);  -- From the last start.
"""

OUTBOX_TABLES = """
CREATE TABLE IF NOT EXISTS notices (
    id TEXT PRIMARY KEY,
    slide_id INTEGER NOT NULL,
    slide TEXT NOT NULL,
    series TEXT NOT NULL,  -- The id of the slide's first notice, which its corrections share
    accession TEXT COLLATE NOCASE,
    message BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS notices_by_accession ON notices (accession);
CREATE INDEX IF NOT EXISTS notices_by_slide ON notices (slide_id);
CREATE TABLE IF NOT EXISTS outbox (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL REFERENCES notices,
    channel TEXT NOT NULL,
    lane TEXT NOT NULL COLLATE NOCASE,
    state TEXT NOT NULL,
    attempts INTEGER NOT NULL DEFAULT 0,
    refusals INTEGER NOT NULL DEFAULT 0,  -- Consecutive rejections.
    queued REAL NOT NULL,
    due REAL NOT NULL DEFAULT 0,
    problem TEXT NOT NULL DEFAULT '',
    body BLOB,
    rule_out INTEGER NOT NULL DEFAULT 0,
    UNIQUE (id, channel)
);
CREATE INDEX IF NOT EXISTS outbox_by_turn ON outbox (state, channel, attempts, number, due, queued);
CREATE INDEX IF NOT EXISTS outbox_by_lane ON outbox (lane, state, channel);
"""

DRIFT_TABLES = """
CREATE TABLE IF NOT EXISTS drift_periods (
    id INTEGER PRIMARY KEY,
    scanner TEXT NOT NULL,
    bundle TEXT NOT NULL,
    started REAL NOT NULL,
    ended REAL,
    slides INTEGER NOT NULL DEFAULT 0
);
CREATE UNIQUE INDEX IF NOT EXISTS drift_present ON drift_periods (scanner) WHERE ended IS NULL;
CREATE TABLE IF NOT EXISTS drift_counted (  -- The last period in which the result's slide counted
    result_id PRIMARY KEY,
    period INTEGER
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS drift_measures (
    period INTEGER NOT NULL REFERENCES drift_periods,
    measure TEXT NOT NULL,
    alarm_since REAL,
    usual REAL,
    recent REAL,
    recent_slides INTEGER,
    readings BLOB NOT NULL,  -- The period's, then the latest, as little-endian doubles
    PRIMARY KEY (period, measure)
);
"""

MESSAGE_CALLS_SQL = """coalesce((
    SELECT group_concat(key || ': ' || json_extract(value, '$.call'), ', ')
    FROM json_each(CAST(message AS TEXT), '$.calls')), 'no call')"""
MESSAGE_RESULT_SQL = "json_extract(CAST(message AS TEXT), '$.result_id')"

AUDIT_TABLES = f"""
CREATE TABLE events (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    time REAL NOT NULL,
    kind TEXT NOT NULL,
    slide_id INTEGER,
    accession TEXT COLLATE NOCASE,
    result_id INTEGER,
    detail TEXT NOT NULL,
    channel TEXT,
    message_id TEXT,
    actor TEXT NOT NULL DEFAULT ''
);
CREATE INDEX events_by_slide ON events (slide_id);
CREATE INDEX events_by_accession ON events (accession);
CREATE TRIGGER event_changed BEFORE UPDATE ON events
BEGIN SELECT RAISE(ABORT, 'the audit trail is append-only'); END;
CREATE TRIGGER event_removed BEFORE DELETE ON events
BEGIN SELECT RAISE(ABORT, 'the audit trail is append-only'); END;

CREATE TRIGGER message_changed AFTER UPDATE OF state, refusals ON outbox
WHEN new.state != old.state OR new.refusals AND NOT old.refusals BEGIN
    INSERT INTO events (time, kind, slide_id, accession, result_id, detail, channel, message_id)
    SELECT (julianday('now') - julianday('1970-01-01')) * 86400,
        iif(new.state = old.state, 'refused', new.state), slide_id, accession, {MESSAGE_RESULT_SQL},
        {MESSAGE_CALLS_SQL} || iif(new.problem = '', '', '; ' || new.problem), new.channel, new.id
    FROM notices WHERE id = new.id;
END;
"""

WORKLIST_TABLES = """
CREATE INDEX slides_by_file_name ON slides (name);
CREATE INDEX slides_by_case ON slides (case_id);

CREATE TABLE cases (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    accession TEXT UNIQUE COLLATE NOCASE,  -- NULL for a slide that is a case of its own.
    folded TEXT NOT NULL,  -- The normalised accession and labels, for searching.
    case_group TEXT NOT NULL,
    needs_action INTEGER NOT NULL,  -- An acknowledgement clears it.
    revision TEXT NOT NULL,  -- A digest of what an acknowledgement refers to.
    changed REAL NOT NULL,  -- When `revision` changed.
    acknowledged REAL,
    line TEXT  -- Its row of patients.csv, unless a slide that counts is pending.
);
CREATE INDEX cases_by_group ON cases (case_group, needs_action, changed, folded);
CREATE TRIGGER case_lost_slide AFTER UPDATE OF case_id ON slides BEGIN
    DELETE FROM cases WHERE id = old.case_id
    AND NOT EXISTS (SELECT 1 FROM slides WHERE case_id = old.case_id);
END;
CREATE TRIGGER case_slide_removed AFTER DELETE ON slides BEGIN
    DELETE FROM cases WHERE id = old.case_id
    AND NOT EXISTS (SELECT 1 FROM slides WHERE case_id = old.case_id);
END;

CREATE TABLE case_columns (name TEXT NOT NULL UNIQUE);  -- The columns of patients.csv.
CREATE TRIGGER case_line_changed AFTER UPDATE OF line ON cases WHEN old.line IS NOT new.line
BEGIN UPDATE table_version SET version = version + 1; END;
"""
