"""`calibrate`, and `evaluate` after it."""

import shutil
from dataclasses import astuple
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from scipy import stats
from sklearn.metrics import roc_auc_score

from stainline.analysis.calibration import threshold_rule
from stainline.analysis.datasets.training_patients import TrainingPatients
from stainline.engine.bundle.loader import Bundle
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.common.storage import write_json
from stainline.engine.common.tables import write_table
from stainline.engine.results.decision import SlideEvidence, SlideState, decide_call
from stainline.engine.results.result import RESULT_FORMAT, ResultRecord, SlideResult
from stainline.engine.results.rules import load_rules
from stainline.engine.results.writers import write_slides_table
from stainline.export.synthetic import generate_tissue

FORMAT_1_BUNDLE = Path(__file__).parents[1] / "stored/format-1/bundle"
SITE_OPTIONS = ("--site", "North", "--scanner", "DP 200")
POSITIVES = ("--all-positive", "--one-slide-each")
TARGET = ("--truth", "isMSIH", "--positive", "MSIH", "--score", "isMSIH_MSIH", "--draws", 100)
SCORE_OPTIONS = ("--no-qc", "--tumour-confirmed", "--device", "cpu")
SCORES = np.random.default_rng(0).beta(4, 3, 100)


@pytest.fixture(autouse=True)
def disable_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture
def run_calibrate(run_json):
    def run(*arguments, bundle=FORMAT_1_BUNDLE, output="new"):
        return run_json("calibrate", bundle, *arguments, *SITE_OPTIONS, "-o", output)

    return run


def write_scores(
    directory,
    scores,
    *,
    bundle=FORMAT_1_BUNDLE,
    names=None,
    not_assessable=(),
    contents=None,
    models=None,
    **fields,
):
    """Write an output directory of `score` with these scores."""
    loaded, results = Bundle.from_directory(Path(bundle)), []
    for i, p in enumerate(map(float, scores)):
        provenance = {"bundle": loaded.digest, "bundle_path": str(loaded.path.absolute())}
        result = SlideResult(
            names[i] if names else f"slide-{i}.svs",
            "not-assessable" if i in not_assessable else "scored",
            probabilities={"isMSIH_MSIH": p, "isMSIH_nonMSIH": 1 - p},
            provenance=provenance | {"content_xxh3": f"bytes{contents[i] if contents else i}"},
            scanner_model=models[i] if models else "DP 200",
            **fields,
        )
        write_json(
            Path(directory, "details", result.slide, "result.json"),
            ResultRecord(RESULT_FORMAT, "", result),
        )
        results.append(result)
    write_slides_table(Path(directory, "slides.csv"), results, loaded.manifest.targets)
    return directory


def write_label_tables(labels):
    slides = [[f"patient-{i}", f"slide-{i}"] for i in range(len(labels))]
    write_table(Path("slide.csv"), ["PATIENT", "FILENAME"], slides)
    rows = [[f"patient-{i}", label] for i, label in enumerate(labels)]
    write_table(Path("clini.csv"), ["PATIENT", "isMSIH"], rows)
    return ["--slide-table", "slide.csv", "--clini-table", "clini.csv"]


def get_call(bundle, score, scanner_model="DP 200"):
    evidence = SlideEvidence(
        SlideState.SCORED, score, qc_passed=True, tumour_confirmed=True, scanner_model=scanner_model
    )
    return decide_call(
        load_rules(Bundle.from_directory(Path(bundle)))["isMSIH"], [evidence], score
    ).call


def get_excluded_names(result):
    return {row["name"] for row in result["left_out"] if row["reason"] == "used for calibration"}


