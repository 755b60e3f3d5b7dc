"""The Jinja environment and its filters. Every value is HTML-escaped."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from stainline import __version__
from stainline.engine.report.case_view import CaseGroup, is_unreliable
from stainline.engine.results.decision import UNDETERMINED

_DIRECTORY_PATTERN = re.compile(r"""(?<![^\s'"(])(?:/|[A-Z]:\\)(?:[^/\\:;]+[/\\])+""")


def render_template(template: str | jinja2.Template, **values: Any) -> str:
    return environment.get_template(template).render(values)


@cache
def read_static_file(name: str) -> str:
    return files("stainline.engine.report").joinpath("static", name).read_text(encoding="utf-8")


def _format_message(message: str) -> str:
    """Remove the directories from any path in `message`, because pages are shared."""
    return _DIRECTORY_PATTERN.sub("", message).replace(" mm2", " mm²")


def _format_score(value: float, other: float | None) -> str:
    """Format `value` with 3 decimals, or as many more as distinguish it from `other`."""
    decimals = (n for n in range(3, 18) if other is None or f"{value:.{n}f}" != f"{other:.{n}f}")
    return f"{value:.{next(decimals, 3)}f}"


def _compute_policy_hash(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _encode_data_url(image: bytes | str) -> str:
    """A string is already a URL. Base64 needs no escaping, which would copy every image."""
    if isinstance(image, str):
        return image
    subtype = "png" if image.startswith(b"\x89PNG") else "jpeg"
    return Markup(f"data:image/{subtype};base64,{base64.b64encode(image).decode()}")


_loader = jinja2.PackageLoader("stainline.engine.report")
environment = jinja2.Environment(
    loader=_loader,
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_style = _loader.get_source(environment, "style.css")[0]
_index_script = read_static_file("index.js")
environment.globals.update(
    style=Markup(_style),
    style_hash=_compute_policy_hash(_style),
    index_script=Markup(_index_script),
    index_script_hash=_compute_policy_hash(_index_script),
    version=__version__,
    is_unreliable=is_unreliable,
    CaseGroup=CaseGroup,
    UNDETERMINED=UNDETERMINED,
)
environment.filters.update(
    data_url=_encode_data_url,
    beside=_format_score,
    shown=_format_message,
    upfirst=lambda text: text[:1].upper() + text[1:],
)
