"""Regions assembled from stored tiles."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from stainline.engine.common.arrays import Ints, Pixels
from stainline.engine.common.errors import DamagedRegionError
from stainline.engine.preprocessing.resize import compute_block_means
from stainline.engine.slides.grid import TileGrid
from stainline.engine.slides.stored_tiles import StoredTiles

_MAX_CACHE_BYTES = 128 << 20


@dataclass
class _CacheEntry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    pixels: Pixels | None = None


class MosaicReader:
    """Reads each of `origins_px` once, from any thread, and decodes each stored tile once.

    The reads are known in advance, so a stored tile is evicted after its last use. In row order
    the cache holds about one row of stored tiles. On a very wide slide, some are decoded twice.
    """

    def __init__(
        self, stored: StoredTiles, grid: TileGrid, origins_px: Ints, *, fill: int, exact: bool
    ) -> None:
        self._stored, self._grid, self._fill, self._exact = stored, grid, fill, exact
        self._step = grid.reduction if is_aligned(stored, grid) else 1
        self._use_counts = Counter(
            index
            for x, y in origins_px.tolist()
            for index in stored.find_overlapping(x, y, grid.size_px)
        )
        self._cache_capacity = _compute_cache_capacity(stored, self._step)
        self._cache: dict[int, _CacheEntry] = {}
        self._lock = threading.Lock()

    def read(self, x_px: int, y_px: int) -> Pixels:
        """The grid tile at this level-0 origin, at the grid's reduction."""
        size, step = self._grid.size_px, self._step
        region = self._stored.compose_region(x_px, y_px, size, step, self._fill, self._get_tile)
        return compute_block_means(region, self._grid.reduction // step)

    def _get_tile(self, index: int) -> Pixels | None:
        with self._lock:
            entry = self._cache.pop(index, None) or _CacheEntry()
            self._use_counts[index] -= 1
            if self._use_counts[index] > 0:
                self._cache[index] = entry
            if len(self._cache) > self._cache_capacity:
                del self._cache[next(iter(self._cache))]
        with entry.lock:
            if entry.pixels is None:
                entry.pixels = self._stored.load_tile(index, self._step, exact=self._exact)
            return entry.pixels


class PyramidReader:
    """A `RegionReader` over stored tiles. It also reads files that OpenSlide decodes wrongly."""

    name = "direct"

    def __init__(self, levels: Sequence[StoredTiles], fill: int) -> None:
        self._levels, self.fill = levels, fill
        self.levels_px = [level.size_px for level in levels]
        self.downsamples = [levels[0].size_px[0] / width for width, _ in self.levels_px]
        self._tile_loaders = [
            lru_cache(_compute_cache_capacity(level, 1) // 4)(level.load_tile) for level in levels
        ]

    def read(self, x_px: int, y_px: int, size: tuple[int, int], level: int = 0) -> Pixels:
        x, y = (round(origin / self.downsamples[level]) for origin in (x_px, y_px))
        stored = self._levels[level]
        region = stored.compose_region(x, y, size, 1, self.fill, self._tile_loaders[level])
        if level:  # Damage that is read as glass on a coarse level would hide intact tissue.
            for index in stored.find_overlapping(x, y, size):
                if index in stored.tile_errors:
                    raise DamagedRegionError(stored.tile_errors[index])
        return region

    def close(self) -> None:
        for level, loader in zip(self._levels, self._tile_loaders, strict=True):
            level.close()
            loader.cache_clear()


def is_aligned(stored: StoredTiles, grid: TileGrid) -> bool:
    """Whether each block of the grid's reduction lies within one stored tile."""
    return stored.is_regular_grid and not any(side % grid.reduction for side in stored.tile_px)


def _compute_cache_capacity(stored: StoredTiles, step: int) -> int:
    return max(_MAX_CACHE_BYTES * step**2 // (3 * stored.tile_px[0] * stored.tile_px[1]), 4)
