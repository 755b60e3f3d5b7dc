"""Replace a flat background colour with white, so that the tissue rules treat it as glass."""

from numba import njit

from stainline.engine.common.arrays import Pixels
from stainline.engine.preprocessing.histograms import portable

Colour = tuple[int, int, int]

_MAX_MATCH_DISTANCE = 2
_MIN_MATCH_COUNT = 16
_RINGING_DIVISOR = 5
"""A lossy codec's ringing stays within a fifth of the background's contrast with white."""


@portable
def whiten_line(
    values: Pixels, pixel_count: int, stride: int, red: int, green: int, blue: int
) -> None:
    """Whiten each run of pixels near the colour that has at least 16 matches of the colour itself.

    `values` starts at the first pixel of a row or column, whose pixels are `stride` bytes apart.
    """
    tolerance = (255 - min(red, green, blue)) // _RINGING_DIVISOR
    start, match_count = 0, 0
    for index in range(pixel_count + 1):
        distance = 255
        if index < pixel_count:
            offset = index * stride
            r, g, b = int(values[offset]), int(values[offset + 1]), int(values[offset + 2])
            distance = max(
                max(r - red, red - r), max(g - green, green - g), max(b - blue, blue - b)
            )
        if distance > tolerance:
            if match_count >= _MIN_MATCH_COUNT:
                for pixel in range(start, index):
                    for channel in range(3):
                        values[pixel * stride + channel] = 255
            start = index + 1
            match_count = 0
        elif distance <= _MAX_MATCH_DISTANCE:
            match_count += 1


@njit(cache=True, nogil=True)
def whiten_background(region: Pixels, colour: Colour) -> Pixels:
    """Return a copy of `region` after `whiten_line` on each row, and then on each column."""
    output = region.copy()
    height, width, values = region.shape[0], region.shape[1], output.ravel()
    for row in range(height):
        whiten_line(values[3 * width * row :], width, 3, *colour)
    for column in range(width):
        whiten_line(values[3 * column :], height, 3 * width, *colour)
    return output
