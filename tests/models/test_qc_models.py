"""The tumour classifier and the U-Net, from training to a result."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from stainline.benchmarks.synthetic.formats import tiffs
from stainline.engine.scoring.in_process import InProcessScorer
from stainline.export.synthetic import GLASS_LEVEL, generate_tissue
from stainline.models.qc.annotations import read_tile_classes


@pytest.fixture(scope="module")
def tissues():
    """Generated tissue that is dense with small nuclei stands for tumour."""
    return {
        "TUM": generate_tissue(7, side_px=1024, mpp=0.8, lymphocyte_density=1),
        "STR": generate_tissue(8, side_px=1024, mpp=0.35, lymphocyte_density=0),
    }


def add_hatching(pixels):
    """Add sharp stripes in H&E colours, which the classical QC metrics do not flag."""
    stripes = np.indices(pixels.shape[:2]).sum(axis=0)[..., None] // 24 % 2
    return np.where(stripes, np.uint8([130, 60, 150]), pixels // 8 + np.uint8([200, 120, 170]))


@pytest.fixture(scope="module")
def trained_qc(tmp_path_factory, run_cli, cohort, tiny_encoder, tissues):
    directory = tmp_path_factory.mktemp("qc")
    for name in (*(f"classes/{kind}" for kind in tissues), "images", "masks"):
        (directory / name).mkdir(parents=True)
    for number, (y, x) in enumerate(np.ndindex(4, 4)):
        for kind, pixels in tissues.items():
            image = pixels[256 * y :][:224, 256 * x :][:, :224]
            Image.fromarray(image).save(directory / f"classes/{kind}/{number}.png")
        image = np.roll(tissues["STR" if x % 2 else "TUM"], 60 * number, 0)[:512, :512]
        image[:160], image[-100:] = add_hatching(image[:160]), GLASS_LEVEL
        mask = np.zeros((512, 512), bool)
        mask[160:-100] = True
        Image.fromarray(image).save(directory / f"images/{number}.jpg")
        Image.fromarray(mask).save(directory / f"masks/{number}.PNG")
    run_cli(
        "train-qc", "tumour", cohort / "encoder", directory / "classes", "-o", directory / "tumour"
    )
    data = directory / "images", directory / "masks"
    run_cli("train-qc", "matter", *data, "--mpp", 0.5, "--steps", 80, "-o", directory / "matter")
    models = ["--qc", directory / "tumour", "--qc", directory / "matter", "--heads", cohort / "run"]
    assert "from 8 held-out images" in run_cli(
        "export", *tiny_encoder, *models, "-o", directory / "bundle"
    )
    return directory


def test_both_models_reach_held_out_metrics(trained_qc):
    tumour, matter = (
        json.loads((trained_qc / f"{n}/qc.json").read_text())["figures"]
        for n in ("tumour", "matter")
    )
    assert tumour["auroc"] > 0.95 and matter["dice"] > 0.9


def test_tumour_area_limit_and_tumour_only_scoring(
    tmp_path, run_cli, read_rows, write_tiff, trained_qc, tissues
):
    tumour, stroma = (np.tile(tissues[kind], (5, 5, 1)) for kind in ("TUM", "STR"))
    write_tiff(tmp_path / "in/alone.svs", tumour)
    write_tiff(tmp_path / "in/much.svs", np.vstack([tumour, stroma[:1024]]))
    write_tiff(tmp_path / "in/little.svs", np.vstack([tumour[:1024], stroma]))
    run_cli(
        "score",
        trained_qc / "bundle",
        tmp_path / "in",
        "--tumour-only",
        "-o",
        tmp_path,
        exit_code=3,
    )
    table = read_rows(tmp_path / "slides.csv")
    assert "too little tumour: 1.31 mm2" in table["little.svs"]["reason"]
    assert table["much.svs"]["reason"] == "threshold from training; tumour tiles only"
    assert float(table["much.svs"]["isMSIH_MSIH"]) == pytest.approx(
        float(table["alone.svs"]["isMSIH_MSIH"]), abs=1e-4
    )
    tiles = read_rows(tmp_path / "details/much.svs/tiles.csv").values()
    flags = [(float(t["tumour"]) > 0.5, float(t["isMSIH_attention"]) > 0) for t in tiles]
    assert flags[99:101] == [(True, True), (False, False)]


def test_unet_flags_the_artefact_it_was_trained_on(
    tmp_path, write_tiff, trained_qc, bundle, tissues
):
    path = write_tiff(tmp_path / "a.svs", np.vstack([tissues["TUM"], add_hatching(tissues["TUM"])]))
    with (
        InProcessScorer(trained_qc / "bundle") as with_unet,
        InProcessScorer(bundle) as without_unet,
    ):
        assert (
            "50% of the tissue is blurred or otherwise not matter" in with_unet.score(path).reason
        )
        assert without_unet.score(path).qc.findings[1].state == "passed"


def make_annotation(name, *rings):
    geometry = {
        "type": "Polygon",
        "coordinates": [[[a, b], [c, b], [c, d], [a, d]] for a, b, c, d in rings],
    }
    return {
        "type": "Feature",
        "geometry": geometry,
        "properties": {"classification": {"name": name}},
    }


def test_annotations_with_holes_and_bounds(tmp_path):
    shapes = [
        make_annotation("Stroma", (0, 100, 100, 200)),
        make_annotation("Tumor", (0, 0, 330, 200), (100, 0, 200, 100)),
    ]
    (tmp_path / "a.geojson").write_text(json.dumps(shapes))
    origins = np.array([[0, 0], [100, 0], [200, 0], [300, 0], [0, 100]]) + np.array([3000, 7000])
    actual = read_tile_classes(tmp_path / "a.geojson", origins, (100, 100), (3000, 7000))
    assert actual == ["Tumor", "", "Tumor", "", "Stroma"]


def test_training_from_annotated_slides(tmp_path, run_cli, cohort, tissues):
    shapes = [
        make_annotation("Tumor", (0, 0, 1024, 1024)),
        make_annotation("Stroma", (0, 1024, 1024, 2048)),
    ]
    for number in range(2):
        pixels = np.roll(np.vstack([*tissues.values()]), 200 * number, axis=1)
        tiffs.write_leica(tmp_path / f"{number}.scn", pixels, 0.5, offset_px=(1024, 2048))
        (tmp_path / f"{number}.geojson").write_text(
            json.dumps({"type": "FeatureCollection", "features": shapes})
        )
    command = ["train-qc", "tumour", cohort / "encoder", tmp_path, "-o", tmp_path / "out"]
    expected = "AUROC 1.000, sensitivity 1.00 and specificity 1.00 on 8 tiles from 1 held-out"
    assert expected in run_cli(*command)
    assert "has the classes Stroma, Tumor" in run_cli(*command, "--tumour", "CRC", exit_code=1)
    (tmp_path / "1.geojson").write_text("{}")
    assert "1.geojson is not GeoJSON" in run_cli(*command, exit_code=1)


@pytest.mark.usefixtures("crashing_decoder")
def test_decoder_crash_is_an_error_that_names_the_slide(tmp_path, run_cli, cohort, slide):
    shutil.copy(slide, tmp_path / "crash.svs")
    (tmp_path / "crash.geojson").write_text("[]")
    command = ["train-qc", "tumour", cohort / "encoder", tmp_path, "-o", tmp_path / "out"]
    assert "crash.svs: the decoder crashed (Segmentation fault)" in run_cli(*command, exit_code=1)
    assert not (tmp_path / "out").exists()


def test_mismatches_are_refused(tmp_path, run_cli, trained_qc, bundle, slide, tiny_encoder):
    out = ["-o", tmp_path / "out"]
    assert "another encoder or recipe" in run_cli(
        "export", *tiny_encoder, "--stain", "none", "--qc", trained_qc / "tumour", *out, exit_code=1
    )
    assert "no tumour classifier" in run_cli(
        "score", bundle, slide, "--tumour-only", *out, exit_code=1
    )
    assert "no mask for" in run_cli(
        "train-qc", "matter", trained_qc / "images", tmp_path, "--mpp", 1, *out, exit_code=1
    )


def test_classifier_below_minimum_metrics_is_not_exported(
    tmp_path, run_cli, cohort, tiny_encoder, tissues
):
    for name in ("TUM", "STR"):
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(4):
            Image.fromarray(tissues["TUM"][:512, :512]).save(tmp_path / f"data/{name}/{number}.jpg")
    model = tmp_path / "tumour"
    output = run_cli(
        "train-qc", "tumour", cohort / "encoder", tmp_path / "data", "-o", model, exit_code=1
    )
    assert "too poor for a bundle" in output
    assert "too poor" in run_cli(
        "export", *tiny_encoder, "--qc", model, "-o", tmp_path / "b", exit_code=1
    )
