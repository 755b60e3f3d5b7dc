"""Classification of tiles as tissue, blur, ink or fold, from their metrics."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from stainline.engine.common.arrays import Floats, Mask
from stainline.engine.preprocessing.tile_layout import TileMetrics

LOW_LAPLACIAN = 80
"""From Niehues et al. Sharp scans at 1 um/px are also below it, so it fails no tile by itself."""

_MIN_SHARPNESS, _MIN_SUSPECT_SHARPNESS = 0.08, 0.12
_MIN_ARTEFACT_FRACTION = 0.02
_RED_STAIN_FRACTION = 0.2


def is_tissue(tile_metrics: TileMetrics) -> Mask:
    """Uses only colour, which blur does not change."""
    metrics = tile_metrics.values
    return (metrics["eosin"] > 0.25) & (metrics["pen"] < 0.5)


def is_blurred(tile_metrics: TileMetrics) -> Mask:
    """Tissue with low sharpness. The limit is higher for unscored tiles and low Laplacians."""
    metrics, tissue = tile_metrics.values, is_tissue(tile_metrics)
    upper_quartile = np.percentile(metrics["laplacian"][tissue], 75) if tissue.any() else 0
    is_low = metrics["laplacian"] < min(LOW_LAPLACIAN, upper_quartile / 10)
    min_sharpness = np.where(is_low | ~tile_metrics.scored, _MIN_SUSPECT_SHARPNESS, _MIN_SHARPNESS)
    return tissue & (metrics["sharpness"] < min_sharpness)


def is_rejected(tile_metrics: TileMetrics) -> Mask:
    """Whether the U-Net finds matter in under half of the stained area. False without a U-Net."""
    return tile_metrics.values["matter"] < tile_metrics.values["stained"] / 2


def compute_pen_fractions(tile_metrics: TileMetrics) -> Floats:
    """Deep red counts as ink only if it is rare on the slide, as eosin can have that colour."""
    metrics = tile_metrics.values
    red_is_ink = metrics["red"].sum() < _RED_STAIN_FRACTION * metrics["stained"].sum()
    return metrics["pen"] + metrics["red"] * red_is_ink


def classify_tiles(tile_metrics: TileMetrics) -> NDArray[np.str_]:
    """Return each tile's kind: the first of these that applies, else `empty`."""
    masks = {
        "pen": compute_pen_fractions(tile_metrics) >= _MIN_ARTEFACT_FRACTION,
        "blurred": is_blurred(tile_metrics),
        "fold": tile_metrics.values["fold"] >= _MIN_ARTEFACT_FRACTION,
        "artefact": is_rejected(tile_metrics) & is_tissue(tile_metrics),
        "tissue": tile_metrics.scored | is_tissue(tile_metrics),
    }
    return np.select(list(masks.values()), list(masks), "empty")


def measure_largest_region(tile_metrics: TileMetrics, mask: Mask) -> int:
    """Return the tile count of the largest 8-connected region; 0 if positions are unknown."""
    layout = tile_metrics.layout
    if layout.origins_px is None or layout.tile_px is None or not mask.any():
        return 0
    cells = layout.origins_px[mask] // layout.tile_px
    grid = np.zeros(cells.max(axis=0) + 1, np.uint8)
    grid[*cells.T] = 1
    return int(cv2.connectedComponentsWithStats(grid)[2][1:, cv2.CC_STAT_AREA].max())


def format_qc_columns(tile_metrics: TileMetrics) -> dict[str, Sequence[Any]]:
    """Return the columns of qc.csv that follow the tile's position."""
    metrics, pen = tile_metrics.values, compute_pen_fractions(tile_metrics)
    arrays = {"laplacian": metrics["laplacian"], "pen": pen, "fold": metrics["fold"]}
    return {
        "kind": classify_tiles(tile_metrics).tolist(),
        "scored": tile_metrics.scored.astype(int).tolist(),
        **{name: [f"{value:.4g}" for value in array.tolist()] for name, array in arrays.items()},
    }
