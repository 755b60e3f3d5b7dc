"""The GPU's kernels against the CPU path."""

from contextlib import suppress

import cv2
import numba
import numpy as np
import pytest
from PIL import Image

from stainline.engine.bundle.recipe import RECIPES, InputTransform
from stainline.engine.gpu.tile_batch import GpuTileBatch
from stainline.engine.gpu.transpiler import transpile_functions
from stainline.engine.preprocessing.brightness import compute_brightness
from stainline.engine.preprocessing.histograms import count_levels
from stainline.engine.preprocessing.preprocessor import TilePreprocessor
from stainline.engine.preprocessing.tile_layout import TileLayout
from stainline.engine.preprocessing.tile_metrics import TileMetricsCollector
from stainline.engine.preprocessing.tile_operations import CpuTile, TileDroppedError


@pytest.fixture
def upload_batch(active_gpu):
    return lambda tiles: GpuTileBatch(
        active_gpu, active_gpu.xp.asarray(np.stack(tiles)), np.arange(len(tiles))
    )


@pytest.fixture
def run_operation(upload_batch):
    """Assert that the GPU and the CPU keep the same rows. Return those, and both sets of pixels."""

    def run(name, tiles, *arguments):
        getattr(batch := upload_batch(tiles), name)(*arguments)
        rows, expected = batch.wait_for_kept_rows().tolist(), {}
        for row, pixels in enumerate(tiles):
            with suppress(TileDroppedError):
                getattr(tile := CpuTile(np.ascontiguousarray(pixels)), name)(*arguments)
                expected[row] = tile.pixels
        assert rows == [*expected]
        return rows, batch.tiles.get()[rows].astype(int), np.array([*expected.values()])

    return run


def make_tiles(scene, height, width=None):
    """Return two tissue tiles, and a noise tile that contains the extreme values."""
    noise = np.random.default_rng(height).integers(0, 256, (height, width or height, 3), np.uint8)
    return [scene[:height, : width or height], noise, scene[-height:, -(width or height) :]]


@pytest.mark.parametrize("shape", [(301, 17), (1, 1), (3, 1)])
def test_brightness_rule_is_exact_at_its_limit(run_operation, scene, shape):
    for tile in make_tiles(scene, *shape):  # Four copies start at each alignment.
        limit = compute_brightness(count_levels(np.ascontiguousarray(tile)))
        assert run_operation("drop_bright_tiles", [tile] * 4, limit)[0] == [0, 1, 2, 3]
        assert run_operation("drop_bright_tiles", [tile] * 4, limit - 1)[0] == []


@pytest.mark.parametrize(
    ("height", "width", "side", "kind"),
    [
        (512, 512, 224, "bilinear"),
        (513, 513, 512, "bicubic"),
        (506, 966, 512, "bicubic"),
        (224, 300, 224, "bicubic"),
        (150, 150, 224, "bilinear"),
    ],
)
def test_resizing_is_exact(run_operation, scene, height, width, side, kind):
    tiles = make_tiles(scene, height, width)
    assert np.array_equal(*run_operation("resize_tiles", tiles, side, kind)[1:])


@pytest.mark.parametrize("source_px", [224, 235, 512])
def test_resizing_with_a_crop_is_exact(run_operation, scene, source_px):
    tiles, crop = make_tiles(scene, source_px), InputTransform(235, "bicubic").compute_crop(224)
    _, actual, expected = run_operation("resize_tiles", tiles, 235, "bicubic", crop)
    pillow_tile = Image.fromarray(tiles[0]).resize((235, 235), Image.Resampling.BICUBIC)
    assert np.array_equal(actual, expected)
    assert np.array_equal(actual[0], np.asarray(pillow_tile)[6:230, 6:230])


@pytest.mark.parametrize("source_px", [507, 512, 513, 1013])
def test_aliased_resize_is_within_one_level_of_opencv(run_operation, scene, source_px):
    _, actual, expected = run_operation("resize_aliased", make_tiles(scene, source_px), 512)
    assert np.abs(actual - expected).max() <= 1
    assert np.abs(actual - expected).mean() < 0.1