@pytest.mark.parametrize(
    ("n", "k", "median", "low", "high", "confidence"),
    [
        (30, 1, 0.977, 0.884, 0.999, 0.79),
        (30, 2, 0.945, 0.828, 0.992, 0.45),
        (30, 3, 0.912, 0.779, 0.979, 0.19),
        (59, 1, 0.988, 0.939, 1.000, 0.95),
        (93, 2, 0.982, 0.942, 0.997, 0.95),
    ],
)
def test_simulated_sites_match_beta_distribution(n, k, median, low, high, confidence):
    interval = threshold_rule.compute_sensitivity_interval(n, k)
    assert [round(x, 3) for x in astuple(interval)] == [median, low, high]
    assert round(float(threshold_rule.compute_confidence(n, k, 0.95)), 2) == confidence
    sites = np.random.default_rng(0).beta(4, 3, (20_000, n))
    sensitivities = stats.beta(4, 3).sf(
        [threshold_rule.select_kth_lowest(scores, k) for scores in sites]
    )
    assert np.quantile(sensitivities, [0.5, 0.025, 0.975]) == pytest.approx(
        [median, low, high], abs=0.004
    )
    assert (sensitivities >= 0.95).mean() == pytest.approx(confidence, abs=0.012)


def test_rules_select_highest_allowed_rank():
    rule = threshold_rule.CalibrationRule()
    assert rule.min_positive_count == 59
    assert [*map(rule.select_rank, (59, 92, 93, 124))] == [1, 1, 2, 3]
    msintuit = threshold_rule.CalibrationRule(confidence=None)
    assert [msintuit.min_positive_count, *map(msintuit.select_rank, (30, 59, 60))] == [30, 2, 2, 3]


def test_resampling_of_large_cohort_follows_beta_distribution():
    positives, negatives = np.linspace(0, 1, 3000), np.linspace(0, 0.2, 200)
    summary = threshold_rule.resample_calibration(positives, negatives, 30, 2)
    assert [*vars(summary.sensitivity).values()] == pytest.approx(
        [29 / 31, 0.828, 0.992], abs=0.012
    )
    assert summary.specificity.value == pytest.approx(5 * 2 / 31, abs=0.02)
    assert summary.auroc.value == pytest.approx(0.9, abs=0.002)


def test_calibrated_bundle_is_complete_copy_without_identifiers(run_calibrate):
    before = Bundle.from_directory(FORMAT_1_BUNDLE)
    result = run_calibrate(write_scores("s", SCORES[:59]), *write_label_tables(["MSIH"] * 59))
    new = Bundle.from_directory(Path("new"))
    [target] = new.manifest.targets
    assert target.threshold == result["threshold"] == SCORES[:59].min()
    assert target.threshold_source == (
        "site North, scanner DP 200 (k = 1 of n = 59 positive slides; "
        "95.1% confidence of 95% sensitivity)"
    )
    assert target.threshold_source in Path("new/MODEL_CARD.md").read_text()
    assert before.manifest.files.items() < new.manifest.files.items()
    assert Bundle.from_directory(FORMAT_1_BUNDLE).digest == before.digest
    contents = b"".join(file.read_bytes() for file in Path("new").iterdir())
    assert not any(word in contents for word in (b"patient-", b"slide-", b"bytes1"))
    assert run_calibrate("s", *POSITIVES, "--msintuit", bundle="new", output="newer")["k"] == 2


def test_msintuit_rule_reports_its_low_confidence(run_cli):
    write_scores("s", SCORES[:30])
    output = run_cli(
        "calibrate", FORMAT_1_BUNDLE, "s", *POSITIVES, *SITE_OPTIONS, "--msintuit", "-o", "new"
    )
    assert "44.6% confidence" in output
    assert "55% of sites have less" in output
    assert [get_call("new", p) for p in SCORES[:30]].count("MSS-AI") == 1


def test_ties_and_rounding_never_raise_threshold(run_calibrate):
    assert (
        run_calibrate(write_scores("s", [0.2] * 30), *POSITIVES, "--msintuit")["threshold"] <= 0.2
    )
    scores = [0.12346, *np.linspace(0.3, 0.9, 58)]
    for format_spec in (".4f", ".2e"):
        rows = [[f"slide-{i}.svs", format(p, format_spec)] for i, p in enumerate(scores)]
        write_table(Path(write_scores("r", scores), "rounded.csv"), ["slide", "isMSIH_MSIH"], rows)
        assert (
            0.122
            < run_calibrate("r/rounded.csv", *POSITIVES, output=format_spec)["threshold"]
            <= scores[0]
        )


