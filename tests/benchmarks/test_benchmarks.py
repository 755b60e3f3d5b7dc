"""The benchmarks run and report consistent values. No test depends on absolute speed."""

import json
import shutil
import socket

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from stainline.benchmarks import demo
from stainline.benchmarks.synthetic.slides import write_slide
from stainline.engine.bundle.loader import Bundle
from stainline.engine.bundle.recipe import RECIPES
from stainline.engine.common.storage import write_json
from stainline.engine.inference.encoder import compute_relative_error
from stainline.engine.preprocessing import macenko
from stainline.export.synthetic import generate_tissue


@pytest.fixture
def run_benchmark(tmp_path, run_cli, tiny_encoder):
    def run(name, *arguments, exit_code=0):
        run_cli("bench", name, *arguments, *tiny_encoder[2:], "-o", tmp_path, exit_code=exit_code)
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return json.loads((tmp_path / f"{name}.json").read_text())["rows"]

    return run


def assert_fp32_parity(rows):
    fp32_rows = [row for row in rows if row["precision"] == "fp32"]
    assert fp32_rows
    for row in fp32_rows:
        assert (row["tiles_differing"], row["calls_changed"]) == (0, 0)
        assert row["pixel_error"] < 0.1
        assert row["mean_feature_error"] < 0.002


def test_parity_on_generated_slides(run_benchmark, bundle):
    assert_fp32_parity(run_benchmark("parity", bundle, "--tiles", 2))


def test_parity_on_real_slides(run_benchmark, bundle, shared_data):
    slides = [shared_data / "slides/cmu-1-small-region.svs", *shared_data.glob("slides/tcga*")]
    assert_fp32_parity(
        run_benchmark("parity", bundle, *slides, "--mpp", 0.3, "--precision", "fp32")
    )


@pytest.fixture(scope="module")
def two_tile_slides(tmp_path_factory, scene):
    """A 20x and a 40x slide."""
    directory = tmp_path_factory.mktemp("slides")
    textures = {0.499: scene, 0.2495: generate_tissue(0, side_px=1120, mpp=0.2495)}
    return [
        write_slide(directory / f"{mpp}.svs", texture, mpp=mpp, grid_size=(2, 1))
        for mpp, texture in textures.items()
    ]


@pytest.mark.parametrize(
    "recipe",
    [RECIPES["msintuit"], RECIPES["niehues-2023"], replace(RECIPES["niehues-2023"], stain="none")],
    ids=lambda recipe: f"{recipe.name}-{recipe.stain}",
)
def test_parity_of_the_other_recipes(tmp_path, run_benchmark, cohort, two_tile_slides, recipe):
    bundle = shutil.copytree(cohort / "encoder", tmp_path / "bundle")
    manifest = Bundle.from_directory(bundle).manifest
    space = replace(manifest.space, recipe=recipe)
    write_json(bundle / "manifest.json", replace(manifest, space=space))
    assert_fp32_parity(run_benchmark("parity", bundle, *two_tile_slides, "--precision", "fp32"))


def test_parity_fails_without_stain_normalisation(run_benchmark, bundle, slide, monkeypatch):
    monkeypatch.setattr(macenko, "normalise_tile", lambda tile: tile)
    row = run_benchmark("parity", bundle, slide, exit_code=1)[0]
    assert row["pixel_error"] > 5
    assert not row["passed"]


def test_throughput_against_the_reference_and_lazyslide(tmp_path, run_benchmark, bundle, slide):
    no_mpp = tmp_path / "no-mpp.svs"
    no_mpp.write_bytes(slide.read_bytes().replace(b"|MPP = ", b"|Foo = "))
    options = ["--against", "reference", "--against", "lazyslide-bf16", "--repeats", 1]
    rows = run_benchmark("throughput", bundle, slide, no_mpp, "--mpp", 0.3, *options)
    engine, reference, peer = rows[:3]
    assert engine["tiles"] == reference["tiles"] == 6
    # --mpp applies only to the file without a resolution, whose tissue it makes smaller.
    for stored_mpp_row, fallback_mpp_row in zip(rows[:3], rows[3:], strict=True):
        assert stored_mpp_row["tiles"] > fallback_mpp_row["tiles"] > 0
    assert peer["tiles_per_s"] == pytest.approx(peer["tiles"] / peer["seconds"][0])
    assert peer["engine_speedup"] == pytest.approx(engine["tiles_per_s"] / peer["tiles_per_s"])
    assert {"decode", "stain", "encoder", "heads"} < engine["stage_ms_per_tile"].keys()


