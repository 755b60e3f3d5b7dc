"""Tile positions on a report's maps. Every length comes from the stored result."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stainline.engine.common.arrays import Floats, Ints
from stainline.engine.common.provenance import Provenance
from stainline.engine.slides.grid import MAX_GRID_CELLS

type ColumnTable = dict[str, NDArray[Any]]
"""The arrays of tiles.csv or qc.csv by column name. Empty if the file does not exist."""

_LONG_SIDE_PX = 1400
_MAX_TILE_SIDE_PX = 128
"""The size of a 256 um tile on the 5x level, which most slides have."""
_MARGIN_FRACTION = 0.06


@dataclass(frozen=True)
class TileGeometry:
    """Pairs are x, then y, and lengths are in `unit`."""

    unit: str
    tile_size: Floats
    um_per_unit: float | None
    """Along x."""
    is_inferred: bool
    """Whether `tile_size` was not recorded, and is the most common stride between tiles."""

    @classmethod
    def from_table(cls, table: ColumnTable, provenance: Provenance) -> Self | None:
        """Return None if the tiles have no positions, or no plausible size."""
        unit = "um" if "x_um" in table else "px"
        if table and f"x_{unit}" not in table:
            return None
        recorded_size = provenance.tile_um if unit == "um" else provenance.tile_px
        positions = get_tile_corners(table, unit)
        size = np.full(2, recorded_size, float) if recorded_size else _infer_tile_stride(positions)
        if size is None or (table and np.prod(np.ptp(positions, 0) / size + 1) > MAX_GRID_CELLS):
            return None
        mpp = provenance.mpp[0] if provenance.mpp else None
        return cls(unit, size, 1.0 if unit == "um" else mpp, is_inferred=not recorded_size)


@dataclass(frozen=True)
class Viewport:
    """A rectangle of grid cells, each of which is drawn `side_px` pixels wide."""

    geometry: TileGeometry
    origin_cell: Ints
    """The column and row of its top-left cell."""
    cell_counts: Ints
    side_px: int

    @classmethod
    def from_positions(
        cls, geometry: TileGeometry, positions: Floats, grid_size: Ints | None = None
    ) -> Self:
        """Enclose `positions` with a margin, clipped to the slide's `grid_size` (columns, rows)."""
        cells = positions / geometry.tile_size
        low, high = np.floor(cells.min(axis=0)), np.ceil(cells.max(axis=0)) + 1
        margin = np.ceil(_MARGIN_FRACTION * (high - low).max())
        origin_cell = np.maximum(low - margin, low.clip(max=0)).astype(int)
        cell_counts = (high + margin).clip(max=grid_size).astype(int) - origin_cell
        side_px = np.clip(_LONG_SIDE_PX // cell_counts.max(), 1, _MAX_TILE_SIDE_PX)
        return cls(geometry, origin_cell, cell_counts, int(side_px))

    @property
    def size_px(self) -> tuple[int, int]:
        width, height = (self.cell_counts * self.side_px).tolist()
        return width, height

    def compute_corners_px(self, table: ColumnTable) -> Ints:
        """Return the top-left corner of each row's tile, in map pixels."""
        cells = get_tile_corners(table, self.geometry.unit) / self.geometry.tile_size
        return np.rint((cells - self.origin_cell) * self.side_px).astype(int)

    @property
    def box(self) -> list[int]:
        """The x, y, width and height on the slide, in the geometry's unit."""
        cells = np.array([self.origin_cell, self.cell_counts])
        return (cells * self.geometry.tile_size).round().astype(int).ravel().tolist()

    def paint_tiles(self, table: ColumnTable, values: ArrayLike, fill: int) -> NDArray[np.uint8]:
        """Return a map on which each row's tile has its item of `values`, and the rest `fill`."""
        image, corners = np.full(self.size_px[::-1], fill, np.uint8), self.compute_corners_px(table)
        items = np.broadcast_to(values, len(corners)).tolist()
        for (x, y), value in zip(corners.tolist(), items, strict=True):
            image[y : y + self.side_px, x : x + self.side_px] = value
        return image

    def compute_scale_bar(self) -> tuple[float, str] | None:
        """Return the length in pixels and the label of a bar of up to a fifth of the width."""
        if self.geometry.um_per_unit is None:
            return None
        mm_per_px = self.geometry.um_per_unit * self.geometry.tile_size[0] / self.side_px / 1000
        max_mm = self.size_px[0] * mm_per_px / 5
        power = 10 ** np.floor(np.log10(max_mm))
        mm = max(step * power for step in (1, 2, 5) if step == 1 or step * power <= max_mm)
        return mm / mm_per_px, f"{mm:g} mm"


def get_tile_corners(table: ColumnTable, unit: str) -> Floats:
    """Return x and y in `unit`, with shape (rows, 2)."""
    return np.column_stack([table.get(f"{axis}_{unit}", np.empty(0)) for axis in "xy"])


def _infer_tile_stride(positions: Floats) -> Floats | None:
    """Measure within rows and columns, since other tools start a new grid per piece of tissue."""
    strides_by_axis = []
    for along, across in (positions.T, positions.T[::-1]):
        order = np.lexsort((along, across))
        strides_by_axis.append(np.diff(along[order])[np.diff(across[order]) == 0].round(2))
    strides = np.concatenate(strides_by_axis)
    values, counts = np.unique(strides[strides > 0], return_counts=True)
    return np.full(2, values[counts.argmax()]) if len(values) else None
