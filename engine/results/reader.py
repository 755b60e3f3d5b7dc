"""Reading stored results of every format, and migrating them to the current one.

Format 1 kept its evidence only in the text of `reason`. The migration here is the only code that
reads that text.
"""

import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stainline.engine.common.reason_codes import CELL_SEPARATOR, ReasonCode, sort_codes
from stainline.engine.common.storage import read_json
from stainline.engine.features.feature_file import read_record_json
from stainline.engine.results.decision import UNDETERMINED, Rule
from stainline.engine.results.result import RESULT_FORMAT, ResultRecord, SlideResult, join_text

_FORMAT_1_PHRASES = {
    "QC was off": ReasonCode.QC_OFF,
    "tumour tiles only": ReasonCode.TUMOUR_ONLY,
    "estimated by triage": ReasonCode.TRIAGE_ESTIMATE,
}
_FORMAT_1_UNSCANNED = re.compile(r"([\d.e+-]+) mm2 inside the tissue was not scanned")
_FORMAT_1_CAUSES = {
    "the file states no resolution": ReasonCode.MISSING_RESOLUTION,
    "the file's resolution, ": ReasonCode.MISSING_RESOLUTION,
    "also when it was tried alone": ReasonCode.WORKER_LOST,
    "the features are blank": ReasonCode.BLANK_FEATURES,
    "does not name its encoder": ReasonCode.UNKNOWN_ENCODER,
    "one slide is given": ReasonCode.PATIENT_CONFLICT,
    "no tumour tiles": ReasonCode.QC_TUMOUR,
}


def read_result_record(path: Path) -> ResultRecord:
    """Read a `result.json`. Raises `StainlineError`."""
    return _migrate_record(read_json(path, ResultRecord, newest_format=RESULT_FORMAT))


def read_extraction_record(path: Path) -> ResultRecord | None:
    """Return the record that `extract` stored in a feature file; None for another tool's file.

    Raises `OSError` or `msgspec.DecodeError` for a damaged file.
    """
    text = read_record_json(path)
    return decode_record(text) if text else None


def read_extraction_result(path: Path) -> SlideResult | None:
    record = read_extraction_record(path)
    return record.result if record else None


def decode_record(text: str) -> ResultRecord:
    return _migrate_record(msgspec.json.decode(text, type=ResultRecord))


def decode_result(text: bytes | str) -> SlideResult:
    """Decode a result without its record, as the service's database holds it."""
    return migrate_result(msgspec.json.decode(text, type=SlideResult))


def parse_row_codes(row: Mapping[str, str]) -> set[ReasonCode]:
    """Return the codes of a row of `slides.csv` or `patients.csv`, given as cells by column."""
    if "reason_codes" not in row:
        return {code for text, code in _FORMAT_1_PHRASES.items() if text in row.get("reason", "")}
    names = {name.strip().lower() for name in row["reason_codes"].split(CELL_SEPARATOR)}
    return set(sort_codes(names))


def migrate_result(result: SlideResult) -> SlideResult:
    """Add the typed evidence that a format-1 result implies. Its calls stay as they were stored."""
    if result.reason_codes or result.scanner_model:
        return result
    # Format 1 did not separate the model from the serial number, so both identify the scanner.
    scanner = " ".join(filter(None, map(result.provenance.get, ("format", "scanner"))))
    result = replace(result, scanner_model=scanner, rules=_migrate_rules(result))
    if match := _FORMAT_1_UNSCANNED.search(result.reason):
        tissue_mm2 = (result.tiles or 0) * ((result.typed_provenance.tile_um or 0) / 1000) ** 2
        result = replace(result, unscanned_share=float(match[1]) / (float(match[1]) + tissue_mm2))
    if result.status == "extracted":
        return result
    codes = parse_row_codes({"reason": result.reason})
    if result.status == "scored":
        if {*result.calls.values()} - {UNDETERMINED}:
            codes.add(ReasonCode.RULED_OUT)
        for target, rule in result.rules.items():
            if rule.threshold is None:
                codes.add(ReasonCode.NO_THRESHOLD)
            elif result.calls.get(target) == UNDETERMINED:
                codes.add(ReasonCode.ABOVE_THRESHOLD)
        result = replace(result, tumour_detected=bool(result.qc and result.qc.tumour_mm2))
        return replace(result, reason_codes=sort_codes(codes), notes=(result.reason,))
    cause, separator, rest = result.reason.rpartition(". Action: ")
    action, _, notes = rest.partition("; ") if separator else ("", "", rest)
    code = _derive_cause_code(result)
    return replace(result, reason_codes=(code,), notes=(join_text(cause, notes),), action=action)


def _migrate_record(record: ResultRecord) -> ResultRecord:
    return replace(record, result=migrate_result(record.result))


def _derive_cause_code(result: SlideResult) -> ReasonCode:
    if result.qc and result.qc.failure:
        return result.qc.failure.reason_code
    default = ReasonCode.INVALID_INPUT if result.status == "failed" else ReasonCode.NO_TISSUE
    return next((code for text, code in _FORMAT_1_CAUSES.items() if text in result.reason), default)


def _migrate_rules(result: SlideResult) -> dict[str, Rule]:
    """Recover each target's class names from the order of the keys in `probabilities`."""
    columns, rules = iter(result.probabilities), dict(result.rules)
    for target, bag in result.bags.items():
        names = [name.removeprefix(f"{target}_") for name in islice(columns, len(bag.logits[0]))]
        if target in rules and not rules[target].classes:
            rule_out = result.calls.get(target, UNDETERMINED)
            rules[target] = replace(rules[target], classes=tuple(names), rule_out=rule_out)
    return rules
