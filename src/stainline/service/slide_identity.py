"""Detection of one slide under several names: renames, moves, copies and rescans."""

import logging
import os
import re
import time
from pathlib import Path

from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.results.cases import collect_evidence
from stainline.engine.results.decision import decide_call
from stainline.engine.results.result import SlideResult
from stainline.service import result_store
from stainline.service.case_tracker import CaseTracker
from stainline.service.database import Database
from stainline.service.slide_rows import (
    TERMINAL_STATES,
    SlideRow,
    clear_signatures,
    load_slide,
    load_slides,
    set_state,
)

log = logging.getLogger(__name__)

_HAS_CONTENT = f"content = ? AND +state IN {TERMINAL_STATES}"
"""The + makes the planner use the index of `content`."""
_CONFLICT_ACTION = "find out whose it is, delete the wrong copy, and retry the other"
_POSITIVE_CODES = {ReasonCode.ABOVE_THRESHOLD, ReasonCode.WITHIN_SCORE_ERROR}
_DAY_PATTERN = re.compile(
    r"""(?<![a-z\d])(
        20\d\d [-_./]? (0[1-9]|1[0-2]) [-_./]? [0-3]\d | [0-3]?\d [-_.] [0-3]?\d [-_.] 20\d\d
        | (mon|tues|wednes|thurs|fri|satur|sun)day | day [-_\ ]? \d+
    )(?![a-z\d])""",
    re.IGNORECASE | re.VERBOSE,
)


def update_affected_cases(database: Database, tracker: CaseTracker, slide_id: int) -> None:
    """Call this in the transaction in which a slide starts to wait or gets a current result.

    `file_identity` shows a rename as soon as the file is seen. `content` shows a move by copying,
    once the file has been hashed.
    """
    slide = load_slide(database, slide_id)
    # A pending slide's `content` is that of its previous files.
    content = None if slide.is_pending else slide.content
    condition = f"(file_identity = ? OR {_HAS_CONTENT}) AND id != ?"
    for other in load_slides(database, condition, slide.file_identity, content, slide_id):
        if not other.is_tentative and _is_absent(other.path):
            database.update_row("slides", slide_id, renamed=True)
            _retire_name(database, tracker, other, slide.accession or "")
    _retire_earlier_scans(database, tracker, slide)
    for changed_id in dict.fromkeys([slide_id, *mark_patient_conflicts(database, slide.content)]):
        tracker.register_change(database, changed_id)


def mark_patient_conflicts(database: Database, bytes_digest: str | None) -> list[int]:
    """Withhold the calls of all slides with `bytes_digest` if their accessions differ.

    Returns the ids of the changed slides, whose cases the caller must decide again in the same
    transaction. A pending slide counts with the digest of its latest result, and is itself marked
    when its job ends.
    """
    query = """SELECT label, accession FROM slides INDEXED BY slides_by_content
        WHERE content = ? AND accession NOT NULL GROUP BY accession LIMIT 2"""
    if len(owners := database.fetch_rows(query, bytes_digest)) < 2:
        return []
    cause = "one slide is given " + " and ".join(f"as {name} for {case}" for name, case in owners)
    code, slide_ids = ReasonCode.PATIENT_CONFLICT, []
    for slide in load_slides(database, _HAS_CONTENT, bytes_digest):
        result = slide.result
        if result and result.bags and not (result.is_excluded or code in result.reason_codes):
            result = result.mark_not_assessable(code, cause, _CONFLICT_ACTION)
            result_store.update_result(database, slide, result)
            database.update_row("slides", slide.id, state=result.status)
            log.warning("%r has no call: %r", slide.label, cause)
            slide_ids.append(slide.id)
    return slide_ids


def _retire_earlier_scans(database: Database, tracker: CaseTracker, slide: SlideRow) -> None:
    """Exclude each finished slide that has a later scan of the same name in another directory."""
    name = os.fsencode(slide.identity_path.name)
    if not database.fetch_row("SELECT 1 FROM slides WHERE name = ? AND id != ?", name, slide.id):
        return
    condition = f"""name = ? AND NOT filtered AND has_tumour IS NOT 0
        AND NOT (excluded AND +state IN {TERMINAL_STATES}) ORDER BY modified, id"""
    scans = load_slides(database, condition, name)
    scans = [scan for scan in scans if _get_scan_key(scan) == _get_scan_key(slide)]
    for earlier in scans[:-1]:
        if not earlier.is_pending and _can_supersede(scans[-1], earlier):
            cause = f"superseded by the later scan {scans[-1].label}"
            result = SlideResult.from_exclusion(earlier.identity_path.name, cause)
            database.update_row("slides", scans[-1].id, renamed=True)
            _replace_result(database, tracker, earlier, result)
            tracker.register_change(database, earlier.id)


def _get_scan_key(slide: SlideRow) -> str:
    """Without an accession, only the day may differ, since a directory may identify the patient."""
    return slide.accession or _DAY_PATTERN.sub("", str(slide.identity_path.parent))


def _can_supersede(later: SlideRow, earlier: SlideRow) -> bool:
    """In a case, the files may be two blocks, so only a positive scan supersedes a positive one."""
    if earlier.accession is None:
        return True
    return not later.is_pending and _list_positive_targets(earlier) <= _list_positive_targets(later)


def _list_positive_targets(slide: SlideRow) -> set[str]:
    """Return the targets for which the slide's own score prevents a rule-out."""
    result = slide.result
    if not result or result.status != "scored":
        return set()
    evidence = {target: collect_evidence(result, target) for target in result.rules}
    return {
        target
        for target, each in evidence.items()
        if _POSITIVE_CODES & {*decide_call(result.rules[target], [each], each.score).reason_codes}
    }


def _retire_name(
    database: Database, tracker: CaseTracker, slide: SlideRow, new_accession: str
) -> None:
    """Give a renamed slide its final result. A file that returns to its path is a rescan.

    A slide that has left its case blocks it, since that case's labels are in doubt.
    """
    name = slide.identity_path.name
    result = SlideResult.from_exclusion(name, "excluded, because the file was renamed or moved")
    query = "SELECT accession != ? FROM slides WHERE id = ?"  # With the column's collation.
    if database.fetch_value(query, new_accession, slide.id) and not slide.excluded:
        result = SlideResult(name, "not-assessable").mark_not_assessable(
            ReasonCode.PATIENT_CONFLICT,
            "the file was renamed, and no longer has this accession",
            "check the labels of this case's slides",
        )
    _replace_result(database, tracker, slide, result)
    clear_signatures(database, slide.id)
    database.update_row("slides", slide.id, file_identity=None, filtered=False)
    tracker.register_change(database, slide.id)


def _replace_result(
    database: Database, tracker: CaseTracker, slide: SlideRow, result: SlideResult
) -> None:
    """Retract the slide's calls and make `result` current. The caller then decides its case."""
    set_state(database, slide.id, "arriving")
    tracker.register_change(database, slide.id)
    result_store.add_result(database, load_slide(database, slide.id), "", result, time.time())
    result_store.mark_details_stale(database, slide.id)


def _is_absent(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
