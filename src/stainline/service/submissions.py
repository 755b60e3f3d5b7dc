"""Slides that are submitted through the API, as a streamed upload or as a path."""

import filecmp
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import anyio
from fastapi import HTTPException, Query, Request
from fastapi.concurrency import contextmanager_in_threadpool, run_in_threadpool
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect

from stainline.engine.common.storage import write_file_atomically
from stainline.engine.inputs.discovery import INPUT_SUFFIXES, find_single_source
from stainline.engine.results.result import escape_surrogates
from stainline.service import settings as limits
from stainline.service import views
from stainline.service.core import Service
from stainline.service.file_signatures import SlideFiles
from stainline.service.slide_rows import load_slide

_MULTI_FILE_SUFFIXES = {".mrxs", ".dcm", ".vms", ".vmu"}
_MAX_FILENAME_BYTES = 255
_UPLOAD_STALL_TIMEOUT_S = 60
_HAS_TUMOUR = "True states that the slide has tumour. False excludes it from its case."


class Submission(BaseModel, extra="forbid"):
    path: str = Field(description="An absolute server path in a watched or allowed directory.")
    urgent: bool = False
    again: bool = Field(False, description="Score it again if the bundle or options have changed.")
    has_tumour: bool | None = Field(None, description=_HAS_TUMOUR)


