"""Colour and sharpness metrics for QC, from a subsample of each tile before stain normalisation.

The papers define no such metrics. docs/qc.md describes the data that these were tested on.
"""

import math
from collections.abc import Callable
from typing import cast

import cv2
import numpy as np
from numba import njit

from stainline.engine.common.arrays import Floats, Ints, Mask, Pixels
from stainline.engine.preprocessing.histograms import (
    accumulate_counts,
    compute_percentile,
    portable,
)
from stainline.engine.preprocessing.tile_layout import TileLayout, TileMetrics

SAMPLE_STEP_UM = 4.0
DENSITY_FIELDS = ("density_r", "density_g", "density_b")
"""The mean optical density of the stained pixels. Older feature files lack them."""
STAIN_FIELDS = ("hue_correlation", "counterstain", "emission")
"""Feature files of formats 1 and 2 lack them.

`hue_correlation` is the Pearson correlation of r - b with (r + b) / (r + g + b), over the stained
pixels' densities. It is positive in H&E, where pixels with less eosin are bluer, and swapping red
and blue negates it. `counterstain` is the share of pixels with haematoxylin but no eosin, and
`emission` the share with the bright saturated colour of a fluorophore."""
METRICS_DTYPE = np.dtype(
    [
        (name, np.float32)
        for name in (
            *("stained", "eosin", "brown", "dark", "pen", "red", "fold"),  # Shares of the tile
            *("laplacian", "grain", "sharpness", *DENSITY_FIELDS, *STAIN_FIELDS, "matter"),
        )
    ]
)
"""`grain` is the mean squared difference of pixels 2 apart, divided by that of pixels 8 apart: 1
for noise, and 1/16 for a linear gradient. `sharpness` is the same ratio after subtracting the
difference of adjacent pixels, which removes sensor noise. `matter` is the share of pixels that the
bundle's U-Net accepts, or NaN if the bundle has none."""
METRIC_COUNT = METRICS_DTYPE.itemsize // 4

_DENSITY_TABLE = -np.log(np.arange(256).clip(1) / 255).astype(np.float32)
BAND_STEP_PX = 15
"""Coprime with 8, so that the bands cover every row offset within a JPEG block."""
_CONTRAST_FLOOR = 20
"""In squared grey levels. Added to the divisor, so a low-contrast tile has a sharpness near 0."""
TISSUE_BRIGHTNESS = 660
"""The sum of R, G and B below which a pixel counts towards the tissue's median brightness."""

# The indices of a tile's sums. Those before _COUNTERSTAIN are also indices of its metrics.
_STAINED, _EOSIN, _BROWN, _DARK, _PEN, _RED, _FOLD, _COUNTERSTAIN, _EMISSION = range(9)
_R, _G, _B, _V, _UU, _VV, _UV = range(9, 16)
_BAND_PIXELS, _LAPLACIAN, _LAPLACIAN_SQUARED, _DIFF_1, _DIFF_2, _DIFF_8, SUM_COUNT = range(16, 23)


class TileMetricsCollector:
    """Collects the tile metrics of one input. It is thread-safe."""

    def __init__(self, matter_runner: Callable[[Pixels], list[Floats]] | None = None) -> None:
        self.matter_runner, self._values_by_index = matter_runner, dict[int, Floats]()

    def add_tile(self, index: int, tile: Pixels, tile_um: float) -> None:
        step, rows = get_subsampling(len(tile), tile_um)
        sample = np.ascontiguousarray(tile[::step, ::step])
        self.add_rows(np.array([index]), measure_tile(sample, tile[rows])[None], sample[None])

    def add_rows(self, indices: Ints, rows: Floats, samples: Pixels | None) -> None:
        """Add measured tiles. Their `samples` are needed only if there is a `matter_runner`."""
        rows[:, -1] = np.nan
        if (run := self.matter_runner) and samples is not None:
            rows[:, -1] = [(run(pad_for_unet(sample)[None])[0] > 0).mean() for sample in samples]
        self._values_by_index.update(zip(indices.tolist(), rows, strict=True))

    def remove_rows(self, indices: Ints) -> None:
        for index in indices.tolist():
            self._values_by_index.pop(index, None)

    def build_metrics(self, layout: TileLayout, kept: Mask) -> TileMetrics:
        order = sorted(self._values_by_index)
        values = np.array([self._values_by_index[index] for index in order], np.float32).ravel()
        return TileMetrics(values.view(METRICS_DTYPE), kept[order], layout.select_tiles(order))


def get_subsampling(side_px: int, tile_um: float) -> tuple[int, Ints]:
    """Return the step between sampled pixels, and the row indices of the three-row bands."""
    rows = np.arange(1, side_px - 1, BAND_STEP_PX)[:, None] + (-1, 0, 1)
    step = max(round(SAMPLE_STEP_UM * side_px / tile_um), 1)
    return step, rows.ravel() if rows.size else np.arange(1)


def pad_for_unet(sample: Pixels) -> Pixels:
    """Pad each side to a multiple of 4, because the U-Net halves its input twice."""
    return np.pad(sample, [(0, -len(sample) % 4), (0, -sample.shape[1] % 4), (0, 0)], "edge")


def measure_tile(sample: Pixels, bands: Pixels) -> Floats:
    """Return the fields of `METRICS_DTYPE`, from the pixels that `get_subsampling` selects."""
    sample, row = np.ascontiguousarray(sample), np.full(METRIC_COUNT, np.nan, np.float32)
    smooth, grey = cv2.medianBlur(sample, 5), cv2.cvtColor(bands, cv2.COLOR_RGB2GRAY)
    _measure_pixels(sample, cast(Pixels, smooth), cast(Pixels, grey), row)
    return row


