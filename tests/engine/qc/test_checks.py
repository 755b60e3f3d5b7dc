"""Slides that must get no call, each for the right reason, and ordinary ones that must pass."""

import json
import shutil

import cv2
import h5py
import numpy as np
import pytest
import skimage.data
from PIL import Image

from stainline.benchmarks.qc_errors import FAULTS, OTHER_STAINS, inject_fault
from stainline.engine.preprocessing.tile_metrics import get_subsampling, measure_tile
from stainline.engine.qc.artefacts import classify_tiles
from stainline.engine.scoring.in_process import InProcessScorer
from stainline.models.qc.tumour import build_mosaic

SIDE_PX = 10 * 512


@pytest.fixture(scope="module")
def qc_scorer(bundle):
    with InProcessScorer(bundle, precision="fp32") as scorer:
        yield scorer


@pytest.fixture(scope="module")
def section(scene):
    """100 tiles, which is 6.55 mm2."""
    return np.tile(scene, (4, 4, 1))[:SIDE_PX, :SIDE_PX]


@pytest.fixture(scope="module")
def good_slide(tmp_path_factory, write_tiff, section):
    return write_tiff(tmp_path_factory.mktemp("qc") / "good.svs", section)


@pytest.fixture(scope="module")
def good_features(run_cli_in_process, bundle, good_slide):
    run_cli_in_process(
        "extract", bundle, good_slide, "--precision", "fp32", "-o", good_slide.parent
    )
    return good_slide.with_suffix(".h5")


def test_a_good_slide_gets_a_call_with_its_evidence(
    tmp_path, run_batch, read_rows, bundle, good_slide
):
    run_batch("score", bundle, good_slide, "-o", tmp_path)
    row = read_rows(tmp_path / "slides.csv")["good.svs"]
    assert row["isMSIH_call"] == "Undetermined" and "no-tumour-evidence" in row["reason_codes"]
    assert row["reason"].startswith("threshold from training; tumour not checked")
    quality = json.loads((tmp_path / "details/good.svs/result.json").read_text())["result"]["qc"]
    assert quality["tissue_mm2"] == pytest.approx(100 * 0.256**2)
    assert (tmp_path / "details/good.svs/qc.csv").read_text().count(",tissue,1,") == 100


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_slide_gets_no_call_but_a_reason_and_an_action(
    tmp_path, write_tiff, qc_scorer, section, fault
):
    result = qc_scorer.score(
        write_tiff(tmp_path / "a.svs", inject_fault(section[:2560, :2560], fault))
    )
    assert (result.status, result.calls) == ("not-assessable", {})
    reason, action = FAULTS[fault]
    assert reason in result.reason and f"Action: {action}" in result.reason
    assert result.is_excluded == (fault in OTHER_STAINS)
    assert bool(result.probabilities) == bool(result.tiles)


def test_a_real_immunostain_is_not_h_and_e(tmp_path, write_tiff, qc_scorer):
    path = write_tiff(tmp_path / "a.svs", np.tile(skimage.data.immunohistochemistry(), (2, 2, 1)))
    assert "as an immunostain is" in qc_scorer.score(path).reason


def test_a_counterstain_without_scored_tiles_is_excluded(tmp_path, write_tiff, qc_scorer, section):
    counterstain = inject_fault(section[:1024, :1024], "haematoxylin only")
    low_contrast = counterstain // 8 + np.uint8([160, 160, 195])
    result = qc_scorer.score(write_tiff(tmp_path / "a.svs", low_contrast))
    assert result.tiles == 0 and result.is_excluded, result.reason


def test_a_blurred_strip_asks_for_a_rescan_though_enough_tiles_remain(
    tmp_path, write_tiff, qc_scorer, section
):
    noise = np.random.default_rng(0).normal(0, 2.5, (1024, SIDE_PX, 1))
    strip = (cv2.GaussianBlur(section[:1024], (0, 0), 6) + noise).clip(0, 255).astype(np.uint8)
    pixels = np.vstack([section, strip])
    result = qc_scorer.score(write_tiff(tmp_path / "a.svs", pixels))
    assert result.tiles == 100 and "17% in one region. Action: rescan" in result.reason
    scattered = section.copy()
    for y, x in np.ndindex(4, 5):
        cell = scattered[1024 * y :][:512, 1024 * x :][:, :512]
        cell[:] = cv2.GaussianBlur(cell, (0, 0), 6)
    result = qc_scorer.score(write_tiff(tmp_path / "b.svs", np.vstack([scattered, section[:1024]])))
    assert (result.status, result.qc.blurred_share) == ("scored", pytest.approx(1 / 6))


