"""The compiled kernels, compared with Pillow, OpenCV, NumPy and the authors' outputs."""

import hashlib
import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stainline.benchmarks.baselines import reference
from stainline.engine.bundle.recipe import RECIPES
from stainline.engine.preprocessing import macenko
from stainline.engine.preprocessing.brightness import compute_brightness, is_dark
from stainline.engine.preprocessing.edges import count_strong_edges, has_edges
from stainline.engine.preprocessing.histograms import compute_percentile, count_levels
from stainline.engine.preprocessing.preprocessor import TilePreprocessor
from stainline.engine.preprocessing.resize import resize_image

KEPT_TILES = ["cmu_epidermis", "cmu_dermis", "cmu_partial", "tcga_frozen"]
seeds = st.integers(0, 2**32 - 1)


def generate_noise(seed, height, width):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


@pytest.fixture(scope="module")
def golden_values(shared_data):
    return json.loads((shared_data / "macenko" / "expected.json").read_text())


@given(
    seeds,
    st.integers(2, 700),
    st.sampled_from([160, 224, 512]),
    st.sampled_from(["bilinear", "bicubic"]),
)
def test_resize_matches_pillow_bit_for_bit(seed, height, side, kind):
    for pixels in (
        generate_noise(seed, height, height),
        generate_noise(seed, height, 2 * height + side),
    ):
        expected = Image.fromarray(pixels).resize((side, side), Image.Resampling[kind.upper()])
        assert np.array_equal(resize_image(pixels, side, kind), expected)


@given(seeds, st.floats(0.3, 3))
def test_edge_rule_matches_opencv_canny_at_the_threshold(seed, sigma):
    tile = cv2.GaussianBlur(generate_noise(seed, 70, 90), (0, 0), sigma)
    strong = np.count_nonzero(cv2.Canny(tile, 100, 100)[2:-2, 2:-2])
    assert count_strong_edges(tile.reshape(70, -1), tile.size) == strong
    edges = np.count_nonzero(cv2.Canny(tile, 40, 100))
    assert has_edges(tile, edges)
    assert not has_edges(tile, edges + 1)


@given(seeds, st.integers(1, 70), st.integers(1, 9), st.integers(-3, 3) | st.integers(-700, 700))
def test_brightness_rule_matches_numpy_at_the_threshold(seed, height, width, margin):
    tile = generate_noise(seed, height, width)
    exact = int(np.median(tile, axis=(0, 1)).sum())
    assert is_dark(tile, exact + margin) == (margin >= 0)


@given(st.lists(st.integers(0, 255), min_size=1, max_size=60), st.sampled_from([1, 50, 90, 99]))
def test_percentiles_match_numpy(values, percent):
    counts = np.bincount(values, minlength=256).astype(np.int32)
    assert compute_percentile(counts.cumsum(), len(counts), float(percent), False) == pytest.approx(
        np.percentile(values, percent)
    )


def test_rules_give_the_authors_values(read_golden_image, golden_values):
    for case in golden_values["tiles"].values():
        tile = read_golden_image(case["input"])
        assert compute_brightness(count_levels(tile)) == case["brightness_sum"]
        assert has_edges(tile, case["edge_pixels"])
        assert not has_edges(tile, case["edge_pixels"] + 1)
        kept = TilePreprocessor(RECIPES["niehues-2023"], 224).process_region(tile)
        assert (kept is not None) == case["keep"]


@pytest.mark.parametrize(("sigma", "kept"), [(3, True), (4, False)])
def test_blur_drops_a_tile_where_the_authors_code_does(read_golden_image, sigma, kept):
    blurred = cv2.GaussianBlur(read_golden_image("cmu_dermis.png"), (0, 0), sigma)
    assert (TilePreprocessor(RECIPES["standard"], 224).process_region(blurred) is not None) == kept


@pytest.mark.parametrize("name", KEPT_TILES)
def test_macenko_matches_the_authors(read_golden_image, name):
    expected = read_golden_image(f"{name}_normalised.png").astype(int)
    assert np.abs(macenko.normalise_tile(read_golden_image(f"{name}.png")) - expected).mean() < 0.01


@pytest.mark.parametrize("name", KEPT_TILES)
def test_the_reference_matches_the_authors_bit_for_bit(read_golden_image, golden_values, name):
    tile = Image.fromarray(
        reference.preprocess_tile(read_golden_image(f"{name}.png"), RECIPES["niehues-2023"])
    )
    pixels = tile.resize((224, 224), Image.Resampling.BILINEAR).tobytes()
    expected = golden_values["tiles"][name]["full_chain"]["final_224_sha256"]
    assert hashlib.sha256(pixels).hexdigest() == expected


@pytest.mark.parametrize("name", ["cmu_dermis", "cmu_partial"])
def test_the_preprocessor_matches_the_authors(read_golden_image, name):
    tile = TilePreprocessor(RECIPES["niehues-2023"], 224).process_region(
        read_golden_image(f"{name}.png")
    )
    assert np.abs(tile - read_golden_image(f"{name}_chain224.png").astype(int)).mean() < 0.05


def test_macenko_matches_the_reference_on_generated_tissue(scene):
    tile = scene[:300, :411].copy()
    expected = reference.normalise_macenko(tile).astype(int)
    assert np.abs(macenko.normalise_tile(tile) - expected).mean() < 0.01


@pytest.mark.parametrize("colour", [(255, 255, 255), (0, 0, 0), (128, 128, 128), (230, 150, 200)])
@pytest.mark.parametrize("side", [1, 64])
def test_a_flat_tile_has_no_stains(colour, side):
    assert macenko.normalise_tile(np.full((side, side, 3), colour, np.uint8)) is None


def test_a_grey_tile_has_no_stains(scene):
    assert macenko.normalise_tile(scene[:256, :256, 1:2].repeat(3, axis=2)) is None