@njit(cache=True, nogil=True)
def _measure_pixels(sample: Pixels, smooth: Pixels, grey: Pixels, row: Floats) -> None:
    sums, counts = np.zeros(SUM_COUNT), np.zeros(3 * 256, np.int32)
    for y in range(0, smooth.shape[0], 4):
        for x in range(0, smooth.shape[1], 4):
            counts[smooth[y, x].sum()] += 1
    fold_limit = compute_fold_limit(accumulate_counts(counts))
    raw_values, smooth_values = sample.ravel(), smooth.ravel()
    for i in range(0, sample.size, 3):
        add_stain_sums(raw_values[i], raw_values[i + 1], raw_values[i + 2], sums)
        add_artefact_sums(
            smooth_values[i], smooth_values[i + 1], smooth_values[i + 2], fold_limit, sums
        )
    for y in range(1, len(grey) - 1, 3):
        add_sharpness_sums(grey[y - 1], grey[y], grey[y + 1], 0, grey.shape[1], sums)
    compute_metrics(sums, sample.size // 3, row)


@portable
def compute_fold_limit(brightness_counts: Ints) -> float:
    """Return a fold's maximum R + G + B, from their cumulative histogram on every fourth pixel."""
    if not brightness_counts[TISSUE_BRIGHTNESS - 1]:
        return 0.0
    return min(210.0, 0.47 * compute_percentile(brightness_counts, TISSUE_BRIGHTNESS, 50.0, False))


@portable
def add_stain_sums(red: int, green: int, blue: int, sums: Floats) -> None:
    r, g, b = _DENSITY_TABLE[red], _DENSITY_TABLE[green], _DENSITY_TABLE[blue]
    if max(r, g, b) <= 0.2:
        return
    # The signed distance from the plane of Ruifrok and Johnston's haematoxylin and DAB.
    residual = 0.712 * g - 0.633 * r - 0.302 * b
    sums[_STAINED] += 1
    sums[_EOSIN] += residual > 0.04 * g and g > 0.9 * b and g > r
    sums[_BROWN] += b > 1.1 * g and g > r
    sums[_DARK] += min(r, g, b) > 2.3
    sums[_COUNTERSTAIN] += r > 1.25 * b and -0.35 * g < residual <= 0.04 * g
    sums[_EMISSION] += min(r, g, b) < 1.0 and max(r, g, b) > 2.3
    u, v = np.float64(r - b), np.float64((r + b) / (r + g + b))
    sums[_R] += r
    sums[_G] += g
    sums[_B] += b
    sums[_V] += v
    sums[_UU] += u * u
    sums[_VV] += v * v
    sums[_UV] += u * v


@portable
def add_artefact_sums(red: int, green: int, blue: int, fold_limit: float, sums: Floats) -> None:
    """Takes a pixel of the median-filtered sample, which has no single nuclei or red cells."""
    r, g, b = np.int32(red), np.int32(green), np.int32(blue)
    chroma = max(r, g, b) - min(r, g, b)
    if g > r + 12 or (r + g + b < 200 and chroma < 12):  # Green, blue or black.
        sums[_PEN] += 1
    elif r > 130 and r > 2.2 * max(g, b):
        sums[_RED] += 1
    elif r + g + b < fold_limit:
        sums[_FOLD] += 1


@portable
def add_sharpness_sums(
    above: Pixels, row: Pixels, below: Pixels, start: int, stop: int, sums: Floats
) -> None:
    """Add the pixels of a band of grey rows from `start` + 1 to `stop` - 9."""
    # `diff_N` is the sum of squared differences of pixels N apart.
    total, squares, diff_1, diff_2, diff_8 = 0, 0, 0, 0, 0
    for x in range(start + 1, stop - 8):
        centre = np.int32(row[x])
        laplacian = np.int32(above[x]) + below[x] + row[x - 1] + row[x + 1] - 4 * centre
        total += laplacian
        squares += laplacian * laplacian
        diff_1 += (row[x + 1] - centre) ** 2
        diff_2 += (row[x + 2] - centre) ** 2
        diff_8 += (row[x + 8] - centre) ** 2
    sums[_BAND_PIXELS] += max(stop - start - 9, 0)
    sums[_LAPLACIAN] += total
    sums[_LAPLACIAN_SQUARED] += squares
    sums[_DIFF_1] += diff_1
    sums[_DIFF_2] += diff_2
    sums[_DIFF_8] += diff_8


@portable
def compute_metrics(sums: Floats, pixel_count: int, row: Floats) -> None:
    """Fill `row` with the fields of `METRICS_DTYPE`, except `matter`."""
    for i in range(_COUNTERSTAIN):
        row[i] = sums[i] / pixel_count
    count, diff_1 = max(sums[_BAND_PIXELS], 1.0), sums[_DIFF_1]
    row[7] = sums[_LAPLACIAN_SQUARED] / count - (sums[_LAPLACIAN] / count) ** 2
    row[8] = sums[_DIFF_2] / max(sums[_DIFF_8], 1.0)
    row[9] = (sums[_DIFF_2] - diff_1) / (max(sums[_DIFF_8] - diff_1, 0.0) + _CONTRAST_FLOOR * count)
    count = max(sums[_STAINED], 1.0)
    for channel in range(3):
        row[10 + channel] = sums[_R + channel] / count
    sum_u, sum_v = sums[_R] - sums[_B], sums[_V]
    variances = (sums[_UU] - sum_u * sum_u / count) * (sums[_VV] - sum_v * sum_v / count)
    covariance = sums[_UV] - sum_u * sum_v / count
    row[13] = covariance / math.sqrt(variances) if variances > 1e-6 else 0.0
    row[14] = sums[_COUNTERSTAIN] / pixel_count
    row[15] = sums[_EMISSION] / pixel_count
