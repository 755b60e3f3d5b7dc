"""Macenko's fit, from a tile's moments and cumulative histograms, for the CPU and the GPU.

A pair of vectors is 6 consecutive values. For stains, haematoxylin is first and eosin second.
"""

import math

import numpy as np

from stainline.engine.common.arrays import Floats, Ints
from stainline.engine.preprocessing.histograms import compute_percentile, portable

# Fitted to normalization_template.jpg of KatherLab/preProcessing. Rows: haematoxylin, eosin.
REFERENCE_STAINS = np.array(
    [[0.5058744178, 0.7687761302, 0.3912471534], [0.0847373661, 0.8374781223, 0.5398610687]]
)
REFERENCE_P99 = np.array([2.9731103139, 1.3723966073])

MIN_DENSITY = 0.15
"""A pixel is stained if any channel's optical density is above this."""
LASSO_PENALTY = 0.01

MAX_ANGLE = 2.0
"""Angles are measured as y / (|x| + |y|), continued to +-2: atan2's order without its cost."""
MAX_CONCENTRATION = 9.6
"""The length of a black pixel's density vector."""

_MIN_P99 = 0.005
_MIN_SINE_SQUARED = 1e-4
"""Two stains within about half a degree are one colour, and cannot be separated."""
_JACOBI_SWEEP_COUNT = 5


@portable
def compute_density(level: int, pooled_counts: Ints) -> float:
    """Return the optical density of `level`, once the 90th percentile has been raised to white."""
    white = max(compute_percentile(pooled_counts, 256, 90.0, False), 1.0)
    return -math.log(min(max(math.floor(level * 255.0 / white), 1), 255) / 255)


@portable
def fit_stain_plane(moments: Floats, plane: Floats) -> bool:
    """Fill `plane` with the two leading axes of the stained pixels. Return whether it has any.

    `moments` is the lower triangle of their sum of v v^T, where v = (R, G, B, 1) as densities.
    """
    scatter, axes = np.zeros(9), np.zeros(9)
    for i in range(3):
        axes[4 * i] = 1
        for j in range(i + 1):
            offset = moments[6 + i] * moments[6 + j] / max(moments[9], 1.0)
            scatter[3 * i + j] = scatter[3 * j + i] = moments[i * (i + 1) // 2 + j] - offset
    for _ in range(_JACOBI_SWEEP_COUNT):
        for i in range(2):
            for j in range(i + 1, 3):  # This angle leaves the larger eigenvalue at i.
                angle = math.atan2(2 * scatter[3 * i + j], scatter[4 * i] - scatter[4 * j]) / 2
                _rotate_vectors(scatter, i, j, 3, angle)
                _rotate_vectors(scatter, 3 * i, 3 * j, 1, angle)
                _rotate_vectors(axes, 3 * i, 3 * j, 1, angle)
    for i in range(6):
        plane[i] = -axes[i] if axes[i // 3 * 3] < 0 else axes[i]
    return moments[9] >= 2


@portable
def _rotate_vectors(matrix: Floats, first: int, second: int, stride: int, angle: float) -> None:
    cosine, sine = math.cos(angle), math.sin(angle)
    for k in range(0, 3 * stride, stride):
        x, y = matrix[first + k], matrix[second + k]
        matrix[first + k] = cosine * x + sine * y
        matrix[second + k] = cosine * y - sine * x


@portable
def fit_stain_vectors(plane: Floats, angle_counts: Ints, bin_count: int, stains: Floats) -> bool:
    """Fill `stains` with unit vectors, and return whether they can be separated."""
    extremes = np.zeros(6)
    for i in range(2):
        position = compute_percentile(angle_counts, bin_count, 99.0 if i else 1.0, True)
        angle = (position / bin_count * 2 - 1) * MAX_ANGLE
        x = 1 - abs(angle)
        y = math.copysign(1 - abs(x), angle)
        for c in range(3):
            extremes[3 * i + c] = (x * plane[c] + y * plane[3 + c]) / math.hypot(x, y)
    for i in range(6):
        stains[i] = extremes[i if extremes[0] > extremes[3] else (i + 3) % 6]
    cosine = extremes[0] * extremes[3] + extremes[1] * extremes[4] + extremes[2] * extremes[5]
    return 1 - cosine * cosine >= _MIN_SINE_SQUARED


@portable
def fit_output_stains(concentration_counts: Ints, bin_count: int, output_stains: Floats) -> bool:
    """Fill in the output density of a unit of each stain, and return whether both are present.

    `concentration_counts` has `bin_count` bins for each stain.
    """
    for i in range(2):
        position = compute_percentile(concentration_counts[i * bin_count :], bin_count, 99.0, True)
        p99 = position * (MAX_CONCENTRATION / bin_count)
        if p99 < _MIN_P99:
            return False
        for c in range(3):
            output_stains[3 * i + c] = REFERENCE_P99[i] / p99 * REFERENCE_STAINS[i, c]
    return True
