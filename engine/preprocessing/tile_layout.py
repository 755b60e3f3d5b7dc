"""The positions and the QC metrics of an input's tiles."""

from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from stainline.engine.common.arrays import Floats, Ints, Mask


@dataclass(frozen=True)
class TileLayout:
    """Each field is None if it is not known."""

    origins_px: Ints | None = None
    """Level-0 top-left corners, (tiles, 2), x then y."""
    mpp: tuple[float, float] | None = None
    files: list[str] | None = None
    origins_um: Floats | None = None
    """Set instead of `origins_px` if a feature file has its coordinates in microns."""
    tile_px: tuple[int, int] | None = None
    tile_um: float | None = None

    def select_tiles(self, indices: list[int]) -> "TileLayout":
        return replace(
            self,
            origins_px=None if self.origins_px is None else self.origins_px[indices],
            files=None if self.files is None else [self.files[index] for index in indices],
            origins_um=None if self.origins_um is None else self.origins_um[indices],
        )


@dataclass(frozen=True)
class TileMetrics:
    """One record for each tile that is not glass, including those that a later rule dropped."""

    values: NDArray[Any]
    """A structured array, as `TileMetricsCollector` builds it."""
    scored: Mask
    layout: TileLayout
