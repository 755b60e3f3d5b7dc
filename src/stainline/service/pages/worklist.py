"""The worklist and the case page."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from stainline.engine.common.reason_codes import ADVICE_BY_CODE
from stainline.engine.common.tables import normalise_key
from stainline.engine.report.case_view import CaseGroup, CaseView
from stainline.engine.report.page import PageLinks
from stainline.engine.results.result import escape_surrogates
from stainline.service import audit, drift, views
from stainline.service.case_rows import EXCLUDED_GROUP, CaseRow, count_cases, query_cases
from stainline.service.case_views import describe_case
from stainline.service.core import Service
from stainline.service.database import Database
from stainline.service.delivery.backlog import list_backlogs
from stainline.service.pages.rendering import Navigation, get_template
from stainline.service.slide_rows import PENDING_STATES

_PAGE_SIZE = 50
_OVERVIEW_CASE_COUNT = 20
"""For each group, on the page that shows all groups."""
_MAX_LISTED_EVENTS = 500


@dataclass(frozen=True)
class _Section:
    """One page of a list."""

    items: Sequence[Any]
    total: int


def render_worklist(service: Service, database: Database, navigation: Navigation) -> str:
    show, search, offset = navigation.show, navigation.search, navigation.offset
    needs_action = show == "action"
    limit = _OVERVIEW_CASE_COUNT if show == "all" else _PAGE_SIZE
    counts = {
        group: count_cases(database, group, search=search, needs_action=needs_action)
        for group in (*CaseGroup, EXCLUDED_GROUP)
    }
    shown_groups = {
        "all": counts,
        "action": [CaseGroup.TEST_NEEDED, CaseGroup.NO_RESULT],
        "passed-over": [EXCLUDED_GROUP],
    }.get(show, [group for group in CaseGroup if group == show])
    sections: dict[str, _Section] = {}
    rows_by_url: dict[str, CaseRow] = {}
    for group in shown_groups:
        rows = query_cases(
            database, group, search=search, needs_action=needs_action, limit=limit, offset=offset
        )
        cases = [_describe_linked_case(row, navigation) for row in rows]
        rows_by_url |= {case.url: row for case, row in zip(cases, rows, strict=True)}
        sections[group] = _Section(cases, counts[group])
    codes = {code for s in sections.values() for case in s.items for code in case.reason_codes}
    if show in ("all", "queue"):
        sections["queue"] = _load_queue(database, navigation)
    if show in ("all", "passed-over"):
        sections["files"] = _load_ignored_files(service, navigation)
    return get_template("worklist.html").render(
        navigation=navigation,
        sections=sections,
        rows_by_url=rows_by_url,
        counts=counts,
        page_size=_PAGE_SIZE,
        is_empty=not database.fetch_row("SELECT 1 FROM cases LIMIT 1"),
        directories=[escape_surrogates(str(path)) for path in service.settings.watch_directories],
        advice=[text for code, text in ADVICE_BY_CODE.items() if code in codes],
        problems=service.get_readiness_errors(),
        warnings=service.get_warnings(),
        backlog=list_backlogs(database),
        alarms=drift.list_alarms(database),
        periods=drift.list_periods(database),
        scorer_info=service.scorer.info,
        is_shadow=service.settings.delivery.is_shadow,
        now=datetime.now().astimezone(),
    )


def render_case_page(
    service: Service, database: Database, row: CaseRow, navigation: Navigation
) -> str:
    condition = """slide_id IN (SELECT id FROM slides WHERE case_id = ?) OR accession = ?
        ORDER BY id DESC LIMIT ?"""
    values = (row.id, row.slides[0].accession, _MAX_LISTED_EVENTS)
    return get_template("case.html").render(
        navigation=navigation,
        links=PageLinks(index_url=navigation.build_url()),
        case=_describe_linked_case(row, navigation),
        row=row,
        events=audit.load_events(database, condition, *values),
        max_event_count=_MAX_LISTED_EVENTS,
        is_shadow=service.settings.delivery.is_shadow,
    )


def _describe_linked_case(row: CaseRow, navigation: Navigation) -> CaseView:
    return describe_case(
        row.slides,
        url=navigation.build_url(f"cases/{row.id}"),
        get_slide_url=lambda slide: navigation.build_url(f"results/{slide.result_id}"),
    )


def _load_queue(database: Database, navigation: Navigation) -> _Section:
    search, offset = navigation.search, navigation.offset
    query = f"""SELECT count(*) FROM slides INDEXED BY slides_in_turn
        WHERE state IN {PENDING_STATES} AND instr(folded, ?)"""
    return _Section(
        views.query_slides(database, "waiting", search=search, limit=_PAGE_SIZE, offset=offset),
        database.fetch_value(query, normalise_key(search)),
    )


def _load_ignored_files(service: Service, navigation: Navigation) -> _Section:
    """The most recently seen come first."""
    key, files = normalise_key(navigation.search), list(service.watcher.ignored_files.values())
    files = [file for file in reversed(files) if key in file.search_key]
    return _Section(files[navigation.offset :][:_PAGE_SIZE], len(files))
