"""The stain check: whether a slide is H&E, a faulty H&E, or clearly another stain."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stainline.engine.features.sampling import TileSample, compute_wilson_bounds
from stainline.engine.preprocessing.tile_layout import TileMetrics
from stainline.engine.preprocessing.tile_metrics import STAIN_FIELDS
from stainline.engine.qc.quality import QcFinding

MIN_HUE_CORRELATION = -0.1

_NOISE_GRAIN = 0.85
_MIN_TISSUE_GRAIN = 0.12
_MAX_OTHER_STAIN_EOSIN_FRACTION = 0.06
"""JPEG noise alone gives an immunostain up to 4%."""
_MAX_OTHER_STAIN_HE_TILE_FRACTION = 0.02
_MIN_IMMUNOSTAIN_FRACTION = 0.7
_MIN_DAB_FRACTION = 0.1
_MAX_COUNTERSTAIN_CORRELATION = 0.15
_MAX_MIXED_DAB_CORRELATION = -0.5
_MIN_DARK_FRACTION = 0.1
_MIN_EMISSION_FRACTION = 0.005


def check_stain(tile_metrics: TileMetrics, sample: TileSample | None) -> QcFinding:
    """Check the scored tiles, if any, so that ink and dark borders elsewhere do not count."""
    scored = tile_metrics.scored
    measures = tile_metrics.values[scored] if scored.any() else tile_metrics.values
    if not measures["stained"].sum():
        return QcFinding("stain", "not checked", "nothing is stained")
    noisy_fraction = float(np.mean(measures["grain"] > _NOISE_GRAIN))
    if scored.any() and compute_wilson_bounds(noisy_fraction, len(measures), sample)[1] >= 0.5:
        return QcFinding("stain", "failed", "not H&E: the image is noise", "rescan")
    eosin, dark = (_compute_stained_fraction(measures, name) for name in ("eosin", "dark"))
    if compute_wilson_bounds(min(eosin, 1 - dark), len(measures), sample)[0] > 0.5:
        if _is_channel_swapped(measures, sample):
            detail = "not H&E's colours: the red and blue channels appear to be swapped"
            return QcFinding("stain", "failed", detail, "rescan")
        detail = f"{eosin:.0%} of the stained area has the colours of H&E"
        return QcFinding("stain", "passed", detail)
    if not sample and (description := _identify_other_stain(tile_metrics.values)):
        detail = f"not H&E: {description}"
        return QcFinding("stain", "failed", detail, "scan an H&E section", other_stain=True)
    if dark > 0.3:
        detail = f"{dark:.0%} of it is black; it may be underexposed, inked, or fluorescence"
    else:
        detail = f"only {eosin:.0%} of it has eosin's colour; it may be faded, inked, or not H&E"
    return QcFinding("stain", "failed", f"not H&E's colours: {detail}", "scan an H&E section")


def _has_stain_measures(measures: NDArray[Any]) -> bool:
    return {*STAIN_FIELDS} <= {*(measures.dtype.names or ())}


def _compute_stained_fraction(measures: NDArray[Any], name: str) -> float:
    """Return the measure as a fraction of the stained area."""
    return float(measures[name].sum() / measures["stained"].sum())


def _is_channel_swapped(measures: NDArray[Any], sample: TileSample | None) -> bool:
    """For a `sample`, also true if the whole slide's mean may be below the limit."""
    if not _has_stain_measures(measures):
        return False
    values, weights = measures["hue_correlation"], measures["stained"] / measures["stained"].sum()
    mean = float(values @ weights)
    standard_error = float(np.linalg.norm(weights * (values - mean))) if sample else 0.0
    return not mean - 3 * standard_error >= MIN_HUE_CORRELATION


def _identify_other_stain(measures: NDArray[Any]) -> str:
    """Describe the stain, or return "" unless the slide is clearly not H&E.

    Such a slide does not block its case's rule-out. So this needs both the absence of eosin from
    all measured tiles, scored or not, and the presence of the other stain's colours.
    """
    if not _has_stain_measures(measures):
        return ""
    tissue = measures[measures["stained"] > 0.1]
    if not len(tissue) or np.mean(tissue["grain"] > _NOISE_GRAIN) >= 0.5:
        return ""
    if np.median(tissue["grain"]) < _MIN_TISSUE_GRAIN:  # Ink has no nuclei.
        return ""
    he_tile_fraction = np.mean(tissue["eosin"] > 0.25 * tissue["stained"])
    if (
        _compute_stained_fraction(measures, "eosin") > _MAX_OTHER_STAIN_EOSIN_FRACTION
        or he_tile_fraction > _MAX_OTHER_STAIN_HE_TILE_FRACTION
    ):
        return ""
    brown, counterstain, dark, emission = (
        _compute_stained_fraction(tissue, name)
        for name in ("brown", "counterstain", "dark", "emission")
    )
    correlation = np.average(tissue["hue_correlation"], weights=tissue["stained"])
    # A colour cast can give H&E either colour, but leaves its hue correlation positive.
    if brown + counterstain >= _MIN_IMMUNOSTAIN_FRACTION:
        if brown > _MIN_DAB_FRACTION and correlation < 0:
            return "it is brown, as an immunostain is"
        if brown <= _MIN_DAB_FRACTION and correlation < _MAX_COUNTERSTAIN_CORRELATION:
            return "it has haematoxylin and no eosin, as a negative immunostain has"
    if dark > _MIN_DARK_FRACTION and emission > _MIN_EMISSION_FRACTION:
        return "it is dark, as fluorescence is"
    if correlation < _MAX_MIXED_DAB_CORRELATION:
        return "its colours run from haematoxylin to DAB, as an immunostain's do"
    return ""
