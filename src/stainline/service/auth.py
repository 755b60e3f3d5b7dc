"""Access control: accept loopback clients or token holders, and reject cross-site requests."""

import base64
import hmac
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stainline.engine.report.http_headers import SECURITY_HEADERS
from stainline.service.settings import MAX_REQUEST_BYTES, is_loopback

_MAX_USER_NAME_LENGTH = 64


class AuthMiddleware:
    def __init__(
        self, app: ASGIApp, *, token: str, create_error_response: Callable[..., Response]
    ) -> None:
        """`create_error_response` takes the request, status, detail and headers."""
        self._app, self._token = app, token.encode()
        self._create_error_response = create_error_response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        app = self._app
        if rejection := self._check_request(scope["method"], scope["path"], Headers(scope=scope)):
            status, detail = rejection
            headers = {"WWW-Authenticate": 'Basic realm="Stainline"'} if status == 401 else None
            app = self._create_error_response(Request(scope), status, detail, headers)
        await app(scope, receive, send_with_headers)

    def _check_request(self, method: str, path: str, headers: Headers) -> tuple[int, str] | None:
        host = headers.get("host", "")
        # This blocks DNS rebinding, in which a request has no token and a foreign Host.
        if not (self._token or _is_loopback_host(host)):
            return 403, f"Host {host!r} needs a token; without one, use localhost or 127.0.0.1"
        if _is_cross_origin(method, host, headers):
            return 403, "cross-site requests are not allowed; open the service's own address"
        has_token = hmac.compare_digest(_parse_credentials(headers)[1], self._token)
        if self._token and not (has_token or path == "/health"):
            return 401, "give the token, as a bearer token or as the password"
        if method != "PUT":  # An upload's size is checked while it streams.
            if "transfer-encoding" in headers:
                return 411, "a chunked request is not accepted here; send a Content-Length header"
            if int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
                return 413, f"a request may have at most {MAX_REQUEST_BYTES} bytes"
        return None


def describe_client(request: Request) -> str:
    """Return the client's address for the audit trail, after any user name, which is unverified."""
    name = _parse_credentials(request.headers)[0].decode(errors="replace")[:_MAX_USER_NAME_LENGTH]
    address = request.client.host if request.client else ""
    return " at ".join(filter(None, ("".join(filter(str.isprintable, name)), address)))


def _is_loopback_host(host: str) -> bool:
    with suppress(ValueError):
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    return False


def _is_cross_origin(method: str, host: str, headers: Headers) -> bool:
    """A top-level navigation is exempt, because the linking site cannot read the response."""
    if headers.get("origin", f"http://{host}") not in (f"http://{host}", f"https://{host}"):
        return True
    is_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
    return headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_link


def _parse_credentials(headers: Headers) -> tuple[bytes, bytes]:
    """Return the user name and the token."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[::2]
    return b"", value.encode()
