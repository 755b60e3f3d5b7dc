"""Triage gives the whole slide's call from a sample, or reads more tiles."""

import json
import shutil

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy.spatial import cKDTree

from stainline.benchmarks.synthetic.bags import BagBuilder, TileOutputs, generate_tissue_cells
from stainline.benchmarks.synthetic.slides import write_slide
from stainline.benchmarks.triage import replay_triage
from stainline.engine.bundle.manifest import Target
from stainline.engine.features.sampling import TileSample, order_tiles
from stainline.engine.preprocessing.tile_layout import TileLayout
from stainline.engine.scoring import early_stopping
from stainline.engine.scoring.in_process import InProcessScorer
from stainline.engine.scoring.triage import check_triage_support

TARGET = Target("T", ("no", "yes"), "yes", 0.3, "training", "no-AI", 3, "a", "b")
GRID = TileLayout(np.stack(np.divmod(np.arange(3000), 60), axis=1) * 513)


def generate_bag(mean_logit, seed=0, target=TARGET, attention_sd=1.0):
    random = np.random.default_rng(seed)
    logits = mean_logit + random.normal(0, 2, (3000, 1)) + random.normal(0, 0.5, (3000, 3))
    attention = random.normal(0, attention_sd, (3000, 3)) * (target.pooling == "attention")
    return TileOutputs(target, attention, np.stack([-logits / 2, logits / 2], axis=2))


@given(st.integers(0, 40_000))
def test_the_samples_contain_each_candidate_once(count):
    parts = list(early_stopping.iterate_samples(order_tiles(TileLayout(), count), lambda: False))
    assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(count))


@pytest.mark.parametrize("seed", range(3))
def test_an_eighth_of_the_tiles_hits_any_focus_of_thirty_tiles(seed):
    cells = GRID.origins_px // 513
    gaps = cKDTree(cells[order_tiles(GRID, 3000, seed)[:375]]).query(cells)[0]
    inside = (cells.min(axis=1) > 2) & (cells < (47, 57)).all(axis=1)
    assert gaps[inside].max() < (30 / np.pi) ** 0.5


@pytest.mark.parametrize("model", ["attmil", "inpt"])
def test_intervals_contain_the_full_score_at_every_sample_size(model):
    missed, widths = 0, []
    for seed in range(60):
        whole = generate_bag(-1, seed, replace(TARGET, model=model))
        order = order_tiles(GRID, 3000, seed)
        actual = [
            early_stopping.compute_score_interval(
                whole.target,
                whole.attention[order[:n]],
                whole.logits[order[:n]],
                TileSample(n, 3000),
            )
            for n in early_stopping.get_sample_sizes(3000)
        ]
        assert all(whole.score <= high for _, high in actual)
        missed += any(whole.score < low for low, _ in actual)
        widths.append(actual[-1][1] - actual[-1][0])
    assert missed <= 3 and np.median(widths) < 0.2


def test_clear_bags_stop_early_and_ruling_out_takes_more():
    tested, ruled_out, close = (
        replay_triage([generate_bag(mean_logit)], GRID) for mean_logit in (3, -4, -0.85)
    )
    assert (tested.speedup, ruled_out.speedup, close.speedup) == (3000 / 128, 8, 1)
    assert replay_triage([generate_bag(3), generate_bag(-0.85)], GRID).speedup == 1


def test_a_small_focus_of_high_attention_is_not_ruled_out():
    random, pool = np.random.default_rng(0), generate_bag(-4, attention_sd=0.5)
    for _ in range(40):
        builder = BagBuilder(
            pool, np.split(np.arange(3000), 30), generate_tissue_cells(3000, random), random
        )
        focus = builder.build_focal_bag(compact=True)
        assert focus.margin >= 0 and not replay_triage([focus], builder.layout).call_changed


def test_unsupported_heads_give_a_cause():
    assert "Chowder" in check_triage_support(
        [TARGET, replace(TARGET, model="chowder", slide_networks="c")]
    )
    assert "threshold" in check_triage_support([replace(TARGET, threshold=None)])
    assert not check_triage_support([TARGET, replace(TARGET, threshold=None)])


@pytest.fixture(scope="module")
def large(tmp_path_factory, scene):
    """576 tiles, from a texture that repeats its stored tiles."""
    path = tmp_path_factory.mktemp("triage") / "large.svs"
    return write_slide(path, scene[:1440, :1440], mpp=0.499, grid_size=(24, 24))


@pytest.fixture(scope="module")
def medium(large, scene):
    """272 tiles of the same texture, which allow one sample of 128."""
    return write_slide(
        large.with_name("medium.svs"), scene[:1440, :1440], mpp=0.499, grid_size=(17, 16)
    )


@pytest.fixture(scope="module")
def whole(scorer, large):
    return scorer.score(large)


@pytest.fixture
def copy_bundle(tmp_path, bundle, whole):
    """Copy the bundle, with its threshold `offset` of the way from the slide's score to 1 or 0."""

    def copy(offset, int8_error=None):
        score = whole.probabilities["isMSIH_MSIH"]
        path = shutil.copytree(bundle, tmp_path / "bundle", dirs_exist_ok=True)
        manifest = json.loads((path / "manifest.json").read_text())
        manifest["targets"][0]["threshold"] = score + offset * (1 - score if offset > 0 else score)
        if int8_error:
            manifest["encoder"]["precisions"]["int8"]["parity"]["feature_error"] = int8_error
        (path / "manifest.json").write_text(json.dumps(manifest))
        return path

    return copy


