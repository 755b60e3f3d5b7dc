"""A thumbnail of a slide's grid. It is rendered from the scan, so it never shows a label."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import cv2
import numpy as np

from stainline.engine.common.arrays import Mask, Pixels
from stainline.engine.common.errors import DamagedRegionError
from stainline.engine.slides.grid import TileGrid
from stainline.engine.slides.slide import Slide

MapFunction = Callable[[Callable[[int], None], Iterable[int]], Iterator[None]]

_FASTEST_REDUCTION = 8


def find_scanned_cells(slide: Slide, grid: TileGrid) -> Mask:
    """Return the cells that overlap a stored tile, or all cells if there is no direct reader."""
    if not slide.stored:
        return np.ones((grid.row_count, grid.column_count), bool)
    return grid.sum_over_boxes(slide.stored.boxes[slide.stored.lengths > 0]) > 0


def render_thumbnail(
    slide: Slide, grid: TileGrid, px_per_cell: int, map_rows: MapFunction = map
) -> Pixels:
    """Render from level 0's corner, at `px_per_cell` px per cell. `map_rows` may use threads."""
    reader, (width, height), side = slide.reader, grid.size_px, px_per_cell
    thumbnail = np.full((grid.row_count, side, grid.column_count * side, 3), reader.fill, np.uint8)
    max_px = 1.5 * min(width, height)
    level = max((i for i, f in enumerate(reader.downsamples) if f * side <= max_px), default=0)
    cells = find_scanned_cells(slide, grid)
    if not level:
        coarse = replace(grid, reduction=_FASTEST_REDUCTION)
        read = slide.make_tile_reader(coarse, grid.get_origins_px(cells), exact=False)

    def draw_row(row: int) -> None:
        columns, factor = np.flatnonzero(cells[row]).tolist(), reader.downsamples[level]
        spans = [(column, column + 1) for column in columns]
        if level and columns:
            spans = [(columns[0], columns[-1] + 1)]
        for first, stop in spans:
            size = (round((stop - first) * width / factor), round(height / factor))
            with suppress(DamagedRegionError):
                corner = (first * width, row * height)
                region = reader.read(*corner, size, level) if level else read(*corner)
                thumbnail[row, :, first * side : stop * side] = cv2.resize(
                    region, ((stop - first) * side, side), interpolation=cv2.INTER_AREA
                )

    list(map_rows(draw_row, range(grid.row_count)))
    return thumbnail.reshape(-1, *thumbnail.shape[2:])