def test_tumour_only_threshold_is_recorded_and_enforced(run_calibrate, run_cli):
    table = Path(
        write_scores("s", SCORES[:59], reason_codes=(ReasonCode.TUMOUR_ONLY,)), "slides.csv"
    )
    assert run_calibrate("s", *POSITIVES)["threshold_source"].endswith("for --tumour-only)")
    features = FORMAT_1_BUNDLE.parent / "features/tiles.h5"
    output = run_cli("score", "new", features, *SCORE_OPTIONS, "-o", "out", exit_code=3)
    assert "calibrated with --tumour-only" in output
    table.write_text(table.read_text().replace("tumour-only", "", 1))
    assert "only some" in run_cli(
        "calibrate", FORMAT_1_BUNDLE, "s", *POSITIVES, *SITE_OPTIONS, "-o", "no", exit_code=1
    )


def test_only_scored_positives_count(run_calibrate):
    scores = [0.001, 0.002, *SCORES[:59], 0.003, 0.99]
    labels = write_label_tables(["MSIH", "NA", *["msi-h"] * 59, "MSS", "MSS"])
    result = run_calibrate(write_scores("s", scores, not_assessable=[0]), *labels)
    assert (result["n"], result["threshold"]) == (59, SCORES[:59].min())
    assert [row["reason"] for row in result["left_out"]] == ["not-assessable", "no label"]
    assert (result["negatives"], result["specificity"]["value"]) == (2, 0.5)


def test_inputs_that_would_overstate_confidence_are_refused(run_cli, run_calibrate):
    def get_error(*arguments, output="refused"):
        message = run_cli(
            "calibrate", FORMAT_1_BUNDLE, *arguments, *SITE_OPTIONS, "-o", output, exit_code=1
        )
        assert not Path("refused").exists()
        return message

    labels = write_label_tables(["MSIH"] * 60)
    assert "needs 59" in get_error(write_scores("few", SCORES[:59], not_assessable=[3]), *POSITIVES)
    assert "whose slides" in get_error(write_scores("s", SCORES[:60]), "--all-positive")
    assert "--use 30 is too few" in get_error("s", *POSITIVES, "--use", 30)
    assert "several scores" in get_error("s", "few", *POSITIVES)
    assert "one slide" in get_error(
        write_scores("copy", SCORES[:60], contents=[1, *range(59)]), *POSITIVES
    )
    assert "a new directory" in get_error("s", *POSITIVES, output="few")
    run_calibrate("s", *POSITIVES)
    assert "another bundle" in get_error(
        write_scores("other", SCORES[:60], bundle="new"), *POSITIVES
    )
    shutil.copy("s/slides.csv", "lone.csv")
    assert "--trust-scores" in get_error("lone.csv", *POSITIVES)
    trusted = run_calibrate("lone.csv", *POSITIVES, "--trust-scores", output="trusted")
    assert "scores not verified" in trusted["threshold_source"]
    Path("s/edited.csv").write_text(Path("lone.csv").read_text().replace(str(SCORES[0]), "0.9"))
    assert "is not what" in get_error("s/edited.csv", *POSITIVES)
    Path("slide.csv").write_text(Path("slide.csv").read_text().replace("patient-7,", "patient-8,"))
    assert "patient-8 has several scores" in get_error("s", *labels)
    Path("p.csv").write_text("PATIENT,isMSIH_MSIH,isMSIH\na,0.5,MSS\n")
    assert "not all are MSIH" in get_error("p.csv", "--all-positive")


