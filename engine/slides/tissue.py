"""Select the grid cells to decode, from a coarse level and the sizes of the stored tiles."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import cv2
import numpy as np

from stainline.engine.bundle.recipe import Recipe
from stainline.engine.common.arrays import Floats, Ints, Mask
from stainline.engine.common.errors import DamagedRegionError, StainlineError
from stainline.engine.preprocessing.brightness import is_dark
from stainline.engine.slides.grid import TileGrid
from stainline.engine.slides.slide import RegionReader, Slide

MapFunction = Callable[[Callable[[int], Floats], Iterable[int]], Iterator[Floats]]

_MIN_COARSE_PX = 8
_MIN_DOWNSAMPLE = 3.9
"""Reading a finer level takes as long as decoding the tiles that it would exclude."""
_MIN_DARK_FRACTION = 0.1
"""The rule needs about half of a tile to be dark, so a tenth leaves a wide margin."""
_MAX_BLACK_BRIGHTNESS = 30
"""Some scanners fill unscanned areas with black in their coarse levels."""
_MIN_BYTE_RATIO = 0.4
"""Relative to the median stored size of the slide's tissue. Glass is at about a tenth."""


def choose_coarse_level(reader: RegionReader, grid: TileGrid, recipe: Recipe) -> int:
    """Return the level for tissue detection, or 0 if no coarse level is suitable."""
    if recipe.follows_authors_code:
        return len(reader.downsamples) - 1
    max_factor = min(grid.size_px) / _MIN_COARSE_PX
    useful = [
        i for i, factor in enumerate(reader.downsamples) if _MIN_DOWNSAMPLE <= factor <= max_factor
    ]
    return max(useful, default=0)


def find_candidate_cells(
    slide: Slide, grid: TileGrid, recipe: Recipe, level: int, map_rows: MapFunction
) -> tuple[Mask, int]:
    """Return the (rows, columns) mask of cells to decode, and the count of unscanned tissue cells.

    In the authors' recipe `level` decides alone. In the others it only excludes clear glass: the
    rule is applied to the tile, and a cell with large stored tiles is decoded regardless.
    """
    shape, stored = (grid.row_count, grid.column_count), slide.stored
    scanned, damaged = np.ones(shape, bool), np.zeros(shape, bool)
    cell_bytes: Floats = np.zeros(shape)
    if stored:
        present = stored.lengths > 0
        boxes = stored.boxes.compress(present, axis=0)
        scanned = grid.sum_over_boxes(boxes) > 0
        damaged = grid.sum_over_boxes(stored.boxes[list(stored.tile_errors)]) > 0
        cell_bytes = _compute_cell_bytes(grid, boxes, stored.lengths[present])
    if not level:
        return scanned | damaged, 0
    if recipe.follows_authors_code:
        measure_row = partial(_apply_authors_rule, slide.reader, grid, recipe, level, scanned)
        return (np.stack([*map_rows(measure_row, range(grid.row_count))]) > 0) | damaged, 0
    measure_row = partial(_compute_dark_fractions, slide, grid, recipe, level)
    dark = np.stack([*map_rows(measure_row, range(grid.row_count))])
    selected = ~(dark < _MIN_DARK_FRACTION)  # Includes NaN, where the level is damaged.
    if not (selected & scanned).any():  # The pyramid may be blank.
        return scanned | damaged, 0
    tissue_bytes = cell_bytes[(dark >= _MIN_DARK_FRACTION) & scanned]
    if stored and tissue_bytes.size:
        selected |= cell_bytes >= _MIN_BYTE_RATIO * np.median(tissue_bytes)
    hole_count = np.count_nonzero((dark >= 0.5) & (cell_bytes == 0) & ~damaged) if stored else 0
    return (selected & scanned) | damaged, int(hole_count)


def _compute_cell_bytes(grid: TileGrid, boxes: Ints, lengths: Ints) -> Floats:
    counts = grid.sum_over_boxes(boxes, centres=True)
    return grid.sum_over_boxes(boxes, lengths, centres=True) / np.maximum(counts, 1)


def _apply_authors_rule(
    reader: RegionReader, grid: TileGrid, recipe: Recipe, level: int, scanned: Mask, row: int
) -> Floats:
    """Return 1 for each cell of `row` that passes the brightness rule, and 0 for the others."""
    (width_px, height_px), passed = grid.size_px, scanned[row].astype(np.float32)
    side = max(1, width_px * reader.levels_px[level][0] // reader.levels_px[0][0])
    for column in np.flatnonzero(scanned[row]).tolist():
        try:
            cell = reader.read(column * width_px, row * height_px, (side, side), level)
        except DamagedRegionError as error:
            raise StainlineError(
                f"the level that {recipe.name} needs is damaged: {error}"
            ) from error
        passed[column] = is_dark(cell, recipe.max_brightness)
    return passed


def _compute_dark_fractions(
    slide: Slide, grid: TileGrid, recipe: Recipe, level: int, row: int
) -> Floats:
    """Return the fraction of dark pixels in each cell of `row`; NaN if `level` is damaged there."""
    (width_px, height_px), factor = grid.size_px, slide.reader.downsamples[level]
    size = (round(grid.column_count * width_px / factor), round(height_px / factor))
    try:
        strip = slide.whiten_background(slide.reader.read(0, row * height_px, size, level))
    except DamagedRegionError:
        return np.full(grid.column_count, np.nan)
    summed = strip[..., 0].astype(np.uint16) + strip[..., 1] + strip[..., 2]
    dark = ((summed <= recipe.max_brightness) & (summed > _MAX_BLACK_BRIGHTNESS)).astype(np.float32)
    fractions = cv2.resize(dark, (grid.column_count, 1), interpolation=cv2.INTER_AREA)
    return np.asarray(fractions[0], float)
