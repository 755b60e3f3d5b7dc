"""Resampling: Pillow's antialiased filters, bit for bit at a quarter of the cost, and block means.

Pillow filters horizontally, then vertically, rounding to 8 bits each time. Only vertical filtering
vectorises, so both passes here are vertical, each on a transposed image.
"""

from functools import lru_cache
from typing import cast

import cv2
import numpy as np
from numba import njit

from stainline.engine.common.arrays import Floats, Ints, Pixels
from stainline.engine.common.choices import ResizeFilter

FRACTION_BITS = 22
NO_CROP = slice(None)


def resize_image(pixels: Pixels, side_px: int, kind: ResizeFilter, crop: slice = NO_CROP) -> Pixels:
    """Match `PIL.Image.resize`, except on tall images, where Pillow may swap the two passes.

    Only the output's rows and columns in `crop` are computed and returned.
    """
    if pixels.shape[:2] == (side_px, side_px):
        return np.ascontiguousarray(pixels[crop, crop])
    for _ in range(2):
        rows = cast(Pixels, cv2.transpose(pixels))
        starts, weights = (taps[crop] for taps in compute_filter_taps(len(rows), side_px, kind))
        pixels = np.empty((len(starts), rows.shape[1], 3), np.uint8)
        _filter_vertically(
            rows.reshape(len(rows), -1), starts, weights, pixels.reshape(len(starts), -1)
        )
    return pixels


def compute_block_means(pixels: Pixels, factor: int) -> Pixels:
    """The mean of each `factor` x `factor` block; both sides must be multiples of it."""
    if factor == 1:
        return pixels
    size = (pixels.shape[1] // factor, pixels.shape[0] // factor)
    return cast(Pixels, cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))


def compute_cubic_weights(distances: Floats, *, a: float) -> Floats:
    """The weight at distances up to 2. Pillow has a = -0.5, and OpenCV -0.75."""
    return np.where(
        distances < 1,
        ((a + 2) * distances - (a + 3)) * distances * distances + 1,
        a * (distances - 1) * (distances - 2) ** 2,
    )


@lru_cache(maxsize=64)
def compute_filter_taps(source_px: int, target_px: int, kind: ResizeFilter) -> tuple[Ints, Ints]:
    """For each output pixel, its first source pixel and the fixed-point weights from there on."""
    scale = source_px / target_px
    stretch = max(scale, 1.0)
    support = stretch * (1 if kind == "bilinear" else 2)
    centres = (np.arange(target_px) + 0.5) * scale
    starts = np.maximum(centres - support + 0.5, 0).astype(np.int64)
    sources = starts[:, None] + np.arange(2 * int(np.ceil(support)) + 1)
    distances = np.abs(sources + 0.5 - centres[:, None]) / stretch
    weights = (
        np.maximum(1 - distances, 0)
        if kind == "bilinear"
        else compute_cubic_weights(distances, a=-0.5)
    )
    weights *= (distances < 2) & (sources < source_px)
    weights *= (1 << FRACTION_BITS) / weights.sum(axis=1, keepdims=True)
    return starts, (weights + np.copysign(0.5, weights)).astype(np.int32)


@njit(cache=True, nogil=True)
def _filter_vertically(source: Pixels, starts: Ints, weights: Ints, target: Pixels) -> None:
    total = np.empty(source.shape[1], np.int32)
    for y in range(len(target)):
        total[:] = 1 << (FRACTION_BITS - 1)
        for k in range(weights.shape[1]):
            weight = weights[y, k]
            if weight:  # Also keeps the last rows from reading past the image.
                row = source[starts[y] + k]
                for x in range(len(total)):
                    total[x] += weight * row[x]
        target_row = target[y]
        for x in range(len(total)):
            level = np.int32(total[x] >> FRACTION_BITS)
            target_row[x] = min(max(level, np.int32(0)), np.int32(255))