def test_evaluate_leaves_the_calibration_patients_out(run_calibrate, run_json, run_cli):
    labels = write_label_tables(["MSIH"] * 75 + ["MSS"] * 25)
    scores = SCORES * np.repeat([1, 0.5], [75, 25])
    calibration = run_calibrate(write_scores("s", scores), *labels, "--use", 59)
    assert (
        calibration["redraw"]["draws"],
        calibration["redraw"]["n"],
        len(calibration["used"]),
    ) == (1000, 59, 59)
    assert run_json("evaluate", "s", *TARGET, *labels)["n"] == 100
    write_scores("again", scores, bundle="new")
    for options in (["again"], ["s", "--calibrated", "new"]):
        result = run_json("evaluate", *options, *TARGET, *labels)
        assert (result["n"], get_excluded_names(result)) == (41, set(calibration["used"]))
        assert result["working_threshold"] == calibration["threshold"]
        assert any("59 patients are left out" in note for note in result["notes"])
    Path("new").rename("moved")
    assert any("is not at" in n for n in run_json("evaluate", "again", *TARGET, *labels)["notes"])
    assert "no site calibration" in run_cli(
        "evaluate", "s", *TARGET, *labels, "--calibrated", FORMAT_1_BUNDLE, exit_code=1
    )


def test_renamed_calibration_slides_are_recognised(run_calibrate, run_json, run_cli):
    run_calibrate(
        write_scores("s", SCORES[:30], names=[f"x{i}" for i in range(30)]), *POSITIVES, "--msintuit"
    )
    labels = write_label_tables(["MSIH"] * 35 + ["MSS"] * 5)
    write_scores("all", SCORES[:40], bundle="new")
    expected = {f"patient-{i}" for i in range(30)}
    assert get_excluded_names(run_json("evaluate", "all", *TARGET, *labels)) == expected
    rows = [[f"patient-{i}", SCORES[i]] for i in range(40)]
    write_table(Path("all/patients.csv"), ["PATIENT", "isMSIH_MSIH"], rows)
    assert get_excluded_names(run_json("evaluate", "all", *TARGET, *labels[2:])) == expected
    rows[0][1] = 0.5  # As if pooled with a second slide.
    write_table(Path("all/patients.csv"), ["PATIENT", "isMSIH_MSIH"], rows)
    assert "--slide-table" in run_cli("evaluate", "all", *TARGET, *labels[2:], exit_code=1)


@pytest.fixture(scope="module")
def site(tmp_path_factory, run_cli_in_process, cohort):
    """30 patients who are not in `cohort`, with their tables and float32 features."""
    directory = tmp_path_factory.mktemp("site")
    for index in range(30):
        (directory / f"tiles/s{index}").mkdir(parents=True)
        pixels = generate_tissue(100 + index, side_px=256, lymphocyte_density=index % 2)
        Image.fromarray(pixels).save(directory / f"tiles/s{index}/0.jpg")
    slides = [[f"q{index}", f"s{index}"] for index in range(30)]
    write_table(directory / "slide.csv", ["PATIENT", "FILENAME"], slides)
    labels = [[f"q{index}", "MSIH" if index % 2 else "nonMSIH"] for index in range(30)]
    write_table(directory / "clini.csv", ["PATIENT", "isMSIH"], labels)
    options = ["--device", "cpu", "--precision", "fp32", "-o", directory / "features"]
    run_cli_in_process("extract", cohort / "encoder", directory / "tiles", *options)
    return directory


