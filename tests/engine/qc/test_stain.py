"""The stain check: which slides fail it, and which it excludes from their case."""

import cv2
import numpy as np
import pytest
import skimage.data
import tifffile
from numpy.lib.recfunctions import repack_fields

from stainline.benchmarks.qc_errors import OTHER_STAINS, inject_fault
from stainline.engine.preprocessing.tile_layout import TileLayout, TileMetrics
from stainline.engine.preprocessing.tile_metrics import (
    METRICS_DTYPE,
    STAIN_FIELDS,
    get_subsampling,
    measure_tile,
)
from stainline.engine.qc.stain import check_stain
from stainline.engine.slides.tiles import read_tile_image
from stainline.export.synthetic import generate_tissue


def measure_tiles(tiles, *, scored=True):
    rows = []
    for tile in tiles:
        step, bands = get_subsampling(len(tile), 256)
        rows.append(measure_tile(tile[::step, ::step], np.ascontiguousarray(tile[bands])))
    measures = np.array(rows).ravel().view(METRICS_DTYPE)
    return TileMetrics(measures, np.full(len(measures), scored), TileLayout())


def check_tiles(tiles, **options):
    return check_stain(measure_tiles(tiles, **options), None)


def swap_channels(tiles):
    return [tile[..., ::-1] for tile in tiles]


def read_tiles(directory):
    return [read_tile_image(path)[0] for path in sorted(directory.iterdir())]


