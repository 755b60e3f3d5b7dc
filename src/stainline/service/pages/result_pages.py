"""The pages of one result: its report, its viewer, and the notice that each keeps current."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import xxhash
from anyio import CapacityLimiter, to_thread
from fastapi import HTTPException, Request
from fastapi.responses import Response

from stainline.engine.inputs.discovery import Source
from stainline.engine.report.deep_zoom import NotFoundError
from stainline.engine.report.details import read_details
from stainline.engine.report.page import PageLinks, ReportRenderer, render_linked_page
from stainline.engine.report.viewer import SlideViewer
from stainline.service import audit
from stainline.service.case_views import describe_case
from stainline.service.core import Service
from stainline.service.file_signatures import SlideFiles, compute_file_signature
from stainline.service.pages.rendering import (
    Navigation,
    NavigationQuery,
    get_relative_root,
    get_template,
)
from stainline.service.parameters import RowId, require_found
from stainline.service.result_store import get_details_directory, refresh_result_file
from stainline.service.slide_rows import SlideRow, load_slide, load_slides

_MAX_CACHED_SOURCES = 64
_MAX_CONCURRENT_TILES = 8


@dataclass(frozen=True)
class _StoredResult:
    id: int
    slide: SlideRow
    case_group: str
    directory: Path
    retractions: list[audit.Event]

    @property
    def is_current(self) -> bool:
        return self.slide.result_id == self.id and not self.slide.is_pending

    @property
    def revision(self) -> str:
        """A value that changes when a page of this result no longer holds."""
        result = self.slide.result if self.is_current else None
        return xxhash.xxh3_64_hexdigest(
            msgspec.json.encode(result and (result.status, result.calls, self.case_group))
        )


class ResultPages:
    """Its `get_` methods are routes. Each worker process starts when it is first needed."""

    def __init__(self, service: Service) -> None:
        self._service, self._renderer, self._viewer = service, ReportRenderer(), SlideViewer()
        self._report_limiter = CapacityLimiter(1)  # Rendering a report reads the whole slide.
        self._tile_limiter = CapacityLimiter(_MAX_CONCURRENT_TILES)

    def close(self) -> None:
        self._renderer.close()
        self._viewer.close()

    async def get_report(self, result_id: RowId, request: Request) -> str:
        """Get the self-contained HTML report of a result. A superseded one is marked as such."""
        navigation = Navigation(get_relative_root(request))
        return await to_thread.run_sync(
            self._render_report, result_id, navigation, limiter=self._report_limiter
        )

    def get_slide_page(self, result_id: RowId, navigation: NavigationQuery) -> str:
        stored = self._load_result(result_id)
        links, source = _build_links(stored, navigation), _find_source(stored)
        if source and source.kind == "slide" and stored.slide.state != "failed":
            links = replace(links, viewer_url=navigation.build_url(f"results/{result_id}/viewer/"))
        context = self._build_report_context(stored, navigation, f"results/{result_id}")
        context["download_url"] = f"{navigation.root}api/v1/results/{result_id}/report"
        details, template = read_details(stored.directory), get_template("result.html")
        return render_linked_page(details, links=links, template=template, context=context)

    def get_notice(self, result_id: RowId, revision: str) -> str:
        """`revision` is that of the open page."""
        stored = self._load_result(result_id)
        template = get_template("notice.html")
        return template.render(stored=stored, revision=revision)

    async def get_viewer_resource(
        self, result_id: RowId, path: str, navigation: NavigationQuery
    ) -> Response:
        return await to_thread.run_sync(
            self._load_viewer_resource, result_id, path, navigation, limiter=self._tile_limiter
        )

    def _load_viewer_resource(self, result_id: int, path: str, navigation: Navigation) -> Response:
        stored = self._load_result(result_id)
        if not (source := _find_source(stored)):
            raise HTTPException(410, f"the files of result {result_id} have changed or are missing")
        report_url = navigation.build_url(f"results/{result_id}")
        page_path = f"results/{result_id}/viewer/"
        try:
            resource = self._viewer.get_resource(
                stored.directory,
                path,
                source=source,
                links=replace(_build_links(stored, navigation), report_url=report_url),
                template=get_template("result.html"),
                context=self._build_context(stored, navigation, "viewer.html", page_path),
            )
        except NotFoundError as error:
            raise HTTPException(404, str(error)) from error
        return Response(resource.content, media_type=resource.media_type)

    def _render_report(self, result_id: int, navigation: Navigation) -> str:
        """Render again if the calls change meanwhile, since a report can take seconds."""
        path = f"api/v1/results/{result_id}/report"
        while True:
            stored = self._load_result(result_id)
            files = self._renderer.render_report(
                read_details(stored.directory),
                template=get_template("result.html"),
                context=self._build_report_context(stored, navigation, path),
            )
            if self._load_result(result_id).revision == stored.revision:
                return files["html"].decode()

    def _load_result(self, result_id: int) -> _StoredResult:
        """The files in the result's directory are at least as new as the returned rows."""
        output_directory = self._service.settings.output_directory
        with self._service.connect() as database:
            query = "SELECT slide_id, version FROM results WHERE id = ?"
            slide_id, version = require_found(database.fetch_row(query, result_id))
            slide = load_slide(database, slide_id)
            group = database.fetch_value("SELECT case_group FROM cases WHERE id = ?", slide.case_id)
            condition = "slide_id = ? AND result_id = ? AND kind = 'retraction' ORDER BY id"
            retractions = audit.load_events(database, condition, slide_id, result_id)
            refresh_result_file(database, output_directory, result_id)
        directory = get_details_directory(output_directory, slide_id, version)
        return _StoredResult(result_id, slide, group, directory, retractions)

    def _build_report_context(
        self, stored: _StoredResult, navigation: Navigation, page_path: str
    ) -> dict[str, Any]:
        with self._service.connect() as database:
            slides = load_slides(database, "case_id = ?", stored.slide.case_id)
        case = describe_case(slides) if slides and stored.is_current else None
        return self._build_context(stored, navigation, "slide.html", page_path) | {"case": case}

    def _build_context(
        self, stored: _StoredResult, navigation: Navigation, parent_template: str, page_path: str
    ) -> dict[str, Any]:
        return {
            "stored": stored,
            "revision": stored.revision,
            "navigation": navigation,
            "parent_template": parent_template,
            "page_path": page_path,
            "is_shadow": self._service.settings.delivery.is_shadow,
        }


def _build_links(stored: _StoredResult, navigation: Navigation) -> PageLinks:
    return PageLinks(
        index_url=navigation.build_url(),
        case_name=stored.slide.accession or stored.slide.label,
        case_url=navigation.build_url(f"cases/{stored.slide.case_id}"),
    )


def _find_source(stored: _StoredResult) -> Source | None:
    """Return None unless the files have the signatures with which they gave this result."""
    if not stored.is_current:
        return None
    try:
        files = _load_files(stored.slide.path, stored.slide.signature)
        is_unchanged = files.combined_signature == stored.slide.signature and all(
            compute_file_signature(path) == signature
            for path, signature in files.signatures.items()
        )
    except OSError:
        return None
    return files.source if is_unchanged else None


@lru_cache(_MAX_CACHED_SOURCES)
def _load_files(path: Path, _signature: str) -> SlideFiles:
    """It is cached, because finding a DICOM series opens each of its instances."""
    return SlideFiles.from_path(path)
