"""The service's options and resource limits."""

import ipaddress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from stainline.engine.common.errors import StainlineError
from stainline.engine.inputs.input_filter import ACCEPT_ALL, InputFilter
from stainline.service.delivery.routing import DeliveryRouter

MAX_UPLOAD_BYTES = 32 * 10**9
MAX_CONCURRENT_UPLOADS = 8
MAX_PENDING_SUBMISSIONS = 10_000
"""Submitted slides without a result. Slides in watched directories are not limited."""
MAX_REQUEST_BYTES = 65_536
MIN_FREE_BYTES = 10**9
"""Uploads must leave this much disk space for results."""
MIN_TOKEN_CHARACTERS = 16


@dataclass(frozen=True, kw_only=True)
class ServiceSettings:
    """Directories must be absolute, with symbolic links resolved."""

    output_directory: Path
    watch_directories: tuple[Path, ...] = ()
    allowed_directories: tuple[Path, ...] = ()
    """Directories besides `watch_directories` from which a path may be submitted."""
    settle_s: float = 10.0
    case_timeout_s: float = 600.0
    input_filter: InputFilter = ACCEPT_ALL
    urgent_patterns: tuple[str, ...] = ()
    host: str = "127.0.0.1"
    port: int = 8000
    token: str = field(default="", repr=False)
    tls_pem_path: Path | None = None
    delivery: DeliveryRouter = field(default_factory=DeliveryRouter)

    def __post_init__(self) -> None:
        if not self.case_timeout_s >= 0:
            raise StainlineError(f"--case-timeout must be 0 or more, not {self.case_timeout_s}")
        if self.output_directory in self.watch_directories:
            raise StainlineError(
                f"{self.output_directory} is watched, so it cannot also be the output directory"
            )
        if not (self.token or is_loopback(self.host)):
            raise StainlineError(
                f"other machines can reach {self.host or 'that address'}, so it needs a token; "
                "give one with --token-file or STAINLINE_TOKEN"
            )
        is_printable_ascii = self.token.isascii() and self.token.isprintable()
        if self.token and not (is_printable_ascii and len(self.token) >= MIN_TOKEN_CHARACTERS):
            raise StainlineError(
                f"the token must be one line of {MIN_TOKEN_CHARACTERS} or more ASCII characters; "
                "`openssl rand -hex 24` makes one"
            )

    @property
    def upload_directory(self) -> Path:
        return self.output_directory / "uploads"

    @property
    def root_directories(self) -> tuple[Path, ...]:
        """Uploads are watched too, so that a crash just after an upload does not lose it."""
        return (*self.watch_directories, self.upload_directory)

    def get_relative_path(self, path: Path) -> Path:
        """Return `path` relative to the watched or allowed directory that contains it."""
        roots = filter(path.is_relative_to, (*self.root_directories, *self.allowed_directories))
        return path.relative_to(next(roots, path.parent))

    def is_allowed(self, path: Path) -> bool:
        roots = (*self.watch_directories, *self.allowed_directories)
        return any(map(path.resolve().is_relative_to, roots))

    def is_urgent(self, path: Path) -> bool:
        text = self.get_relative_path(path).as_posix().casefold()
        return any(fnmatchcase(text, pattern.casefold()) for pattern in self.urgent_patterns)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