def score_with_triage(bundle, slide, precision="fp32", **options):
    with InProcessScorer(bundle, device="cpu", precision=precision, triage=True) as scorer:
        return scorer.score(slide, tumour_confirmed=True, **options)


@pytest.mark.parametrize(
    ("offset", "call", "used"), [(-0.9, "Undetermined", 128), (0.9, "MSS-AI", 256)]
)
def test_a_clear_slide_is_called_from_a_sample(copy_bundle, large, whole, offset, call, used):
    result = score_with_triage(copy_bundle(offset), large)
    low, high = result.triage.intervals["isMSIH"]
    assert result.calls == {"isMSIH": call} and low < whole.probabilities["isMSIH_MSIH"] < high
    assert result.triage.tiles_used == len(result.features.values) == pytest.approx(used, abs=30)
    assert result.tiles == pytest.approx(576, abs=30) and "estimated by triage" in result.reason
    assert result.qc.tissue_mm2 == pytest.approx(576 * 0.256**2, rel=0.06)


def test_a_close_slide_gets_the_full_runs_own_score(copy_bundle, large, whole):
    result = score_with_triage(copy_bundle(1e-4), large)
    assert result.probabilities == pytest.approx(whole.probabilities, abs=1e-5)
    assert result.triage.tiles_used == whole.tiles and "triage" not in result.reason
    assert np.array_equal(result.features.layout.origins_px, whole.features.layout.origins_px)


def test_the_int8_first_pass_leaves_close_scores_to_the_gated_precision(copy_bundle, medium):
    clear, close = (
        score_with_triage(copy_bundle(offset, 0.02), medium, "auto") for offset in (-0.9, -0.01)
    )
    low, _ = clear.triage.intervals["isMSIH"]
    assert clear.precision == "int8" and clear.probabilities["isMSIH_MSIH"] - low >= 0.02
    assert close.precision != "int8" and close.calls


def test_uncertain_qc_reads_every_tile_and_fails(tmp_path, copy_bundle, scene):
    texture = np.tile(scene[:1440, :1440], (9, 1, 1))
    texture[2000:4700] = cv2.GaussianBlur(texture[2000:4700], (0, 0), 4)
    result = score_with_triage(
        copy_bundle(-0.9), write_slide(tmp_path / "a.svs", texture, mpp=0.499, grid_size=(14, 24))
    )
    assert (result.status, result.calls) == ("not-assessable", {})
    assert "in one region" in result.reason and result.triage.tiles_used == result.tiles


def test_copies_of_a_few_tiles_are_not_scaled_up(tmp_path, copy_bundle, cohort):
    images = sorted((cohort / "tiles").rglob("*.jpg"))[:50]
    (tmp_path / "tiles").mkdir()
    for index in range(300):
        shutil.copy(images[index % 50], tmp_path / "tiles" / f"{index}.jpg")
    result = score_with_triage(copy_bundle(-1), tmp_path / "tiles")
    assert not result.calls and result.qc.tissue_mm2 == pytest.approx(50 * 0.256**2)


def test_a_damaged_slide_is_read_whole_and_fails(tmp_path, copy_bundle, medium):
    data = bytearray(medium.read_bytes())
    start = len(data) // 4
    data[start : start + len(data) // 10] = bytes(len(data) // 10)
    (tmp_path / "a.svs").write_bytes(data)
    result = score_with_triage(copy_bundle(-0.9), tmp_path / "a.svs")
    assert result.status == "failed" and "is damaged" in result.reason


def test_the_table_has_the_interval_and_several_slides_of_a_patient_are_read_whole(
    tmp_path, run_cli, run_batch, read_rows, copy_bundle, medium, slide
):
    bundle, scores = copy_bundle(-0.9), tmp_path / "out"
    run_batch("score", bundle, medium, "--triage", "-o", scores)
    row = read_rows(scores / "slides.csv")["medium.svs"]
    assert int(row["tiles_used"]) <= 128 < int(row["tiles"])
    assert float(row["isMSIH_interval_low"]) < float(row["isMSIH_MSIH"])
    site = ["--all-positive", "--one-slide-each", "--site", "A", "--scanner", "B"]
    output = run_cli("calibrate", bundle, scores, *site, "-o", tmp_path / "b", exit_code=1)
    assert "without --triage" in output
    run_cli("report", scores)
    assert "estimated by triage" in (scores / "report/medium.svs.html").read_text()
    (tmp_path / "t.csv").write_text("PATIENT,FILENAME\np,medium\np,one")
    options = ["--triage", "--slide-table", tmp_path / "t.csv", "-o", scores]
    run_batch("score", bundle, medium, slide, *options, exit_code=3)  # `slide` is too small for QC.
    row = read_rows(scores / "slides.csv")["medium.svs"]
    assert row["tiles_used"] == row["tiles"]
    assert read_rows(scores / "patients.csv")["p"]["slides"] == "2"


def test_bench_replays_features_and_builds_bags(tmp_path, run_cli, cohort, bundle):
    run_cli(
        "bench", "triage", bundle, cohort / "features", "--bags", 8, "--tiles", 600, "-o", tmp_path
    )
    actual = {r["slide"]: r for r in json.loads((tmp_path / "triage.json").read_text())["rows"]}
    assert actual["stored features"]["bags"] == 40 and actual["built, uneven"]["bags"] == 6
    assert max(actual["built, uneven"]["speedups"]) > 1
