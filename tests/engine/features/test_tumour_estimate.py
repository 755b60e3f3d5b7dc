"""The bounds and the stopping rule of the sampled tumour area."""

import numpy as np
import pytest
from scipy.stats import hypergeom

from stainline.engine.bundle.feature_space import NIEHUES_SPACE
from stainline.engine.features.feature_file import Features
from stainline.engine.features.tumour_estimate import (
    LOWER_BOUND_ALPHA,
    UPPER_BOUND_ALPHA,
    compute_count_bounds,
    sample_until_settled,
)
from stainline.engine.preprocessing.tile_layout import TileLayout
from stainline.engine.qc.checks import compute_required_count, run_qc_checks
from stainline.engine.qc.tumour_sampler import order_cells

REQUIRED_COUNT = 383  # Cells of 128 um in 6.27 mm2.


@pytest.mark.parametrize(("population", "drawn", "positives"), [(400, 90, 88), (9000, 27, 5)])
def test_the_bounds_match_the_hypergeometric_distribution(population, drawn, positives):
    totals = np.arange(population + 1)
    distribution = hypergeom(population, totals, drawn)
    lower = totals[distribution.sf(positives - 1) >= LOWER_BOUND_ALPHA].min()
    upper = totals[distribution.cdf(positives) >= UPPER_BOUND_ALPHA].max()
    assert compute_count_bounds(population, drawn, positives) == (lower, upper)


def test_no_sample_bounds_nothing_and_a_full_sample_is_exact():
    assert compute_count_bounds(50, 0, 0) == (0, 50)
    assert compute_count_bounds(50, 50, 17) == (17, 17)


def sample_section(side, tumour_count, shape, seed):
    """Return the tiles classified, and whether they show the area, on `side` x `side` tiles."""
    origins = np.argwhere(np.ones((side, side)))
    cells = (2 * origins[:, None] + np.argwhere(np.ones((2, 2)))).reshape(-1, 2)
    rng = np.random.default_rng(seed)
    offsets = cells - rng.uniform(0, 2 * side, 2)
    distances = {
        "disc": np.hypot(*offsets.T),
        "band": np.abs(offsets @ rng.normal(size=2)),
        "scattered": rng.random(len(cells)),
    }[shape]
    is_tumour = distances.argsort().argsort() < tumour_count
    order = order_cells(TileLayout(512 * origins), len(origins), 4)
    counts = sample_until_settled(order, is_tumour.__getitem__, [REQUIRED_COUNT])
    return counts[0], compute_count_bounds(len(order), *counts)[0] >= REQUIRED_COUNT


@pytest.mark.parametrize("shape", ["disc", "band", "scattered"])
def test_an_area_just_under_the_minimum_is_no_evidence(shape):
    assert not any(sample_section(20, REQUIRED_COUNT - 1, shape, seed)[1] for seed in range(20))
    assert all(sample_section(20, 2 * REQUIRED_COUNT, shape, seed)[1] for seed in range(20))


def test_a_clear_slide_needs_few_tiles():
    classified_count, is_evidence = sample_section(50, 5000, "disc", 0)
    assert classified_count <= 18 and is_evidence
    classified_count, is_evidence = sample_section(50, 0, "disc", 0)
    assert classified_count < 250 and not is_evidence


def test_false_positives_of_a_large_section_are_not_tumour():
    features = Features(np.ones((5000, 1), np.float16), TileLayout(tile_um=256), NIEHUES_SPACE)
    is_tumour = np.arange(5000) < 150  # 3% of 328 mm2.
    assert run_qc_checks(features, is_tumour, {}).findings[3].state == "passed"
    assert run_qc_checks(features, is_tumour, {}, 0.03).findings[3].state == "failed"
    assert compute_required_count(features, 0, cells_per_tile=4) == REQUIRED_COUNT
    assert compute_required_count(features, 0.01, cells_per_tile=4) == 579
