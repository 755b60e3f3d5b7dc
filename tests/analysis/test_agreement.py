"""`agreement`, by slide and by tile."""

import shutil
import sys
from contextlib import closing, nullcontext
from dataclasses import astuple
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from stainline.analysis.agreement import tile_agreement
from stainline.analysis.stats import reliability
from stainline.engine.common.tables import read_table, write_table
from stainline.engine.common.worker_process import IsolatedDecoder
from stainline.export.synthetic import GLASS_LEVEL, generate_tissue

SCORE = ("--score", "isMSIH_MSIH")
HEADER = ["slide", "status", "isMSIH_MSIH", "isMSIH_call"]
RESCAN_TRANSFORM = cv2.getRotationMatrix2D((1280, 1024), 97, 1 / 0.8)
RESCAN_TRANSFORM[:, 2] += (330, 540)


@pytest.fixture
def run_agreement(run_json):
    return partial(run_json, "agreement", *SCORE)


def generate_scores(n, k):
    rng = np.random.default_rng(k)
    return rng.random((n, 1)) + rng.normal(0, 0.1, (n, k)) + 0.03 * np.arange(k)


def write_scan_table(path, scores, name="s{}.svs", threshold=0.5):
    rows = [
        [name.format(i), "scored", p, "MSS-AI" if p < threshold else "Undetermined"]
        for i, p in enumerate(scores)
    ]
    write_table(Path(path), HEADER, rows[::-1] if "b" in path else rows)
    return path


@pytest.mark.parametrize(("n", "k"), [(540, 2), (30, 8), (6, 3)])
def test_icc_and_kappa_match_other_libraries(n, k, monkeypatch):
    import pandas as pd
    import pingouin
    from statsmodels.stats import inter_rater

    monkeypatch.setattr(pingouin.utils, "options", {"round": None})  # It rounds intervals.
    scores = generate_scores(n, k)
    long_table = pd.DataFrame(scores).melt(ignore_index=False).reset_index()
    [expected_icc] = (
        pingouin.intraclass_corr(long_table, "index", "variable", "value")
        .query("Type == 'ICC(A,1)'")
        .to_dict("records")
    )
    actual = reliability.compute_icc(scores)
    assert astuple(actual.icc) == pytest.approx([expected_icc["ICC"], *expected_icc["CI95"]])
    assert astuple(actual.slides) == pytest.approx(
        [expected_icc[x] for x in ("F", "df1", "df2", "pval")]
    )
    anova = pingouin.rm_anova(long_table, "value", "variable", "index")
    assert (actual.scans.f, actual.scans.p) == pytest.approx((anova["F"][0], anova["p_unc"][0]))

    calls = scores < 0.5
    counts, _ = inter_rater.aggregate_raters(calls.astype(int))
    assert reliability.compute_fleiss_kappa(calls) == pytest.approx(
        inter_rater.fleiss_kappa(counts)
    )
    kappa = inter_rater.cohens_kappa(inter_rater.to_table(calls[:, :2].astype(int))[0])
    expected = [kappa.kappa, kappa.kappa_low, min(kappa.kappa_upp, 1)]
    assert astuple(reliability.compute_cohen_kappa(*calls.T[:2])) == pytest.approx(expected)


def test_two_scanners_each_with_its_own_threshold(run_agreement):
    scores = generate_scores(40, 2)
    write_scan_table("a/slides.csv", [*scores[:, 0], 0.1], "=s{}.svs")
    write_scan_table("b/slides.csv", scores[:, 1], "=S{}.tiff", threshold=0.55)
    result = run_agreement("a", "b", "--name", "$a$", "--name", "UFS", "-o", "out")
    [pair], differences = result["pairs"], scores[:, 0] - scores[:, 1]
    assert (result["n"], [row["name"] for row in result["left_out"]]) == (40, ["=s40.svs"])
    assert pair["pearson"]["value"] == pytest.approx(np.corrcoef(scores.T)[0, 1])
    upper = differences.mean() + 1.96 * differences.std(ddof=1)
    assert pair["bland_altman"]["upper_limit"] == pytest.approx(upper)
    differing = np.flatnonzero((scores[:, 0] < 0.5) != (scores[:, 1] < 0.55))
    assert [d["slide"] for d in result["discordant"]] == [f"=s{i}" for i in differing] != []
    assert Path("out/discordant.csv").read_text().splitlines()[1].startswith("'=s")
    assert "$a$ minus UFS" in Path("out/bland-altman.svg").read_text()
    assert Path("out/correlation.png").is_file()
    assert run_agreement("a", "b", "--threshold", -9)["pairs"][0]["kappa"]["value"] is None


def test_rescans_in_one_table(run_agreement, run_cli):
    scores = generate_scores(10, 3)
    write_scan_table("all.csv", scores.ravel())
    rows = [[f"glass{i // 3}", f"s{i}", f"day {i % 3}"] for i in range(30)]
    write_table(Path("match.csv"), ["PATIENT", "FILENAME", "scan"], rows)
    result = run_agreement("all.csv", "--slide-table", "match.csv")
    assert result["scans"] == ["day 0", "day 1", "day 2"]
    assert result["icc"]["icc"]["value"] == pytest.approx(reliability.compute_icc(scores).icc.value)
    assert result["fleiss_kappa"] == pytest.approx(reliability.compute_fleiss_kappa(scores < 0.5))
    rows[1][2] = "day 0"
    write_table(Path("match.csv"), ["PATIENT", "FILENAME", "scan"], rows)
    assert "both glass0" in run_cli(
        "agreement", "all.csv", *SCORE, "--slide-table", "match.csv", exit_code=1
    )


