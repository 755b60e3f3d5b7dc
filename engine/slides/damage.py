"""Measure the area of a slide that cannot be decoded, and enforce the limit on it."""

import numpy as np

from stainline.engine.common.arrays import Floats, Ints, Mask
from stainline.engine.common.errors import StainlineError
from stainline.engine.slides.grid import TileGrid
from stainline.engine.slides.stored_tiles import StoredTiles

MAX_DAMAGED_FRACTION = 0.05


class DamageTracker:
    """Only damage in candidate cells counts. Its content is unknown, so it counts as tissue."""

    def __init__(self, grid: TileGrid, origins_px: Ints, stored: StoredTiles | None) -> None:
        self._grid, self._origins_px, self._stored = grid, origins_px, stored
        self._cell_errors: dict[int, str] = {}

    def mark_damaged(self, index: int, cause: str) -> None:
        """Mark a whole candidate, for a reader that cannot locate the damage within it."""
        self._cell_errors[index] = cause
        if len(self._cell_errors) > MAX_DAMAGED_FRACTION * len(self._origins_px):  # Fail early.
            raise self._make_limit_error(f"over {MAX_DAMAGED_FRACTION:.0%}")

    @property
    def has_damage(self) -> bool:
        return bool(self._cell_errors or (self._stored and self._stored.tile_errors))

    def compute_loss(self, kept: Mask, *, drop_full_cells: bool) -> tuple[Mask, float, str]:
        """Return the updated `kept`, the damaged mm2 and a note. Raise if above the limit."""
        damaged = self._compute_damaged_fractions()
        if not damaged.any():
            return kept, 0.0, ""
        if drop_full_cells:
            kept, damaged = kept & (damaged == 0), np.ceil(damaged)
        fraction = damaged.sum() / (np.count_nonzero(kept) + damaged[~kept].sum())
        if fraction > MAX_DAMAGED_FRACTION:
            raise self._make_limit_error(f"{fraction:.1%}")
        area_mm2 = float(damaged.sum() * self._grid.cell_mm2)
        return kept, area_mm2, f"{area_mm2:.2g} mm2 ({fraction:.1%}) is damaged and was excluded"

    def _compute_damaged_fractions(self) -> Floats:
        grid = self._grid
        damaged = np.zeros((grid.row_count, grid.column_count), np.float32)
        if self._stored:
            boxes = self._stored.boxes[list(self._stored.tile_errors)]
            for left, top, right, bottom in boxes.tolist():
                columns, widths = _compute_overlaps(left, right, grid.size_px[0], grid.column_count)
                rows, heights = _compute_overlaps(top, bottom, grid.size_px[1], grid.row_count)
                damaged[np.ix_(rows, columns)] += np.outer(heights, widths)
        columns, rows = (self._origins_px // grid.size_px).T
        fractions = np.minimum(damaged[rows, columns], 1)
        fractions[list(self._cell_errors)] = 1
        return fractions

    def _make_limit_error(self, amount: str) -> StainlineError:
        boxes = self._stored.boxes if self._stored else self._origins_px
        errors = self._stored.tile_errors if self._stored else self._cell_errors.copy()
        index, cause = min(errors.items())
        x, y = boxes[index, :2].tolist()
        return StainlineError(
            f"{amount} of the tissue is damaged, and the limit is {MAX_DAMAGED_FRACTION:.0%}; "
            f"copy or scan it again. The first fault is at ({x}, {y}): {cause}"
        )


def _compute_overlaps(start: int, stop: int, step: int, count: int) -> tuple[Ints, Floats]:
    """Return the cells that [`start`, `stop`) overlaps on one axis, and the fraction of each."""
    cells = np.arange(max(start // step, 0), min(-(-stop // step), count))
    return cells, (np.minimum(stop, (cells + 1) * step) - np.maximum(start, cells * step)) / step