def test_from_training_to_a_calibrated_evaluation(
    cohort, site, bundle, run_cli, run_cli_in_process, run_json, run_calibrate, read_rows
):
    def compute_auroc(table):
        truth = [row["isMSIH"] == "MSIH" for row in table.values()]
        return roc_auc_score(truth, [float(row["isMSIH_MSIH"]) for row in table.values()])

    result = run_json("evaluate", cohort / "run", *TARGET)
    assert (result["n"], len(result["folds"])) == (40, 5)
    assert result["auroc"] == pytest.approx(
        compute_auroc(read_rows(cohort / "run/patient-preds.csv"))
    )
    threshold = Bundle.from_directory(bundle).manifest.targets[0].threshold
    assert result["thresholds"][-1]["threshold"] == threshold
    assert result["training_patients"] == []

    labels = ["--slide-table", site / "slide.csv", "--clini-table", site / "clini.csv"]
    run_cli_in_process("score", bundle, site / "features", *labels, *SCORE_OPTIONS, "-o", "s")
    result = run_json("evaluate", "s", *TARGET)
    assert (result["n"], result["auroc"]) == (
        30,
        pytest.approx(compute_auroc(read_rows(Path("s/patients.csv")))),
    )
    assert result["training_patients"] == []
    calibration = run_calibrate("s", "--sensitivity", 0.7, "--use", 10, bundle=bundle)
    assert (calibration["unit"], sum("QC was off" in note for note in calibration["notes"])) == (
        "patients",
        1,
    )
    score = read_rows(Path("s/patients.csv"))["q1"]["isMSIH_MSIH"]
    Path("s/stale.csv").write_text(Path("s/patients.csv").read_text().replace(score, "0.123456"))
    assert "is not what" in run_cli(
        "calibrate", bundle, "s/stale.csv", *SITE_OPTIONS, "-o", "no", exit_code=1
    )

    run_cli_in_process("score", "new", site / "features", *labels, *SCORE_OPTIONS, "-o", "s")
    patients = read_rows(Path("s/patients.csv"))
    assert {patients[name]["isMSIH_call"] for name in calibration["used"]} == {"Undetermined"}
    for options in ([], labels):
        result = run_json("evaluate", "s", *TARGET, *options)
        assert (result["n"], get_excluded_names(result)) == (20, set(calibration["used"]))
    ruled_out = sum(row["isMSIH_call"] == "MSS-AI" for row in patients.values())
    assert result["thresholds"][0]["tn"] + result["thresholds"][0]["fn"] == ruled_out > 0
    assert calibration["scanner_models"] == [""]
    record_name = "training-patients-0.json"
    assert Path("new", record_name).read_bytes() == (bundle / record_name).read_bytes()


def prepare_calibration(labels, scores, column="isMSIH"):
    options = [write_scores("s", scores), *write_label_tables(labels)]
    Path("clini.csv").write_text(Path("clini.csv").read_text().replace("isMSIH", column))
    return ["calibrate", FORMAT_1_BUNDLE, *options, "--truth", column, *SITE_OPTIONS, "-o", "new"]


@pytest.mark.parametrize(
    ("column", "positive", "other", "shift", "message"),
    [
        ("isMSIH", "nonMSIH", "MSIH", 0.3, "another of their classes"),
        ("MMR", "pMMR", "dMMR", 0.3, "without the finding"),
        ("BRAF", "MUT", "WT", 0.3, "another biomarker"),
        ("isMSIH", "MSIH", "dMMR", 0.3, "looks like MSIH"),
        ("group", "A", "B", -0.3, "AUROC 0.0"),
        ("group", "A", "B", 0, "not clearly higher"),
    ],
)
def test_mismatched_labels_are_refused(run_cli, column, positive, other, shift, message):
    scores = 0.3 + 0.4 * SCORES + shift * (np.arange(100) < 60)
    command = prepare_calibration([positive] * 60 + [other] * 40, scores, column)
    assert message in run_cli(*command, "--positive", positive, exit_code=1)
    assert not Path("new").exists()


def test_custom_labels_calibrate_and_evaluate_needs_held_out_positives(run_cli):
    scores = 0.4 * SCORES + 0.3 * (np.arange(100) < 60)
    run_cli(
        *prepare_calibration(["dMMR"] * 60 + ["pMMR"] * 40, scores, "MMR"), "--positive", "dMMR"
    )
    options = ["--slide-table", "slide.csv", "--clini-table", "clini.csv", "--calibrated", "new"]
    message = run_cli(
        "evaluate", "s", *options, *TARGET, "--truth", "MMR", "--positive", "dMMR", exit_code=1
    )
    assert "all 60 positives" in message and "--use N" in message and "--positive" not in message


def test_evaluate_notes_missing_training_record(run_json):
    options = write_label_tables(["MSIH", "MSS"] * 5)
    notes = run_json("evaluate", write_scores("s", SCORES[:10]), *options, *TARGET)["notes"]
    assert any("Training patients were not looked for" in note for note in notes)