def test_equal_scans_agree_and_unmatched_ones_are_refused(run_agreement, run_cli):
    scores = generate_scores(10, 2)[:, 0]
    result = run_agreement(write_scan_table("a.csv", scores), write_scan_table("b.csv", scores))
    assert (result["icc"]["icc"]["value"], result["fleiss_kappa"]) == (pytest.approx(1), 1)
    assert "ICC(A,1)" in run_cli("agreement", "a.csv", "b.csv", *SCORE)
    assert "give each once" in run_cli("agreement", "a.csv", "a.csv", *SCORE, exit_code=1)
    assert "--slide-table" in run_cli(
        "agreement", "a.csv", write_scan_table("c.csv", scores, "x{}"), *SCORE, exit_code=1
    )


def generate_sections():
    """Yield two different sections of 2 x 1.5 mm at 1 um/px: patches of two tissues, with noise."""
    sparse, dense = (
        np.tile(generate_tissue(0, side_px=512, mpp=1, lymphocyte_density=n), (3, 4, 1))
        for n in (0, 1)
    )
    for rng in map(np.random.default_rng, range(2)):
        patches, noise = (
            cv2.resize(rng.random((3 * n, 4 * n), np.float32), (2048, 1536))[..., None]
            for n in (2, 16)
        )
        pixels = (np.where(patches > 0.5, dense, sparse) * (0.6 + 0.4 * noise)).astype(np.uint8)
        yield np.pad(pixels, ((256, 256), (256, 256), (0, 0)), constant_values=GLASS_LEVEL)


@pytest.fixture(scope="module")
def scans(tmp_path_factory, bundle, write_tiff, run_cli_in_process):
    """Scores of a slide, of its rescan through `RESCAN_TRANSFORM`, and of another slide."""
    directory, (first, other) = tmp_path_factory.mktemp("scans"), generate_sections()
    rescan = cv2.warpAffine(first, RESCAN_TRANSFORM, (3000, 3200), borderValue=(GLASS_LEVEL,) * 3)
    options = ["--no-qc", "--device", "cpu", "--precision", "fp32"]
    # A scanner's stated resolution is inexact, so the rescan's is not 0.8.
    for name, pixels, mpp in (("first", first, 1), ("rescan", rescan, 0.805), ("other", other, 1)):
        slide = write_tiff(directory / f"slides/{name}/x.svs", pixels, mpp=mpp)
        run_cli_in_process("score", bundle, slide, *options, "-o", directory / name)
    return directory


@pytest.fixture(scope="module")
def decoder():
    with closing(IsolatedDecoder()) as decoder:
        yield decoder


@pytest.fixture
def shared_decoder(decoder, monkeypatch):
    """Keep one worker for all commands, because each new one takes seconds to load ITK."""
    proxy = SimpleNamespace(call=decoder.call, close=lambda: None)
    monkeypatch.setattr(tile_agreement, "IsolatedDecoder", lambda: proxy)


@pytest.fixture
def get_tiles_error(run_cli, scans, bundle, scorer, monkeypatch):
    """These commands fail before they score a tile, so they need no scoring worker."""
    monkeypatch.setattr(tile_agreement, "Scorer", lambda *_, **__: nullcontext(scorer))
    command = ["agreement", *SCORE, "--tiles", bundle, scans / "first"]
    return lambda name: run_cli(*command, scans / name, exit_code=1)


def test_tiles_match_in_shifted_rotated_and_finer_scan(
    run_agreement, scans, bundle, shared_decoder, monkeypatch
):
    # The workers do not see these patches, so only decoding or scoring in this process fails.
    monkeypatch.setattr("stainline.analysis.agreement.scan_decoder.open_slide", None)
    monkeypatch.setattr("stainline.engine.scoring.in_process.InProcessScorer.__init__", None)
    arguments = [scans / "first", scans / "rescan", "--tiles", bundle, "-o", "out"]
    [_, result] = run_agreement(*arguments)["tiles"]
    assert (result["matched"], result["tiles"]) == (1, 48)
    assert result["pearson"] > 0.95
    rows = read_table(Path("out/tiles.csv"), ["x_px", "y_px", "scan_x_px", "scan_y_px"])
    centres, actual = np.hsplit(np.array([[*row.values()] for row in rows], float) - 0.5, 2)
    expected = centres @ RESCAN_TRANSFORM[:, :2].T + RESCAN_TRANSFORM[:, 2]
    assert 0.8 * np.linalg.norm(actual - expected, axis=1).max() < 2  # In microns.


def test_tiles_of_different_slides_are_refused(get_tiles_error, shared_decoder):
    output = get_tiles_error("other")
    assert "cannot register" in output and "tiles show the same tissue" in output


def test_tiles_report_hung_decoder(get_tiles_error, monkeypatch):
    # No worker starts within this timeout, so it is treated as hung.
    monkeypatch.setattr("stainline.engine.common.worker_process.DEFAULT_STALL_TIMEOUT_S", 0.001)
    assert "x.svs: the decoder made no progress" in get_tiles_error("rescan")


def test_tiles_need_the_scored_slide_file(get_tiles_error, scans):
    slide = scans / "slides/rescan/x.svs"
    original = slide.read_bytes()
    try:
        shutil.copy(scans / "slides/other/x.svs", slide)
        assert "changed after scoring" in get_tiles_error("rescan")
    finally:
        slide.write_bytes(original)


def test_tiles_name_the_missing_extra(get_tiles_error, monkeypatch):
    monkeypatch.setitem(sys.modules, "itk", None)
    assert "registration extra" in get_tiles_error("rescan")
