"""Cumulative histograms, and percentiles computed from them without sorting."""

import numpy as np
from numba import njit

from stainline.engine.common.arrays import Ints, Pixels

portable = njit(cache=True, nogil=True, error_model="numpy")
"""Marks a function that also runs on a GPU. `gpu/transpiler.py` lists the allowed syntax."""


@njit(cache=True, nogil=True)
def count_levels(pixels: Pixels) -> Ints:
    """Return the cumulative histograms of R, G and B, as 3 x 256 consecutive bins."""
    counts, values = np.zeros(3 * 256, np.int32), pixels.ravel()
    red, green, blue = counts[:256], counts[256:512], counts[512:]
    for i in range(len(values) // 3):
        red[values[3 * i]] += 1
        green[values[3 * i + 1]] += 1
        blue[values[3 * i + 2]] += 1
    for channel in (red, green, blue):
        accumulate_counts(channel)
    return counts


@njit(cache=True, nogil=True)
def accumulate_counts(counts: Ints) -> Ints:
    """Make a histogram cumulative, in place."""
    total = 0
    for i in range(len(counts)):
        total += counts[i]
        counts[i] = total
    return counts


@portable
def compute_percentile(counts: Ints, bin_count: int, percent: float, interpolate: bool) -> float:
    """Return NumPy's linear percentile of a cumulative histogram, in units of bins.

    With `interpolate`, samples are evenly spaced within their bin. Otherwise all are at its start.
    """
    rank = percent / 100 * (counts[bin_count - 1] - 1)
    lower = _locate_rank(counts, bin_count, int(rank), interpolate)
    upper = _locate_rank(counts, bin_count, int(rank) + 1, interpolate)
    return lower + (rank - int(rank)) * (upper - lower)


@portable
def _locate_rank(counts: Ints, bin_count: int, rank: int, interpolate: bool) -> float:
    """Return the position of sample `rank`, by binary search."""
    low, high = 0, bin_count - 1
    while low < high:
        middle = (low + high) // 2
        if counts[middle] > rank:
            high = middle
        else:
            low = middle + 1
    preceding = counts[low - 1] if low else 0
    offset = (rank - preceding + 0.5) / max(counts[low] - preceding, 1)
    return low + (offset if interpolate else 0.0)