class SubmissionHandler:
    """Its public methods are routes, so their parameters and docstrings are part of the API."""

    def __init__(self, service: Service) -> None:
        self._service, self._settings = service, service.settings
        self._active_uploads: set[str] = set()  # Only the event loop touches it.

    def submit_path(self, submission: Submission) -> views.Slide:
        """Queue a complete slide by its path. A failed slide is retried."""
        path = Path(submission.path)
        forbidden = f"{submission.path!r} is not under a directory given with --watch or --allow"
        try:
            # This check comes first, so that a response reveals nothing about other directories.
            if not (path.is_absolute() and self._settings.is_allowed(path)):
                raise HTTPException(403, forbidden)
            self._require_queue_capacity()
            path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
            if not all(map(self._settings.is_allowed, find_single_source(path).files)):
                raise HTTPException(403, forbidden)
            return self._enqueue_slide(
                path, submission.urgent, submission.has_tumour, submission.again
            )
        except (OSError, ValueError, RuntimeError) as error:  # RuntimeError: a symlink loop.
            raise HTTPException(422, escape_surrogates(f"cannot use that path: {error}")) from error

    async def submit_upload(
        self,
        name: str,
        request: Request,
        urgent: bool = False,
        rescan: bool = False,
        has_tumour: Annotated[bool | None, Query(description=_HAS_TUMOUR)] = None,
    ) -> views.Slide:
        """Upload a slide as the request body. Replacing another file requires `rescan`."""
        path = self._settings.upload_directory / _validate_filename(name)
        await run_in_threadpool(self._require_queue_capacity)
        self._require_disk_space(0, int(request.headers.get("content-length", 0)))
        with self._reserve_upload_slot(name):
            async with contextmanager_in_threadpool(self._hold_case(path)):
                async with contextmanager_in_threadpool(write_file_atomically(path)) as part_path:
                    await self._receive_body(request, part_path)
                    if not rescan:
                        await run_in_threadpool(self._require_no_name_conflict, path, part_path)
                return await run_in_threadpool(self._enqueue_slide, path, urgent, has_tumour)

    @contextmanager
    def _hold_case(self, path: Path) -> Iterator[None]:
        """Keep the slide's case open from the start of its upload."""
        self._count_upload(path, 1)
        try:
            yield
        finally:
            self._count_upload(path, -1)

    def _count_upload(self, path: Path, increment: int) -> None:
        accession = self._settings.delivery.find_accession(path.name)
        if accession and self._settings.input_filter.is_accepted(path.name, path):
            with self._service.connect() as database, database.begin_transaction():
                self._service.tracker.count_upload(database, accession, increment)
            self._service.notify_workers()

    def _require_no_name_conflict(self, path: Path, part_path: Path) -> None:
        """Reject other bytes under a used name, whose first sender would get the wrong call."""
        with self._service.connect() as database:
            was_used = database.fetch_value("SELECT 1 FROM slides WHERE place = ?", bytes(path))
        has_conflict = not filecmp.cmp(path, part_path, False) if path.exists() else was_used
        if has_conflict:
            detail = f"the name {path.name!r} is taken; choose another, or add ?rescan=true"
            raise HTTPException(409, detail)

    async def _receive_body(self, request: Request, part_path: Path) -> None:
        size = 0
        async with await anyio.open_file(part_path, "wb") as file:
            try:
                with anyio.fail_after(_UPLOAD_STALL_TIMEOUT_S) as timeout:
                    async for chunk in request.stream():
                        self._require_disk_space(size, len(chunk))
                        size += await file.write(chunk)
                        timeout.deadline = anyio.current_time() + _UPLOAD_STALL_TIMEOUT_S
            except (ClientDisconnect, TimeoutError):
                detail = f"the upload stopped after {size} bytes; send it again"
                raise HTTPException(408, detail) from None
        if not size:
            raise HTTPException(422, "the body is empty; send the file's bytes as they are")

    def _enqueue_slide(
        self, path: Path, urgent: bool, has_tumour: bool | None, rescore: bool = False
    ) -> views.Slide:
        if not (source := find_single_source(path)).files:
            raise HTTPException(422, escape_surrogates(source.error))
        files = SlideFiles.from_source(source)
        with self._service.connect() as database:
            slide_id = self._service.queue.submit_slide(
                database, files, urgent=urgent, rescore=rescore, has_tumour=has_tumour
            )
            self._service.notify_workers()
            return views.build_slide_view(load_slide(database, slide_id))

    @contextmanager
    def _reserve_upload_slot(self, name: str) -> Iterator[None]:
        if name in self._active_uploads:
            raise HTTPException(409, f"another upload of {name!r} is in progress")
        if len(self._active_uploads) >= limits.MAX_CONCURRENT_UPLOADS:
            raise HTTPException(429, f"at most {limits.MAX_CONCURRENT_UPLOADS} uploads run at once")
        self._active_uploads.add(name)
        try:
            yield
        finally:
            self._active_uploads.remove(name)

    def _require_queue_capacity(self) -> None:
        with self._service.connect() as database:
            count = database.fetch_value("SELECT count(*) FROM slides WHERE submitted")
        if count >= (limit := limits.MAX_PENDING_SUBMISSIONS):
            raise HTTPException(429, f"{limit} submitted slides are waiting")

    def _require_disk_space(self, written_bytes: int, additional_bytes: int) -> None:
        if written_bytes + additional_bytes > limits.MAX_UPLOAD_BYTES:
            limit_gb = limits.MAX_UPLOAD_BYTES / 10**9
            raise HTTPException(413, f"an upload may have at most {limit_gb:g} GB")
        free_bytes = shutil.disk_usage(self._settings.upload_directory).free
        if free_bytes - additional_bytes < limits.MIN_FREE_BYTES:
            raise HTTPException(507, "the output directory's disk is too full for this upload")


def _validate_filename(name: str) -> str:
    suffix = Path(name).suffix.lower()
    if suffix in _MULTI_FILE_SUFFIXES:
        raise HTTPException(422, f"a {suffix} slide has several files; submit it by its path")
    if suffix not in INPUT_SUFFIXES:
        raise HTTPException(422, f"{name!r} must have a slide file extension, such as .svs")
    is_plain = name.isprintable() and not name.startswith(".") and not {*name} & {"/", "\\"}
    if not is_plain or len(os.fsencode(name)) > _MAX_FILENAME_BYTES:
        detail = f"the name must be a plain file name of up to {_MAX_FILENAME_BYTES} bytes"
        raise HTTPException(422, detail)
    return name
