"""Decoding of a report's thumbnail and tiles. Label and macro images are never read.

Each `decode_*` function runs in the worker process, through `IsolatedDecoder`. It imports its own
readers, so that the main process loads none and the worker loads only those that it needs.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from math import isqrt
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from stainline.engine.bundle.recipe import Recipe
from stainline.engine.common.arrays import Floats, Pixels
from stainline.engine.common.device import count_usable_cores
from stainline.engine.common.errors import DamagedRegionError
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.common.worker_process import Monitor
from stainline.engine.inputs.discovery import Source
from stainline.engine.report.geometry import TileGeometry, Viewport
from stainline.engine.slides.grid import TileGrid

DISPLAY_TILE_PX = 384

_MAX_THUMBNAIL_PIXELS = 40_000_000
"""The thumbnail is rendered from the origin of level 0, which can be far from the tissue."""

type TileKey = str | tuple[int, int]
"""The file name of a tile image, or the level-0 x and y of a slide's tile."""


@dataclass(frozen=True)
class ReportImages:
    viewport: Viewport | None = None
    thumbnail: bytes | None = None
    """A JPEG that covers `viewport`."""
    tiles: dict[int, bytes] = field(default_factory=dict)
    """JPEGs by row index in tiles.csv."""
    bounds_px: tuple[int, int] | None = None


def decode_slide_images(
    monitor: Monitor,
    source: Source,
    geometry: TileGeometry,
    positions: Floats,
    corners_px: Mapping[int, tuple[int, int]],
) -> ReportImages:
    """Return a thumbnail around `positions`, and the undamaged tiles at `corners_px`."""
    from stainline.engine.slides.opening import open_slide
    from stainline.engine.slides.thumbnail import render_thumbnail

    width, height = geometry.tile_size.astype(int).tolist()
    with monitor.timer("open"):
        slide = open_slide(source.path, series_files=source.files)
    with closing(slide), closing(create_thread_pool()) as pool:
        grid_size = np.array(slide.reader.levels_px[0]) // (width, height)
        if not len(positions):  # No tissue was found, so show the whole scanned area.
            positions = np.array([slide.bounds_px, (grid_size - 1) * geometry.tile_size])
        viewport = Viewport.from_positions(geometry, positions, grid_size)
        left, top = viewport.origin_cell.tolist()
        right, bottom = (viewport.origin_cell + viewport.cell_counts).tolist()
        side_px = min(viewport.side_px, isqrt(_MAX_THUMBNAIL_PIXELS // (right * bottom)))
        grid = TileGrid((geometry.um_per_unit or 1,) * 2, (width, height), 1, right, bottom)
        thumbnail = render_thumbnail(
            slide,
            grid,
            side_px,
            lambda draw_row, _: pool.map(monitor.timer("decode")(draw_row), range(top, bottom)),
        )
        # A decoder can skip the detail that the display size does not need, as on a 40x scan.
        reductions = (r for r in (2, 4) if not (width % r or height % r))
        reduction = max((r for r in reductions if width >= r * DISPLAY_TILE_PX), default=1)
        origins_px, tiles = np.array([*corners_px.values()], int).reshape(-1, 2), {}
        read = slide.make_tile_reader(replace(grid, reduction=reduction), origins_px, exact=False)
        for row, (x, y) in corners_px.items():
            with monitor.timer("decode"), suppress(DamagedRegionError):
                tiles[row] = encode_report_jpeg(resize_for_display(read(x, y)))
    cropped = encode_report_jpeg(thumbnail[top * side_px :, left * side_px :])
    return ReportImages(replace(viewport, side_px=side_px), cropped, tiles, slide.bounds_px)


def decode_tile_images(monitor: Monitor, paths: Mapping[int, Path]) -> dict[int, bytes]:
    """Return each image as a JPEG of the display size."""
    from stainline.engine.slides.tiles import read_tile_image

    read_image = monitor.timer("decode")(read_tile_image)
    return {
        row: encode_report_jpeg(resize_for_display(read_image(path)[0]))
        for row, path in paths.items()
    }


def decode_encoder_inputs(
    monitor: Monitor,
    source: Source,
    keys: Mapping[int, TileKey],
    recipe: Recipe,
    input_px: int,
    *,
    exact: bool,
) -> dict[int, Pixels]:
    """Return the tiles of `keys`, preprocessed as for scoring, except any that `recipe` drops."""
    from stainline.engine.preprocessing.preprocessor import TilePreprocessor
    from stainline.engine.slides.tiles import open_tiles

    preprocessor = TilePreprocessor(recipe, input_px, exact=exact, timer=monitor.timer)
    with (
        closing(create_thread_pool()) as pool,
        open_tiles(source, preprocessor, pool, mpp=None) as candidates,
    ):
        layout = candidates.layout
        candidate_keys = layout.files or map(tuple, np.asarray(layout.origins_px).tolist())
        indices = {key: index for index, key in enumerate(candidate_keys)}
        tiles = {r: candidates.loader(indices[key]) for r, key in keys.items() if key in indices}
    return {row: tile for row, tile in tiles.items() if tile is not None}


def create_thread_pool() -> ThreadPool:
    cv2.setNumThreads(1)  # On images this small, OpenCV's own threads only spin.
    core_count = count_usable_cores()
    return ThreadPool(core_count, backlog=3 * core_count)


def resize_for_display(tile: Pixels) -> Pixels:
    return resize_image(tile, (DISPLAY_TILE_PX, DISPLAY_TILE_PX))


def resize_image(pixels: Pixels, size: Sequence[int]) -> Pixels:
    """Halve `pixels` while possible, then interpolate. `INTER_AREA` alone is much slower."""
    while pixels.shape[1] >= 2 * size[0] and pixels.shape[0] >= 2 * size[1]:
        pixels = np.asarray(cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2)))
    return np.asarray(cv2.resize(pixels, size))


def encode_report_jpeg(pixels: Pixels) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality=85, colorsubsampling="420")
