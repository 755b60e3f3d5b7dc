"""The audit trail: the append-only table `events`. A trigger adds the events of the outbox."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import msgspec

from stainline.engine.results.result import escape_surrogates
from stainline.service.database import Database
from stainline.service.slide_rows import SlideRow

EventKind = Literal[
    "start",
    "result",
    "call",
    "retraction",
    "acknowledgement",
    "retry",
    "resolution",
    "delivered",
    "refused",
    "replaced",
    "cancelled",
    "dismissed",
]


@dataclass(frozen=True)
class Event:
    id: int
    time: datetime
    kind: EventKind
    slide_id: int | None
    slide: str | None
    accession: str | None
    result_id: int | None
    actor: str
    """The client's address and any user name, which is not verified. Empty for the service."""
    detail: str
    """For display."""
    channel: str | None
    message_id: str | None


def record_event(
    database: Database,
    kind: EventKind,
    slide: SlideRow | None,
    detail: str = "",
    *,
    actor: str = "",
    result_id: int | None = None,
) -> None:
    """Call it in the transaction that makes the change. `result_id` defaults to the latest."""
    database.insert_row(
        "events",
        time=time.time(),
        kind=kind,
        slide_id=slide and slide.id,
        accession=slide and slide.accession,
        result_id=result_id or (slide and slide.result_id),
        actor=actor,
        detail=escape_surrogates(detail),
    )


def format_calls(calls: Mapping[str, str]) -> str:
    return ", ".join(f"{target}: {call}" for target, call in calls.items())


def load_events(database: Database, condition: str, *values: object) -> list[Event]:
    """`condition` is the SQL that follows WHERE."""
    query = f"""SELECT *, (SELECT label FROM slides WHERE id = slide_id) AS slide
        FROM events WHERE {condition}"""
    rows = [dict(row) for row in database.fetch_rows(query, *values)]
    return msgspec.convert(rows, list[Event], strict=False)
