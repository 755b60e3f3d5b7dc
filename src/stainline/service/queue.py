"""The job queue, which moves slides through the pending states. Each step is one transaction."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stainline.engine.common.tables import normalise_key
from stainline.engine.results.result import escape_surrogates
from stainline.service.case_tracker import CaseTracker
from stainline.service.database import Database
from stainline.service.file_signatures import SlideFiles, read_identity_columns
from stainline.service.settings import ServiceSettings
from stainline.service.slide_identity import update_affected_cases
from stainline.service.slide_rows import (
    PENDING_STATES,
    SlideRow,
    clear_signatures,
    load_slide,
    load_slides,
    set_state,
)

MAX_TRIES = 5
UNREACHABLE_TIMEOUT_S = 600
_MAX_CONCURRENT_TRIES = 2
"""A slide with more tries runs alone, so that a service crash is not counted against others."""
_STABILITY_BATCH_SIZE = 200


@dataclass(frozen=True)
class JobQueue:
    settings: ServiceSettings
    tracker: CaseTracker

    def register_slide(self, database: Database, files: SlideFiles) -> None:
        """Store a slide's signatures. If they changed, the slide has no call until it is scored."""
        with self._store_files(database, files) as slide:
            if slide.signature != files.combined_signature:
                set_state(database, slide.id, "arriving", delay_s=self.settings.settle_s)
                self._update_selection(database, slide, files, has_tumour=None)

    def submit_slide(
        self,
        database: Database,
        files: SlideFiles,
        *,
        urgent: bool,
        rescore: bool,
        has_tumour: bool | None,
    ) -> int:
        """Queue a slide that the caller knows to be complete, and return its id. It is idempotent.

        `has_tumour=None` keeps an earlier statement about the same files.
        """
        with self._store_files(database, files) as slide:
            is_changed = slide.signature != files.combined_signature
            if has_tumour is None and not is_changed:
                has_tumour = slide.has_tumour
            kept_states = ["queued", "scoring", *([] if rescore else ["scored", "not-assessable"])]
            if is_changed or has_tumour != slide.has_tumour or slide.state not in kept_states:
                set_state(database, slide.id, "queued")
                self._update_selection(database, slide, files, has_tumour)
            query = f"""UPDATE slides SET submitted = 1, urgent = max(urgent, ?)
                WHERE id = ? AND state IN {PENDING_STATES}"""
            database.execute(query, urgent, slide.id)
        return slide.id

    def enqueue_stable_slides(self, database: Database) -> int:
        """Queue the slides that were unchanged for `settle_s`. Returns the number checked."""
        condition = "state IN ('arriving', 'unreachable') AND due <= ? LIMIT ?"
        due_slides = load_slides(database, condition, time.time(), _STABILITY_BATCH_SIZE)
        for slide in due_slides:
            try:
                files, error_text = SlideFiles.from_path(slide.path), ""
            except OSError as error:
                files, error_text = None, str(error)
            if files and files.combined_signature != slide.signature:
                self.register_slide(database, files)
                # This applies only if `register_slide` updated another slide's row.
                error_text = "they have become part of another slide"
            with database.begin_transaction():
                unchanged_query = "SELECT 1 FROM slides WHERE id = ? AND state = ? AND due = ?"
                if database.fetch_row(unchanged_query, slide.id, slide.state, slide.due):
                    self._advance_state(database, slide, error_text)
        return len(due_slides)

    def _advance_state(self, database: Database, slide: SlideRow, error_text: str) -> None:
        if not error_text:
            set_state(database, slide.id, "queued")
        elif slide.is_tentative:  # If the file returns, the watcher registers it again.
            database.execute("DELETE FROM slides WHERE id = ?", slide.id)
            if slide.accession and not slide.filtered:
                self.tracker.update_case(database, slide.accession, "restart")
        elif slide.state == "arriving":
            set_state(database, slide.id, "unreachable", note=error_text)
        elif time.time() - slide.since < UNREACHABLE_TIMEOUT_S:
            due = time.time() + max(self.settings.settle_s, 1)
            database.update_row("slides", slide.id, due=due)
        else:  # Its job fails with this note.
            clear_signatures(database, slide.id)
            set_state(database, slide.id, "queued", note=error_text)

    def _update_selection(
        self, database: Database, slide: SlideRow, files: SlideFiles, has_tumour: bool | None
    ) -> None:
        """Store what decides whether the slide counts for its case, and decide that case."""
        name, path = slide.identity_path.name, files.source.path
        is_filtered = not self.settings.input_filter.is_accepted(name, path)
        database.update_row("slides", slide.id, filtered=is_filtered, has_tumour=has_tumour)
        update_affected_cases(database, self.tracker, slide.id)

    @contextmanager
    def _store_files(self, database: Database, files: SlideFiles) -> Iterator[SlideRow]:
        """Store `files` in a transaction, and yield the slide's row from before that update."""
        path = files.source.path
        columns = {"stamp": files.combined_signature, **read_identity_columns(path)}
        with database.begin_transaction():
            slide = load_slide(database, self._find_or_insert_slide(database, files))
            if slide.signature != files.combined_signature:
                columns["mpp"] = None  # It would overrule the resolution that a rescan states.
            database.execute("DELETE FROM files WHERE slide_id = ?", slide.id)
            for file, signature in files.signatures.items():
                query = "INSERT OR REPLACE INTO files VALUES (?, ?, ?)"
                database.execute(query, bytes(file), slide.id, signature)
            is_urgent = slide.urgent or self.settings.is_urgent(path)
            database.update_row("slides", slide.id, path=bytes(path), urgent=is_urgent, **columns)
            yield slide

    def _find_or_insert_slide(self, database: Database, files: SlideFiles) -> int:
        """A DICOM series is found by any of its files, since its name can change as more arrive."""
        for file in files.signatures:
            query = "SELECT slide_id FROM files WHERE path = ?"
            if slide_id := database.fetch_value(query, bytes(file)):
                return slide_id
        path = files.source.path
        if path.parent not in self.settings.root_directories:
            path = path.parent / files.source.name
        if slide_id := database.fetch_value("SELECT id FROM slides WHERE place = ?", bytes(path)):
            return slide_id
        # The label is the name, with enough of `path` to be unique.
        suffixes = (path.name, self.settings.get_relative_path(path), Path(*path.parts[-2:]), path)
        for suffix in suffixes:
            folded = normalise_key(label := escape_surrogates(str(suffix)))
            if not database.fetch_row("SELECT 1 FROM slides WHERE folded = ?", folded):
                break
        query = """INSERT INTO slides (place, path, label, folded, accession, state, since, name)
            VALUES (?1, ?1, ?2, ?3, ?4, 'arriving', ?5, ?6) RETURNING id"""
        accession = self.settings.delivery.find_accession(path.name)
        values = (label, folded, accession, time.time(), os.fsencode(path.name))
        return database.fetch_value(query, bytes(path), *values)


