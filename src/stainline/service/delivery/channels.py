"""The webhook and MLLP channels. `send_message` makes one attempt, and raises unless accepted."""

import asyncio
import base64
import hmac
import time
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import ClassVar, Self
from urllib.parse import SplitResult, urlsplit

import hl7
from hl7.mllp import InvalidBlockError, open_hl7_connection

from stainline import __version__
from stainline.engine.common.errors import StainlineError

_TRANSIENT_HTTP_STATUSES = {408, 429, 502, 503, 504}
_MIN_KEY_BYTES = 24


class MessageRejectedError(Exception):
    """The receiver explicitly rejected the message."""


class NoAcknowledgementError(Exception):
    """No valid response arrived, so the receiver may or may not have the message."""


@dataclass(frozen=True)
class WebhookChannel:
    """Signs each request as Standard Webhooks specifies, so the secret itself is never sent."""

    name: ClassVar[str] = "webhook"
    url: SplitResult = field(repr=False)
    signing_key: bytes = field(repr=False)

    @classmethod
    def from_url(cls, url: str, secret: str) -> Self:
        parts = _parse_url(url)
        if not parts or parts.scheme not in ("http", "https"):
            raise StainlineError(
                "--webhook must be an http or https URL, in ASCII and without a name or password"
            )
        try:
            key = base64.b64decode(secret.removeprefix("whsec_"), validate=True)
        except ValueError:
            key = b""
        if secret and len(key) < _MIN_KEY_BYTES:
            raise StainlineError(
                f"the webhook's secret must be at least {_MIN_KEY_BYTES} bytes in base64; "
                "`openssl rand -base64 32` makes one"
            )
        return cls(parts, key)

    def send_message(self, message_id: str, body: bytes, timeout_s: float) -> None:
        """Uses http.client, which follows no redirect and ignores proxy environment variables."""
        url, now = self.url, int(time.time())
        headers = {"Content-Type": "application/json", "User-Agent": f"stainline/{__version__}"}
        headers |= {"webhook-id": message_id, "webhook-timestamp": str(now)}
        if self.signing_key:
            signed_content = f"{message_id}.{now}.".encode() + body
            signature = hmac.digest(self.signing_key, signed_content, "sha256")
            headers["webhook-signature"] = f"v1,{base64.b64encode(signature).decode()}"
        connection_type = HTTPSConnection if url.scheme == "https" else HTTPConnection
        target = (url.path or "/") + f"?{url.query}" * bool(url.query)
        try:
            with closing(connection_type(url.netloc, timeout=timeout_s)) as connection:
                connection.request("POST", target, body, headers)
                with connection.getresponse() as response:
                    status = response.status
                    response_text = f"HTTP {status} {response.reason}"
        except (OSError, HTTPException) as error:
            raise NoAcknowledgementError(str(error) or type(error).__name__) from error
        if status in _TRANSIENT_HTTP_STATUSES:
            raise NoAcknowledgementError(response_text)
        if status // 100 != 2:
            hint = "; redirects are not followed" if status // 100 == 3 else ""
            raise MessageRejectedError(response_text + hint)


@dataclass(frozen=True)
class MllpChannel:
    """Opens a connection per message, so that a late acknowledgement cannot match another one."""

    name: ClassVar[str] = "mllp"
    host: str
    port: int

    @classmethod
    def from_address(cls, address: str) -> Self:
        parts = _parse_url(f"//{address}")
        if not parts or parts.netloc != address or not parts.hostname or not parts.port:
            raise StainlineError(f"--mllp must be HOST:PORT, not {address!r}")
        return cls(parts.hostname, parts.port)

    def send_message(self, message_id: str, body: bytes, timeout_s: float) -> None:
        try:
            response_text = asyncio.run(asyncio.wait_for(self._exchange_blocks(body), timeout_s))
        except TimeoutError as error:
            raise NoAcknowledgementError(f"no acknowledgement in {timeout_s:g} s") from error
        except EOFError as error:
            raise NoAcknowledgementError("connection closed without an acknowledgement") from error
        except (OSError, ValueError, InvalidBlockError) as error:
            raise NoAcknowledgementError(str(error)) from error
        _require_accepted(response_text.decode(errors="replace"), message_id)

    async def _exchange_blocks(self, body: bytes) -> bytes:
        reader, writer = await open_hl7_connection(self.host, self.port)
        with closing(writer):
            writer.writeblock(body)
            await writer.drain()
            return await reader.readblock()


Channel = WebhookChannel | MllpChannel


def _require_accepted(response_text: str, message_id: str) -> None:
    try:
        ack = hl7.parse(response_text.replace("\r\n", "\r").replace("\n", "\r"))
        code, control_id = ack["MSA.F1"], ack["MSA.F2"]
    except (hl7.HL7Exception, AssertionError, LookupError) as error:
        raise NoAcknowledgementError(
            f"the response is not an HL7 acknowledgement: {response_text!r}"
        ) from error
    # A receiver that cannot parse a message cannot quote its id. The connection identifies it.
    is_anonymous_rejection = code in ("AE", "AR", "CE", "CR") and control_id.strip() in ("", '""')
    if control_id != message_id and not is_anonymous_rejection:
        raise NoAcknowledgementError(
            f"the {code} is for the message {control_id!r}, not for this one"
        )
    if code not in ("AA", "CA"):
        errors = [segment for segment in ack if str(segment[0]) == "ERR"]
        raise MessageRejectedError(" ".join(map(str, [code, *ack.segment("MSA")[3:4], *errors])))


def _parse_url(url: str) -> SplitResult | None:
    """Return None for a URL without a host, or with a password, which `ps` would show."""
    try:
        parts = urlsplit(url)
        is_plain = url.isascii() and url.isprintable() and " " not in url
        has_address = (parts.hostname or "").encode("idna") and parts.port != 0
        return parts if is_plain and has_address and "@" not in parts.netloc else None
    except ValueError:
        return None
