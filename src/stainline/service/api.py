"""The HTTP routes.

A route's `name` forms its OpenAPI operation id, from which client generators take method names.
"""

from typing import Literal

from fastapi import APIRouter, FastAPI, Security
from fastapi.responses import HTMLResponse, PlainTextResponse, Response
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from stainline import __version__
from stainline.service import drift, views
from stainline.service.auth import AuthMiddleware
from stainline.service.case_api import add_case_routes
from stainline.service.core import Service
from stainline.service.delivery import backlog
from stainline.service.metrics import ServiceCollector
from stainline.service.pages.errors import add_error_handlers, create_error_response
from stainline.service.pages.result_pages import ResultPages
from stainline.service.pages.routes import create_page_router
from stainline.service.parameters import LimitQuery, OffsetQuery, RowId, SearchQuery, require_found
from stainline.service.slide_rows import load_slides
from stainline.service.submissions import SubmissionHandler

_BINARY_CONTENT = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_BODY = {"requestBody": {"required": True, "content": _BINARY_CONTENT}}


class Drift(BaseModel):
    periods: list[drift.Period]
    alarms: list[drift.Alarm]


def create_app(service: Service, result_pages: ResultPages) -> FastAPI:
    app = FastAPI(
        title="Stainline",
        version=__version__,
        description="For research use only.",
        docs_url=None,  # Both of these pages load their scripts from the internet.
        redoc_url=None,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    app.add_middleware(
        AuthMiddleware, token=service.settings.token, create_error_response=create_error_response
    )
    add_error_handlers(app)
    # This only documents the token in OpenAPI. `AuthMiddleware` enforces it.
    router = APIRouter(prefix="/api/v1", dependencies=[Security(HTTPBearer(auto_error=False))])
    _add_slide_routes(router, service)
    _add_result_routes(router, service, result_pages)
    add_case_routes(router, service)
    _add_maintenance_routes(router, service)
    app.include_router(router)
    app.include_router(create_page_router(service, result_pages))
    _add_status_routes(app.router, service)
    return app


def _add_slide_routes(router: APIRouter, service: Service) -> None:
    handler = SubmissionHandler(service)
    router.post("/slides", status_code=202, name="submit")(handler.submit_path)
    add_upload = router.put("/uploads/{name}", status_code=202, openapi_extra=_BODY, name="upload")
    add_upload(handler.submit_upload)

    @router.get("/slides")
    def list_slides(
        show: views.StateFilter = "ended",
        search: SearchQuery = "",
        limit: LimitQuery = 100,
        offset: OffsetQuery = 0,
    ) -> list[views.Slide]:
        """List slides with a current result, newest first, or pending slides in queue order."""
        with service.connect() as database:
            rows = views.query_slides(database, show, search=search, limit=limit, offset=offset)
        return list(map(views.build_slide_view, rows))

    @router.get("/slides/{slide_id}", name="status")
    def get_slide_status(slide_id: RowId) -> views.Slide:
        """Get a slide's state, and its calls if it has a current result."""
        with service.connect() as database:
            [row] = require_found(load_slides(database, "id = ?", slide_id))
        return views.build_slide_view(row)


def _add_result_routes(router: APIRouter, service: Service, pages: ResultPages) -> None:
    @router.get("/results/{result_id}", name="result")
    def get_result(result_id: RowId) -> views.Result:
        """Get a current or superseded result, with its QC and provenance."""
        with service.connect() as database:
            return require_found(views.get_result_view(database, result_id))

    router.get("/results/{result_id}/report", response_class=HTMLResponse, name="report")(
        pages.get_report
    )


def _add_maintenance_routes(router: APIRouter, service: Service) -> None:
    @router.get("/undelivered", name="undelivered")
    def list_undelivered() -> list[backlog.Backlog]:
        """List the undelivered messages of each channel."""
        with service.connect() as database:
            return backlog.list_backlogs(database)

    @router.delete("/undelivered/{channel}/{message_id}", status_code=204, name="dismiss")
    def dismiss_message(channel: Literal["webhook", "mllp"], message_id: str) -> None:
        """Discard a message that has no accession number, or that the receiver rejects."""
        with service.connect() as database:
            require_found(backlog.dismiss_message(database, channel, message_id))

    @router.get("/drift", name="drifting")
    def get_drift() -> Drift:
        """Get each scanner's calibration period and the active alarms."""
        with service.connect() as database:
            return Drift(periods=drift.list_periods(database), alarms=drift.list_alarms(database))

    @router.delete("/drift", status_code=204, name="restart")
    def restart_drift_period(scanner: str) -> None:
        """Clear a scanner's alarms, and start a new calibration period with its next slide."""
        with service.connect() as database:
            require_found(drift.restart_period(database, scanner))


def _add_status_routes(router: APIRouter, service: Service) -> None:
    @router.get("/health", name="health")
    async def get_health() -> dict[str, str]:
        """Report that the process is alive. No token is required."""
        return {"status": "ok"}

    @router.get("/ready", name="ready")
    async def get_readiness(response: Response) -> dict[str, bool | list[str]]:
        """Return 503 with the causes while a watched directory or an output file is unusable."""
        problems = service.get_readiness_errors()
        response.status_code = 503 if problems else 200
        return {"ready": not problems, "problems": problems, "warnings": service.get_warnings()}

    @router.get("/metrics", response_class=PlainTextResponse, name="prometheus")
    def get_metrics() -> Response:
        """Get the metrics in the Prometheus text format."""
        with service.connect() as database:
            content = generate_latest(ServiceCollector(service, database))
        return Response(content, media_type=CONTENT_TYPE_LATEST)
