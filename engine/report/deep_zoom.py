"""A slide as a Deep Zoom pyramid, whose tiles are decoded in the worker process.

Level 0 of a Deep Zoom pyramid is one pixel, and each level doubles the size, up to the slide's full
resolution. Tiles do not overlap. Label and macro images are never read.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import product

import cv2
import numpy as np

from stainline.engine.common.arrays import Pixels
from stainline.engine.common.errors import DamagedRegionError, StainlineError
from stainline.engine.common.worker_process import IsolatedDecoder, Monitor
from stainline.engine.inputs.discovery import Source
from stainline.engine.report.images import encode_report_jpeg, resize_image

TILE_PX = 256
MAX_REGION_PX = 1400

_MAX_READ_PIXELS = 2048**2
_MAX_OPEN_SLIDES = 4
_DOWNSAMPLE_TOLERANCE = 1.01
"""A level's size is rounded, so that a nominal downsample of 4 may be 4.0003."""
_DAMAGE_GREY_LEVEL = 96


class NotFoundError(StainlineError):
    """A URL path names no page, tile or file. Its HTTP status is 404."""


class DeepZoomSource:
    """The tiles of one slide. Threads may share it, and several sources may share `decoder`.

    `source` must have absolute paths. Every method raises `StainlineError` if the slide cannot be
    decoded, or if its files have changed since this object was created.
    """

    def __init__(self, decoder: IsolatedDecoder, source: Source) -> None:
        self._decoder, self._source = decoder, source
        self._signature = self._read_signature()
        self.size_px = decoder.call(_read_size, source, self._signature)
        """The width and height at full resolution."""
        self.max_level = (max(self.size_px) - 1).bit_length()

    def read_tile(self, level: int, column: int, row: int) -> bytes:
        """Return a JPEG. Raises `NotFoundError` outside the pyramid."""
        if not 0 <= level <= self.max_level:
            raise NotFoundError(f"level {level} is not between 0 and {self.max_level}")
        downsample = 1 << (self.max_level - level)
        if min(column, row) < 0 or min(_measure_tile(self.size_px, downsample, column, row)) < 1:
            raise NotFoundError(f"level {level} has no tile at column {column}, row {row}")
        return self._call_worker(_decode_tile, downsample, column, row)

    def read_region(self, box: Sequence[int], long_side_px: int) -> bytes:
        """Return a JPEG of `box`: x, y, width and height at full resolution.

        It is white where `box` extends past the slide. Raises `NotFoundError` if it starts outside
        the slide, or if `long_side_px` exceeds `MAX_REGION_PX`.
        """
        is_inside = all(0 <= box[axis] < self.size_px[axis] for axis in (0, 1))
        if not (is_inside and min(box[2:]) > 0 and 0 < long_side_px <= MAX_REGION_PX):
            raise NotFoundError(f"the slide has no region {box} of {long_side_px} px")
        return self._call_worker(_decode_region, box, long_side_px)

    def is_current(self) -> bool:
        """Whether the files still have their sizes and modification times."""
        return self._read_signature() == self._signature

    def _call_worker(self, function: Callable[..., bytes], *arguments: object) -> bytes:
        if not self.is_current():
            raise StainlineError(f"{self._source.name} has changed since it was scored")
        return self._decoder.call(function, self._source, self._signature, *arguments)

    def _read_signature(self) -> tuple[tuple[int, int], ...]:
        try:
            return tuple(self._source.read_signature())
        except OSError:
            return ()


