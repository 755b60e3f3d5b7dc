"""Mock laboratory systems on loopback. They share no code or library with the sender."""

import json
import re
import socket
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from socketserver import TCPServer
from typing import Any, Self

from hl7apy.consts import VALIDATION_LEVEL
from hl7apy.mllp import AbstractHandler, MLLPServer
from hl7apy.parser import parse_message

_HOST = "127.0.0.1"
_DELIMITERS = {"F": "|", "S": "^", "R": "~", "T": "&", "E": "\\"}


@dataclass(frozen=True)
class Received:
    id: str
    slide: str
    accession: str | None
    status: str
    calls: dict[str, str]
    correction: bool
    body: bytes
    extra: Mapping[str, str]
    """The HTTP headers, or each OBX's value by its code."""


class _Receiver:
    """The port and the received messages are kept from `stop` to `start`."""

    def __init__(self) -> None:
        self.received: list[Received] = []
        """Every message in order of arrival, including retries and rejected ones."""
        self.accepted: list[Received] = []
        self.port = 0
        self._server: TCPServer | None = None
        self._reserved_socket = socket.socket()

    def start(self) -> None:
        if not self._server:
            self._server = self._create_server()
            self.port = self._server.server_address[1]
            threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def __enter__(self) -> Self:
        # Bound but not listening, so the port stays reserved and refuses connections after `stop`.
        self._reserved_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved_socket.bind((_HOST, 0))
        self.port = self._reserved_socket.getsockname()[1]
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._reserved_socket.close()

    def _create_server(self) -> TCPServer:
        raise NotImplementedError


class WebhookReceiver(_Receiver):
    """`answer` gives the HTTP status for a message, or None to close the connection."""

    def __init__(self, answer: Callable[[Received], int | None] = lambda _: 204) -> None:
        super().__init__()
        self.answer = answer

    @property
    def url(self) -> str:
        return f"http://{_HOST}:{self.port}/results"

    def _create_server(self) -> TCPServer:
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body = self.rfile.read(int(self.headers["Content-Length"]))
                receiver.received.append(message := read_webhook(body, dict(self.headers)))
                if status := receiver.answer(message):
                    receiver.accepted += [message] * (status < 300)
                    self.send_response(status)
                    self.send_header("Location", receiver.url)
                    self.end_headers()

            def log_message(self, *_: Any) -> None:
                pass

        return HTTPServer((_HOST, self.port), Handler)


class MllpReceiver(_Receiver):
    """`answer` gives what follows `MSA|` for a message, or None to close the connection."""

    def __init__(
        self, answer: Callable[[Received], str | None] = lambda message: f"AA|{message.id}"
    ) -> None:
        super().__init__()
        self.answer = answer

    @property
    def address(self) -> str:
        return f"{_HOST}:{self.port}"

    def _create_server(self) -> TCPServer:
        receiver = self

        class Handler(AbstractHandler):  # type: ignore[misc]
            def reply(self) -> str:
                receiver.received.append(message := read_oru(self.incoming_message))
                if (answer := receiver.answer(message)) is None:
                    return ""
                receiver.accepted += [message] * answer.startswith(f"AA|{message.id}")
                header = "MSH|^~\\&|LIS||STAINLINE||20250101000000||ACK^R01^ACK|1|P|2.5.1"
                return f"\x0b{header}\rMSA|{answer}\r\x1c\r"

        return MLLPServer(_HOST, self.port, {"ORU^R01^ORU_R01": (Handler,)})


def read_webhook(body: bytes, headers: Mapping[str, str]) -> Received:
    payload = json.loads(body)
    calls = {target: each["call"] for target, each in payload["calls"].items()}
    fields = {key: payload[key] for key in ("id", "slide", "accession", "status", "correction")}
    return Received(**fields, calls=calls, body=body, extra=headers)


def read_oru(text: str) -> Received:
    """Parse an ORU^R01. Raises unless it passes hl7apy's strict validation."""
    parse_message(text, validation_level=VALIDATION_LEVEL.STRICT).validate()
    header, order, *rest = (segment.split("|") for segment in text.strip("\r").split("\r"))
    values = {
        _unescape_hl7(each[3].split("^")[0]): _unescape_hl7(each[5])
        for each in rest
        if each[0] == "OBX"
    }
    calls = {code[:-5]: value for code, value in values.items() if code.endswith("_CALL")}
    return Received(
        *(header[9], values["SLIDE"], _unescape_hl7(order[3]), values["STATUS"]),
        *(calls, order[25] == "C", text.encode(), values),
    )


def _unescape_hl7(text: str) -> str:
    """Decode HL7 escape sequences, which hl7apy does not do."""
    return re.sub(
        r"\\([FSRTE]|X(?:[0-9A-F]{2})+)\\",
        lambda match: _DELIMITERS.get(match[1]) or bytes.fromhex(match[1][1:]).decode(),
        text,
    )
