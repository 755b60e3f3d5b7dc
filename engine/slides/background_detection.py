"""Detect a flat colour that a converter or scanner has stored in place of unscanned areas."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from functools import cache

import numpy as np

from stainline.engine.common.arrays import Pixels
from stainline.engine.common.errors import DamagedRegionError
from stainline.engine.preprocessing.background import Colour
from stainline.engine.slides.codecs import Size
from stainline.engine.slides.stored_tiles import StoredTiles

_PATCH_PX = 64
_PATCH_SIZE = (_PATCH_PX, _PATCH_PX)
_PROBED_TILE_COUNT = 3
_MAX_BRIGHTNESS = 660
"""The brightness rule already treats a lighter colour as glass."""
_MAX_SIMILAR_DISTANCE = 12


def detect_background(
    read: Callable[[int, int, Size], Pixels], size_px: Size, stored: StoredTiles | None
) -> Colour | None:
    """Return the dark colour of the most flat patches, if there is one. `read` reads level 0.

    The patches are at the corners of the image and of its shortest stored tiles. Compression can
    also flatten ink and dim glass. The colour must therefore be saturated or at a corner of the
    image, and no uniform patch may have a slightly different one.
    """
    if min(size_px) < _PATCH_PX:
        return None
    inner_boxes: list[list[int]] = []
    if stored:
        tiles = copy(stored)
        tiles.tile_errors = {}  # Damage counts only near tissue.
        load_tile = cache(tiles.load_tile)

        def read(x: int, y: int, size: Size) -> Pixels:
            return tiles.compose_region(x, y, size, 1, 255, load_tile)

        lengths, indices = np.unique(stored.lengths, return_index=True)
        inner_boxes = stored.boxes[indices[lengths > 0][:_PROBED_TILE_COUNT]].tolist()
    outer = [*_read_corner_patches(read, [0, 0, *size_px])]
    inner = [patch for box in inner_boxes for patch in _read_corner_patches(read, box)]
    counts = Counter[Colour]()
    for index, patch in enumerate(outer + inner):
        red, green, blue = patch[0].tolist()
        if red + green + blue <= _MAX_BRIGHTNESS and (patch == patch[0]).all():
            is_saturated = all(min(level, 255 - level) <= 2 for level in (red, green, blue))
            if is_saturated or index < len(outer):
                counts[red, green, blue] += 1
    for colour, _ in counts.most_common():
        differences = (patch.astype(np.int16) - colour for patch in outer + inner)
        similar = (d for d in differences if np.abs(d).max() <= _MAX_SIMILAR_DISTANCE)
        if not any(np.median(difference, axis=0).any() for difference in similar):
            return colour
    return None


def _read_corner_patches(
    read: Callable[[int, int, Size], Pixels], box: list[int]
) -> Iterator[Pixels]:
    """Yield (pixels, 3) arrays. `box` is left, top, right and bottom."""
    left, top, right, bottom = box
    for y in (top, bottom - _PATCH_PX):
        for x in (left, right - _PATCH_PX):
            with suppress(DamagedRegionError):
                yield read(max(x, 0), max(y, 0), _PATCH_SIZE).reshape(-1, 3)
