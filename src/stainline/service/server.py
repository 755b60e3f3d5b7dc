"""The entry point of `serve`: the database, the scorer, the threads and the HTTP server."""

import logging
import socket
import ssl
from contextlib import closing
from pathlib import Path

import uvicorn

from stainline.engine.common.errors import StainlineError
from stainline.engine.scoring.config import ScoringConfig
from stainline.engine.scoring.scorer import Scorer
from stainline.service.api import create_app
from stainline.service.core import Service
from stainline.service.database import open_database
from stainline.service.pages.result_pages import ResultPages
from stainline.service.settings import ServiceSettings

log = logging.getLogger(__name__)

_LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        self._stop_event, self._result_pages = service.stop_event, ResultPages(service)
        config = uvicorn.Config(
            create_app(service, self._result_pages),
            ssl_certfile=service.settings.tls_pem_path,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            proxy_headers=False,
            timeout_graceful_shutdown=5,
        )
        try:
            config.load()
        except ssl.SSLError as error:
            raise StainlineError(
                f"{service.settings.tls_pem_path} needs a private key and its certificate, "
                f"as PEM: {error}"
            ) from error
        super().__init__(config)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        with closing(self._result_pages):
            super().run(sockets)

    async def on_tick(self, counter: int) -> bool:
        return self._stop_event.is_set() or await super().on_tick(counter)


def add_log_timestamps() -> None:
    """Start each record of the package's handlers with its time, and send uvicorn's there too."""
    handlers = logging.getLogger("stainline").handlers
    for handler in handlers:
        handler.setFormatter(logging.Formatter(_LOG_FORMAT, "%Y-%m-%dT%H:%M:%S%z"))
    logging.getLogger("uvicorn").handlers = [*handlers]


def run_service(bundle: Path, settings: ServiceSettings, config: ScoringConfig) -> None:
    """Run until a signal stops the service. Raises the error of a failed thread."""
    with (
        open_database(settings.output_directory) as database,
        create_listening_socket(settings) as listener,
        Scorer(bundle, config) as scorer,
    ):
        service = Service(settings, scorer, database)
        server = HttpServer(service)
        with service.run_threads():
            host = f"[{settings.host}]" if ":" in settings.host else settings.host
            scheme = "https" if settings.tls_pem_path else "http"
            log.info("Running on %s", scorer)
            if settings.delivery.is_shadow:
                log.info("Shadow mode: results are recorded, and nothing is sent")
            if not settings.delivery.accession_pattern:
                log.info("Without --accession, each slide is a case of its own")
            log.info("The worklist is at %s://%s:%d/", scheme, host, listener.getsockname()[1])
            server.run([listener])


def create_listening_socket(settings: ServiceSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise StainlineError(
            f"cannot listen on {settings.host} port {settings.port}: {error.strerror}; "
            "change --host or --port"
        ) from error
    # asyncio sets this only on its own sockets. Without it, each response is delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
