"""The table `cases`, by which the worklist sorts, filters and searches."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import xxhash

from stainline.engine.common.tables import normalise_key
from stainline.engine.report.case_view import CaseGroup
from stainline.engine.results.decision import SlideState
from stainline.service.case_views import describe_case
from stainline.service.database import Database
from stainline.service.slide_rows import SlideRow, load_slides

EXCLUDED_GROUP = "excluded"
"""The `case_group` of an excluded slide without an accession, which is no patient's case."""

_ORDER_SQL = "needs_action DESC, changed DESC"


@dataclass(frozen=True)
class CaseRow:
    """A snapshot of a row with its slides. `schema` describes the columns."""

    id: int
    case_group: str
    needs_action: bool
    revision: str
    acknowledged: float | None
    slides: list[SlideRow]


def store_case_row(
    database: Database, slides: Sequence[SlideRow], line: str | None, changed: float
) -> None:
    """Update the row of the case that has `slides`. A new revision clears its acknowledgement."""
    view, accession = describe_case(slides), slides[0].accession
    states, group = {slide.state for slide in view.slides}, str(view.group)
    if not accession and states == {SlideState.EXCLUDED}:
        group = EXCLUDED_GROUP
    needs_action = group == CaseGroup.TEST_NEEDED
    facts: list[object] = [group, [(target.name, target.call) for target in view.targets]]
    if group == CaseGroup.NO_RESULT:
        needs_action = SlideState.NOT_SCORED in states or states == {SlideState.EXCLUDED}
        facts += [(slide.id, slide.result_id, slide.is_pending) for slide in slides]
    revision = xxhash.xxh3_64_hexdigest(msgspec.json.encode(facts))
    query = "SELECT id, revision FROM cases WHERE accession = ? OR id = ? AND accession IS NULL"
    row = database.fetch_row(query, accession, None if accession else slides[0].case_id)
    names = dict.fromkeys([view.name, *(slide.label for slide in slides)])
    columns: dict[str, object] = {"folded": "\n".join(map(normalise_key, names)), "line": line}
    if not row or row["revision"] != revision:
        columns |= {"case_group": group, "needs_action": needs_action, "revision": revision}
        columns |= {"changed": changed, "acknowledged": None}
    if row:
        database.update_row("cases", case_id := row["id"], **columns)
    else:
        case_id = database.insert_row("cases", accession=accession, **columns)
    for slide in slides:
        if slide.case_id != case_id:
            database.update_row("slides", slide.id, case_id=case_id)


def load_cases(database: Database, condition: str, *values: object) -> list[CaseRow]:
    """`condition` is the SQL that follows WHERE."""
    query = "SELECT id, case_group, needs_action, revision, acknowledged FROM cases"
    rows = database.fetch_rows(f"{query} WHERE {condition}", *values)
    ids, slides = [row["id"] for row in rows], defaultdict(list)
    for slide in load_slides(database, f"case_id IN ({','.join('?' * len(ids))})", *ids):
        slides[slide.case_id].append(slide)
    return [CaseRow(**dict(row), slides=slides[row["id"]]) for row in rows if slides[row["id"]]]


def query_cases(
    database: Database, group: str, *, search: str, needs_action: bool, limit: int, offset: int
) -> list[CaseRow]:
    """Return the cases that need action first, and then the most recently changed."""
    page = f"""SELECT id FROM cases WHERE case_group = ? AND needs_action >= ? AND instr(folded, ?)
        ORDER BY {_ORDER_SQL} LIMIT ? OFFSET ?"""
    values = (group, needs_action, normalise_key(search), limit, offset)
    return load_cases(database, f"id IN ({page}) ORDER BY {_ORDER_SQL}", *values)


def count_cases(database: Database, group: str, *, search: str, needs_action: bool) -> int:
    query = "SELECT count(*) FROM cases WHERE case_group = ? AND needs_action >= ?"
    keys = [normalise_key(search)] * bool(search)
    return database.fetch_value(
        query + " AND instr(folded, ?)" * len(keys), group, needs_action, *keys
    )