def claim_job(database: Database) -> SlideRow | None:
    """Claim the next queued slide. `tries` is committed first, so that it survives a crash."""
    query = """SELECT id, tries + 1 FROM slides WHERE state = 'queued' AND NOT busy
        ORDER BY urgent DESC, tries, since LIMIT 1"""
    with database.begin_transaction():
        if not (row := database.fetch_row(query)):
            return None
        slide_id, tries = row
        claimed_tries = database.fetch_value("SELECT max(tries) FROM slides WHERE busy")
        if claimed_tries is not None and max(tries, claimed_tries) > _MAX_CONCURRENT_TRIES:
            return None
        database.update_row("slides", slide_id, state="scoring", busy=True, tries=tries)
        return load_slide(database, slide_id)


def release_job(database: Database, slide_id: int) -> bool:
    """Release the claim, inside a transaction. Returns False if the slide changed meanwhile."""
    query = "UPDATE slides SET busy = 0, tries = 0 WHERE id = ? RETURNING state"
    return database.fetch_value(query, slide_id) == "scoring"


def requeue_interrupted_jobs(database: Database, *, clean_shutdown: bool) -> None:
    """Requeue the claimed slides. After a clean shutdown, their try is not counted."""
    query = """UPDATE slides SET busy = 0, tries = max(0, tries - ?),
        state = iif(state = 'scoring', 'queued', state) WHERE busy"""
    database.execute(query, clean_shutdown)
