"""Philips iSyntax, through the `isyntax` extra."""

import threading
from pathlib import Path
from typing import Any

from stainline.engine.common import optional_imports
from stainline.engine.common.arrays import Pixels
from stainline.engine.slides.codecs import flatten_alpha
from stainline.engine.slides.slide import Slide
from stainline.engine.slides.stored_grid import require_valid_size

_UNKNOWN_MPP = (1.0, 1.0)
"""libisyntax returns this if the file states no resolution."""


def open_isyntax(path: Path, fill: int) -> Slide:
    image = optional_imports.import_optional("isyntax").ISyntax.open(path)
    mpp = (image.mpp_x, image.mpp_y)
    sources = {} if mpp == _UNKNOWN_MPP else {"the scanner's metadata": mpp}
    return Slide("isyntax", _ISyntaxReader(image, fill), sources)


class _ISyntaxReader:
    name = "libisyntax"

    def __init__(self, image: Any, fill: int) -> None:
        self._image, self.fill, self._lock = image, fill, threading.Lock()
        self.levels_px, self.downsamples = image.level_dimensions, image.level_downsamples
        require_valid_size(self.levels_px[0])

    def read(self, x_px: int, y_px: int, size: tuple[int, int], level: int = 0) -> Pixels:
        """Unlike OpenSlide, libisyntax takes the origin in the level's own pixels."""
        factor = self.downsamples[level]
        with self._lock:
            rgba = self._image.read_region(x_px // factor, y_px // factor, *size, level)
        return flatten_alpha(rgba, self.fill)

    def close(self) -> None:
        self._image.close()
