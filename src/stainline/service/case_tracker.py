"""Keeps every stored call equal to its case's decision. All of the service's calls are set here.

A case with an accession is open from any change of its slides until it has been quiet for
`case_timeout_s`. An open case is decided as pending, and so has no rule-out.
"""

import logging
import time
from collections.abc import Sequence
from typing import Literal

import msgspec

from stainline.engine.common.reason_codes import ADVICE_BY_CODE
from stainline.engine.inference.chowder import ChowderNetworks
from stainline.engine.report.case_view import restore_case
from stainline.engine.results.cases import CaseResult, decide_case, decide_slide
from stainline.engine.results.decision import UNDETERMINED
from stainline.engine.results.result import SlideResult
from stainline.engine.scoring.scorer_info import ScorerInfo
from stainline.service import audit, quiet_time
from stainline.service.case_rows import store_case_row
from stainline.service.case_summary import CaseSlide, summarise_case
from stainline.service.database import Database
from stainline.service.result_store import get_rule_outs, update_result
from stainline.service.settings import ServiceSettings
from stainline.service.slide_rows import SlideRow, load_slide, load_slides
from stainline.service.tables import ResultTables

log = logging.getLogger(__name__)

_CLOSE_BATCH_SIZE = 100
_MAX_UNREPORTED_SLIDES = 1000
_SAME_CASE = "id = ?1 OR accession = (SELECT accession FROM slides WHERE id = ?1) ORDER BY +id"

TimerAction = Literal["restart", "keep", "expire"]
"""What happens to a case's timer. `restart` opens the case, and `keep` leaves it open or closed."""


