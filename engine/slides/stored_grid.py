"""A regular grid of stored tiles, and the limits on its size."""

import numpy as np

from stainline.engine.common.arrays import Ints
from stainline.engine.common.errors import StainlineError
from stainline.engine.slides.codecs import Size

MAX_SIDE_PX = 1_000_000
MAX_STORED_TILES = 4_000_000
MAX_STORED_TILE_PX = 4096 * 4096


def require_valid_size(size_px: Size, tile_px: Size | None = None) -> None:
    """Call this before allocating memory for a level."""
    if min(size_px) < 1 or max(size_px) > MAX_SIDE_PX:
        raise StainlineError(
            f"the image is {size_px[0]:,} x {size_px[1]:,} px; the limit is {MAX_SIDE_PX:,} a side"
        )
    if tile_px and not 0 < tile_px[0] * tile_px[1] <= MAX_STORED_TILE_PX:
        raise StainlineError(
            f"the stored tiles or strips are {tile_px[0]:,} x {tile_px[1]:,} px; the limit is "
            "4,096 x 4,096. Save it as a tiled TIFF"
        )
    if tile_px and (count := np.prod(compute_grid_shape(size_px, tile_px))) > MAX_STORED_TILES:
        raise StainlineError(f"the file has {count:,} tiles; the limit is {MAX_STORED_TILES:,}")


def compute_grid_shape(size_px: Size, tile_px: Size) -> Size:
    """Return the column count and the row count."""
    return -(-size_px[0] // tile_px[0]), -(-size_px[1] // tile_px[1])


def compute_grid_boxes(size_px: Size, tile_px: Size) -> Ints:
    """Return each tile's (left, top, right, bottom) in row order, clipped to `size_px`."""
    column_count, row_count = compute_grid_shape(size_px, tile_px)
    tile, size = np.array([tile_px, size_px], np.int32)
    corners = np.indices((row_count, column_count), np.int32)[::-1].reshape(2, -1).T * tile
    return np.hstack([corners, np.minimum(corners + tile, size)])
