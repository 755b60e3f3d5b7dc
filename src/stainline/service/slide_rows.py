"""The rows of the table `slides`, each with its latest result."""

import os
import time
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

import msgspec

from stainline.engine.common.provenance import Provenance
from stainline.engine.results.reader import decode_result
from stainline.engine.results.result import SlideResult, escape_surrogates
from stainline.service.database import Database

PendingState = Literal["arriving", "unreachable", "queued", "scoring"]
TerminalState = Literal["scored", "not-assessable", "failed"]
PENDING_STATES: tuple[str, ...] = get_args(PendingState)
TERMINAL_STATES: tuple[str, ...] = get_args(TerminalState)

_SELECT_SLIDES = """SELECT slides.*, place AS identity_path, stamp AS signature,
    coalesce(version, 0) AS version, coalesce(key, '') AS key, CAST(result AS BLOB) AS result_json,
    finished,
    (SELECT json_group_array(id) FROM results WHERE slide_id = slides.id) AS result_ids_json
    FROM slides LEFT JOIN (SELECT id AS result_id, version, key, result, finished FROM results)
    USING (result_id)"""


class SlideRow(msgspec.Struct, frozen=True, dict=True):
    """A snapshot of a row. `schema` describes the columns."""

    id: int
    label: str
    identity_path: Path
    """The slide's directory and name, which stay the same if `path` changes."""
    path: Path
    signature: str
    state: PendingState | TerminalState
    note: str
    since: float
    due: float
    tries: int
    urgent: bool
    submitted: bool
    busy: bool
    filtered: bool
    excluded: bool
    renamed: bool
    has_tumour: bool | None
    accession: str | None
    case_summary: bytes | None
    file_identity: str | None
    content: str | None
    modified: float | None
    mpp: float | None
    case_id: int | None
    result_id: int | None
    version: int
    key: str
    finished: float | None
    result_json: bytes | None
    result_ids_json: str

    @cached_property
    def result(self) -> SlideResult | None:
        """The latest result. If it has no `scored_at`, as in earlier formats, it gets one here."""
        if not self.result_json:
            return None
        result = decode_result(self.result_json)
        timestamp = Provenance(scored_at=datetime.fromtimestamp(self.finished or 0, UTC))
        return msgspec.structs.replace(
            result, provenance=timestamp.to_mapping() | result.provenance
        )

    @property
    def current_result(self) -> SlideResult | None:
        return None if self.is_pending else self.result

    @property
    def modification_time(self) -> datetime | None:
        return None if self.modified is None else datetime.fromtimestamp(self.modified, UTC)

    @property
    def is_pending(self) -> bool:
        return self.state in PENDING_STATES

    @property
    def is_tentative(self) -> bool:
        """Whether nothing depends on this row yet, so that its file may have a temporary name."""
        is_used = self.result_id or self.submitted or self.busy or self.renamed
        return self.state == "arriving" and not is_used

    @property
    def affects_case(self) -> bool:
        """False if `--include` or `--exclude` rejects the slide and no result of it counts."""
        return not self.filtered or (self.result is not None and not self.result.is_excluded)


def load_slides(database: Database, condition: str, *values: object) -> list[SlideRow]:
    """`condition` is the SQL that follows WHERE."""
    rows = map(dict, database.fetch_rows(f"{_SELECT_SLIDES} WHERE {condition}", *values))
    return msgspec.convert(list(rows), list[SlideRow], strict=False, dec_hook=_decode_path)


def load_slide(database: Database, slide_id: int) -> SlideRow:
    return load_slides(database, "id = ?", slide_id)[0]


def set_state(
    database: Database, slide_id: int, state: PendingState, *, delay_s: float = 0, note: str = ""
) -> None:
    now, note = time.time(), escape_surrogates(note)
    database.update_row(
        "slides", slide_id, state=state, since=now, due=now + delay_s, note=note, line=None
    )


def clear_signatures(database: Database, slide_id: int) -> None:
    """Make the watcher register the slide again as soon as a file is at its path."""
    database.execute("DELETE FROM files WHERE slide_id = ?", slide_id)
    database.update_row("slides", slide_id, stamp="")


def _decode_path(_type: type, encoded_path: bytes) -> Path:
    return Path(os.fsdecode(encoded_path))
