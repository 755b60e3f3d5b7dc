"""`TileOperations` for a batch on a GPU. Every operation is only enqueued on the current stream."""

import io
from collections.abc import Callable
from functools import cache

import numpy as np
from PIL import Image

from stainline.engine.common.arrays import Floats, Ints
from stainline.engine.common.choices import ResizeFilter
from stainline.engine.gpu.cuda import ROW_BLOCK_COUNT, DeviceArray, Gpu
from stainline.engine.preprocessing.background import Colour
from stainline.engine.preprocessing.resize import (
    NO_CROP,
    compute_cubic_weights,
    compute_filter_taps,
)
from stainline.engine.preprocessing.tile_metrics import (
    METRIC_COUNT,
    TileMetricsCollector,
    get_subsampling,
)


class GpuTileBatch:
    """A dropped tile keeps its row, and later kernels skip it, so the host need not wait."""

    def __init__(self, gpu: Gpu, tiles: DeviceArray, indices: Ints) -> None:
        """`tiles` is a (tiles, height, width, 3) uint8 array, and `indices` are its candidates."""
        self.tiles, self._indices, self._gpu, self._xp = tiles, indices, gpu, gpu.xp
        self._dropped = gpu.xp.zeros(len(tiles), np.uint8)
        self._add_metrics: Callable[[], None] = lambda: None

    def wait_for_kept_rows(self) -> Ints:
        """Synchronise the stream, pass on the metrics, and return the rows that were kept."""
        dropped = self._gpu.download(self._dropped)
        self._add_metrics()
        return np.flatnonzero(dropped == 0)

    def whiten_background(self, colour: Colour) -> None:
        self._launch_kernel("whiten_background", *self.tiles.shape[1:3], *colour)

    def drop_bright_tiles(self, limit: int) -> None:
        _, height, width, _ = self.tiles.shape
        self._launch_kernel("drop_bright_tiles", height * width, limit)

    def drop_smooth_tiles(self, min_count: int) -> None:
        scratch = (self._xp.empty(self.tiles.shape[:3], dtype) for dtype in (np.uint16, np.uint8))
        self._launch_kernel("drop_smooth_tiles", self.tiles.shape[1], min_count, *scratch)

    def resize_tiles(self, side_px: int, kind: ResizeFilter, crop: slice = NO_CROP) -> None:
        output_px = len(range(side_px)[crop])
        for axis in (2, 1):
            shape = list(self.tiles.shape)
            if not shape[axis] == side_px == output_px:
                taps = compute_filter_taps(shape[axis], side_px, kind)
                starts, weights = (self._gpu.upload(array[crop], np.int32) for array in taps)
                shape[axis] = output_px
                arguments = (*self.tiles.shape[1:3], starts, weights, weights.shape[1], *shape[1:3])
                self._replace_tiles("resample_axis", shape, *arguments, int(axis == 1))

    def resize_aliased(self, side_px: int) -> None:
        count, source_px, _, _ = self.tiles.shape
        taps = map(self._gpu.upload, _compute_aliased_taps(source_px, side_px))
        shape = [count, side_px, side_px, 3]
        self._replace_tiles("resize_aliased", shape, source_px, *taps, side_px)

    def round_trip_jpeg(self, quality: int) -> None:
        tables = self._gpu.upload(_get_quantisation_tables(quality))
        planes = self._xp.empty(self.tiles.shape, np.uint8)
        self._launch_kernel("round_trip_jpeg", self.tiles.shape[1], tables, planes)

    def normalise_stains(self) -> None:
        self._launch_kernel("normalise_stains", self.tiles.shape[1] * self.tiles.shape[2])

    def collect_metrics(self, collector: TileMetricsCollector, tile_um: float) -> None:
        count, side_px, _, _ = self.tiles.shape
        step, _ = get_subsampling(side_px, tile_um)
        shape = (count, -(-side_px // step), -(-side_px // step), 3)
        samples, smooth = self._xp.empty(shape, np.uint8), self._xp.empty(shape, np.uint8)
        skipped = self._xp.empty(count, np.uint8)
        rows = self._xp.empty((count, METRIC_COUNT), np.float32)
        self._launch_kernel("measure_tiles", side_px, step, samples, smooth, skipped, rows)
        skipped, rows = self._gpu.enqueue_download(skipped), self._gpu.enqueue_download(rows)
        samples = self._gpu.enqueue_download(samples) if collector.matter_runner else None

        def add_metrics() -> None:
            measured = skipped == 0
            measured_samples = None if samples is None else samples[measured]
            collector.add_rows(self._indices[measured], rows[measured], measured_samples)

        self._add_metrics = add_metrics

    def _launch_kernel(self, kernel: str, *arguments: DeviceArray | int, blocks: int = 1) -> None:
        grid = (len(self.tiles), blocks)
        self._gpu.launch_kernel(kernel, grid, self.tiles, self._dropped, *arguments)

    def _replace_tiles(self, kernel: str, shape: list[int], *arguments: DeviceArray | int) -> None:
        output = self._xp.empty(tuple(shape), np.uint8)
        self._launch_kernel(kernel, *arguments, output, blocks=ROW_BLOCK_COUNT)
        self.tiles = output


def _compute_aliased_taps(source_px: int, target_px: int) -> tuple[Ints, Floats]:
    """Return OpenCV's four source indices for each output pixel, and their weights."""
    centres = (np.arange(target_px)[:, None] + 0.5) * source_px / target_px - 0.5
    sources = np.floor(centres) + np.arange(-1, 3)
    weights = compute_cubic_weights(np.abs(sources - centres), a=-0.75)
    return sources.clip(0, source_px - 1).astype(np.int32), weights.astype(np.float32)


@cache
def _get_quantisation_tables(quality: int) -> Ints:
    """Return libjpeg's luma and chroma tables for `quality`, read from a JPEG that it encodes."""
    file = io.BytesIO()
    Image.new("RGB", (16, 16)).save(file, "JPEG", quality=quality)
    return np.array([*Image.open(file).quantization.values()], np.int32)  # type: ignore[attr-defined]
