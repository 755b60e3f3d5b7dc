"""Routing: which changes of a result or its case become messages, and on which channels."""

import logging
import re
import time
from datetime import datetime

import msgspec

from stainline.engine.common.errors import StainlineError
from stainline.engine.results.result import SlideResult, escape_surrogates
from stainline.service.case_summary import CaseSummary
from stainline.service.database import Database
from stainline.service.delivery.channels import Channel, MllpChannel, WebhookChannel
from stainline.service.delivery.hl7_profile import Hl7Profile
from stainline.service.delivery.message import ResultMessage
from stainline.service.delivery.oru import compose_oru
from stainline.service.slide_rows import SlideRow

log = logging.getLogger(__name__)

_decode_message = msgspec.json.Decoder(ResultMessage).decode


class DeliveryRouter:
    """The accession rule and the channels. Without `webhook` or `mllp`, nothing is sent."""

    def __init__(
        self,
        *,
        webhook: str = "",
        mllp: str = "",
        accession: str = "",
        secret: str = "",
        hl7_profile: Hl7Profile | None = None,
        shadow: bool = False,
    ) -> None:
        if mllp and not accession:
            raise StainlineError(
                "--mllp needs --accession, because each HL7 message is filed by accession"
            )
        self.channels: list[Channel] = [WebhookChannel.from_url(webhook, secret)] if webhook else []
        self.channels += [MllpChannel.from_address(mllp)] if mllp else []
        if shadow:  # The addresses were validated, so that only the flag changes after the trial.
            self.channels.clear()
        self.is_shadow, self.hl7_profile = shadow, hl7_profile or Hl7Profile()
        self.accession_pattern = accession
        self._pattern = _compile_accession_pattern(accession) if accession else None

    def find_accession(self, slide_name: str) -> str | None:
        return _extract_accession(self._pattern, escape_surrogates(slide_name))[0]

    def enqueue_result(
        self, database: Database, slide: SlideRow, result: SlideResult, case: CaseSummary
    ) -> bool:
        """Queue a message if the slide's last one no longer holds, and return whether it did.

        Call it in the transaction that decides the case.
        """
        assert slide.result_id
        message = ResultMessage.from_result(slide.result_id, result, case)
        query = "SELECT message, series FROM notices WHERE slide_id = ? ORDER BY rowid DESC LIMIT 1"
        encoded_previous, series = database.fetch_row(query, slide.id) or (None, message.id)
        previous = _decode_message(encoded_previous) if encoded_previous else None
        query = "SELECT channel, state FROM outbox WHERE id = ?"
        states = dict(map(tuple, database.fetch_rows(query, previous.id))) if previous else {}
        _cancel_messages(database, slide.id, "state = 'outdated'")
        is_retraction = previous and previous.rule_outs - message.rule_outs
        # A rule-out is retracted at once, unless it was held and so reached no receiver. Anything
        # else waits until it is current and not provisional.
        must_retract = is_retraction and {*states.values()} != {"held"}
        is_final = not (case.provisional or slide.is_pending)
        if not (must_retract or (is_final and _has_changed(message, previous, {*states.values()}))):
            return False
        if previous:
            corrects = previous.id if states else None
            message = msgspec.structs.replace(message, correction=True, corrects=corrects)
        channel_names = {channel.name for channel in self.channels}
        if is_retraction:  # A channel that is off now gets it when it is turned on again.
            channel_names |= {name for name, state in states.items() if state != "held"}
        _cancel_messages(database, slide.id, "state = 'held' OR state = 'waiting' AND rule_out")
        values = (slide.id, message.slide, series, message.accession, msgspec.json.encode(message))
        database.execute("INSERT INTO notices VALUES (?, ?, ?, ?, ?, ?)", message.id, *values)
        has_counting_sibling = any(s.id != slide.id and s.status != "excluded" for s in case.slides)
        if message.accession and message.excluded and has_counting_sibling:
            channel_names.discard(MllpChannel.name)  # Its STATUS would replace the sibling's.
        scan_time = result.typed_provenance.scan_time or slide.modification_time
        for name in sorted(channel_names, reverse=True):
            self._insert_message(database, message, series, name, scan_time)
        return True

    def _insert_message(
        self,
        database: Database,
        message: ResultMessage,
        series: str,
        channel_name: str,
        scan_time: datetime | None,
    ) -> None:
        lane, body = series, msgspec.json.encode(message)
        error = "" if message.accession else _extract_accession(self._pattern, message.slide)[1]
        if error:
            query = "SELECT 1 FROM outbox WHERE lane = ? AND channel = ? AND body NOT NULL"
            if not message.rule_outs and database.fetch_row(query, series, channel_name):
                error = ""  # It corrects a message from before the pattern was set.
            elif message.excluded:
                return
            else:
                log.warning("%r is not sent by %s: %s", message.slide, channel_name, error)
        elif message.accession and channel_name == MllpChannel.name:
            query = """SELECT message FROM notices WHERE accession = ?
                AND EXISTS (SELECT 1 FROM outbox WHERE id = notices.id AND channel = 'mllp')"""
            earlier = list(map(_decode_message, database.fetch_column(query, message.accession)))
            lane = message.accession
            body = compose_oru(
                message, self.hl7_profile, scan_time=scan_time, previous_messages=earlier
            )
        database.insert_row(
            "outbox",
            id=message.id,
            channel=channel_name,
            lane=lane,
            state="held" if error else "waiting",
            queued=time.time(),
            problem=error,
            body=None if error else body,
            rule_out=bool(message.rule_outs),
        )


def _has_changed(message: ResultMessage, previous: ResultMessage | None, states: set[str]) -> bool:
    """Whether the receivers lack something that `message` states. `states` are of `previous`."""
    if previous is None or "outdated" in states or (message.accession and "held" in states):
        return True
    return (
        bool(previous.accession and message.accession != previous.accession)
        or message.result_id != previous.result_id
        or message.status != previous.status
        or message.rule_outs != previous.rule_outs
    )


def _cancel_messages(database: Database, slide_id: int, condition: str) -> None:
    query = f"""UPDATE outbox SET state = 'cancelled' WHERE number IN (SELECT number
        FROM notices CROSS JOIN outbox USING (id) WHERE slide_id = ? AND ({condition}))"""
    database.execute(query, slide_id)


def _compile_accession_pattern(text: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(text, re.DOTALL)
    except re.error as error:
        raise StainlineError(f"--accession is not a regular expression: {error}") from error
    if pattern.groups != 1 and "accession" not in pattern.groupindex:
        raise StainlineError(
            r"--accession needs one group, as in '(S\d\d-\d+)_.*', or one named accession"
        )
    return pattern


def _extract_accession(pattern: re.Pattern[str] | None, slide_name: str) -> tuple[str | None, str]:
    """Return the accession, or None and the error. An ambiguous one may be another patient's."""
    if not pattern:
        return None, ""
    if not (match := pattern.fullmatch(slide_name)):
        return None, "its name does not match --accession"
    group = pattern.groupindex.get("accession", 1)
    accession = match[group] or ""
    is_clean = accession.isprintable() and accession == accession.strip()
    if not (is_clean and any(map(str.isalnum, accession))):
        return None, f"--accession finds only {accession!r} in its name"
    other_groups = (number for number in range(1, pattern.groups + 1) if number != group)
    allowed_cuts = {index for number in other_groups for index in match.span(number)}
    cuts = {*match.span(group)} - allowed_cuts - {0, len(slide_name)}
    if any(slide_name[index - 1 : index + 1].isdigit() for index in cuts):
        return None, f"--accession finds {accession!r}, which is part of a longer number"
    return accession, ""
