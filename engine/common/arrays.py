"""Type aliases for NumPy arrays, and the logistic function."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""RGB, (height, width, 3) and C-contiguous; a batch has an additional leading axis."""

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]


def compute_sigmoid(log_odds: Floats) -> Floats:
    """Unlike 1 / (1 + exp(-x)), this form cannot overflow."""
    return 0.5 + 0.5 * np.tanh(log_odds / 2)
