"""The service's templates, which extend the report's, and the links between its pages."""

import base64
import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.resources import files
from typing import Annotated, Literal
from urllib.parse import urlencode

import jinja2
from fastapi import Depends, Request
from markupsafe import Markup

from stainline.engine.common.resolution import PLAUSIBLE_MPP_RANGE
from stainline.engine.report import rendering
from stainline.service.case_api import accepts_resolution
from stainline.service.parameters import OffsetQuery, SearchQuery

WorklistFilter = Literal[
    "all",
    "action",
    "test-needed",
    "no-test-needed",
    "no-result",
    "queue",
    "passed-over",
    # Bookmarks of earlier versions have these.
    "ended",
    "scored",
    "no-call",
]
_FILTER_ALIASES = {"ended": "all", "scored": "all", "no-call": "action"}


@dataclass(frozen=True)
class Navigation:
    """The worklist's filter, search and offset, which every link keeps.

    URLs are relative, so that a reverse proxy can serve the pages under any prefix.
    """

    root: str = "./"
    show: str = "all"
    search: str = ""
    offset: int = 0

    def build_url(self, path: str = "", **changes: object) -> str:
        values = {"show": self.show, "search": self.search, "offset": self.offset} | changes
        defaults = vars(Navigation())
        query = urlencode({key: value for key, value in values.items() if value != defaults[key]})
        return f"{self.root}{path}{'?' * bool(query)}{query}"


def get_relative_root(request: Request) -> str:
    return "../" * (request.scope["path"].count("/") - 1) or "./"


async def _parse_navigation(
    request: Request,
    show: WorklistFilter = "all",
    search: SearchQuery = "",
    offset: OffsetQuery = 0,
) -> Navigation:
    return Navigation(get_relative_root(request), _FILTER_ALIASES.get(show, show), search, offset)


NavigationQuery = Annotated[Navigation, Depends(_parse_navigation)]


def read_static_file(name: str) -> str:
    return files(__package__).joinpath("static", name).read_text(encoding="utf-8")


def get_template(name: str) -> jinja2.Template:
    return _environment.get_template(f"service/{name}", globals=_template_globals)


def compile_templates() -> None:
    """Fill the template cache, so that the first request for a page does not wait for it."""
    for name in _environment.list_templates(extensions=["html"]):
        _environment.get_template(name)


def _load_inline_resource(name: str) -> dict[str, Markup]:
    """Return a script or style sheet, and the source by which a CSP allows it."""
    text = read_static_file(name)
    digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    return {"text": Markup(text), "source": Markup(f"'sha256-{digest}'")}


assert rendering.environment.loader
_loaders = [
    jinja2.PrefixLoader({"service": jinja2.PackageLoader(__package__)}),
    rendering.environment.loader,
]
_environment = rendering.environment.overlay(loader=jinja2.ChoiceLoader(_loaders))
_template_globals = {
    "live_script": _load_inline_resource("live.js"),
    "live_style": _load_inline_resource("live.css"),
    "accepts_resolution": accepts_resolution,
    "MPP_RANGE": PLAUSIBLE_MPP_RANGE,
    "parse_timestamp": lambda seconds: datetime.fromtimestamp(seconds, UTC),
}
