"""The QC checks and their limits. Only `MIN_AREA_MM2` is a published value."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from stainline.engine.common.arrays import Mask
from stainline.engine.features.feature_file import Features
from stainline.engine.features.sampling import TileSample, compute_wilson_bounds
from stainline.engine.features.tumour_estimate import TumourEstimate
from stainline.engine.preprocessing.tile_layout import TileMetrics
from stainline.engine.preprocessing.tile_metrics import DENSITY_FIELDS
from stainline.engine.qc import artefacts
from stainline.engine.qc.novelty import MAX_NOVELTY_DISTANCE
from stainline.engine.qc.quality import QcCheckName, QcFinding, QcResult
from stainline.engine.qc.stain import check_stain

MIN_AREA_MM2 = 6.27
"""MSIntuit's 500 tiles of 112 um."""
MAX_BLURRED_FRACTION = 0.3
MAX_BLURRED_REGION_FRACTION = 0.15

_SMALLEST_TILE_UM = 112.0
_MIN_REGION_TILES = 4
_SAMPLE_DISTANCE_FACTOR = 0.8


def run_qc_checks(
    features: Features,
    tumour: Mask | TumourEstimate | str,
    distances: Mapping[str, float],
    false_positive_rate: float = 0.0,
) -> QcResult:
    """Run all five checks. `distances` are the novelty distances by target.

    `tumour` is a mask of the scored tiles, an estimate, or the reason why there is neither.
    `false_positive_rate` applies to a mask; an estimate has its own. If `features` are a sample,
    the figures are extrapolated, and a check passes only if its confidence bound does.
    """
    metrics, usable, sample = features.tile_metrics, select_usable_tiles(features), features.sample
    tile_mm2 = _compute_tile_area(features)
    tissue_mm2 = float(usable.sum() * tile_mm2)
    note = "" if features.layout.tile_um else " (tiles of unknown size count as 112 um)"
    if isinstance(tumour, str):
        tumour_mm2, tumour_finding = None, QcFinding("tumour", "not checked", tumour)
    elif isinstance(tumour, TumourEstimate):
        tumour_mm2, tumour_finding = _check_tumour_estimate(features, tumour)
    else:
        positive_mm2 = float((usable & tumour).sum() * tile_mm2)
        tumour_mm2 = _subtract_false_positives(positive_mm2, tissue_mm2, false_positive_rate)
        tumour_finding = _check_area("tumour", tumour_mm2, tile_mm2, sample, note)
    findings = [
        check_stain(metrics, sample) if metrics else _mark_unmeasured("stain"),
        _check_focus(metrics, sample) if metrics else _mark_unmeasured("focus"),
        _check_area("tissue", tissue_mm2, tile_mm2, sample, note),
        tumour_finding,
        _check_novelty(distances, sample),
    ]
    figures = _summarise_metrics(metrics, tile_mm2) if metrics else {}
    return QcResult(findings, tissue_mm2, tumour_mm2, **figures)


def select_usable_tiles(features: Features) -> Mask:
    """Return the scored tiles that count towards an area: no duplicate, ink or artefact."""
    usable, metrics = _find_distinct_tiles(features), features.tile_metrics
    if metrics and metrics.scored.sum() == len(usable):  # Another tool may remove tiles.
        is_artefact = (metrics.values["pen"] >= 0.5) | artefacts.is_rejected(metrics)
        usable &= ~is_artefact[metrics.scored]
    return usable


def compute_required_count(
    features: Features, false_positive_rate: float, cells_per_tile: int = 1
) -> int:
    """Return how many positive cells of the usable tiles show `MIN_AREA_MM2` of tumour.

    If the usable area is too small, this is the number of cells plus one.
    """
    tile_mm2 = _compute_tile_area(features)
    cell_count = int(select_usable_tiles(features).sum()) * cells_per_tile

    def bound_tumour_area(positive_count: int) -> float:
        tumour_count = _subtract_false_positives(positive_count, cell_count, false_positive_rate)
        return _bound_area(tumour_count / cells_per_tile * tile_mm2, tile_mm2, features.sample)

    return bisect_left(range(cell_count + 1), MIN_AREA_MM2, key=bound_tumour_area)


def _summarise_metrics(metrics: TileMetrics, tile_mm2: float) -> dict[str, Any]:
    """Return the fields of `QcResult` that need pixel measures."""
    values, tissue = metrics.values, artefacts.is_tissue(metrics)
    is_low = values["laplacian"][metrics.scored] < artefacts.LOW_LAPLACIAN
    figures: dict[str, Any] = {
        "blurred_share": float(artefacts.is_blurred(metrics).sum() / max(int(tissue.sum()), 1)),
        "low_laplacian_share": float(is_low.sum() / max(len(is_low), 1)),
        "pen_mm2": float(artefacts.compute_pen_fractions(metrics).sum() * tile_mm2),
        "fold_mm2": float(values["fold"].sum() * tile_mm2),
    }
    if tissue.any():
        figures["sharpness"] = float(np.median(values["sharpness"][tissue]))
    if tissue.any() and DENSITY_FIELDS[0] in (values.dtype.names or ()):
        figures["density_rgb"] = tuple(float(np.median(values[n][tissue])) for n in DENSITY_FIELDS)
    return figures


def _mark_unmeasured(check: QcCheckName) -> QcFinding:
    return QcFinding(check, "not checked", "the feature file has no pixel measures")


