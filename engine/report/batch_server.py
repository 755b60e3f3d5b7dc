"""The HTTP server of `stainline view`: a batch's pages and viewers, for this machine only."""

import logging
import re
import threading
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from stainline.engine.common.errors import StainlineError
from stainline.engine.report.batch import INDEX_STEM, Batch, BatchSlide, build_page_url, read_batch
from stainline.engine.report.batch_report import build_slide_links, render_case_page, render_index
from stainline.engine.report.deep_zoom import NotFoundError
from stainline.engine.report.http_headers import SECURITY_HEADERS
from stainline.engine.report.page import render_linked_page
from stainline.engine.report.rendering import render_template
from stainline.engine.report.source_locator import SourceLocator
from stainline.engine.report.viewer import Resource, SlideViewer

log = logging.getLogger(__name__)

_ADDRESS = "127.0.0.1"
_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]+)?")
_VIEWER_PATH_PATTERN = re.compile(r"/viewer/([^/]+)/(.*)")


class BatchSite:
    """Maps URL paths to the pages of `score_directory`. Threads may share it."""

    def __init__(self, score_directory: Path, source_locator: SourceLocator) -> None:
        self._directory, self._source_locator = score_directory, source_locator
        self._lock, self._signature = threading.Lock(), self._read_signature()
        self._batch = read_batch(score_directory, source_locator)
        self._viewer = SlideViewer(source_locator)

    def get_resource(self, path: str) -> Resource:
        """Raises `NotFoundError` for an unknown `path`, and `StainlineError` for a bad slide."""
        if match := _VIEWER_PATH_PATTERN.fullmatch(path):
            stem, name = match.groups()
            slide = (self._batch if name else self._refresh_batch()).slides.get(stem)
            if slide and slide.directory:
                links = build_slide_links(slide, "../../")
                links = replace(links, report_url=f"../../{build_page_url(stem)}")
                return self._viewer.get_resource(slide.directory, name, links=links)
        elif path == "/" or path.endswith(".html"):
            batch, stem = self._refresh_batch(), path[1:].removesuffix(".html") or INDEX_STEM
            if stem == INDEX_STEM:
                return Resource(render_index(batch).encode())
            if stem in batch.cases:
                return Resource(render_case_page(batch.cases[stem]).encode())
            if stem in batch.slides:
                return Resource(self._render_slide_page(batch.slides[stem]).encode())
        raise NotFoundError("this batch has no page at that address")

    def close(self) -> None:
        self._viewer.close()

    def _render_slide_page(self, slide: BatchSlide) -> str:
        details, links, omissions = slide.load_details(), build_slide_links(slide), []
        result = self._source_locator.add_extraction_provenance(details.result)
        if slide.directory and result.status != "failed":
            try:
                self._viewer.get_tile_source(slide.directory)
                links = replace(links, viewer_url=f"viewer/{quote(slide.stem)}/")
            except StainlineError as error:
                omissions.append(f"No pictures of the tissue: {error}.")
        context = {"case": slide.case, "omissions": omissions}
        return render_linked_page(replace(details, result=result), links=links, context=context)

    def _refresh_batch(self) -> Batch:
        """Read the batch again if a table or result has changed, so that no call is outdated."""
        with self._lock:
            if (signature := self._read_signature()) != self._signature:
                self._batch = read_batch(self._directory, self._source_locator)
                self._signature = signature
            return self._batch

    def _read_signature(self) -> dict[Path, int]:
        signature = {}
        for pattern in ("*.csv", "*.json", "details/*/result.json"):
            for path in self._directory.glob(pattern):
                with suppress(OSError):
                    signature[path] = path.stat().st_mtime_ns
        return signature


def create_server(site: BatchSite, port: int) -> ThreadingHTTPServer:
    """Listen on the loopback address. With `port` 0, the system chooses a free port."""
    try:
        return ThreadingHTTPServer((_ADDRESS, port), partial(_RequestHandler, site))
    except OSError as error:
        raise StainlineError(
            f"cannot listen on {_ADDRESS} port {port}: {error.strerror}; change --port"
        ) from error


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, site: BatchSite, *arguments: Any) -> None:
        self._site = site
        with suppress(ConnectionError):  # A browser cancels the tiles that it no longer needs.
            super().__init__(*arguments)

    def do_GET(self) -> None:
        status, resource = self._build_response()
        self.send_response(status)
        headers = {"Content-Type": resource.media_type, "Content-Length": len(resource.content)}
        for name, value in (headers | SECURITY_HEADERS).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(resource.content)

    def log_message(self, format: str, *arguments: object) -> None:
        log.debug(format, *arguments)

    def _build_response(self) -> tuple[HTTPStatus, Resource]:
        # This blocks DNS rebinding, in which another site's name resolves to this machine.
        if not _HOST_PATTERN.fullmatch(self.headers.get("Host", "")):
            return HTTPStatus.FORBIDDEN, Resource(b"Use localhost or 127.0.0.1.", "text/plain")
        try:
            return HTTPStatus.OK, self._site.get_resource(unquote(self.path.partition("?")[0]))
        except StainlineError as error:
            is_unknown = isinstance(error, NotFoundError)
            page = render_template("unavailable.html", cause=str(error), is_unknown=is_unknown)
            status = HTTPStatus.NOT_FOUND if is_unknown else HTTPStatus.CONFLICT
            return status, Resource(page.encode())
