"""The API's response models, and the queries that the API and the worklist share."""

from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from pydantic import BaseModel, Field

from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.common.tables import normalise_key
from stainline.engine.results.reader import decode_result
from stainline.engine.results.result import SlideResult, escape_surrogates
from stainline.service.case_summary import CaseSummary
from stainline.service.database import Database
from stainline.service.slide_rows import (
    PENDING_STATES,
    TERMINAL_STATES,
    PendingState,
    SlideRow,
    TerminalState,
    load_slides,
)

StateFilter = Literal["ended", "waiting", "no-call", "scored", "not-assessable", "failed"]

_CONDITIONS_BY_FILTER = {
    "ended": f"state IN {TERMINAL_STATES}",
    "waiting": f"state IN {PENDING_STATES}",
    "no-call": "state IN ('not-assessable', 'failed') AND NOT excluded",
    "scored": "state = 'scored'",
    "not-assessable": "state = 'not-assessable'",
    "failed": "state = 'failed'",
}
_QUEUE_ORDER_SQL = "state != 'scoring', state != 'queued', urgent DESC, tries, since"


class Result(BaseModel):
    id: int
    slide_id: int
    version: int = Field(description="Counts this slide's results from 1.")
    current: bool = Field(description="If false, its calls no longer hold.")
    complete: datetime = Field(description="When the files were complete and the slide was queued.")
    started: datetime
    finished: datetime
    result: dict[str, Any] = Field(description="As in `result.json`. Only `scored` has `calls`.")


class Slide(BaseModel):
    id: int
    slide: str = Field(description="As in slides.csv.")
    path: str
    state: PendingState | TerminalState
    since: datetime
    urgent: bool
    reason: str
    result_id: int | None = Field(description="The current result. None while it is pending.")
    calls: dict[str, str] = Field(
        description="The case's, by target. Empty unless the state is `scored`."
    )
    probabilities: dict[str, float]
    results: list[int] = Field(description="The ids of all its results, oldest first.")
    reason_codes: tuple[ReasonCode, ...]
    excluded: bool = Field(description="If true, it neither gives nor blocks its case's call.")
    scanner_model: str
    threshold_site: dict[str, str] = Field(description="By target. Empty text unless calibrated.")
    threshold_scanner: dict[str, str]
    accession: str | None
    case_id: int | None
    case: CaseSummary | None = Field(description="None for an unchanged case of version 0.2.0.")


def query_slides(
    database: Database, state_filter: StateFilter, *, search: str, limit: int, offset: int = 0
) -> list[SlideRow]:
    """Return pending slides in queue order, and other slides newest first."""
    condition = _CONDITIONS_BY_FILTER[state_filter]
    # The index is explicit, because the planner would otherwise sort every finished slide.
    index, order = "slides_by_result", "result_id DESC"
    if state_filter == "waiting":
        index, order = "slides_in_turn", _QUEUE_ORDER_SQL
    page = f"""SELECT id FROM slides INDEXED BY {index} WHERE instr(folded, ?) AND {condition}
        ORDER BY {order} LIMIT ? OFFSET ?"""
    key = normalise_key(search)
    return load_slides(database, f"id IN ({page}) ORDER BY {order}", key, limit, offset)


def get_result_view(database: Database, result_id: int) -> Result | None:
    query = f"""SELECT results.*, result_id = results.id AND state IN {TERMINAL_STATES} AS current
        FROM results JOIN slides ON slides.id = slide_id WHERE results.id = ?"""
    if not (row := database.fetch_row(query, result_id)):
        return None
    fields = msgspec.json.decode(msgspec.json.encode(decode_result(row["result"])))
    # The encoder omits empty fields, and `reason` and `reason_codes` are in every response.
    return Result(**dict(row) | {"result": {"reason": "", "reason_codes": []} | fields})


def count_slides_by_state(database: Database) -> dict[str, int]:
    rows = database.fetch_rows("SELECT state, slides FROM counts")
    return dict.fromkeys((*PENDING_STATES, *TERMINAL_STATES), 0) | dict(map(tuple, rows))


def build_slide_view(row: SlideRow) -> Slide:
    # A pending slide shows only its note, since its latest result no longer holds.
    result = row.current_result or SlideResult(row.label, "failed", reason=row.note)
    return Slide(
        id=row.id,
        slide=row.label,
        path=escape_surrogates(str(row.path)),
        state=row.state,
        since=datetime.fromtimestamp(row.since, UTC),
        urgent=row.urgent,
        reason=result.reason,
        result_id=None if row.is_pending else row.result_id,
        calls=result.calls,
        probabilities=result.probabilities,
        results=sorted(msgspec.json.decode(row.result_ids_json)),
        reason_codes=result.reason_codes,
        excluded=result.is_excluded,
        scanner_model=result.scanner_model,
        threshold_site={target: rule.site for target, rule in result.rules.items()},
        threshold_scanner={target: rule.scanner for target, rule in result.rules.items()},
        accession=row.accession,
        case_id=row.case_id,
        case=msgspec.json.decode(row.case_summary, type=CaseSummary) if row.case_summary else None,
    )
