"""The transformer head, from `train` to a patient's call."""

import shutil
import tracemalloc
from unittest import mock

import h5py
import msgspec
import numpy as np
import pytest

from stainline import Scorer
from stainline.analysis.stats.metrics import compute_auroc
from stainline.benchmarks.training import write_cohort
from stainline.engine.bundle.score_error import estimate_score_error
from stainline.engine.common.timing import StageTimer
from stainline.engine.features.feature_file import read_features
from stainline.engine.inference import heads
from stainline.engine.results.cases import decide_case
from stainline.engine.scoring.case_bags import CaseBagScorer
from stainline.engine.scoring.in_process import InProcessScorer
from stainline.engine.scoring.triage import check_triage_support
from stainline.models.heads.ensemble import load_run
from stainline.models.heads.transformer import Transformer

FEATURE_WIDTH = 128


@pytest.fixture(scope="module")
def lab(tmp_path_factory, run_cli):
    """A run with narrow tokens and its bundle. Even patients are positive, by their first tiles."""
    lab = tmp_path_factory.mktemp("transformer")
    write_cohort(lab, patient_count=86, tile_count=20, width=FEATURE_WIDTH)
    for index in range(6):
        shutil.move(lab / f"features/{index}.h5", lab)
    for path in lab.rglob("*.h5"):
        with h5py.File(path, "r+") as file:
            file["feats"][:2] += 2 * (int(path.stem) % 2 == 0)
    options = [f"--clini-table={lab}/clini.csv", f"--slide-table={lab}/slide.csv", "--folds=2"]
    options += ["--target=isMSIH", "--positive=MSIH", "--model=transformer", "--precision=fp32"]
    with mock.patch.object(Transformer.__init__, "__defaults__", (64, 64, 2, 1)):
        run_cli("train", lab / "features", *options, "--epochs=16", "-o", lab / "run")
    run_cli("export", "--heads", lab / "run", "-o", lab / "bundle")
    return lab


@pytest.fixture(scope="module")
def scorer(lab):
    with InProcessScorer(lab / "bundle", qc=False, tumour_confirmed=True, workers=2) as scorer:
        yield scorer


def compute_expected_score(lab, features):
    return load_run(lab / "run").compute_probabilities(features, {}).mean(axis=0)[0]


def read_bag(lab, *indices):
    return np.concatenate([read_features(lab / f"{index}.h5").values for index in indices])


def test_the_signal_is_learnt_and_localised(lab, scorer):
    results = [scorer.score(lab / f"{index}.h5") for index in range(6)]
    scores = np.array([result.probabilities["isMSIH_MSIH"] for result in results])
    assert scores[::2].min() > scores[1::2].max()
    assert scores[0] == pytest.approx(compute_expected_score(lab, read_bag(lab, 0)), abs=1e-5)
    tiles = results[0].tile_scores["isMSIH"]
    assert tiles.attention.sum() == pytest.approx(1)
    assert compute_auroc(np.arange(20) < 2, tiles.attention) == 1
    assert tiles.probability.dtype == np.float64, "Grad-CAM takes finite differences of it"
    expected = compute_expected_score(lab, read_bag(lab, 0)[7:8])
    assert tiles.probability[7] == pytest.approx(expected, abs=1e-5)


def test_a_patients_slides_are_scored_as_one_bag(tmp_path, lab, run_cli_in_process, read_rows):
    def score_patient(*indices):
        table = "PATIENT,FILENAME\n" + "".join(f"a,{index}\n" for index in indices)
        (tmp_path / "slide.csv").write_text(table)
        options = ["--no-qc", "--tumour-confirmed", "--slide-table", tmp_path / "slide.csv"]
        inputs = [lab / f"{index}.h5" for index in (1, 3, 5)]
        run_cli_in_process("score", lab / "bundle", *inputs, *options, "-o", tmp_path / "out")
        row = read_rows(tmp_path / "out/patients.csv")["a"]
        expected = compute_expected_score(lab, read_bag(lab, *indices))
        assert float(row["isMSIH_MSIH"]) == pytest.approx(expected, abs=1e-5)
        return row

    first = score_patient(1, 3)
    assert first["isMSIH_call"] == "MSS-AI"
    with mock.patch.object(CaseBagScorer, "_run_heads", side_effect=AssertionError):
        assert score_patient(1, 3) == first
    score_patient(1, 3, 5)  # The stored result of slide 5 has no features yet.


def test_score_case_pools_and_slide_results_alone_never_rule_out(lab):
    with Scorer(lab / "bundle", qc=False, tumour_confirmed=True) as scorer:
        case = scorer.score_case([lab / "1.h5", lab / "3.h5"])
    expected = compute_expected_score(lab, read_bag(lab, 1, 3))
    assert case.probabilities["isMSIH_MSIH"] == pytest.approx(expected, abs=1e-5)
    assert case.calls == {"isMSIH": "MSS-AI"}
    unpooled = decide_case(case.slides)
    assert (unpooled.calls, unpooled.probabilities) == ({"isMSIH": "Undetermined"}, {})
    assert "isMSIH has a transformer" in unpooled.reason
    high_bag = msgspec.structs.replace(case.slides[0].bags["isMSIH"], logits=[[20.0, 0.0]])
    assert decide_case(case.slides, whole_bags={"isMSIH": high_bag}).calls == unpooled.calls


def test_a_large_bag_takes_linear_memory_and_sends_heartbeats(tmp_path, lab, scorer, monkeypatch):
    features = np.random.default_rng(0).normal(size=(3000, FEATURE_WIDTH)).astype(np.float16)
    with h5py.File(tmp_path / "large.h5", "w") as file:
        file["feats"], file.attrs["extractor"] = features, "generated"
    stages = []
    tracemalloc.start()
    result = scorer.score(tmp_path / "large.h5", timer=StageTimer(stages.append))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 3000**2 * 4, "less than one attention matrix"
    assert stages.count("heads") > 3000 // 256
    expected = compute_expected_score(lab, features)
    assert result.probabilities["isMSIH_MSIH"] == pytest.approx(expected, abs=1e-5)
    monkeypatch.setattr(heads, "MAX_WHOLE_BAG_TILES", 2999)
    refused = scorer.score(tmp_path / "large.h5")
    assert (refused.status, refused.calls) == ("failed", {})
    assert "transformer heads is 2,999" in refused.reason


def test_neither_triage_nor_the_error_bound_assumes_averaging(scorer):
    manifest = scorer.bundle.manifest
    assert "transformer heads of isMSIH" in check_triage_support(manifest.targets)
    errors = [estimate_score_error(manifest, "bf16", on_cpu=True, tile_count=n) for n in (1, 9999)]
    assert errors == pytest.approx([0.08, 0.08])
