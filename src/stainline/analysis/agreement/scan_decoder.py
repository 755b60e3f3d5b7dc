"""Decoding and registration of two scans of a slide. It runs in the isolated worker process."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from stainline.analysis.agreement.registration import register_images
from stainline.engine.bundle.recipe import Recipe
from stainline.engine.common.arrays import Floats, Ints, Pixels
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.timing import QUEUE_STAGE
from stainline.engine.common.worker_process import Monitor
from stainline.engine.inputs.discovery import Source
from stainline.engine.preprocessing.resize import compute_block_means
from stainline.engine.slides.grid import TileGrid
from stainline.engine.slides.opening import open_slide
from stainline.engine.slides.slide import Slide
from stainline.engine.slides.thumbnail import render_thumbnail

_CELL_UM = 256
_THUMBNAIL_MPP = 8
_MAX_THUMBNAIL_PX = 2048
_MIN_LOCAL_CORRELATION = 0.7
_MIN_MATCHED_FRACTION = 0.5
_KNOTS_PER_SIDE = 9
"""A tile is mapped through a square grid of knots, and linearly between them."""

CENTRE_KNOT = _KNOTS_PER_SIDE // 2


@dataclass(frozen=True)
class Scan:
    source: Source
    mpp: tuple[float, float]
    recipe: Recipe
    origins_px: Ints
    """(tiles, 2): the level-0 corners of the tiles that were scored."""


def match_tiles(monitor: Monitor, first: Scan, second: Scan) -> tuple[Floats, Floats]:
    """Register the scans, and return the knots of those tiles of `first` that `second` also shows.

    Each array is (tiles, knots, knots, 2), at level 0 of its scan.
    """
    span_um = max((np.ptp(scan.origins_px, axis=0) * scan.mpp).max() for scan in (first, second))
    limit_px = _MAX_THUMBNAIL_PX / (span_um / _CELL_UM + 4)
    cell_px = max(int(min(_CELL_UM / _THUMBNAIL_MPP, limit_px)), 4)
    with _open_scan(first) as (slide, grid):
        fixed, fixed_corner, fixed_scale = _render_tissue(monitor, first, slide, cell_px)
    with _open_scan(second) as (slide, _):
        moving, moving_corner, moving_scale = _render_tissue(monitor, second, slide, cell_px)
        second_size_px = slide.reader.levels_px[0]
    with monitor.timer(QUEUE_STAGE):  # Elastix sends no heartbeat, so suspend the stall timeout.
        registration = register_images(fixed, moving)
    offsets = np.meshgrid(*(np.linspace(0, side, _KNOTS_PER_SIDE) for side in grid.size_px))
    first_knots = first.origins_px[:, None, None] + np.stack(offsets, axis=-1)
    x, y = np.moveaxis((first_knots - fixed_corner) / fixed_scale - 0.5, -1, 0)
    second_knots = (np.moveaxis(registration(x, y), 0, -1) + 0.5) * moving_scale + moving_corner
    in_first = (x <= fixed.shape[1]) & (y <= fixed.shape[0])
    in_second = (second_knots > -moving_scale) & (second_knots < second_size_px + moving_scale)
    indices = np.flatnonzero((in_first & in_second.all(axis=-1)).all(axis=(1, 2)))
    rows, columns = (axis[indices, CENTRE_KNOT, CENTRE_KNOT].astype(int) for axis in (y, x))
    indices = indices[registration.local_correlation[rows, columns] >= _MIN_LOCAL_CORRELATION]
    if len(indices) < _MIN_MATCHED_FRACTION * len(first_knots):
        raise StainlineError(
            f"only {len(indices)} of {len(first_knots)} tiles show the same tissue after "
            "registration; check that the scans are of one glass slide, and check their resolutions"
        )
    return first_knots[indices], second_knots[indices]


def write_tiles(
    monitor: Monitor, scan: Scan, knots_px: Floats, directory: Path, thread_count: int
) -> None:
    """Write one PNG file for each tile of `knots_px`. The file names sort in that order."""

    def write_tile(index: int) -> None:
        with monitor.timer("decode"):
            tile = Image.fromarray(_extract_tile(slide, grid, knots_px[index]))
            tile.save(directory / f"{index:07}.png", compress_level=1)

    with _open_scan(scan) as (slide, grid), ThreadPoolExecutor(thread_count) as executor:
        list(executor.map(write_tile, range(len(knots_px))))


@contextmanager
def _open_scan(scan: Scan) -> Iterator[tuple[Slide, TileGrid]]:
    with closing(open_slide(scan.source.path, series_files=scan.source.files)) as slide:
        yield slide, TileGrid.from_slide_size(slide.reader.levels_px[0], scan.mpp, scan.recipe)


def _render_tissue(
    monitor: Monitor, scan: Scan, slide: Slide, cell_px: int
) -> tuple[Pixels, Floats, Floats]:
    """Return a thumbnail of the tissue and a margin, with its corner and pixel size at level 0."""

    def map_rows(draw_row: Callable[[int], None], rows: Iterable[int]) -> Iterator[None]:
        for row in rows:
            with monitor.timer("decode"):
                draw_row(row)
            yield

    # Unless a cell is a whole number of coarse-level pixels, the thumbnail shifts it by up to one.
    size = (_CELL_UM / np.array(scan.mpp) / 16).round().astype(int) * 16
    column_count, row_count = np.maximum(slide.reader.levels_px[0] // size, 1).tolist()
    grid = TileGrid(scan.mpp, (int(size[0]), int(size[1])), 1, column_count, row_count)
    cells = scan.origins_px // size
    start, stop = (cells.min(axis=0) - 1).clip(0), cells.max(axis=0) + 3
    x_range, y_range = map(slice, start * cell_px, stop * cell_px)
    thumbnail = render_thumbnail(slide, grid, cell_px, map_rows)
    return np.ascontiguousarray(thumbnail[y_range, x_range]), start * size, size / cell_px


def _extract_tile(slide: Slide, grid: TileGrid, knots_px: Floats) -> Pixels:
    """Resample the tile whose evenly spaced knots are at `knots_px`, (knots, knots, 2)."""
    step = grid.reduction
    side_px = max(grid.size_px) // step  # The recipe resizes it later.
    corner = (np.floor(knots_px.min(axis=(0, 1))).astype(int) - 4 * step).clip(0)
    size = np.ceil((knots_px.max(axis=(0, 1)) - corner) / step).astype(int) + 4
    region = slide.reader.read(int(corner[0]), int(corner[1]), (*(size * step).tolist(),))
    positions = (np.arange(side_px) + 0.5) / side_px * (_KNOTS_PER_SIDE - 1)
    weights = np.maximum(1 - np.abs(positions[:, None] - np.arange(_KNOTS_PER_SIDE)), 0)
    maps = weights @ ((knots_px - corner) / step - 0.5).transpose(2, 0, 1) @ weights.T
    x, y = maps.astype(np.float32)
    region = compute_block_means(region, step)
    tile = cv2.remap(region, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    return np.asarray(tile, np.uint8)