def test_a_feature_file_gets_the_same_qc_as_its_slide(
    tmp_path, run_cli_in_process, bundle, qc_scorer, good_slide, good_features, write_tiff, section
):
    small = write_tiff(tmp_path / "small.svs", section[:-512])
    shutil.copy(good_features, tmp_path)
    run_cli_in_process("extract", bundle, small, "--precision", "fp32", "-o", tmp_path)
    for path in (good_slide, small):
        direct, stored = qc_scorer.score(path), qc_scorer.score(tmp_path / f"{path.stem}.h5")
        assert (stored.qc, stored.reason) == (direct.qc, direct.reason)
    assert "too little tissue: 5.90 mm2, and 6.27 are needed" in stored.reason
    assert stored.probabilities and not stored.calls


@pytest.mark.parametrize(
    ("gain", "reason"), [(0, "blank"), (30, "unlike those that the isMSIH heads")]
)
def test_blank_or_foreign_features_get_no_call(tmp_path, qc_scorer, good_features, gain, reason):
    with h5py.File(shutil.copy(good_features, tmp_path), "r+") as file:
        file["feats"][:] = gain * file["feats"][:]
    result = qc_scorer.score(tmp_path / "good.h5")
    assert (result.status, result.calls) == ("not-assessable", {})
    assert reason in result.reason and "Action: " in result.reason


def test_a_patient_needs_every_slide_to_pass(
    tmp_path, run_cli, run_batch, read_rows, bundle, good_slide, slide
):
    (tmp_path / "t.csv").write_text("PATIENT,FILENAME\np,good\np,one\n")
    options = ["--slide-table", tmp_path / "t.csv", "-o", tmp_path]
    run_batch("score", bundle, good_slide, slide, *options, exit_code=3)
    row = read_rows(tmp_path / "patients.csv")["p"]
    assert row["isMSIH_MSIH"] and not row["isMSIH_call"] and "one.svs: too little" in row["reason"]
    output = run_cli("score", bundle, slide, "--no-qc", "--overwrite", "-o", tmp_path)
    assert "QC was off" in output, "--no-qc must invalidate the stored result"


@pytest.mark.parametrize(
    "files",
    ["tcga-msi/tiles/*/*", "tiles/crc_val_he_7k/*/*", "tiles/kather*/*/*", "tiles/tcga_512/*"],
)
def test_mosaics_of_real_tiles_pass_with_heads_from_generated_tissue(
    tmp_path, write_tiff, qc_scorer, shared_data, files
):
    pixels = build_mosaic(sorted(shared_data.glob(files)), 11 * 512, np.random.default_rng(0))
    result = qc_scorer.score(write_tiff(tmp_path / "a.svs", pixels))
    assert result.status == "scored", result.reason


@pytest.mark.parametrize(
    ("name", "pen", "fold"),
    [
        ("artefacts/high-nuclei-score-red-pen-level1.jpg", True, True),
        ("artefacts/tcga-green-pen.jpg", True, False),
        ("artefacts/no-tissue-green-pen.jpg", True, False),
        ("artefacts/almost-white-2.jpg", False, False),
        ("tcga_512/*", False, False),
    ],
)
def test_real_pen_and_folds_are_found(tmp_path, qc_scorer, shared_data, name, pen, fold):
    for index, path in enumerate((shared_data / "tiles").glob(name)):
        shutil.copy(path, tmp_path / f"{index}.jpg")
    quality, tile_mm2 = qc_scorer.score(tmp_path).qc, 0.256**2
    assert (quality.pen_mm2 > 0.02 * tile_mm2, quality.fold_mm2 > 0.02 * tile_mm2) == (pen, fold)


def test_blue_pen_on_glass_is_mapped(tmp_path, write_tiff, qc_scorer, shared_data):
    """The image is a thumbnail, which is treated as 32 um/px."""
    stroke = np.array(Image.open(shared_data / "tiles/artefacts/wsi-blue-pen.jpg"))[45:77, 142:]
    result = qc_scorer.score(write_tiff(tmp_path / "a.svs", cv2.resize(stroke, (2048, 2048))))
    assert "pen" in classify_tiles(result.features.tile_metrics) and result.qc.pen_mm2 > 0.05


def test_the_sampled_laplacian_is_close_to_the_whole_tiles(shared_data):
    for path in shared_data.glob("tiles/tcga_512/*"):
        tile, (step, rows) = np.array(Image.open(path)), get_subsampling(512, 256)
        expected = cv2.Laplacian(cv2.cvtColor(tile, cv2.COLOR_RGB2GRAY), cv2.CV_64F).var()
        assert measure_tile(tile[::step, ::step], tile[rows])[7] == pytest.approx(expected, rel=0.1)
