"""Synthetic images with the colours, scale and texture of H&E, but no biological meaning."""

import cv2
import numpy as np
from scipy import fft  # Its float32 transform is several times faster than NumPy's.

from stainline.engine.common.arrays import Floats, Pixels

GLASS_LEVEL = 244

_STAIN_VECTORS = np.array([[0.65, 0.70, 0.29], [0.10, 0.95, 0.29]])


def generate_tissue(
    seed: int,
    *,
    side_px: int = 1024,
    mpp: float = 0.5,
    lymphocyte_density: float = 0.3,
    cellularity: float = 1.0,
) -> Pixels:
    """Return a square texture that can be tiled seamlessly.

    `lymphocyte_density`, from 0 to 1, adds small dark nuclei. `cellularity` scales the number of
    large nuclei: 1 represents tumour, and a value near 0 stroma.
    """
    rng = np.random.default_rng(seed)
    area_um2 = (side_px * mpp) ** 2
    squared_frequencies = fft.fftfreq(side_px)[:, None] ** 2 + fft.rfftfreq(side_px) ** 2

    def generate_noise(size_um: float) -> Floats:
        """Smooth noise of unit variance, with details about `size_um` across."""
        damping = np.exp(-squared_frequencies * (2 * size_um / mpp) ** 2).astype(np.float32)
        white = rng.standard_normal((side_px, side_px), np.float32)
        noise: Floats = fft.irfft2(fft.rfft2(white) * damping, white.shape)
        return noise / noise.std()

    nuclei = np.zeros((side_px, side_px), np.float32)
    for per_um2, radius_um, darkness in (
        (0.003 * cellularity, 3.6, 0.8),
        (0.008 * lymphocyte_density, 2.2, 1.7),
    ):
        for x, y, long, short, angle, intensity in rng.random((int(per_um2 * area_um2), 6)):
            axes = (
                round(radius_um * (0.9 + 0.5 * long) / mpp),
                round(radius_um * (1 - 0.4 * short) / mpp),
            )
            centre = (int(x * side_px), int(y * side_px))
            level = darkness * (0.7 + 0.6 * intensity)
            cv2.ellipse(nuclei, centre, axes, 180 * angle, 0, 360, level, -1)
    grain, regions = generate_noise(1.5), generate_noise(40)
    tissue_mask = np.clip(4 * (generate_noise(25) + 1.2), 0, 1)  # About a tenth is lumen.
    haematoxylin = cv2.GaussianBlur(nuclei, (0, 0), 0.35 / mpp) * (1 + 0.2 * grain) + 0.08
    eosin = np.maximum(0.5 + 0.15 * regions + 0.14 * generate_noise(4) + 0.08 * grain, 0.03)
    eosin *= nuclei == 0
    stains = (_STAIN_VECTORS + rng.normal(0, 0.03, (2, 3))) * rng.uniform(0.85, 1.2, (2, 1))
    concentrations = np.stack([haematoxylin, eosin + 0.1], axis=-1) * tissue_mask[..., None]
    levels = GLASS_LEVEL * np.exp(-concentrations @ stains.astype(np.float32))
    return np.clip(levels, 0, 255).astype(np.uint8)