@pytest.mark.parametrize(
    ("column", "message"), [("isMSIH_nonMSIH", "By its name"), ("p", "another class's score?")]
)
def test_evaluate_detects_score_column_of_other_class(run_json, column, message):
    rows = zip(["MSIH"] * 3 + ["nonMSIH"] * 3, [0.1, 0.2, 0.9, 0.6, 0.7, 0.8], strict=True)
    write_table(Path("t.csv"), ["isMSIH", column], rows)
    notes = run_json("evaluate", "t.csv", *TARGET, "--score", column)["notes"]
    assert any(message in note for note in notes)


def test_agreement_distinguishes_models_from_calibrations(run_calibrate, run_json):
    run_calibrate(write_scores("s", SCORES[:59]), *POSITIVES)
    for bundle, has_note in (
        ("new", False),
        (FORMAT_1_BUNDLE.parents[1] / "format-2/bundle", True),
    ):
        write_scores("t", SCORES[:5], bundle=bundle)
        result = run_json("agreement", "s", "t", "--score", "isMSIH_MSIH", "--threshold", 0.5)
        assert any("Different bundles" in note for note in result["notes"]) == has_note


@pytest.mark.parametrize("overlap", ["same id", "renamed features", "copied values", "pixels"])
def test_training_patients_are_refused_and_named(
    run_cli, run_cli_in_process, run_json, cohort, site, bundle, overlap
):
    Path("inputs").mkdir()
    for name in ("s0", "s1"):
        shutil.copy(site / f"features/{name}.h5", "inputs")
    patient = "P3" if overlap == "same id" else "other"
    if overlap == "pixels":
        shutil.copytree(cohort / "tiles/s3", "renamed")
    else:
        shutil.copy((site if overlap == "same id" else cohort) / "features/s3.h5", "renamed.h5")
    if overlap == "copied values":
        with h5py.File("renamed.h5", "r+") as file:
            del file.attrs["stainline_record"]
    Path("slide.csv").write_text(f"PATIENT,FILENAME\na,s0\nb,s1\n{patient},renamed\n")
    Path("clini.csv").write_text(f"PATIENT,isMSIH\na,nonMSIH\nb,MSIH\n{patient},MSIH\n")
    labels = ["--slide-table", "slide.csv", "--clini-table", "clini.csv"]
    run_cli_in_process(
        "score", bundle, "inputs", *Path().glob("renamed*"), *labels, *SCORE_OPTIONS, "-o", "s"
    )
    for options in ([], labels):
        output = run_cli(
            "calibrate", bundle, "s", *options, *SITE_OPTIONS, "-o", "new", exit_code=1
        )
        assert "trained on 1 of these" in output and f"high: {patient}." in output
        result = run_json("evaluate", "s", *TARGET, *options)
        assert result["training_patients"] == [patient]
        assert patient in result["notes"][0]
    assert "trained on 1 of these 3" in run_cli("compare", "s", "s/patients.csv", *TARGET)


def test_training_patients_in_a_bare_table_are_refused(run_cli, bundle):
    for header, name in (("PATIENT", "p3"), ("slide", "s3.svs")):
        write_table(Path("t.csv"), [header, "isMSIH_MSIH"], [["new", 0.5], [name, 0.9]])
        command = [
            "calibrate",
            bundle,
            "t.csv",
            *POSITIVES,
            "--trust-scores",
            *SITE_OPTIONS,
            "-o",
            "new",
        ]
        assert f"high: {name}." in run_cli(*command, exit_code=1)


def test_training_record_hides_ids_and_depends_on_salt():
    keys = [("patient", f"TCGA-{index}") for index in range(10_000)]
    record = TrainingPatients.from_keys(keys, "a")
    assert all(record.contains_any([(kind, name.lower())]) for kind, name in keys)
    assert not record.contains_any([("patient", "TCGA-10000"), ("slide", "TCGA-1")])
    write_json(Path("record.json"), record)
    assert "tcga" not in Path("record.json").read_text().lower()
    assert set(record.hashes).isdisjoint(TrainingPatients.from_keys(keys, "b").hashes)


