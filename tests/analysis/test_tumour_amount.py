"""`tumour-amount`."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from stainline.engine.common.tables import read_table, write_table
from stainline.engine.features.feature_file import TileLayout, read_features, write_features

TILE_MM2 = 0.256**2


@pytest.fixture(scope="module")
def scored_directory(tmp_path_factory, cohort, bundle, run_cli_in_process):
    """Four slides of 12 tiles in a row. Each has six tiles of either class, in its own order."""
    directory = tmp_path_factory.mktemp("scored")
    bags = [read_features(cohort / f"features/s{i}.h5") for i in range(24)]
    layout = TileLayout(np.arange(12)[:, None] * [512, 0], mpp=(0.5, 0.5))
    for i in range(4):
        slide_bags = bags[6 * i : 6 * i + 6]
        values = np.concatenate(
            [bag.values for bag in slide_bags[i % 2 :: 2] + slide_bags[1 - i % 2 :: 2]]
        )
        features = replace(bags[0], values=values, layout=layout)
        write_features(directory / f"f/s{i}.h5", features, input_px=160, record=b"")
    options = ["--no-qc", "--tumour-confirmed", "--device", "cpu", "-o", directory / "s"]
    run_cli_in_process("score", bundle, directory / "f", *options)
    return directory


@pytest.fixture
def scored_features(scored_directory, tmp_path):
    shutil.copytree(scored_directory, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def run_tumour_amount(run_json, bundle, scored_features):
    def run(tiles, *arguments):
        areas = [word for count in tiles for word in ("--area", count * TILE_MM2)]
        return run_json("tumour-amount", bundle, "s", *areas, *arguments)

    return run


def test_without_a_tumour_map_all_tissue_is_the_whole_slide(run_tumour_amount):
    result = run_tumour_amount([1, 12, 13])
    one, whole = result["amounts"]
    assert (result["of"], whole["tiles"], whole["slides"]) == ("tissue", 12, 4)
    assert (whole["mean_change"], whole["calls_changed"]) == (pytest.approx(0, abs=1e-6), 0)
    assert one["mean_change"] > 1e-3
    assert "no tumour classifier" in result["notes"][0]


def test_areas_are_neighbouring_tumour_tiles(run_tumour_amount, cohort, scorer):
    for i in range(4):
        path = Path(f"s/details/s{i}.h5/tiles.csv")
        rows = read_table(path, ["tile", "x_px", "y_px", "isMSIH_score"])
        cells = [[*row.values(), 0.5 if n < 6 - i // 3 else 0.49] for n, row in enumerate(rows)]
        write_table(path, [*rows[0], "tumour"], cells)
    labels = ["--clini-table", cohort / "clini.csv", "--slide-table", cohort / "slide.csv"]
    result = run_tumour_amount([2, 6], *labels, "-o", "out")
    assert (result["of"], [a["slides"] for a in result["amounts"]]) == ("tumour", [4, 3])
    assert result["amounts"][1]["auroc"] == 1
    assert Path("out/amounts.png").is_file()
    for row in read_table(Path("out/draws.csv"), ["slide", "tiles", "score"]):
        values, n = read_features(Path("f", row["slide"])).values, int(row["tiles"])
        bags = [scorer.heads[0](values[i : i + n], scorer.pool)[0] for i in range(7 - n)]
        assert min(abs(bag.compute_probabilities()[0] - float(row["score"])) for bag in bags) < 1e-6


def test_label_without_test_result_is_refused(run_cli, bundle, cohort, scored_features):
    Path("clini.csv").write_text("PATIENT,isMSIH\np0,FAIL\np1,MSIH\np2,MSS\n")
    labels = ["--clini-table", "clini.csv", "--slide-table", cohort / "slide.csv"]
    assert "'FAIL' (1)" in run_cli(
        "tumour-amount", bundle, "s", "--features", "f", *labels, exit_code=1
    )


def test_features_must_be_the_scored_slides(run_cli, bundle, cohort, scored_features):
    assert "Calls changed" in run_cli("tumour-amount", bundle, "s", "--features", "f")
    other = ["--features", cohort / "features"]
    assert "does not hold the tiles" in run_cli("tumour-amount", bundle, "s", *other, exit_code=1)
    Path("f/s0.h5").unlink()
    output = run_cli("tumour-amount", bundle, "s", "--features", "f", exit_code=1)
    assert "has no s0.h5 in f" in output