class CaseTracker:
    """Except for `close_quiet_cases`, call its methods in the transaction that makes the change."""

    def __init__(self, settings: ServiceSettings, info: ScorerInfo, tables: ResultTables) -> None:
        self._settings, self._tables, self._digest = settings, tables, info.digest
        self._networks = {
            target.name: ChowderNetworks.from_target(target, info.path)
            for target in info.manifest.targets
        }
        self._unreported_advice = dict(ADVICE_BY_CODE)
        for target in info.manifest.targets:
            if target.pooling == "whole-bag":
                log.warning(
                    "The service cannot pool slides for the %s heads of %s, so it never rules out "
                    "a case with several slides; `score --slide-table` can",
                    target.model,
                    target.name,
                )

    def register_change(self, database: Database, slide_id: int) -> None:
        """Decide the case of a slide that has started to wait, or has a new current result."""
        slide = load_slide(database, slide_id)
        if slide.accession is None:
            self._store_calls(database, [slide], pending=slide.is_pending and slide.affects_case)
        else:
            self.update_case(database, slide.accession, "restart" if slide.affects_case else "keep")

    def update_case(self, database: Database, accession: str, action: TimerAction) -> None:
        slides = load_slides(database, "accession = ? ORDER BY id", accession)
        is_busy = any(slide.is_pending and slide.affects_case for slide in slides)
        pending = _update_timer(database, accession, action, is_busy=is_busy)
        if slides:
            self._store_calls(database, slides, pending=pending)

    def count_upload(self, database: Database, accession: str, increment: int) -> None:
        """An upload in progress is an arriving slide, though it has no row in `slides` yet."""
        query = """INSERT INTO open_cases (accession, upload_count) VALUES (?, ?)
            ON CONFLICT DO UPDATE SET upload_count = upload_count + excluded.upload_count"""
        database.execute(query, accession, increment)
        self.update_case(database, accession, "restart")

    def close_quiet_cases(self, database: Database, observation: quiet_time.Observation) -> int:
        """Release the calls of cases that have been quiet for long enough. Returns their count."""
        if not (interval := observation.get_interval()):
            return 0
        cutoff = interval[1] - self._settings.case_timeout_s
        query = "SELECT accession FROM open_cases WHERE quiet_since <= ? LIMIT ?"
        if interval[0] > cutoff or not database.fetch_row(query, cutoff, 1):
            return 0
        with database.begin_transaction():
            accessions = database.fetch_column(query, cutoff, _CLOSE_BATCH_SIZE)
            for accession in accessions:
                self.update_case(database, accession, "expire")
        return len(accessions)

    def _store_calls(self, database: Database, slides: list[SlideRow], *, pending: bool) -> None:
        current = {slide.id: slide.current_result for slide in slides if slide.current_result}
        case, provisional = self._decide_case(list(current.values()), pending=pending)
        members = [CaseSlide(slide.id, slide.label, _get_status(slide)) for slide in slides]
        summary = summarise_case(slides[0].accession, case, members, provisional=provisional)
        decided, encoded = (
            dict(zip(current, case.slides, strict=True)),
            msgspec.json.encode(summary),
        )
        for slide in slides:
            result = decided.get(slide.id)
            line = self._tables.format_slide_row(slide.label, result) if result else None
            database.update_row("slides", slide.id, case_summary=encoded, line=line)
            if not slide.result:
                continue
            result = result or decide_slide(slide.result, pending=True)
            if result != slide.result:
                update_result(database, slide, result)
            is_new = self._settings.delivery.enqueue_result(database, slide, result, summary)
            # A held rule-out that is retracted and then restored has no new message.
            is_new |= bool(get_rule_outs(result).items() - slide.result.calls.items())
            if is_new and result.calls and not (provisional or slide.is_pending):
                audit.record_event(database, "call", slide, audit.format_calls(result.calls))
            if is_new:
                calls = ", ".join(result.calls.values()) or "no call"
                log.info("%r: %s (%s)", slide.label, calls, ", ".join(result.reason_codes))
        updated_slides = [msgspec.structs.replace(slide, case_summary=encoded) for slide in slides]
        self._index_case(database, updated_slides, case, changed=time.time())
        for code in case.reason_codes:
            if advice := self._unreported_advice.pop(code, None):
                log.warning("Some slides cannot be ruled out: %s", advice)

    def index_slides(self, database: Database) -> None:
        """Add the slides without a `case_id` to `cases` and the tables, and change no call."""
        slide_ids = database.fetch_column("SELECT id FROM slides WHERE case_id IS NULL")
        if len(slide_ids) > _MAX_UNREPORTED_SLIDES:
            log.info("Indexing the cases of %d stored slides", len(slide_ids))
        for slide_id in slide_ids:
            if database.fetch_value("SELECT case_id FROM slides WHERE id = ?", slide_id):
                continue
            slides = load_slides(database, _SAME_CASE, slide_id)
            current = [(slide, slide.current_result) for slide in slides if slide.current_result]
            for slide, result in current:
                line = self._tables.format_slide_row(slide.label, result)
                database.update_row("slides", slide.id, line=line)
            case = restore_case([result for _, result in current])
            self._index_case(database, slides, case, changed=max(slide.since for slide in slides))

    def _index_case(
        self, database: Database, slides: list[SlideRow], case: CaseResult, *, changed: float
    ) -> None:
        is_complete = not any(slide.is_pending and slide.affects_case for slide in slides)
        line = self._tables.format_case_row(slides[0].accession, case) if is_complete else None
        store_case_row(database, slides, line, changed)

    def _decide_case(
        self, results: Sequence[SlideResult], *, pending: bool
    ) -> tuple[CaseResult, bool]:
        """Return the decision, and whether it is provisional."""
        bundle_digests = {r.typed_provenance.bundle_digest for r in results if r.bags}
        networks = self._networks if bundle_digests == {self._digest} else {}
        final = decide_case(results, networks=networks)
        if not pending:
            return final, False
        has_rule_out = any(call != UNDETERMINED for call in final.calls.values())
        provisional = has_rule_out or all(result.is_excluded for result in results)
        return decide_case(results, networks=networks, pending=True), provisional


def _get_status(slide: SlideRow) -> str:
    if not (result := slide.current_result):
        return "pending"
    return "excluded" if result.is_excluded else result.status


def _update_timer(
    database: Database, accession: str, action: TimerAction, *, is_busy: bool
) -> bool:
    """Return whether the case is open afterwards."""
    query = "SELECT quiet_since, upload_count FROM open_cases WHERE accession = ?"
    row = database.fetch_row(query, accession)
    quiet_since, upload_count = row or (None, 0)
    if is_busy or upload_count:
        quiet_since = None
    elif action == "expire" or (action == "keep" and not row):
        database.execute("DELETE FROM open_cases WHERE accession = ?", accession)
        return False
    elif action == "restart" or quiet_since is None:
        quiet_since = quiet_time.read_clock()
    query = "INSERT OR REPLACE INTO open_cases VALUES (?, ?, ?)"
    database.execute(query, accession, quiet_since, upload_count)
    return True