def _subtract_false_positives(positives: float, total: float, false_positive_rate: float) -> float:
    """Without this, the false positives of a large section would reach the minimum area."""
    return max(total - (total - positives) / (1 - false_positive_rate), 0.0)


def _compute_tile_area(features: Features) -> float:
    """Return the mm2 of the input that one scored tile represents."""
    tile_mm2 = ((features.layout.tile_um or _SMALLEST_TILE_UM) / 1000) ** 2
    return tile_mm2 / (features.sample.fraction if features.sample else 1)


def _bound_area(area_mm2: float, tile_mm2: float, sample: TileSample | None) -> float:
    """Return the lower confidence bound of an area that was extrapolated from `sample`."""
    if not sample:
        return area_mm2
    total_mm2 = sample.read_count * tile_mm2
    fraction = min(area_mm2 / total_mm2, 1)
    return total_mm2 * compute_wilson_bounds(fraction, sample.read_count, sample)[0]


def _check_tumour_estimate(
    features: Features, estimate: TumourEstimate
) -> tuple[float | None, QcFinding]:
    """Return the estimated area in mm2, and the finding, which uses its lower bound."""
    if not estimate.classified_count:
        return None, QcFinding("tumour", "not checked", "the tissue is under the minimum area")
    cell_mm2 = _compute_tile_area(features) / estimate.cells_per_tile
    fraction = estimate.positive_count / estimate.classified_count
    rate = estimate.false_positive_rate
    area_mm2 = _subtract_false_positives(fraction, 1, rate) * estimate.population_count * cell_mm2
    detail = (
        f"about {area_mm2:.1f} mm2 ({estimate.positive_count} of {estimate.classified_count} "
        "sampled tiles)"
    )
    if estimate.count_bounds[0] >= compute_required_count(features, rate, estimate.cells_per_tile):
        return area_mm2, QcFinding("tumour", "passed", detail)
    detail = f"too little tumour: {detail}, and {MIN_AREA_MM2} are needed"
    return area_mm2, QcFinding("tumour", "failed", detail, "choose another block")


def _find_distinct_tiles(features: Features) -> Mask:
    """Return a mask with one of each set of identical tile images."""
    if features.layout.files is None:
        return np.ones(len(features.values), bool)
    indices = {row.tobytes(): index for index, row in enumerate(features.values)}
    if features.sample and len(indices) < len(features.values):
        indices.clear()  # The number of duplicates cannot be extrapolated from a sample.
    return np.isin(np.arange(len(features.values)), [*indices.values()])


def _check_focus(metrics: TileMetrics, sample: TileSample | None) -> QcFinding:
    """Tiles that the U-Net rejects count as blurred, as in MSIntuit."""
    tissue = artefacts.is_tissue(metrics)
    blurred, tissue_count = artefacts.is_blurred(metrics), max(int(tissue.sum()), 1)
    rejected = artefacts.is_rejected(metrics) & tissue & ~blurred
    unusable = blurred | rejected
    fraction = unusable.sum() / tissue_count
    region_size = artefacts.measure_largest_region(metrics, unusable)
    detail = f"{fraction:.0%} of the tissue is blurred"
    detail += " or otherwise not matter" if rejected.any() else ""
    detail += f", {region_size / tissue_count:.0%} in one region" if region_size > 1 else ""
    is_large = region_size >= max(MAX_BLURRED_REGION_FRACTION * tissue_count, _MIN_REGION_TILES)
    if sample:  # A sample has no connected regions, so assume that all blur is in one.
        upper_bound = compute_wilson_bounds(fraction, tissue_count, sample)[1]
        is_large = upper_bound >= MAX_BLURRED_REGION_FRACTION
    if is_large or unusable.sum() >= MAX_BLURRED_FRACTION * tissue_count:
        return QcFinding("focus", "failed", f"out of focus: {detail}", "rescan")
    return QcFinding("focus", "passed", detail)


def _check_area(
    check: Literal["tissue", "tumour"],
    area_mm2: float,
    tile_mm2: float,
    sample: TileSample | None,
    note: str,
) -> QcFinding:
    if _bound_area(area_mm2, tile_mm2, sample) >= MIN_AREA_MM2:
        return QcFinding(check, "passed", f"{area_mm2:.1f} mm2{note}")
    detail = f"too little {check}: {area_mm2:.2f} mm2{note}, and {MIN_AREA_MM2} are needed"
    if check == "tissue" and not area_mm2:
        detail = "no tissue: there are no usable tiles"
    return QcFinding(check, "failed", detail, "choose another block")


def _check_novelty(distances: Mapping[str, float], sample: TileSample | None) -> QcFinding:
    if not distances:
        detail = "only attMIL heads record their training features"
        return QcFinding("features", "not checked", detail)
    name, distance = max(distances.items(), key=lambda item: item[1])
    detail = f"distance {distance:.1f}; the limit is {MAX_NOVELTY_DISTANCE:g}"
    if not distance <= MAX_NOVELTY_DISTANCE * (_SAMPLE_DISTANCE_FACTOR if sample else 1):
        detail = f"its features are unlike those that the {name} heads were trained on ({detail})"
        return QcFinding("features", "failed", detail, "do the usual test")
    return QcFinding("features", "passed", f"like those of the training ({detail})")
