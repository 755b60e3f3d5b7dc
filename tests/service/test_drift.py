"""A change in the pixels raises the alarm, and slides that merely differ do not."""

import shutil
from contextlib import closing
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from scipy import stats

from stainline.benchmarks.drift import Perturbation, compute_alarm_delay, score_perturbed_slides
from stainline.benchmarks.synthetic.formats.catalogue import SLIDE_WRITERS
from stainline.engine.features.feature_file import read_features
from stainline.engine.qc.checks import run_qc_checks
from stainline.engine.qc.quality import QcFinding
from stainline.engine.results.result import SlideResult
from stainline.engine.scoring.in_process import InProcessScorer
from stainline.engine.slides.opening import open_slide
from stainline.engine.slides.scanner import parse_scanner_info
from stainline.export.synthetic import generate_tissue
from stainline.service import drift
from stainline.service.database import open_database
from stainline.service.drift_measures import (
    ALARM_LIMITS,
    PERIOD_SLIDE_COUNT,
    DriftMeasure,
    compute_deviations,
    compute_readings,
)

RESULT_IDS = count(1)


@pytest.fixture(scope="module")
def qc_scorer(bundle):
    with InProcessScorer(bundle, device="cpu", precision="fp32", workers=1) as scorer:
        yield scorer


@pytest.fixture(scope="module")
def results(qc_scorer):
    """The results of 30 slides, unchanged and with each perturbation of their pixels."""
    slides = [
        [generate_tissue(seed, side_px=256, lymphocyte_density=seed / 30)] for seed in range(30)
    ]
    changes = {
        "usual": Perturbation(),
        "pale": Perturbation(eosin_gain=0.6),
        "blurred": Perturbation(blur_px=1),
    }
    return {
        name: list(score_perturbed_slides(qc_scorer, slides, change))
        for name, change in changes.items()
    }


@pytest.fixture
def database(tmp_path):
    with open_database(tmp_path / "out") as database, database.begin_transaction():
        yield database


def record_results(database, population, slide_count, scanner="A"):
    """Record `slide_count` random results, and return the measures in alarm after each one."""
    alarm_history = []
    for index in np.random.default_rng(slide_count).integers(len(population), size=slide_count):
        result = replace(population[index], provenance={"scanner": scanner})
        drift.record_result(database, next(RESULT_IDS), result)
        alarm_history.append({alarm.measure for alarm in drift.list_alarms(database)})
    return alarm_history


def test_a_stain_shift_raises_the_alarm_and_1000_usual_slides_do_not(database, results):
    assert len({result.qc.density_rgb for result in results["usual"]}) == 30
    assert not any(record_results(database, results["usual"], PERIOD_SLIDE_COUNT + 1000))
    assert "eosin" in record_results(database, results["pale"], 50)[-1]
    [alarm] = [alarm for alarm in drift.list_alarms(database) if alarm.measure == "eosin"]
    assert alarm.recent < alarm.usual and "over the last 50 slides" in alarm.detail
    alarm_history = ["eosin" in each for each in record_results(database, results["usual"], 201)]
    assert alarm_history == sorted(alarm_history, reverse=True) and not drift.list_alarms(database)


def test_focus_and_scanners_are_monitored_separately(database, results):
    record_results(database, results["usual"], PERIOD_SLIDE_COUNT, "A")
    record_results(database, results["blurred"], PERIOD_SLIDE_COUNT, "B")
    assert [period.remaining_warmup_count for period in drift.list_periods(database)] == [50, 50]
    assert not any(record_results(database, results["blurred"], 50, "B"))
    assert "sharpness" in record_results(database, results["blurred"], 50, "A")[-1]
    assert {alarm.scanner for alarm in drift.list_alarms(database)} == {"A"}

    assert drift.restart_period(database, "A") and not drift.restart_period(database, "C")
    assert not any(record_results(database, results["blurred"], PERIOD_SLIDE_COUNT + 50, "A"))


def test_changed_scores_and_rates_raise_alarms(database, results):
    def build_results(scores):
        calls = ("MSS-AI" if score < 0.3 else "Undetermined" for score in scores)
        return [
            replace(results["usual"][0], probabilities={"isMSIH_MSIH": s}, calls={"isMSIH": call})
            for s, call in zip(scores, calls, strict=True)
        ]

    record_results(database, build_results(np.linspace(0, 1, 99)), PERIOD_SLIDE_COUNT)
    lower = build_results(np.linspace(0, 0.3, 99))
    assert record_results(database, lower, 50)[-1] == {"isMSIH score", "isMSIH rule-out rate"}
    rejected = replace(lower[0], status="not-assessable", calls={})
    assert "not-assessable rate" in record_results(database, [rejected], 20)[-1]


def test_a_slide_counts_once_in_a_period(database, results):
    scan, failed = results["usual"][0], SlideResult("half copied", "failed")
    other_bundle = replace(scan, provenance={"bundle": "recalibrated"})
    counted = []
    for number, result in enumerate([failed, scan, scan, failed, scan, other_bundle], 1):
        drift.record_result(database, number, result, supersedes=number - 1 or None)
        counted.append([(period.scanner, period.slides) for period in drift.list_periods(database)])
    assert counted == [[]] + [[("unknown", 1)]] * 5
    assert database.fetch_value("SELECT sum(slides) FROM drift_periods") == 2


