"""The brightness rule: the medians of a tile's R, G and B must sum to at most a limit.

Histograms do not vectorise, but counting against a threshold does. A few rows give per-channel
limits that sum to the total, and on tissue one count shows that each median is within its limit.
"""

import numpy as np
from numba import njit

from stainline.engine.common.arrays import Ints, Pixels
from stainline.engine.preprocessing.histograms import compute_percentile, count_levels, portable


@portable
def compute_brightness(level_counts: Ints) -> int:
    """Return the truncated sum of the R, G and B medians, from the output of `count_levels`."""
    total = 0.0
    for channel in range(3):
        total += compute_percentile(level_counts[256 * channel :], 256, 50.0, False)
    return int(total)


def is_dark(tile: Pixels, limit: int) -> bool:
    sampled_counts = count_levels(tile[::32].copy()).reshape(3, 256)
    estimate = np.array([compute_percentile(row, 256, 50.0, False) for row in sampled_counts], int)
    limits = np.minimum(estimate + (limit - estimate.sum()) // 3, 255)
    if limits.min() >= 0 and _has_medians_within_limits(tile.reshape(len(tile), -1), limits):
        return True
    return compute_brightness(count_levels(tile)) <= limit


@njit(cache=True, nogil=True)
def _has_medians_within_limits(rows: Pixels, limits: Ints) -> bool:
    """Whether over half of each channel is at most its limit. `rows` is (height, 3 * width)."""
    row_limits, counts = np.empty(rows.shape[1], np.uint8), np.zeros(rows.shape[1], np.int32)
    for channel in range(3):
        row_limits[channel::3] = limits[channel]
    for y in range(len(rows)):
        row = rows[y]
        for x in range(len(row)):
            counts[x] += row[x] <= row_limits[x]
    return bool(min(counts[::3].sum(), counts[1::3].sum(), counts[2::3].sum()) > rows.size / 6)
