"""The undelivered messages. Each stays in the backlog until it is sent, cancelled or dismissed."""

import time
from dataclasses import dataclass
from typing import Literal, get_args

from stainline.service.database import Database

MessageState = Literal["waiting", "held", "replaced"]

_MIN_ATTEMPTS_TO_DISMISS = 10
_MAX_LISTED_ERRORS = 50


@dataclass(frozen=True)
class Problem:
    id: str
    slide: str
    channel: str
    state: MessageState
    attempts: int
    detail: str


@dataclass(frozen=True)
class Backlog:
    """The undelivered messages of one channel."""

    channel: str
    waiting: int
    held: int
    """Held because the slide has no accession number."""
    replaced: int
    oldest_s: float
    """The age of the oldest waiting message, or 0."""
    problems: list[Problem]
    """Up to 50 in each state."""


def list_backlogs(database: Database) -> list[Backlog]:
    """Return every channel's backlog, since queued messages remain when a channel is turned off."""
    return [_load_backlog(database, channel) for channel in ("webhook", "mllp")]


def dismiss_message(database: Database, channel: str, message_id: str) -> bool:
    """Dismiss a held, replaced, rejected or often unanswered message. Returns False for others."""
    query = """UPDATE outbox SET state = 'dismissed' WHERE id = ? AND channel = ?
        AND (state IN ('held', 'replaced') OR state = 'waiting' AND (refusals OR attempts >= ?))"""
    return database.execute(query, message_id, channel, _MIN_ATTEMPTS_TO_DISMISS) > 0


def _load_backlog(database: Database, channel: str) -> Backlog:
    count_query = "SELECT count(*), min(queued) FROM outbox WHERE state = ? AND channel = ?"
    problem_query = f"""SELECT id, slide, channel, state, attempts, problem
        FROM outbox JOIN notices USING (id) WHERE state = ? AND channel = ? AND attempts >= ?
        ORDER BY attempts DESC, number DESC LIMIT {_MAX_LISTED_ERRORS}"""
    counts, oldest_times, problems, now = {}, {}, [], time.time()
    for state in get_args(MessageState):
        [(counts[state], oldest_times[state])] = database.fetch_rows(count_query, state, channel)
        rows = database.fetch_rows(problem_query, state, channel, state == "waiting")
        problems += [Problem(*row) for row in rows]
    oldest_s = max(now - (oldest_times["waiting"] or now), 0.0)
    return Backlog(channel, **counts, oldest_s=oldest_s, problems=problems)
