"""`--json`, `--quiet` and `--config`."""

import json
import shutil
import threading

import pytest

from stainline.engine.scoring.batch import score_batch
from stainline.engine.scoring.batch_runner import BatchObserver


@pytest.fixture(scope="module")
def ranked_features(cohort, scorer):
    """The first is ruled out, and the last is not."""
    paths = [cohort / f"features/s{index}.h5" for index in range(12)]
    return sorted(paths, key=lambda path: scorer.score(path).probabilities["isMSIH_MSIH"])


def write_cohort(directory, paths_by_patient):
    (directory / "in").mkdir()
    for patient, path in paths_by_patient.items():
        shutil.copy(path, directory / f"in/{patient}.h5")
    rows = "".join(f"{patient},{patient}\n" for patient in paths_by_patient)
    (directory / "table.csv").write_text(f"PATIENT,FILENAME\n{rows}")


def test_json_lines_agree_with_the_tables(tmp_path, run_score, read_rows, bundle, ranked_features):
    low, shared, *_, high = ranked_features
    write_cohort(tmp_path, {"low": low, "high": high, "a": shared, "b": shared})
    options = ["--slide-table", tmp_path / "table.csv", "--json", "-q", "-o", tmp_path / "out"]
    output = run_score(bundle, tmp_path / "in", *options, exit_code=3)
    lines = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    cases = [line for line in lines if line["type"] == "case"]
    patients = read_rows(tmp_path / "out/patients.csv")
    assert sorted(case["patient"] for case in cases) == sorted(patients)
    for case in cases:
        row = patients[case["patient"]]
        assert case["calls"].get("isMSIH", "") == row["isMSIH_call"]
        assert case["probabilities"]["isMSIH_MSIH"] == float(row["isMSIH_MSIH"])
        assert ";".join(case["reason_codes"]) == row["reason_codes"]
    assert [line["slides"] for line in lines if "MSS-AI" in line["calls"].values()] == [["low.h5"]]
    statuses = {line["slide"]: line["status"] for line in lines if line["type"] == "slide"}
    assert statuses == {n: r["status"] for n, r in read_rows(tmp_path / "out/slides.csv").items()}


def test_a_slow_slide_does_not_delay_other_cases(tmp_path, scorer, ranked_features):
    write_cohort(tmp_path, {"a-slow": ranked_features[0], "high": ranked_features[-1]})
    case_event, patients = threading.Event(), []

    class DelayingScorer:
        info = scorer.info

        def score(self, source, **options):
            assert source.name != "a-slow.h5" or case_event.wait(30)
            return scorer.score(source, **options)

    class CaseObserver(BatchObserver):
        def report_case(self, patient_id, case):
            patients.append(patient_id)
            case_event.set()

    options = {"slide_table": tmp_path / "table.csv", "observer": CaseObserver()}
    score_batch(DelayingScorer(), [tmp_path / "in"], tmp_path / "out", **options)
    assert patients == ["high", "a-slow"]


def test_a_config_file_gives_defaults(
    tmp_path, run_cli_in_process, read_rows, bundle, ranked_features
):
    write_cohort(tmp_path, {"p": ranked_features[0], "q": ranked_features[1]})
    (tmp_path / "table.csv").write_text("Nr,FILENAME\np,p\nq,q\n")
    (config := tmp_path / "score.toml").write_text(
        'output = "out"\nslide_table = "table.csv"\nno-qc = true\ntumour-confirmed = true\n'
        'quiet = true\nworkers = 1\nexclude = "q*"\ncolumn = { PATIENT = "Nr" }\n'
    )
    command = ["score", bundle, tmp_path / "in", "--config", config]
    assert run_cli_in_process(*command).splitlines() == [
        "Warning: Slides left out (excluded by --include or --exclude): q.h5"
    ]
    assert read_rows(tmp_path / "out/patients.csv")["p"]["isMSIH_call"] == "MSS-AI"
    output = run_cli_in_process(*command, "--qc", "-o", tmp_path / "other", exit_code=3)
    assert "0 scored, 1 not assessable" in output


@pytest.mark.parametrize(
    ("command", "text", "cause", "exit_code"),
    [
        ("extract", "triage = true", "has no option --triage", 2),
        ("score", 'tumour-confirmed = "no"', "use true or false", 2),
        ("score", "qc = true\nno-qc = true", "the same option", 2),
        ("score", "workers = 1.5", "not a valid integer", 2),
        ("score", 'slide-table = "absent.csv"', "does not exist", 2),
        ("score", "[device]", "use a string or a number", 2),
        ("score", "device = cpu", "not valid TOML", 1),
    ],
)
def test_an_invalid_config_file_is_refused(tmp_path, run_cli, command, text, cause, exit_code):
    (tmp_path / "bad.toml").write_text(text)
    output = run_cli(command, "bundle", "--config", tmp_path / "bad.toml", exit_code=exit_code)
    assert "bad.toml" in output and cause in output
