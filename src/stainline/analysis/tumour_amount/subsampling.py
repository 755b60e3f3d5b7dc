"""Scoring subsets of each slide's tumour tiles. It reads feature files, and decodes no slide."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from stainline.analysis.datasets.negatives import require_known_negatives
from stainline.analysis.datasets.reader import ScoreQuery, find_score_tables, read_score_rows
from stainline.analysis.datasets.rows import ScoredSlide, ScoreRow, has_reason_code
from stainline.analysis.datasets.sample import ExcludedRow, build_case, count_classes
from stainline.analysis.datasets.training_overlap import check_training_overlap
from stainline.analysis.tumour_amount.summary import (
    SubsetTrial,
    TumourAmountResult,
    summarise_trials,
)
from stainline.engine.bundle.calibration import get_lineage, select_target
from stainline.engine.common.arrays import Floats, Ints
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.features.feature_file import read_features
from stainline.engine.inference.heads import Head
from stainline.engine.inputs.discovery import strip_slide_suffix
from stainline.engine.qc.evaluator import TUMOUR_THRESHOLD
from stainline.engine.scoring.in_process import InProcessScorer

DEFAULT_AREAS_MM2 = tuple(round(tiles * 0.112**2, 3) for tiles in (10, 50, 500, 5000, 10_000))
"""The areas of the tile counts in the MSIntuit paper."""

_TILE_SCORE_TOLERANCE = 0.02
"""The largest mean change in tile scores that a different encoder precision can explain."""


@dataclass(frozen=True)
class _SlideTiles:
    features: Floats
    eligible_indices: Ints
    positions_px: Floats | None
    has_tumour_map: bool


def analyse_tumour_amount(
    bundle: Path,
    scores: Path,
    query: ScoreQuery,
    *,
    feature_directory: Path | None,
    target_name: str | None,
    areas_mm2: Sequence[float],
    draw_count: int,
    seed: int,
) -> tuple[TumourAmountResult, list[SubsetTrial]]:
    with InProcessScorer(bundle, device="cpu", qc=False) as scorer:
        target = select_target(scorer.bundle, target_name)
        recipe = scorer.bundle.manifest.space.recipe
        if target.clinical or not recipe:
            raise StainlineError(f"{bundle}: this needs image-only heads, and a known tile size")
        head = next(head for head in scorer.heads if head.target.name == target.name)
        has_labels = query.truth or query.clini_tables
        query = query.apply_target(target)
        query = query if has_labels else replace(query, truth="")
        tile_mm2, rng = (recipe.tile_um / 1000) ** 2, np.random.default_rng(seed)
        counts = sorted({max(round(area / tile_mm2), 1) for area in areas_mm2 or DEFAULT_AREAS_MM2})
        rows = read_score_rows(find_score_tables([scores], prefer_slides=True), query)
        cases = [build_case([row], query) for row in rows if not row.exclusion_reason]
        classes = count_classes(case.label for case in cases if case.label)
        source = f"{scores}: {query.truth}"
        require_known_negatives(classes, query.positive, query.negatives, source)
        if has_reason_code(ReasonCode.TRIAGE_ESTIMATE, rows):
            raise StainlineError(f"{scores} has triage's estimates; score without --triage")
        if not cases:
            raise StainlineError(f"{scores} has no scored slide")
        trials, tumour_map_flags = [], set()
        for case in cases:
            row, truth = case.rows[0], case.is_positive if case.label else None
            tiles = _load_slide_tiles(row, feature_directory, scorer, head)
            tumour_map_flags.add(tiles.has_tumour_map)
            for draw, indices in _draw_subsets(tiles, counts, draw_count, rng):
                bag, _ = head(tiles.features[indices], scorer.pool)
                score = bag.compute_probabilities()[target.columns.index(query.score)]
                trials.append(SubsetTrial(row.slide, len(indices), draw, score, case.score, truth))
    if len(tumour_map_flags) > 1:
        raise StainlineError(f"{scores}: only some slides have a tumour map; score them all again")
    [has_tumour_map] = tumour_map_flags
    amounts = [
        summarise_trials(count * tile_mm2, area_trials, target.threshold)
        for count in counts
        if (area_trials := [trial for trial in trials if trial.tiles == count])
    ]
    notes = []
    if not has_tumour_map:
        notes.append("The bundle has no tumour classifier, so these are amounts of any tissue.")
    if len(amounts) < len(counts):
        notes.append(f"No slide has {counts[len(amounts)] * tile_mm2:.3g} mm2 or more.")
    if query.truth:
        patients = {case.name: case.rows for case in cases}
        notes += check_training_overlap(patients, query.score, bundle)[1]
        if all(math.isnan(amount.auroc) for amount in amounts):
            notes.append(f"AUROC needs {query.truth} = {query.positive} and another class.")
    result = TumourAmountResult(
        *(len(cases), query.score, "tumour" if has_tumour_map else "tissue", target.threshold),
        draws=draw_count,
        seed=seed,
        amounts=amounts,
        left_out=ExcludedRow.from_rows(rows),
        notes=notes,
    )
    return result, trials


def _load_slide_tiles(
    row: ScoreRow, feature_directory: Path | None, scorer: InProcessScorer, head: Head
) -> _SlideTiles:
    slide, column = row.stored_slide, f"{head.target.name}_score"
    if not slide or slide.provenance.bundle_digest not in get_lineage(scorer.bundle):
        raise StainlineError(
            f"{row.table.path.parent} has no details of {row.slide or row.name} from "
            f"{scorer.bundle.path}; give the output directory of `score` with that bundle"
        )
    path = _find_feature_file(slide, feature_directory)
    tiles = slide.read_tile_columns([column], ["x_px", "y_px", "tumour"])
    try:
        features = read_features(path)
        scorer.bundle.manifest.space.require_compatible(features.space, needed_by="the heads")
        features.require_valid()
    except StainlineError as error:
        raise StainlineError(f"{path}: {error}") from error
    actual, expected = head(features.values, scorer.pool)[1].probability, tiles[column]
    if len(actual) != len(expected) or np.nanmean(abs(actual - expected)) > _TILE_SCORE_TOLERANCE:
        raise StainlineError(
            f"{path} does not hold the tiles of {slide.directory}; extract it again"
        )
    positions_px = np.column_stack([tiles["x_px"], tiles["y_px"]]) if "x_px" in tiles else None
    eligible = np.flatnonzero(tiles.get("tumour", np.ones(len(actual))) >= TUMOUR_THRESHOLD)
    return _SlideTiles(features.values, eligible, positions_px, "tumour" in tiles)


def _find_feature_file(slide: ScoredSlide, directory: Path | None) -> Path:
    name = f"{strip_slide_suffix(slide.name)}.h5"
    path = directory / name if directory else slide.provenance.input_path
    if not (path and path.is_file() and path.suffix.lower() in (".h5", ".hdf5")):
        raise StainlineError(
            f"{slide.name} has no {name}{f' in {directory}' if directory else ''}; create it with "
            "`stainline extract`, and give its directory as --features"
        )
    return path


def _draw_subsets(
    tiles: _SlideTiles, tile_counts: Sequence[int], draw_count: int, rng: np.random.Generator
) -> Iterator[tuple[int, Ints]]:
    """Yield a draw's number and tile indices, for each of `tile_counts` that the slide has.

    A subset is a random tile and its nearest neighbours, or random tiles if there are no positions.
    """
    for draw in range(draw_count if len(tiles.eligible_indices) else 0):
        order = rng.permutation(tiles.eligible_indices)
        if tiles.positions_px is not None:
            offsets = tiles.positions_px[order] - tiles.positions_px[order[0]]
            order = order[np.argsort(np.linalg.norm(offsets, axis=1), kind="stable")]
        yield from ((draw, order[:count]) for count in tile_counts if count <= len(order))
