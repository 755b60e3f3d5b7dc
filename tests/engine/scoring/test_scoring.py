"""`score`, `extract` and the Python API on good input."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import stainline
from stainline.benchmarks.synthetic.slides import write_slide
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.inference.heads import merge_bags
from stainline.engine.scoring.in_process import InProcessScorer

MSI = "isMSIH_MSIH"


def test_the_tables_of_a_batch(tmp_path, run_score, read_rows, bundle, slide):
    run_score(bundle, slide, "--precision", "fp32", "-o", tmp_path)
    row = read_rows(tmp_path / "slides.csv")["one.svs"]
    assert list(row) == [
        *("slide", "status", "reason", "tiles", "seconds", "precision"),
        *(MSI, "isMSIH_nonMSIH", "isMSIH_call"),
        *("threshold_site", "threshold_scanner", "scanner_model", "reason_codes"),
        *("scored_at", "bundle", "isMSIH_threshold"),
    ]
    assert (row["status"], row["reason"], row["tiles"], row["precision"]) == (
        "scored",
        "threshold from training; QC was off",
        "6",
        "fp32",
    )
    assert float(row[MSI]) + float(row["isMSIH_nonMSIH"]) == pytest.approx(1)
    tiles = read_rows(tmp_path / "details/one.svs/tiles.csv").values()
    assert [(t["x_px"], t["y_px"]) for t in tiles] == [
        (str(x), str(y)) for y in (513, 1026) for x in (513, 1026, 1539)
    ]
    assert sum(float(tile["isMSIH_attention"]) for tile in tiles) == pytest.approx(1, abs=1e-5)


def test_the_python_api_the_cli_and_feature_files_agree(
    tmp_path, run_batch, run_score, read_rows, bundle, slide
):
    with stainline.Scorer(str(bundle), qc=False, tumour_confirmed=True) as scorer:
        result = scorer.score(str(slide))
    run_batch("extract", bundle, slide, "-o", tmp_path / "features")
    run_score(bundle, slide, tmp_path / "features", "-o", tmp_path / "out")
    assert {
        (float(row[MSI]), row["isMSIH_call"], row["precision"])
        for row in read_rows(tmp_path / "out/slides.csv").values()
    } == {(result.probabilities[MSI], result.calls["isMSIH"], result.precision)}


def test_feature_files_have_the_layout_of_marugoto_and_stamp(tmp_path, run_batch, bundle, slide):
    run_batch("extract", bundle, shutil.copy(slide, tmp_path / "a.b c.svs"), "-o", tmp_path / "out")
    with h5py.File(tmp_path / "out/a.b c.h5") as file:
        assert (file["feats"].dtype, file["feats"].shape) == (np.float16, (6, 96))
        assert (file.attrs["unit"], file.attrs["tile_size_um"]) == ("um", 256)
        assert file["coords"][1].tolist() == [round(1026 * 0.499), round(513 * 0.499)]


def test_calls_follow_the_threshold(tmp_path, run_score, read_rows, bundle, cohort, scorer):
    run_score(bundle, cohort / "features", "-o", tmp_path)
    [target] = scorer.bundle.manifest.targets
    actual = {
        (float(r[MSI]) < target.threshold, r["isMSIH_call"])
        for r in read_rows(tmp_path / "slides.csv").values()
    }
    assert actual == {(True, "MSS-AI"), (False, "Undetermined")}


def test_a_patients_slides_form_one_bag(tmp_path, run_score, read_rows, bundle, cohort):
    (tmp_path / "both").mkdir()
    for name in ("s0", "s1"):
        for tile in (cohort / "tiles" / name).iterdir():
            shutil.copy(tile, tmp_path / "both" / f"{name}-{tile.name}")
    (tmp_path / "table.csv").write_text("PATIENT,FILENAME\np1,s0\np1,s1\nother,both\nunseen,s9\n")
    inputs = [cohort / "tiles/s0", cohort / "tiles/s1", tmp_path / "both"]
    tables = ["--slide-table", tmp_path / "table.csv", "--clini-table", cohort / "clini.csv"]
    run_score(bundle, *inputs, *tables, "--precision", "fp32", "-o", tmp_path / "out")
    patients = read_rows(tmp_path / "out/patients.csv")
    assert list(patients) == ["p1", "other"]
    assert float(patients["p1"][MSI]) == pytest.approx(float(patients["other"][MSI]), abs=1e-4)
    assert [patients["p1"][column] for column in ("slides", "tiles", "isMSIH")] == [
        "2",
        "4",
        "MSIH",
    ]


def test_merging_bags_is_exact_for_uneven_attention(scorer):
    features = (np.random.default_rng(0).random((700, 96)) ** 4 * 20).astype(np.float16)
    [head] = scorer.heads
    parts = [head(part, scorer.pool)[0] for part in (features[:3], features[3:])]
    assert np.allclose(merge_bags(parts).logits, head(features, scorer.pool)[0].logits, atol=1e-4)


@pytest.mark.parametrize("options", [{"workers": 1}, {"workers": 5}, {"backend": "onnxruntime"}])
def test_workers_and_back_end_do_not_change_the_answer(bundle, scorer, slide, options):
    with InProcessScorer(bundle, precision="fp32", qc=False, **options) as other:
        assert other.score(slide).probabilities == pytest.approx(
            scorer.score(slide).probabilities, abs=1e-4
        )


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_onnx_runtime_runs_the_reduced_graphs(bundle, scorer, slide, precision):
    with InProcessScorer(bundle, precision=precision, backend="onnxruntime", qc=False) as other:
        actual, expected = (s.score(slide).features.values.astype(float) for s in (other, scorer))
    assert 0 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.03


def test_threads_can_share_a_scorer(tmp_path, scorer, slide, scene):
    paths = [
        slide,
        write_slide(tmp_path / "b.svs", scene, mpp=0.2495, grid_size=(2, 2)),
        tmp_path / "no.svs",
    ] * 3
    with ThreadPoolExecutor(4) as threads:
        together = [result.probabilities for result in threads.map(scorer.score, paths)]
    assert together == [scorer.score(path).probabilities for path in paths]


def test_the_queue_is_bounded():
    submitted, pool = [], ThreadPool(2, backlog=3)
    results = pool.map(lambda item: item * 2, (submitted.append(i) or i for i in range(100)))
    assert next(results) == 0
    assert len(submitted) == 4
    assert list(results) == list(range(2, 200, 2))
    pool.close()


def test_an_interrupt_waits_for_jobs_that_still_read_the_slide():
    finished = []

    def generate_items():
        yield 1
        time.sleep(0.1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(
            ThreadPool(1, backlog=2).map(
                lambda item: time.sleep(0.5) or finished.append(item), generate_items()
            )
        )
    assert finished == [1]
