"""The operations of a recipe, and their CPU implementation for one tile."""

from dataclasses import dataclass
from typing import Protocol, cast

import cv2
import simplejpeg

from stainline.engine.common.arrays import Pixels
from stainline.engine.common.choices import ResizeFilter
from stainline.engine.preprocessing import edges, macenko
from stainline.engine.preprocessing.brightness import is_dark
from stainline.engine.preprocessing.resize import NO_CROP, resize_image
from stainline.engine.preprocessing.tile_metrics import TileMetricsCollector


class TileOperations(Protocol):
    """One tile on the CPU, or a batch on a GPU. Each operation changes the tiles in place."""

    def drop_bright_tiles(self, limit: int) -> None:
        """Drop the tiles whose brightness exceeds `limit`."""

    def drop_smooth_tiles(self, min_count: int) -> None:
        """Drop the tiles with under `min_count` edge pixels in OpenCV's three-channel Canny."""

    def resize_tiles(self, side_px: int, kind: ResizeFilter, crop: slice = NO_CROP) -> None:
        """Match Pillow's antialiased resize, and keep the rows and columns in `crop`."""

    def resize_aliased(self, side_px: int) -> None:
        """Match OpenCV's bicubic resize."""

    def round_trip_jpeg(self, quality: int) -> None:
        """Match libjpeg's encoding and decoding at 4:2:0."""

    def normalise_stains(self) -> None:
        """Apply Macenko normalisation, and drop the tiles without a valid fit."""

    def collect_metrics(self, collector: TileMetricsCollector, tile_um: float) -> None: ...


class TileDroppedError(Exception):
    """A rule dropped a `CpuTile`, so the recipe's remaining steps are skipped."""


@dataclass
class CpuTile:
    pixels: Pixels
    index: int = 0

    def drop_bright_tiles(self, limit: int) -> None:
        if not is_dark(self.pixels, limit):
            raise TileDroppedError

    def drop_smooth_tiles(self, min_count: int) -> None:
        if not edges.has_edges(self.pixels, min_count):
            raise TileDroppedError

    def resize_tiles(self, side_px: int, kind: ResizeFilter, crop: slice = NO_CROP) -> None:
        self.pixels = resize_image(self.pixels, side_px, kind, crop)

    def resize_aliased(self, side_px: int) -> None:
        size = (side_px, side_px)
        self.pixels = cast(Pixels, cv2.resize(self.pixels, size, interpolation=cv2.INTER_CUBIC))

    def round_trip_jpeg(self, quality: int) -> None:
        # simplejpeg's encoder subsamples chroma differently from libjpeg's, which OpenCV uses.
        bgr = cv2.cvtColor(self.pixels, cv2.COLOR_RGB2BGR)
        _, data = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])
        self.pixels = simplejpeg.decode_jpeg(data)

    def normalise_stains(self) -> None:
        if (normalised := macenko.normalise_tile(self.pixels)) is None:
            raise TileDroppedError
        self.pixels = normalised

    def collect_metrics(self, collector: TileMetricsCollector, tile_um: float) -> None:
        collector.add_tile(self.index, self.pixels, tile_um)
