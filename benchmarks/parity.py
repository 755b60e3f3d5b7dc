"""Comparison of the engine with the reference pipeline, stage by stage."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from stainline.benchmarks.baselines.reference import ReferencePipeline
from stainline.benchmarks.runner import BenchmarkConfig
from stainline.engine.bundle.manifest import MAX_FEATURE_ERROR, MAX_PROBABILITY_ERROR
from stainline.engine.common.errors import StainlineError
from stainline.engine.inference.encoder import compute_relative_error
from stainline.engine.inputs.discovery import find_single_source
from stainline.engine.preprocessing.tile_layout import TileLayout
from stainline.engine.results.cases import decide_slide
from stainline.engine.results.result import SlideResult
from stainline.engine.scoring.in_process import InProcessScorer

log = logging.getLogger(__name__)

_MAX_FP32_PROBABILITY_ERROR = 0.002


@dataclass(frozen=True)
class ParityRow:
    slide: str
    precision: str
    tiles: int
    tiles_differing: int
    """The number of tiles that only one of the two pipelines kept."""
    pixel_error: float
    """Mean absolute error of the encoder's input, in levels of 255, on the tiles that both kept."""
    tile_feature_error: float
    """The largest relative error of one of those tiles' feature vectors."""
    mean_feature_error: float
    probability_error: float | None
    calls_changed: int
    passed: bool


def measure_parity(config: BenchmarkConfig, slides: Sequence[Path]) -> Iterator[ParityRow]:
    """Compare at float32, and at the precision that `config` requests."""
    with config.create_scorer(precision="fp32") as fp32, config.create_scorer() as requested:
        fp32.info.require_encoder()
        scorers = [fp32] if str(requested) == str(fp32) else [fp32, requested]
        reference = ReferencePipeline(fp32.bundle, config.weights)
        for slide in slides:
            log.info("Comparing %s", slide.name)
            yield from _compare_slide(scorers, reference, slide)


def _compare_slide(
    scorers: list[InProcessScorer], reference: ReferencePipeline, slide: Path
) -> Iterator[ParityRow]:
    results = [
        s.score(slide, clinical=reference.clinical_values, rescore=False)
        if s.heads
        else s.extract(slide)
        for s in scorers
    ]
    if not results[0].ok:
        raise StainlineError(f"cannot compare {slide}: {results[0].reason}")
    expected = reference.score_slide(slide, scorers[0].config.mpp)
    expected_calls = _compute_calls(results[0], expected.probabilities)
    for scorer, result in zip(scorers, results, strict=True):
        if not result.features:
            raise StainlineError(f"cannot compare {slide} at a lower precision: {result.reason}")
        values = result.features.values.astype(np.float32)
        engine_tiles = _index_by_origin(result.features.layout, values)
        is_common = [origin in engine_tiles for origin in expected.origins]
        if not any(is_common):
            raise StainlineError(f"the engine and the reference have no tile of {slide} in common")
        common_values = np.stack([engine_tiles[o] for o in compress(expected.origins, is_common)])
        mean_error = compute_relative_error(values.mean(axis=0), expected.features.mean(axis=0))
        errors = [abs(result.probabilities[c] - p) for c, p in expected.probabilities.items()]
        limit = _MAX_FP32_PROBABILITY_ERROR if result.precision == "fp32" else MAX_PROBABILITY_ERROR
        yield ParityRow(
            slide.name,
            result.precision,
            len(engine_tiles),
            len(engine_tiles.keys() ^ expected.origins),
            _compute_pixel_error(scorer, reference, slide),
            compute_relative_error(common_values, expected.features[is_common]),
            mean_error,
            max(errors, default=None),
            len(_compute_calls(result, result.probabilities).items() - expected_calls.items()),
            passed=mean_error <= MAX_FEATURE_ERROR and all(error <= limit for error in errors),
        )


def _compute_calls(result: SlideResult, probabilities: dict[str, float]) -> dict[str, str]:
    """Return the calls that `probabilities` would give if they were exact, on a tumour slide."""
    exact = replace(result, probabilities=probabilities, score_error=0.0, tumour_confirmed=True)
    return decide_slide(exact).calls


def _compute_pixel_error(
    scorer: InProcessScorer, reference: ReferencePipeline, slide: Path
) -> float:
    assert scorer.pipeline
    pixels, layout = scorer.pipeline.extract_pixels(find_single_source(slide), scorer.config.mpp)
    engine_tiles = _index_by_origin(layout, pixels)
    errors = [
        np.abs(engine_tiles[origin].astype(np.int16) - expected).mean()
        for origin, expected in reference.iter_tiles(slide, scorer.config.mpp)
        if origin in engine_tiles
    ]
    return float(np.mean(errors))


def _index_by_origin(layout: TileLayout, rows: NDArray[Any]) -> dict[tuple[int, ...], NDArray[Any]]:
    assert layout.origins_px is not None
    return dict(zip(map(tuple, layout.origins_px.tolist()), rows, strict=True))
