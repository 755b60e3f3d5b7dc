"""Colorectal cancer biomarkers from H&E whole-slide images. For research use only.

with stainline.Scorer("bundle") as scorer:
    result = scorer.score("slide.svs")
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stainline.engine.common.errors import StainlineError
    from stainline.engine.results.cases import CaseResult
    from stainline.engine.results.result import SlideResult
    from stainline.engine.scoring.scorer import Scorer

__version__ = "0.4.0"
__all__ = ["CaseResult", "Scorer", "SlideResult", "StainlineError"]

_MODULES = {
    "CaseResult": "results.cases",
    "Scorer": "scoring.scorer",
    "SlideResult": "results.result",
    "StainlineError": "common.errors",
}


def __getattr__(name: str) -> object:
    """Import the engine on first use, so that `--help` does not wait for it."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"stainline.engine.{_MODULES[name]}"), name)
