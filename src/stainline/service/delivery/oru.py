"""A result as an HL7 v2.5.1 ORU^R01.

A laboratory system keeps one value for each test of an accession, the last that it was sent. So
the call, the score and the reason codes in a message are those of the case.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime

import hl7

from stainline.engine.common.reason_codes import CELL_SEPARATOR
from stainline.service.case_summary import CaseSummary
from stainline.service.delivery.hl7_profile import ORDER_CODE_NAME, Hl7Profile
from stainline.service.delivery.message import ResultMessage

NO_CALL = "Not assessed"

_ESCAPES = {"|": "F", "^": "S", "~": "R", "&": "T", "\\": "E"}
_ORDER_TEXT = "Biomarker pre-screen from H&E"
_HL7_NULL = '""'

Hl7Field = str | tuple[str, ...]


def compose_oru(
    message: ResultMessage,
    profile: Hl7Profile,
    *,
    scan_time: datetime | None,
    previous_messages: Sequence[ResultMessage],
) -> bytes:
    """`previous_messages` are all the messages that were queued for the same accession."""
    case = message.case
    assert case and case.accession
    reported_targets = {target for each in previous_messages for target in each.calls}
    time = _format_time(message.time)
    state = "C" if message.correction or previous_messages else "F"
    header: dict[int, Hl7Field] = {3: "STAINLINE", 7: time, 9: ("ORU", "R01", "ORU_R01")}
    header |= {10: message.id, 11: "P", 12: "2.5.1", 18: "UNICODE UTF-8", **profile.header_fields}
    oru = hl7.parse("MSH|^~\\&|")
    _fill_segment(oru[0], header)

    def add_segment(name: str, fields: dict[int, Hl7Field]) -> None:
        oru.append(_fill_segment(oru.create_segment([oru.create_field([name])]), fields))

    order = {1: "1", 3: case.accession, 7: _format_time(scan_time), 22: time, 25: state}
    add_segment("OBR", {4: profile.get_code(ORDER_CODE_NAME, _ORDER_TEXT), **order})
    for number, note in enumerate(_generate_notes(message, case), 1):
        add_segment("NTE", {1: str(number), 3: note})
    observations = _generate_observations(message, case, reported_targets, state)
    for number, (name, kind, value, status) in enumerate(observations, 1):
        code = profile.get_code(name)
        add_segment("OBX", {1: str(number), 2: kind, 3: code, 5: value, 11: status})
    return str(oru).encode()


def _format_time(time: datetime | None) -> str:
    """A time without an offset is, in HL7, the sender's local time."""
    return f"{time:%Y%m%d%H%M%S%z}" if time else ""


def _generate_observations(
    message: ResultMessage, case: CaseSummary, reported_targets: set[str], state: str
) -> Iterator[tuple[str, str, str, str]]:
    yield "SLIDE", "TX", message.slide, state
    yield "STATUS", "ST", message.status, state
    yield "REASON", "TX", message.reason or _HL7_NULL, state
    calls = {target: each.call for target, each in message.calls.items()}
    for target in sorted({*calls, *reported_targets}):
        # An explicit text, because a system that ignores empty values would keep the earlier call.
        yield f"{target}_CALL", "ST", calls.get(target, NO_CALL), state
        score = case.calls[target].highest_score if target in case.calls else None
        if score is not None:
            yield f"{target}_SCORE", "NM", f"{score:.6f}", state
        elif target in reported_targets:
            yield f"{target}_SCORE", "NM", _HL7_NULL, "D"
    values_by_code: dict[str, list[str]] = {
        "REASON_CODES": [*(case.reason_codes or message.reason_codes)],
        "THRESHOLD_SITE": [each.threshold_site for each in message.calls.values()],
        "THRESHOLD_SCANNER": [each.threshold_scanner for each in message.calls.values()],
        "SCANNER_MODEL": [message.scanner_model],
    }
    for code, values in values_by_code.items():
        text = CELL_SEPARATOR.join(dict.fromkeys(filter(None, values)))
        yield code, "TX", text or _HL7_NULL, state


def _generate_notes(message: ResultMessage, case: CaseSummary) -> Iterator[str]:
    """Yield the NTE texts. They contain no call, which could be mistaken for the accession's."""
    yield "For research use only."
    if message.excluded:
        yield "This slide is excluded, and does not count for the accession."
    elif not message.calls:
        yield "This slide gave no result. Do the usual test."
    if message.correction:
        yield "This corrects an earlier result for the same slide."
    if case.provisional:
        yield "The accession's slides have changed. Its earlier call is retracted."
    if len(case.slides) > 1:
        for slide in case.slides:
            yield f"This accession has the slide {slide.slide} ({slide.status})."
    if message.provenance:
        yield "; ".join(f"{key} {text}" for key, text in message.provenance.items())


def _fill_segment(segment: hl7.Segment, fields: dict[int, Hl7Field]) -> hl7.Segment:
    for number, value in fields.items():
        for component, text in enumerate([value] if isinstance(value, str) else value, 1):
            segment.assign_field("".join(map(_escape_character, text)), number, 1, component)
    return segment


def _escape_character(character: str) -> str:
    """The library's `escape` writes a line feed as `\\X a\\`, and code points in place of bytes."""
    if character in _ESCAPES:
        return f"\\{_ESCAPES[character]}\\"
    return character if character.isprintable() else f"\\X{character.encode().hex().upper()}\\"