@pytest.fixture(scope="module")
def real_sets(shared_data):
    directories = [
        *shared_data.glob("tcga-msi/tiles/*"),
        *shared_data.glob("tiles/crc_val_he_7k/*"),
        *shared_data.glob("tiles/kather_texture_2016/0[1-7]*"),
        shared_data / "tiles/tcga_512",
    ]
    sets = {directory.name: read_tiles(directory) for directory in sorted(directories)}
    for name in ("cmu-1-small-region.svs", "tcga-cr-7395-01a-01-ts1.svs", "OS-1-detail.ome.tif"):
        pixels = tifffile.imread(shared_data / "slides" / name)
        cells = np.ndindex(len(pixels) // 512, pixels.shape[1] // 512)
        tiles = [pixels[512 * y :][:512, 512 * x :][:, :512] for y, x in cells]
        sets[name] = [tile for tile in tiles if tile.mean() < 224]
    return sets


def test_no_real_set_fails(real_sets):
    assert len(real_sets) == 218 + 8 + 7 + 1 + 3
    assert [name for name, tiles in real_sets.items() if check_tiles(tiles).state != "passed"] == []


def test_real_sets_fail_with_red_and_blue_swapped(real_sets):
    findings = {name: check_tiles(swap_channels(tiles)) for name, tiles in real_sets.items()}
    missed = {name for name, finding in findings.items() if finding.state != "failed"}
    assert missed <= {"TCGA-AA-3814", "TCGA-AA-A01R", "TCGA-AG-4022"}
    assert not any(finding.other_stain for finding in findings.values())


@pytest.mark.parametrize("lymphocytes", [0, 1])
def test_generated_tissue_fails_only_when_swapped(lymphocytes):
    tiles = [generate_tissue(3, side_px=512, lymphocyte_density=lymphocytes)]
    assert check_tiles(tiles).state == "passed"
    assert "swapped" in check_tiles(swap_channels(tiles)).detail


def test_metrics_without_the_stain_fields_still_pass():
    metrics = measure_tiles([generate_tissue(3, side_px=512)])
    names = [name for name in METRICS_DTYPE.names if name not in STAIN_FIELDS]
    format_2_metrics = TileMetrics(
        repack_fields(metrics.values[names]), metrics.scored, metrics.layout
    )
    assert check_stain(format_2_metrics, None).state == "passed"


def scale_densities(tile, factor):
    return (255 * (tile / 255) ** factor).astype(np.uint8)


def fade_eosin(tile, factor):
    """Keep `factor` of the density that haematoxylin does not explain."""
    density = -np.log(tile.clip(1) / 255)
    haematoxylin = density[..., :1] * np.array([1, 0.70 / 0.65, 0.29 / 0.65])
    return (255 * np.exp(-(haematoxylin + factor * (density - haematoxylin)).clip(0))).astype("u1")


def cover_with_ink(tile, transmission, fraction=1.0):
    inked, row_count = tile.copy(), round(fraction * len(tile))
    inked[:row_count] = tile[:row_count] * np.array(transmission)
    return inked


POOR_H_AND_E = {
    "faded": lambda tile: scale_densities(tile, 0.3),
    "weak eosin": lambda tile: fade_eosin(tile, 0.3),
    "yellowed": lambda tile: cover_with_ink(tile, (1, 0.9, 0.55)),
    "blue cast": lambda tile: cover_with_ink(tile, (0.7, 0.85, 1)),
    "underexposed": lambda tile: cover_with_ink(tile, (0.15, 0.15, 0.15)),
    "greyscale": lambda tile: tile.mean(axis=2, keepdims=True).astype(np.uint8).repeat(3, axis=2),
    "blue ink": lambda tile: cover_with_ink(tile, (0.3, 0.45, 0.9), 0.8),
    "blue ink throughout": lambda tile: cover_with_ink(tile, (0.25, 0.4, 0.9)),
    "green ink": lambda tile: cover_with_ink(tile, (0.2, 0.7, 0.45), 0.8),
    "black ink": lambda tile: cover_with_ink(tile, (0.05, 0.05, 0.05), 0.8),
    "blurred": lambda tile: inject_fault(tile, "blurred"),
    "noisy": lambda tile: (
        (tile + np.random.default_rng(0).normal(0, 40, tile.shape)).clip(0, 255).astype(np.uint8)
    ),
    "swapped and yellowed": lambda tile: cover_with_ink(tile[..., ::-1], (1, 0.95, 0.8)),
    "swapped and faded": lambda tile: scale_densities(tile[..., ::-1], 0.4),
}


@pytest.fixture(scope="module")
def sampled_sets(real_sets):
    """Two tiles each of every 20th TCGA patient, and of all the other sets."""
    names = [*real_sets]
    return {name: real_sets[name][:2] for name in (*names[:218:20], *names[218:])}


@pytest.mark.parametrize("fault", POOR_H_AND_E)
def test_a_poor_h_and_e_is_never_another_stain(sampled_sets, fault):
    excluded = [
        name
        for name, tiles in sampled_sets.items()
        if check_tiles(map(POOR_H_AND_E[fault], tiles)).other_stain
    ]
    assert excluded == []


@pytest.mark.parametrize("stain", OTHER_STAINS)
def test_another_stain_is_recognised(sampled_sets, stain):
    findings = {
        name: check_tiles([inject_fault(tile, stain) for tile in tiles], scored=False)
        for name, tiles in sampled_sets.items()
    }
    assert {finding.state for finding in findings.values()} == {"failed"}
    missed = [name for name, finding in findings.items() if not finding.other_stain]
    assert len(missed) <= 0.1 * len(findings), missed


def test_a_real_immunostain_is_another_stain_unless_it_shares_the_slide_with_h_and_e():
    immunostain = [skimage.data.immunohistochemistry()] * 20
    assert check_tiles(immunostain).other_stain
    finding = check_tiles([*immunostain, generate_tissue(3, side_px=512)])
    assert (finding.state, finding.other_stain) == ("failed", False)


@pytest.mark.parametrize("colour", [(0, 0, 0), (70, 80, 160), (40, 60, 200), (150, 110, 70)])
def test_ink_alone_is_not_another_stain(colour):
    """The tissue of a very pale H&E fails the brightness rule, so only its ink is measured."""
    stroke = np.full((512, 512, 3), 244, np.uint8)
    stroke[:, 100:450] = colour
    noise = np.random.default_rng(0).normal(0, 2, stroke.shape)
    pixels = (cv2.GaussianBlur(stroke, (0, 0), 6) + noise).clip(0, 255).astype(np.uint8)
    assert not check_tiles([pixels], scored=False).other_stain
