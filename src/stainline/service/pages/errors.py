"""Error responses: a page for a browser, and JSON for any other client."""

from collections.abc import Mapping

from fastapi import FastAPI, Request
from fastapi.exception_handlers import request_validation_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, Response
from starlette.exceptions import HTTPException

from stainline.engine.common.errors import StainlineError
from stainline.engine.report.guidance import Guidance
from stainline.engine.results.result import escape_surrogates
from stainline.service.pages.rendering import get_relative_root, get_template

_BAD_LINK = Guidance("This link leads to no page.", "Search for the case on the worklist.")
_GUIDANCE_BY_STATUS = {
    401: Guidance("This page needs the password.", "Reload, and enter the service's token."),
    403: Guidance("This address is not allowed.", "Ask the administrator for the right address."),
    410: Guidance(
        "The scan has been moved or replaced, so it cannot be shown.",
        "Open the case from the worklist to see its current slides.",
    ),
    500: Guidance("This page cannot be shown.", "Give the administrator the details below."),
}


def create_error_response(
    request: Request, status: int, detail: str, headers: Mapping[str, str] | None = None
) -> Response:
    detail = escape_surrogates(detail)
    if not _accepts_html(request):
        return JSONResponse({"detail": detail}, status, headers)
    html = get_template("error.html").render(
        guidance=_GUIDANCE_BY_STATUS.get(status, _BAD_LINK),
        detail=detail if status in _GUIDANCE_BY_STATUS else "",
        root=get_relative_root(request),
    )
    return HTMLResponse(html, status, headers)


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    def handle_http_error(request: Request, error: HTTPException) -> Response:
        return create_error_response(request, error.status_code, error.detail, error.headers)

    @app.exception_handler(StainlineError)
    def handle_stainline_error(request: Request, error: StainlineError) -> Response:
        return create_error_response(request, 500, str(error))

    @app.exception_handler(Exception)
    def handle_internal_error(request: Request, _error: Exception) -> Response:
        """Starlette raises the error again afterwards, so that the server logs it."""
        return create_error_response(request, 500, "an internal error; see the service's log")

    @app.exception_handler(RequestValidationError)
    async def handle_invalid_request(request: Request, error: RequestValidationError) -> Response:
        if _accepts_html(request):
            return create_error_response(request, 422, "")
        return await request_validation_exception_handler(request, error)


def _accepts_html(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "")