def test_threshold_applies_only_to_models_with_enough_positives(run_cli):
    models = ["A"] * 59 + ["B"] * 5
    write_scores("s", [*SCORES[:59], *[0.01] * 5], models=models)
    output = " ".join(
        run_cli("calibrate", FORMAT_1_BUNDLE, "s", *POSITIVES, *SITE_OPTIONS, "-o", "new").split()
    )
    assert "only to these scanner models: A " in output and "5 from B" in output
    assert "isMSIH scanner models: A\n" in Path("new/MODEL_CARD.md").read_text()
    calls = [get_call("new", 0.02, model) for model in ("A", "B", "DP 200", "")]
    assert calls == ["MSS-AI", "Undetermined", "Undetermined", "Undetermined"]


def test_each_scanner_model_keeps_its_own_confidence(run_calibrate, run_cli):
    scores = [*(0.5 + SCORES[:59] / 2), *SCORES[:59] / 2]
    result = run_calibrate(write_scores("s", scores, models=["A"] * 59 + ["B"] * 59), *POSITIVES)
    assert (result["scanner_models"], result["threshold"]) == (["A", "B"], min(scores))
    write_scores("few", SCORES[:60], models=["A", "B"] * 30)
    output = run_cli(
        "calibrate", FORMAT_1_BUNDLE, "few", *POSITIVES, *SITE_OPTIONS, "-o", "refused", exit_code=1
    )
    assert "30 from A, 30 from B" in output and "59 from one scanner model" in output


def test_bare_table_takes_model_from_its_column_or_from_scanner_option(run_calibrate):
    rows = [[f"p{index}", score, "A"] for index, score in enumerate(SCORES[:59])]
    write_table(
        Path("t.csv"), ["PATIENT", "isMSIH_MSIH", "scanner_model"], [*rows, ["x", 0.01, "A;B"]]
    )
    result = run_calibrate("t.csv", *POSITIVES, "--trust-scores")
    assert (result["scanner_models"], result["n"]) == (["A"], 59)
    write_table(Path("t.csv"), ["PATIENT", "isMSIH_MSIH"], [row[:2] for row in rows])
    result = run_calibrate("t.csv", *POSITIVES, "--trust-scores", output="bare")
    assert result["scanner_models"] == ["DP 200"]
    assert any("--scanner DP 200 is taken as the model" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("fields", "error"), [({"score_error": 0.03}, 0.03), ({"precision": "int8", "tiles": 32}, 0.02)]
)
def test_threshold_is_lowered_by_precision_error(run_calibrate, fields, error):
    result = run_calibrate(write_scores("s", SCORES[:59], **fields), *POSITIVES)
    assert result["threshold"] == pytest.approx(SCORES[:59].min() - error)
    assert any("--precision fp32" in note for note in result["notes"])


def test_model_without_threshold_is_calibrated_only_beside_negatives(run_cli, run_calibrate):
    run_cli("export", "--heads", FORMAT_1_BUNDLE.parent / "run", "-o", "bundle")
    scores = 0.4 * SCORES + 0.3 * (np.arange(100) < 60)
    write_scores("positives", scores[:60], bundle="bundle")
    output = run_cli(
        "calibrate", "bundle", "positives", *POSITIVES, *SITE_OPTIONS, "-o", "new", exit_code=1
    )
    assert "needs 10 scored negatives" in output
    labels = write_label_tables(["MSIH"] * 60 + ["MSS"] * 40)
    result = run_calibrate(write_scores("s", scores, bundle="bundle"), *labels, bundle="bundle")
    assert (result["earlier_threshold"], result["threshold"]) == (None, scores[:60].min())


def test_calibrate_refuses_undeclared_labels(run_cli):
    scores = 0.4 * SCORES + 0.3 * (np.arange(100) < 60)
    command = prepare_calibration(
        ["MSIH"] * 60 + ["MSS"] * 30 + ["MSI-L"] * 5 + ["FAIL"] * 5, scores
    )
    assert "'FAIL' (5)" in run_cli(*command, exit_code=1)
    assert "are: 'MSS', 'MSI-L'" in run_cli(*command, "--map", "FAIL=", exit_code=1)
    assert "the 35 negatives" in run_cli(
        *command, "--map=FAIL=", "--negative=MSS", "--negative=MSI-L"
    )