def test_another_stain_gives_no_stain_readings(results):
    result = results["usual"][0]
    quality = replace(result.qc, findings=[QcFinding("stain", "failed", "brown")])
    rejected = replace(result, status="not-assessable", calls={}, qc=quality)
    assert compute_readings(rejected) == {DriftMeasure("not-assessable rate", "rate"): 1}


def test_the_statistics_match_scipy():
    random = np.random.default_rng(0)
    period, later = random.normal(size=PERIOD_SLIDE_COUNT), random.normal(0.4, size=230)
    ranks, rates = (
        compute_deviations("score", period, later),
        compute_deviations("rate", period > 1, later > 1),
    )
    for row, window in enumerate((50, 200)):
        recent = later[-window:]
        p = stats.mannwhitneyu(recent, period, use_continuity=False).pvalue
        assert ranks[row, -1] * ALARM_LIMITS["score"] == pytest.approx(stats.norm.isf(p / 2))
        table = [np.bincount(each > 1) for each in (period, recent)]
        g = stats.chi2_contingency(table, correction=False, lambda_="log-likelihood").statistic
        assert rates[row, -1] * ALARM_LIMITS["rate"] == pytest.approx(np.sqrt(g))


def test_false_alarms_and_delays_over_many_streams(results):
    measures = list(compute_readings(results["usual"][0]))
    usual, pale = (
        np.array([[*compute_readings(r).values()] for r in results[k]]) for k in ("usual", "pale")
    )
    random = np.random.default_rng(0)
    for _ in range(100):
        stream = np.vstack(
            [random.choice(usual, PERIOD_SLIDE_COUNT + 2000), random.choice(pale, 100)]
        )
        assert 2000 < compute_alarm_delay(measures, stream, PERIOD_SLIDE_COUNT) <= 2050


@pytest.mark.parametrize("rate", [0.005, 0.05, 0.5])
def test_a_steady_rate_raises_no_alarm(rate):
    streams = np.random.default_rng(0).random((100, PERIOD_SLIDE_COUNT + 10_000, 1)) < rate
    assert all(
        compute_alarm_delay([DriftMeasure("any", "rate")], each, PERIOD_SLIDE_COUNT) == np.inf
        for each in streams
    )


def test_days_that_differ_widen_the_limits():
    random = np.random.default_rng(0)
    days = random.normal(size=(100, 60, 1)).repeat(20, axis=1)
    streams = days + random.normal(size=days.shape)
    delays = [
        compute_alarm_delay([DriftMeasure("any", "appearance")], each, PERIOD_SLIDE_COUNT)
        for each in streams
    ]
    assert np.isfinite(delays).sum() <= 3


def test_the_scanner_is_named_and_the_patient_is_not(
    tmp_path, database, qc_scorer, scene, write_tiff
):
    description = "Aperio test|MPP = 0.5|ScanScope ID = SS1234|Filename = Doe|Barcode = Doe"
    path = write_tiff(tmp_path / "a.svs", scene[:600, :600], aperio=False, description=description)
    drift.record_result(database, 1, result := qc_scorer.score(path))
    assert result.provenance["scanner"] == "SS1234"
    assert [period.scanner for period in drift.list_periods(database)] == ["aperio SS1234"]
    path = SLIDE_WRITERS["jpeg-dp200.bif"](tmp_path / "b.bif", scene, 0.5)
    path.write_bytes(path.read_bytes().replace(b'Magnification="40"', b'UnitNumber="20001"'))
    with closing(open_slide(path)) as slide:
        assert slide.scanner.name == "20001"
    properties = {"dicom.PatientName": "Doe", "dicom.DeviceSerialNumber": " 12\n3\x00"}
    assert parse_scanner_info(properties | {"dicom.ManufacturerModelName": "M"}).name == "M 12 3"


def test_real_files_name_their_scanners(shared_data):
    expected_names = {"cmu-1-small-region.svs": "CPAPERIOCS", "sm_image.dcm": "Test Model abcd"}
    for name, scanner in expected_names.items():
        with closing(open_slide(shared_data / "slides" / name)) as slide:
            assert slide.scanner.name == scanner


def test_an_older_feature_file_has_sharpness_but_no_colour():
    features = read_features(Path(__file__).parents[1] / "stored/format-2/features/tiles.h5")
    quality = run_qc_checks(features, "no classifier", {})
    assert quality.sharpness > 0 and quality.density_rgb is None


def test_bench_drift_reports_every_scenario(run_cli, bundle, cohort, tmp_path):
    for name in ("s0", "s1", "s2"):
        shutil.copytree(cohort / "tiles" / name, tmp_path / name)
    output = run_cli("bench", "drift", bundle, tmp_path, "--streams=2", "--slides=200")
    assert output.count("of streams within 1000 slides") == 10
    assert "independent slides: an alarm in 0.0%" in output
    assert "eosin 30% weaker: an alarm in 100.0%" in output
