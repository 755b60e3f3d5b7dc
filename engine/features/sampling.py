"""Sampling of an input's candidate tiles: the read order, and confidence bounds from a sample."""

import math
from dataclasses import dataclass

import numpy as np

from stainline.engine.common.arrays import Ints
from stainline.engine.preprocessing.tile_layout import TileLayout

_PLASTIC_RATIO, _GOLDEN_RATIO = 1.324717957244746, 1.618033988749895
_WILSON_Z = 3.0


@dataclass(frozen=True)
class TileSample:
    read_count: int
    candidate_count: int

    @property
    def fraction(self) -> float:
        return self.read_count / self.candidate_count


def compute_wilson_bounds(
    fraction: float, tile_count: int, sample: TileSample | None
) -> tuple[float, float]:
    """Return Wilson's interval for a `fraction` that was observed in `tile_count` sampled tiles."""
    if sample is None:
        return fraction, fraction
    k = _WILSON_Z**2 * (1 - sample.fraction) / max(tile_count, 1)
    centre, margin = fraction + k / 2, math.sqrt(k * fraction * (1 - fraction) + k * k / 4)
    return (centre - margin) / (1 + k), (centre + margin) / (1 + k)


def order_tiles(layout: TileLayout, tile_count: int, seed: int = 0) -> Ints:
    """Return an order of the candidates in which every prefix covers the slide evenly.

    Each cell's sort key is its value in the R2 sequence (Roberts 2018), plus a random offset. All
    cells are equally likely to be read, and gaps are as small as on a lattice, without its period.
    """
    origins = layout.origins_um if layout.origins_px is None else layout.origins_px
    sort_keys = np.arange(tile_count) / _GOLDEN_RATIO
    if origins is not None:
        cells = np.stack([np.unique(axis, return_inverse=True)[1] for axis in origins.T], axis=1)
        if cells.max(initial=0) < tile_count / 2:  # Else they are off-grid or collinear.
            sort_keys = cells[:, 0] / _PLASTIC_RATIO + cells[:, 1] / _PLASTIC_RATIO**2
    return np.argsort((sort_keys + np.random.default_rng(seed).random()) % 1, kind="stable")