def _measure_tile(size_px: Sequence[int], downsample: int, column: int, row: int) -> list[int]:
    """Return the tile's width and height. One of them is below 1 outside the slide."""
    return [
        min(TILE_PX, -(-side // downsample) - index * TILE_PX)
        for side, index in zip(size_px, (column, row), strict=True)
    ]


# The rest runs in the worker process.


class _Pyramid:
    """Closes its slide with its last reference, so that eviction cannot interrupt a read."""

    def __init__(self, source: Source) -> None:
        from stainline.engine.slides.opening import open_slide

        cv2.setNumThreads(1)  # Requests are already processed in parallel.
        slide = open_slide(source.path, series_files=source.files)
        weakref.finalize(self, slide.close)
        self.reader = slide.reader
        self._composed_tiles: dict[tuple[int, int, int], Pixels] = {}

    def render_tile(self, monitor: Monitor, downsample: int, column: int, row: int) -> Pixels:
        reader, span_px = self.reader, TILE_PX * downsample
        width, height = _measure_tile(reader.levels_px[0], downsample, column, row)
        limit = downsample * _DOWNSAMPLE_TOLERANCE
        level = max(index for index, factor in enumerate(reader.downsamples) if factor <= limit)
        scale = downsample / reader.downsamples[level]
        size = (round(width * scale), round(height * scale))
        if size[0] * size[1] > _MAX_READ_PIXELS:  # The slide has no level near `downsample`.
            return self._compose_tile(monitor, downsample, column, row)
        try:
            with monitor.timer("decode"):
                region = reader.read(column * span_px, row * span_px, size, level)
        except DamagedRegionError:
            return np.full((height, width, 3), _DAMAGE_GREY_LEVEL, np.uint8)
        return resize_image(region, (width, height))

    def render_region(self, monitor: Monitor, downsample: int, box: Sequence[int]) -> Pixels:
        """Join the tiles that overlap `box`, which is in the pixels of the level `downsample`."""
        x, y, width, height = box
        region = np.full((height, width, 3), 255, np.uint8)
        for row, column in product(
            range(y // TILE_PX, (y + height - 1) // TILE_PX + 1),
            range(x // TILE_PX, (x + width - 1) // TILE_PX + 1),
        ):
            if min(_measure_tile(self.reader.levels_px[0], downsample, column, row)) > 0:
                left, top = column * TILE_PX - x, row * TILE_PX - y
                tile = self.render_tile(monitor, downsample, column, row)
                tile = tile[max(-top, 0) : height - top, max(-left, 0) : width - left]
                region[max(top, 0) :, max(left, 0) :][: tile.shape[0], : tile.shape[1]] = tile
        return region

    def _compose_tile(self, monitor: Monitor, downsample: int, column: int, row: int) -> Pixels:
        """Reduce four tiles of the next level, which bounds the memory of one read."""
        if (key := (downsample, column, row)) not in self._composed_tiles:
            width, height = _measure_tile(self.reader.levels_px[0], *key)
            box = [2 * length for length in (column * TILE_PX, row * TILE_PX, width, height)]
            region = self.render_region(monitor, downsample // 2, box)
            self._composed_tiles[key] = resize_image(region, (width, height))
        return self._composed_tiles[key]


@lru_cache(_MAX_OPEN_SLIDES)
def _open_pyramid(source: Source, _signature: object) -> _Pyramid:
    return _Pyramid(source)


def _read_size(monitor: Monitor, source: Source, signature: object) -> tuple[int, int]:
    with monitor.timer("open"):
        return _open_pyramid(source, signature).reader.levels_px[0]


def _decode_tile(
    monitor: Monitor, source: Source, signature: object, downsample: int, column: int, row: int
) -> bytes:
    pyramid = _open_pyramid(source, signature)
    return encode_report_jpeg(pyramid.render_tile(monitor, downsample, column, row))


def _decode_region(
    monitor: Monitor, source: Source, signature: object, box: Sequence[int], long_side_px: int
) -> bytes:
    scale = max(box[2:]) / long_side_px
    downsample = 1 << max(int(scale).bit_length() - 1, 0)
    x, y, width, height = (round(length / downsample) for length in box)
    level_box = (x, y, max(width, 1), max(height, 1))
    region = _open_pyramid(source, signature).render_region(monitor, downsample, level_box)
    return encode_report_jpeg(resize_image(region, [max(round(n / scale), 1) for n in box[2:]]))
