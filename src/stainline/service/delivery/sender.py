"""Sends the outbox's messages. Each channel has its own sender, so outages are independent."""

import logging
import threading
import time
from dataclasses import dataclass, field
from sqlite3 import Row

from stainline.service.database import Database
from stainline.service.delivery.channels import Channel, MessageRejectedError
from stainline.service.quiet_time import Observation

log = logging.getLogger(__name__)

_MAX_MESSAGE_BACKOFF_S = 300.0
_MAX_CHANNEL_BACKOFF_S = 30.0
_MAX_REJECTION_COUNT = 5
"""After this many rejections, a later message in the same lane replaces the rejected one."""
_MAX_ERROR_LENGTH = 300

_WAITING_IN_LANE = """SELECT 1 FROM outbox INDEXED BY outbox_by_lane
    WHERE lane = this.lane AND state = 'waiting' AND channel = this.channel"""
_NEXT_MESSAGE = f"""SELECT number, id, slide, attempts, body
    FROM outbox AS this JOIN notices USING (id) WHERE state = 'waiting' AND channel = ?1
    AND due NOT BETWEEN ?2 AND ?2 + {_MAX_MESSAGE_BACKOFF_S}  -- If later, the clock was set back.
    AND (NOT rule_out OR iif(accession IS NULL, ?3, ?4))
    AND NOT EXISTS ({_WAITING_IN_LANE} AND number < this.number)
    ORDER BY attempts, number LIMIT 1"""
"""The fewest attempts come first, so that a failing message blocks no others."""


@dataclass
class ChannelSender:
    channel: Channel
    observation: Observation
    """Rule-outs are sent only once this shows that every watched file has been checked."""
    retry_delay_s: float = 1.0
    """The delay after the first failure. It doubles with each further one."""
    timeout_s: float = 30.0
    wake_event: threading.Event = field(default_factory=threading.Event)
    _no_response_count: int = 0

    def run_step(self, database: Database) -> float:
        """Send one message or wait for one. Returns the delay in seconds before the next step."""
        try:
            if message := self.fetch_due_message(database):
                return self.send_message(database, message)
        except Exception as error:  # noqa: BLE001 - Delivery must survive a full disk.
            log.warning("Delivery by %s cannot use its outbox: %s", self.channel.name, error)
            return self._compute_backoff_s(5)
        self.wake_event.wait(self.retry_delay_s)
        self.wake_event.clear()
        return 0

    def fetch_due_message(self, database: Database) -> Row | None:
        gates = self.observation.has_polled(), self.observation.is_current()
        return database.fetch_row(_NEXT_MESSAGE, self.channel.name, time.time(), *gates)

    def send_message(self, database: Database, message: Row) -> float:
        """Send `message` and store the outcome. Returns the whole channel's backoff in seconds."""
        try:
            self.channel.send_message(message["id"], message["body"], self.timeout_s)
        except MessageRejectedError as error:
            self._record_failure(database, message, f"refused: {error}", rejected=True)
        except Exception as error:  # noqa: BLE001 - No malformed response may stop the queue.
            self._record_failure(database, message, f"no answer: {error}", rejected=False)
            self._no_response_count += 1  # The receiver is probably down.
            return min(self._compute_backoff_s(self._no_response_count - 1), _MAX_CHANNEL_BACKOFF_S)
        else:
            query = """UPDATE outbox SET state = 'delivered', attempts = attempts + 1, due = ?,
                problem = '' WHERE number = ?"""
            database.execute(query, time.time(), message["number"])
        self._no_response_count = 0
        return 0

    def _record_failure(
        self, database: Database, message: Row, error_text: str, *, rejected: bool
    ) -> None:
        due = time.time() + self._compute_backoff_s(message["attempts"])
        query = """UPDATE outbox SET attempts = attempts + 1, refusals = (refusals + 1) * ?,
            due = ?, problem = ? WHERE number = ?"""
        database.execute(query, rejected, due, error_text[:_MAX_ERROR_LENGTH], message["number"])
        query = f"""UPDATE outbox AS this SET state = 'replaced'
            WHERE number = ? AND state = 'waiting' AND refusals >= {_MAX_REJECTION_COUNT}
            AND EXISTS ({_WAITING_IN_LANE} AND number > this.number)"""
        database.execute(query, message["number"])
        if not message["attempts"]:
            slide, channel_name = message["slide"], self.channel.name
            log.warning("%r by %s will be retried: %r", slide, channel_name, error_text)

    def _compute_backoff_s(self, failure_count: int) -> float:
        return min(self.retry_delay_s * 2 ** min(failure_count, 32), _MAX_MESSAGE_BACKOFF_S)
