"""QC's error rates, on mosaics of H&E images with and without injected faults."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

from stainline.benchmarks.synthetic.formats.tiffs import write_aperio
from stainline.engine.common.arrays import Pixels
from stainline.engine.common.errors import StainlineError
from stainline.engine.inputs.discovery import find_sources
from stainline.engine.scoring.in_process import InProcessScorer
from stainline.export.synthetic import GLASS_LEVEL
from stainline.models.qc.tumour import build_mosaic

FAULTS = {
    "glass": ("no tissue", "choose another block"),
    "crumb": ("too little tissue", "choose another block"),
    "noise": ("noise", "rescan"),
    "pink noise": ("noise", "rescan"),
    "half blurred": ("out of focus", "rescan"),
    "blurred": ("out of focus", "rescan"),
    "immunostain": ("not H&E", "scan an H&E section"),
    "mostly negative immunostain": ("not H&E", "scan an H&E section"),
    "haematoxylin only": ("not H&E", "scan an H&E section"),
    "red and blue swapped": ("channels appear to be swapped", "rescan"),
    "fluorescence": ("as fluorescence is", "scan an H&E section"),
}
"""For each fault, the expected phrase in `reason` and the expected QC action."""
OTHER_STAINS = ("immunostain", "mostly negative immunostain", "haematoxylin only", "fluorescence")
"""The faults for which a slide is excluded from its case. Any other must block the case."""

_SIDE_PX = 11 * 512
_STAIN_VECTORS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]], np.float32)
"""Ruifrok and Johnston's haematoxylin, eosin and DAB."""


def inject_fault(section: Pixels, fault: str) -> Pixels:
    """Return `section` with one of `FAULTS`. Other stains are derived by stain deconvolution."""
    pixels, rng, half = section.copy(), np.random.default_rng(0), len(section) // 2
    if fault in ("glass", "crumb"):
        pixels[2048 * (fault == "crumb") :] = pixels[:, 1024:] = GLASS_LEVEL
    elif fault == "noise":
        pixels = rng.integers(0, 256, section.shape, np.uint8)
    elif fault == "pink noise":
        noise = rng.integers(0, 100, (*section.shape[:2], 1), np.uint8)
        pixels = noise + np.array([150, 80, 140], np.uint8)
    elif fault == "red and blue swapped":
        pixels = section[..., ::-1].copy()
    elif "blurred" in fault:
        start = half * (fault == "half blurred")
        pixels[start:] = cv2.GaussianBlur(section[start:], (0, 0), 4)
    else:
        density = -np.log(section.clip(1) / np.float32(255))
        concentrations = (density @ np.linalg.pinv(_STAIN_VECTORS[:2])).clip(0)
        if fault == "fluorescence":
            return ((concentrations - 0.4).clip(0, 1) @ [[0, 30, 200], [0, 55, 0]]).astype(np.uint8)
        second_stain = _STAIN_VECTORS[2] if fault == "immunostain" else _STAIN_VECTORS[0] / 2
        if fault == "mostly negative immunostain":  # DAB in 5%, over a pale counterstain.
            concentrations[..., 0] = 0.5 * concentrations[..., 0] + 0.25 * concentrations[..., 1]
            concentrations[len(concentrations) // 20 :, :, 1] = 0
            second_stain = _STAIN_VECTORS[2]
        pixels = (
            255 * np.exp(-concentrations @ np.stack([_STAIN_VECTORS[0], second_stain]))
        ).astype(np.uint8)
    return pixels


@dataclass(frozen=True)
class QcTrial:
    tile_set_name: str
    fault: str
    status: str
    reason: str
    is_correct: bool


def run_qc_trials(
    bundle: Path, directories: Sequence[Path], *, mosaic_count: int
) -> Iterator[QcTrial]:
    """For each directory of H&E images, score fault-free mosaics and one with each fault."""
    rng = np.random.default_rng(0)
    with InProcessScorer(bundle) as scorer, TemporaryDirectory() as work_directory:
        for directory in directories:
            sources = [source for source in find_sources([directory]) if source.kind == "tiles"]
            files = [file for source in sources for file in source.files]
            if not files:
                raise StainlineError(f"{directory} has no tile images")
            for fault in ("",) * mosaic_count + (*FAULTS,):
                section = build_mosaic(files, _SIDE_PX, rng)
                pixels = inject_fault(section, fault) if fault else section
                result = scorer.score(write_aperio(Path(work_directory, "trial.svs"), pixels, 0.5))
                is_correct = (
                    not result.calls and FAULTS[fault][0] in result.reason if fault else result.ok
                )
                is_correct &= result.is_excluded == (fault in OTHER_STAINS)
                yield QcTrial(
                    directory.name, fault or "none", result.status, result.reason, is_correct
                )
