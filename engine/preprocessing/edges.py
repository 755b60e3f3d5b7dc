"""The edge rule: a given fraction of a tile's pixels must be on a Canny edge.

A full Canny costs a quarter as much as the encoder. Pixels above its upper threshold are edges
regardless of hysteresis, and on tissue a few dozen rows contain enough of them to pass the rule.
"""

import cv2
import numpy as np
from numba import njit

from stainline.engine.common.arrays import Ints, Pixels

CANNY_LOW, CANNY_HIGH = 40, 100
TAN_22_5 = 13573
"""In units of 2**-15, as in OpenCV."""


def has_edges(tile: Pixels, min_count: int) -> bool:
    """Whether OpenCV's three-channel Canny would find at least `min_count` edge pixels."""
    if count_strong_edges(tile.reshape(len(tile), -1), min_count) >= min_count:
        return True
    return cv2.countNonZero(cv2.Canny(tile, CANNY_LOW, CANNY_HIGH)) >= min_count


@njit(cache=True, nogil=True)
def count_strong_edges(rows: Pixels, stop_count: int) -> int:
    """Count gradient maxima above the upper threshold, from the top, up to `stop_count`.

    `rows` is (height, 3 * width). The two outermost pixels on each side are excluded.
    """
    width = rows.shape[1] // 3 - 2
    per_channel = np.empty((2, 3 * width), np.int16)
    recent = np.empty((3, 3, width), np.int16)  # dx, dy and magnitude of the last three rows
    count = 0
    for y in range(1, len(rows) - 1):
        _apply_sobel(rows[y - 1], rows[y], rows[y + 1], per_channel[0], per_channel[1])
        _select_max_gradient(per_channel[0], per_channel[1], recent[y % 3])
        if y >= 3:
            count += _count_maxima(recent[(y - 2) % 3, 2], recent[(y - 1) % 3], recent[y % 3, 2])
            if count >= stop_count:
                break
    return count


@njit(cache=True, nogil=True)
def _apply_sobel(above: Pixels, row: Pixels, below: Pixels, dx: Ints, dy: Ints) -> None:
    for i in range(len(dx)):
        falling = np.int16(below[i + 6]) - np.int16(above[i])
        rising = np.int16(above[i + 6]) - np.int16(below[i])
        dx[i] = falling + rising + 2 * (np.int16(row[i + 6]) - np.int16(row[i]))
        dy[i] = falling - rising + 2 * (np.int16(below[i + 3]) - np.int16(above[i + 3]))


@njit(cache=True, nogil=True)
def _select_max_gradient(dx: Ints, dy: Ints, gradient: Ints) -> None:
    best_x, best_y, magnitude = gradient[0], gradient[1], gradient[2]
    for i in range(len(magnitude)):
        x = y = best = np.int16(-1)
        for channel in range(3):
            channel_x, channel_y = dx[3 * i + channel], dy[3 * i + channel]
            strength = np.int16(abs(channel_x) + abs(channel_y))
            if strength > best:
                x, y, best = channel_x, channel_y, strength
        best_x[i], best_y[i], magnitude[i] = x, y, best


@njit(cache=True, nogil=True)
def _count_maxima(above: Ints, gradient: Ints, below: Ints) -> int:
    """Canny's non-maximum suppression with OpenCV's ties, free of branches so it vectorises."""
    dx, dy, row = gradient[0], gradient[1], gradient[2]
    count = np.int32(0)
    for i in range(len(row) - 2):
        m, x, y = row[i + 1], dx[i + 1], dy[i + 1]
        rise = np.int32(abs(y) << 15)
        horizontal = rise < np.int32(abs(x) * TAN_22_5)
        vertical = rise > np.int32(abs(x) * (TAN_22_5 + (1 << 16)))
        diagonal, opposed = ~horizontal & ~vertical, (x ^ y) < 0
        peak = (
            horizontal & (m > row[i]) & (m >= row[i + 2])
            | vertical & (m > above[i + 1]) & (m >= below[i + 1])
            | diagonal & opposed & (m > above[i + 2]) & (m > below[i])
            | diagonal & ~opposed & (m > above[i]) & (m > below[i + 2])
        )
        count = np.int32(count + (peak & (m > CANNY_HIGH)))
    return int(count)
