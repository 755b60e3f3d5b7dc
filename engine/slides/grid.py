"""The tile grid, which converts a recipe's microns to a slide's pixels."""

from dataclasses import dataclass

import numpy as np

from stainline.engine.bundle.recipe import Recipe
from stainline.engine.common.arrays import Ints, Mask
from stainline.engine.common.errors import MissingResolutionError, StainlineError
from stainline.engine.common.provenance import MppOrigin
from stainline.engine.common.resolution import MPP_TOLERANCE, PLAUSIBLE_MPP_RANGE, is_plausible_mpp

MAX_GRID_CELLS = 4_000_000
"""A whole 75 x 50 mm slide has 300,000 of the smallest tiles."""

_MIN_SOURCE_PX = 190
"""With fewer source pixels on a tile's side, a 224 px input would be largely interpolated."""

_MPP_HINT = "with --mpp, or in the slide table's MPP column"

_MIN_SIZE_RATIO = 0.975
"""A 0.2527 um/px scan at half scale leaves 506 px, which counts as about 512."""


@dataclass(frozen=True)
class TileGrid:
    """Whole tiles from the origin of level 0, row by row. Pairs are x, then y."""

    mpp: tuple[float, float]
    size_px: tuple[int, int]
    """A tile's extent at level 0, which is also the stride. A multiple of `reduction`."""
    reduction: int
    """Tiles are read as the mean of blocks of this many pixels a side."""
    column_count: int
    row_count: int

    @classmethod
    def from_slide_size(
        cls, slide_px: tuple[int, int], mpp: tuple[float, float], recipe: Recipe
    ) -> "TileGrid":
        if recipe.follows_authors_code:
            mpp = (mpp[0], mpp[0])
        available_px = recipe.tile_um / max(mpp)
        if available_px < _MIN_SOURCE_PX:
            raise StainlineError(
                f"a resolution of {max(mpp):.4g} um/px is too coarse for the {recipe.name} "
                f"recipe, which needs {recipe.tile_um / _MIN_SOURCE_PX:.2f} or finer"
            )
        factors = [r for r in (2, 4, 8) if available_px / r >= _MIN_SIZE_RATIO * recipe.tile_px]
        reduction = 1 if recipe.follows_authors_code else max(factors, default=1)
        width, height = (int(recipe.tile_um / axis / reduction) * reduction for axis in mpp)
        grid = cls(mpp, (width, height), reduction, slide_px[0] // width, slide_px[1] // height)
        if (cell_count := grid.column_count * grid.row_count) > MAX_GRID_CELLS:
            raise StainlineError(
                f"the slide spans {cell_count:,} tiles; the limit is {MAX_GRID_CELLS:,}"
            )
        return grid

    @property
    def cell_mm2(self) -> float:
        return self.size_px[0] * self.mpp[0] * self.size_px[1] * self.mpp[1] / 1e6

    def get_origins_px(self, cells: Mask | None = None) -> Ints:
        """The level-0 top-left corners of the cells marked in (rows, columns), or of all."""
        mask = np.ones((self.row_count, self.column_count), bool) if cells is None else cells
        return np.argwhere(mask)[:, ::-1] * self.size_px

    def sum_over_boxes(
        self, boxes_px: Ints, values: Ints | int = 1, *, centres: bool = False
    ) -> Ints:
        """For each cell, sum `values` over the boxes that overlap it (if `centres`, its centre).

        A box is (left, top, right, bottom). The sums are the integral of a difference array.
        """
        counts, edges = (self.column_count, self.row_count), []
        for index, edges_px in enumerate(boxes_px.T):
            side = self.size_px[index % 2]
            offset = side - 1 - side // 2 if centres else (side - 1) * (index // 2)
            edges.append(((edges_px + offset) // side).clip(0, counts[index % 2]).astype(np.intp))
        (left, top, right, bottom), pitch = edges, self.column_count + 1
        deltas = np.zeros((self.row_count + 1) * pitch, np.int64)
        corners = (top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)
        for y, x, sign in corners:  # With a flat index, `add.at` is several times faster.
            np.add.at(deltas, y * pitch + x, sign * values)
        return deltas.reshape(-1, pitch).cumsum(axis=0).cumsum(axis=1)[:-1, :-1]


def choose_mpp(
    stored: tuple[float, float] | None,
    *,
    override: float | None,
    fallback: float | None,
    conflict: str = "",
) -> tuple[tuple[float, float], MppOrigin, str]:
    """Return the resolution to use, its origin, and a note if a given value contradicts the file.

    `override` is the slide table's value for this slide. `fallback` is `--mpp`, which is given for
    a whole batch and so applies only to files without a plausible resolution. `conflict` names
    the file's values if they disagree.
    """
    if conflict and not override:
        raise MissingResolutionError(
            f"the file's resolutions disagree: {conflict}; give the true one in the slide table's "
            "MPP column"
        )
    if stored and all(map(is_plausible_mpp, stored)):
        given = override or fallback
        differs = given and any(abs(axis / given - 1) > MPP_TOLERANCE for axis in stored)
        if override:
            note = f"the slide table's MPP {override:g} overrules the file's {stored[0]:.4g} um/px"
            return (override, override), MppOrigin.SLIDE_TABLE, note if differs else ""
        note = f"--mpp was not used, because the file states {stored[0]:.4g} um/px"
        return stored, MppOrigin.FILE, note if differs else ""
    if given := override or fallback:
        return (given, given), MppOrigin.SLIDE_TABLE if override else MppOrigin.OPTION, ""
    if stored is None:
        raise MissingResolutionError(
            f"the file states no resolution (microns per pixel); give it {_MPP_HINT}"
        )
    raise MissingResolutionError(
        f"the file's resolution, {stored[0]:.4g} x {stored[1]:.4g} um/px, is implausible"
        + " for a scan, and too coarse to score" * (min(stored) > PLAUSIBLE_MPP_RANGE[1])
        + f"; if it is wrong, give the true one {_MPP_HINT}"
    )
