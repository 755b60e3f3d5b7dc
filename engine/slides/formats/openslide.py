"""OpenSlide as a `RegionReader`."""

import threading
from pathlib import Path

import numpy as np
import openslide

from stainline.engine.common.arrays import Pixels
from stainline.engine.common.errors import DamagedRegionError, StainlineError
from stainline.engine.slides.codecs import flatten_alpha
from stainline.engine.slides.stored_grid import require_valid_size


class OpenSlideReader:
    name = "openslide"

    def __init__(self, path: Path, fill: int) -> None:
        try:
            self._slide = openslide.OpenSlide(path)
        except openslide.OpenSlideError as error:
            raise StainlineError(
                "not a readable slide: it is damaged, or its layout is not supported; copy it "
                f"again, or export it as OME-TIFF (OpenSlide's error: {error})"
            ) from error
        self._path, self.fill, self._reopen_lock = path, fill, threading.Lock()
        self.levels_px = self._slide.level_dimensions
        self.downsamples = self._slide.level_downsamples
        self.properties = dict(self._slide.properties)
        require_valid_size(self.levels_px[0])
        x, y = (self.properties.get(f"openslide.mpp-{axis}") for axis in "xy")
        self.mpp = (float(x), float(y or x)) if x else None
        left, top = (int(self.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
        self.bounds_px = (left, top)

    def read(self, x_px: int, y_px: int, size: tuple[int, int], level: int = 0) -> Pixels:
        try:
            region = self._slide.read_region((x_px, y_px), level, size)
        except openslide.OpenSlideError:
            # An error invalidates the handle permanently, so another thread may have caused this.
            with self._reopen_lock:
                try:
                    reopened = openslide.OpenSlide(self._path)
                    region = reopened.read_region((x_px, y_px), level, size)
                except openslide.OpenSlideError as error:
                    raise DamagedRegionError(str(error)) from error
                self._slide = reopened  # The old handle closes with its last reference.
        return flatten_alpha(np.asarray(region), self.fill)

    def close(self) -> None:
        self._slide.close()