@pytest.mark.parametrize("quality", [75, 95])
def test_jpeg_round_trip_is_exact(run_operation, scene, quality):
    assert np.array_equal(*run_operation("round_trip_jpeg", make_tiles(scene, 512), quality)[1:])


@pytest.mark.parametrize("sigma", [0.3, 1.2, 2.5, 4, 20])
def test_edge_rule_is_exact_at_its_limit(run_operation, scene, sigma):
    for tile in make_tiles(scene, 150):
        blurred = cv2.GaussianBlur(tile, (0, 0), sigma)
        edge_count = int(np.count_nonzero(cv2.Canny(blurred, 40, 100)))
        assert run_operation("drop_smooth_tiles", [blurred] * 2, edge_count // 4)[0] == [0, 1]
        assert run_operation("drop_smooth_tiles", [blurred] * 2, edge_count)[0] == [0, 1]
        assert run_operation("drop_smooth_tiles", [blurred] * 2, edge_count + 1)[0] == []


def test_macenko_and_blank_tiles_in_one_batch(run_operation, scene):
    tissue = [scene[:512, :512], scene[700:1212, 300:812]]
    flat = [np.full((512, 512, 3), colour, np.uint8) for colour in (255, 0, (230, 150, 200))]
    rows, actual, expected = run_operation("normalise_stains", [tissue[0], *flat, tissue[1]])
    assert rows == [0, 4]
    assert np.abs(actual - expected).mean() < 0.05


def test_macenko_matches_the_golden_tiles(run_operation, read_golden_image):
    names = ["cmu_epidermis", "cmu_dermis", "cmu_partial", "tcga_frozen"]
    _, actual, _ = run_operation("normalise_stains", [read_golden_image(f"{n}.png") for n in names])
    expected = np.array([read_golden_image(f"{name}_normalised.png") for name in names], int)
    assert np.abs(actual - expected).mean(axis=(1, 2, 3)).max() < 0.1


@pytest.mark.parametrize(("side_px", "tile_um"), [(512, 256), (224, 112)])
def test_every_qc_metric_matches_the_cpu(upload_batch, scene, side_px, tile_um):
    tiles = make_tiles(scene, side_px)
    colours = np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)
    colours[0] = [(10, 10, 10), (200, 40, 40), (60, 30, 70), (120, 80, 40)]
    tiles += [colours.repeat(side_px // 4, 0).repeat(side_px // 4, 1), np.full_like(tiles[0], 255)]
    gpu_collector, cpu_collector = (
        TileMetricsCollector(lambda samples: [samples[..., 1] - 128.0]) for _ in range(2)
    )
    (batch := upload_batch(tiles)).drop_bright_tiles(700)
    batch.collect_metrics(gpu_collector, tile_um)
    batch.drop_bright_tiles(0)
    assert not len(batch.wait_for_kept_rows())
    for index, tile in enumerate(tiles[:-1]):
        cpu_collector.add_tile(index, tile, tile_um)
    actual, expected = (
        collector.build_metrics(TileLayout(), np.ones(len(tiles), bool)).values
        for collector in (gpu_collector, cpu_collector)
    )
    for name in expected.dtype.names:
        assert expected[name].any(), name
        assert actual[name] == pytest.approx(expected[name], rel=1e-5, abs=1e-6), name


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_matches_the_cpu_in_kept_tiles_and_pixels(upload_batch, scene, name):
    preprocessor, side = TilePreprocessor(RECIPES[name], 224), RECIPES[name].tile_px + 1
    tissue = scene[:side, :side].copy()
    regions = np.stack(
        [np.full_like(tissue, 240), tissue, cv2.GaussianBlur(tissue, (0, 0), 9), tissue[::-1]]
    )
    preprocessor.apply_recipe(batch := upload_batch(regions), known_dark=False)
    assert batch.wait_for_kept_rows().tolist() == [1, 3]
    for row in (1, 3):
        actual, expected = batch.tiles.get()[row], preprocessor.process_region(regions[row])
        assert np.abs(actual.astype(int) - expected).mean() < 0.6


def swap_values(first: int, second: int) -> int:
    first, second = second, first
    return first


def test_transpiler_rejects_syntax_that_it_would_mistranslate():
    with pytest.raises(SyntaxError, match="cannot translate"):
        transpile_functions([numba.njit(swap_values)])
