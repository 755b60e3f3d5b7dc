"""Applies a start's options to the stored slides, before any thread reads or sends a call."""

import logging
import os
from pathlib import Path

import msgspec

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.reason_codes import ReasonCode
from stainline.service.case_tracker import CaseTracker
from stainline.service.database import Database
from stainline.service.settings import ServiceSettings
from stainline.service.slide_identity import mark_patient_conflicts
from stainline.service.slide_rows import PENDING_STATES, load_slides, set_state

log = logging.getLogger(__name__)

_CHANGED_SLIDES = f"""SELECT id FROM slides WHERE state IN {PENDING_STATES}
    UNION SELECT slide_id FROM outbox JOIN notices USING (id) WHERE state = 'outdated'"""
_UNDELIVERED_SLIDES = """SELECT slide_id FROM outbox JOIN notices USING (id)
    WHERE state = 'held' OR state = 'waiting' AND rule_out"""
_CONFLICTING_DIGESTS = """SELECT content FROM slides WHERE content NOT NULL
    GROUP BY content HAVING count(DISTINCT accession) > 1"""


def reconcile_slides(
    database: Database, settings: ServiceSettings, tracker: CaseTracker, *, has_mpp: bool
) -> None:
    """A finished case is left as it is, unless an option or a migration affects it."""
    if settings.delivery.is_shadow and database.fetch_row("SELECT 1 FROM outbox LIMIT 1"):
        raise StainlineError(
            f"results in {settings.output_directory} have been queued for delivery, and --shadow "
            "could not retract them; give another -o"
        )
    with database.begin_transaction():
        database.execute("UPDATE open_cases SET upload_count = 0")
        if _store_option(database, "accession", settings.delivery.accession_pattern):
            _assign_accessions(database, settings, tracker)
        if _store_option(database, "input_filter", settings.input_filter):
            _apply_filter(database, settings)
        for slide in load_slides(database, "state = 'failed'") if has_mpp else ():
            if slide.result and ReasonCode.MISSING_RESOLUTION in slide.result.reason_codes:
                set_state(database, slide.id, "queued")
        for slide_id in database.fetch_column(_CHANGED_SLIDES):
            tracker.register_change(database, slide_id)
        # Their `quiet_since` is from another process's clock.
        for accession in database.fetch_column("SELECT accession FROM open_cases"):
            tracker.update_case(database, accession, "restart")
        tracker.index_slides(database)


def _store_option(database: Database, name: str, value: object) -> bool:
    """Return whether `value` differs from that of the previous start."""
    query = """INSERT INTO options VALUES (?, ?)
        ON CONFLICT DO UPDATE SET value = excluded.value WHERE value != excluded.value"""
    return database.execute(query, name, ascii(value)) > 0


def _assign_accessions(database: Database, settings: ServiceSettings, tracker: CaseTracker) -> None:
    """A slide that the new pattern does not match keeps its accession."""
    if not settings.delivery.accession_pattern:
        if database.fetch_row("SELECT 1 FROM slides WHERE accession NOT NULL LIMIT 1"):
            raise StainlineError(
                f"the slides in {settings.output_directory} are grouped by accession, and without "
                "--accession a new slide could not retract its case's call; "
                "give --accession, or another -o"
            )
        return
    undelivered, reopened, merged = set(database.fetch_column(_UNDELIVERED_SLIDES)), set(), set()
    rows = database.fetch_rows("SELECT id, place, accession, case_summary NOT NULL FROM slides")
    for slide_id, identity_path, previous, is_tracked in rows:
        accession = settings.delivery.find_accession(Path(os.fsdecode(identity_path)).name)
        if accession is None or accession == previous:
            continue
        if previous:  # Retract under the previous accession.
            tracker.update_case(database, previous, "restart")
        database.update_row("slides", slide_id, accession=accession, case_id=None)
        if previous or slide_id in undelivered:
            reopened.add(accession)
        elif is_tracked:
            merged.add(accession)
    digests = database.fetch_column(_CONFLICTING_DIGESTS)
    conflicting_ids = [i for digest in digests for i in mark_patient_conflicts(database, digest)]
    for slide_id in conflicting_ids:
        tracker.register_change(database, slide_id)
    for accession in sorted(reopened | merged):
        tracker.update_case(database, accession, "restart" if accession in reopened else "keep")
    _report_discordant_cases(database)


def _report_discordant_cases(database: Database) -> None:
    """Format 1 gave each slide its own call, and a finished case keeps those calls."""
    rows = database.fetch_rows(
        "SELECT accession, json_group_array(json(json_extract(CAST(result AS TEXT), '$.calls'))) "
        "FROM slides JOIN results ON results.id = result_id "
        "WHERE accession NOT NULL AND case_summary IS NULL GROUP BY accession HAVING count(*) > 1"
    )
    for accession, encoded in rows:
        calls = msgspec.json.decode(encoded, type=list[dict[str, str] | None])
        if len({tuple(slide_calls.items()) for slide_calls in calls if slide_calls}) > 1:
            log.warning(
                "The slides of %r have different calls from an earlier version; "
                "submit one with `again` to have the case decided as a whole",
                accession,
            )


def _apply_filter(database: Database, settings: ServiceSettings) -> None:
    """Waiting slides follow the new filter, and those that it no longer rejects are queued."""
    for slide in load_slides(database, f"filtered OR state IN {PENDING_STATES}"):
        is_filtered = not settings.input_filter.is_accepted(slide.identity_path.name, slide.path)
        if is_filtered != slide.filtered:
            database.update_row("slides", slide.id, filtered=is_filtered)
            if not slide.is_pending:
                set_state(database, slide.id, "queued")