def test_throughput_against_wsinfer_and_the_encoder_alone(run_benchmark, bundle, slide):
    """WSInfer's DataLoader workers cannot import it, so this also checks that they are forked."""
    baselines = ["--against", "wsinfer-bf16", "--against", "encoder-only"]
    engine, peer, encoder_only = run_benchmark(
        "throughput", bundle, slide, *baselines, "--repeats", 1
    )
    assert peer["tiles"] == engine["tiles"] and "batch_size" in peer["settings"]
    assert encoder_only["tiles"] == 300 and engine["settings"].startswith(encoder_only["settings"])
    assert encoder_only["engine_speedup"] == pytest.approx(
        engine["tiles_per_s"] / encoder_only["tiles_per_s"]
    )


def test_wsinfer_encodes_the_recipes_tile_and_resolves_no_host(
    tmp_path, bundle, tiny_encoder, write_tiff, scene, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))  # wsinfer_zoo creates a directory there.
    monkeypatch.setenv("WSINFER_FORCE_CPU", "1")
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda *_, **__: pytest.fail("getaddrinfo was called")
    )
    from stainline.benchmarks.baselines.wsinfer import WsInferBaseline

    tile, features = Image.fromarray(scene[:512, :512]), []
    peer = WsInferBaseline(Bundle.from_directory(bundle), tiny_encoder[3], None, tuned=False)
    expected = peer.encoder.encode_tiles(
        np.stack([tile.resize((160, 160), Image.Resampling.BILINEAR)])
    )
    peer.encoder.network.register_forward_hook(lambda *call: features.append(call[-1].numpy()))
    path = write_tiff(tmp_path / "a.svs", np.array(tile), compression="zlib")
    with peer.tile_slide(path, None) as extract_features:
        assert extract_features({"num_workers": 0}) == 1
    assert compute_relative_error(features[0], expected) < 1e-4


def test_latency(run_benchmark, bundle, slide):
    [row] = run_benchmark("latency", bundle, slide, "--against", "none", "--repeats", 2)
    assert 0 < row["warm_median_s"] <= row["warm_p95_s"]
    assert 0 < row["cold_median_s"] <= row["cold_p95_s"]


def test_host_time_and_synchronisations(tmp_path, run_cli, bundle, slide):
    run_cli("bench", "host", bundle, slide, "--repeats", 1, "-o", tmp_path)
    [row] = json.loads((tmp_path / "host.json").read_text())["rows"]
    assert (row["tiles"], row["synchronisations_per_batch"]) == (6, 2)
    assert row["host_us_per_tile"] > 0 and row["read_us_per_tile"] > 0


def test_the_demo(tmp_path, run_cli, read_rows, model_hub, monkeypatch):
    monkeypatch.setattr(demo, "TRAINING_PATIENT_COUNT", 40)
    monkeypatch.setattr(demo, "NEW_PATIENT_COUNT", 2)  # Each one adds 121 tiles to encode.
    output = run_cli("demo", "-o", tmp_path / "demo")
    assert "not clinical" in output
    patients = read_rows(tmp_path / "demo/scores/patients.csv").values()
    msi, mss = (
        [float(p["isMSIH_MSIH"]) for p in patients if p["isMSIH"] == c] for c in ("MSIH", "nonMSIH")
    )
    assert min(msi) > max(mss)
    # The demo does not pass --tumour-confirmed, so a rule-out needs its tumour classifier.
    assert "--tumour-confirmed" not in output
    assert {patient["isMSIH_call"] for patient in patients} == {"MSS-AI", "Undetermined"}
