"""The conditions of a rule-out, through the command and the Python API."""

import json
import shutil

import pytest
import tifffile

import stainline
from stainline.benchmarks.synthetic.formats import tiffs
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.results.reader import read_result_record

SCORE, CALL = "isMSIH_MSIH", "isMSIH_call"


def copy_with_threshold(bundle, destination, threshold):
    shutil.copytree(bundle, destination)
    manifest = json.loads((destination / "manifest.json").read_text())
    manifest["targets"][0]["threshold"] = threshold
    (destination / "manifest.json").write_text(json.dumps(manifest))
    return destination


def write_slide_table(path, *lines, header="PATIENT,FILENAME,TUMOUR"):
    path.write_text("\n".join([header, *lines]))
    return path


def get_codes(row):
    return set(row["reason_codes"].split(";"))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, cohort, scorer):
    """Tile directories: low0, low1 and low2 score below the threshold, and high above it."""
    directory = tmp_path_factory.mktemp("inputs")
    paths = sorted((cohort / "tiles").iterdir())[:12]
    paths.sort(key=lambda path: scorer.score(path).probabilities[SCORE])
    for name, path in zip(("low0", "low1", "low2", "high"), (*paths[:3], paths[-1]), strict=True):
        shutil.copytree(path, directory / name)
    return directory


@pytest.fixture
def score(tmp_path, run_batch, bundle, inputs):
    """Run `score` with --no-qc, because the inputs are small, but without --tumour-confirmed."""

    def run(*options, exit_code=0, scored_bundle=bundle):
        arguments = [inputs, "--no-qc", "--precision", "fp32", *options]
        return run_batch(
            "score", scored_bundle, *arguments, "-o", tmp_path / "out", exit_code=exit_code
        )

    return run


def test_a_rule_out_needs_tumour_evidence(tmp_path, score, read_rows):
    output = score()
    for row in read_rows(tmp_path / "out/slides.csv").values():
        assert (row["status"], row[CALL]) == ("scored", "Undetermined")
        assert "no-tumour-evidence" in get_codes(row)
    assert output.count("--tumour-confirmed") == 1
    assert "MSS-AI" not in output

    output = score("--tumour-confirmed")
    assert output.count("from an earlier run") == 4
    assert "--tumour-confirmed" not in output
    calls = {name: row[CALL] for name, row in read_rows(tmp_path / "out/slides.csv").items()}
    assert calls == {"high": "Undetermined", **dict.fromkeys(["low0", "low1", "low2"], "MSS-AI")}
    stored_path = tmp_path / "out/details/low0/result.json"
    assert read_result_record(stored_path).result.calls == {"isMSIH": "MSS-AI"}

    score()
    assert read_result_record(stored_path).result.calls == {"isMSIH": "Undetermined"}


def test_the_python_api_takes_the_statement_and_scores_cases(bundle, inputs):
    with stainline.Scorer(bundle, precision="fp32", qc=False) as scorer:
        unconfirmed = scorer.score(inputs / "low0")
        confirmed = scorer.score(inputs / "low0", tumour_confirmed=True)
        with pytest.raises(TypeError, match="True or False"):
            scorer.score(inputs / "low0", tumour_confirmed="no")
        low, high, absent = inputs / "low0", inputs / "high", inputs / "absent"
        ruled_out, discordant, incomplete = (
            scorer.score_case([low, other, low], tumour_confirmed=True)
            for other in (inputs / "low1", high, absent)
        )
        with pytest.raises(TypeError, match="list of slides"):
            scorer.score_case(str(low))
        with pytest.raises(stainline.StainlineError, match="at least one slide"):
            scorer.score_case([])
    assert [slide.slide for slide in ruled_out.slides] == ["low0", "low1"]
    assert ruled_out.calls == {"isMSIH": "MSS-AI"}
    assert ReasonCode.DISCORDANT_SLIDES in discordant.reason_codes
    assert incomplete.status == "failed"
    for case in (discordant, incomplete):
        assert case.calls == case.slides[0].calls == {"isMSIH": "Undetermined"}
    assert (unconfirmed.status, unconfirmed.calls) == ("scored", {"isMSIH": "Undetermined"})
    assert ReasonCode.NO_TUMOUR_EVIDENCE in unconfirmed.reason_codes
    assert confirmed.calls == {"isMSIH": "MSS-AI"}


def test_a_positive_slide_prevents_the_rule_out_of_its_case(
    tmp_path, score, run_cli, read_rows, bundle, inputs, scorer
):
    lines = [f"p,{name},yes" for name in ("low0", "low1", "low2", "high")]
    options = ["--slide-table", write_slide_table(tmp_path / "t.csv", *lines)]
    score(*options)
    pooled_score = float(read_rows(tmp_path / "out/patients.csv")["p"][SCORE])
    high_score = scorer.score(inputs / "high").probabilities[SCORE]
    assert pooled_score < high_score
    lenient_bundle = copy_with_threshold(
        bundle, tmp_path / "bundle", (pooled_score + high_score) / 2
    )

    output = score(*options, scored_bundle=lenient_bundle)
    run_cli("report", tmp_path / "out")
    patient = read_rows(tmp_path / "out/patients.csv")["p"]
    slides = read_rows(tmp_path / "out/slides.csv")
    for row in (patient, *slides.values()):
        assert (row["status"], row[CALL]) == ("scored", "Undetermined")
        assert "discordant-slides" in get_codes(row)
    assert "MSS-AI" not in output
    pages = [path.read_text() for path in (tmp_path / "out/report").glob("*.html")]
    assert len(pages) > 4 and not any("MSS-AI" in page for page in pages)


def test_a_rerun_that_changes_calls_removes_the_report(tmp_path, score, run_cli):
    index_path = tmp_path / "out/report/index.html"
    score("--tumour-confirmed")
    run_cli("report", tmp_path / "out")
    score("--tumour-confirmed")
    assert "MSS-AI" in index_path.read_text()
    assert "outdated report" in score()
    assert not index_path.exists()


def test_a_shard_stores_no_rule_out_for_an_undecided_case(tmp_path, score, read_rows):
    table = write_slide_table(tmp_path / "t.csv", "p,low0,yes", "q,low1,yes", "q,low2,yes")
    assert "MSS-AI" not in score("--slide-table", table, "--shard", "1/1")
    result = read_result_record(tmp_path / "out/details/low1/result.json").result
    assert result.calls == {"isMSIH": "Undetermined"}
    assert "Patient q: isMSIH MSS-AI" in score("--slide-table", table)
    assert read_rows(tmp_path / "out/slides.csv")["low1"][CALL] == "MSS-AI"


@pytest.mark.parametrize(
    ("other_line", "options", "expected_call", "expected_code"),
    [
        ("p,low1,YES", [], "MSS-AI", "ruled-out"),
        ("p,low1,", [], "Undetermined", "no-tumour-evidence"),
        ("p,low1,", ["--tumour-confirmed"], "MSS-AI", "ruled-out"),
        ("p,high,No", ["--tumour-confirmed"], "MSS-AI", "excluded-by-user"),
        ("p,absent,no", [], "MSS-AI", "excluded-by-user"),
        ("p,absent,", [], "", "case-slide-missing"),
        ("p,absent,", ["--include", "low*"], "", "case-slide-missing"),
        ("p,absent,", ["--exclude", "abs*"], "MSS-AI", "excluded-by-user"),
        ("p,high,", ["--exclude", "HI*"], "MSS-AI", "excluded-by-user"),
        ("p,high,", ["--include", "inputs*/low?"], "MSS-AI", "excluded-by-user"),
        ("p,high,yes", ["--exclude", "high"], "", "case-slide-missing"),
    ],
)
def test_the_other_slide_of_a_case(
    tmp_path, score, read_rows, other_line, options, expected_call, expected_code
):
    table = write_slide_table(tmp_path / "t.csv", "p,low0,yes", other_line)
    score("--slide-table", table, *options)
    patient = read_rows(tmp_path / "out/patients.csv")["p"]
    slides = read_rows(tmp_path / "out/slides.csv")
    assert patient[CALL] == expected_call
    assert expected_code in get_codes(patient)
    assert slides["low0"][CALL] == (expected_call or "Undetermined")
    if expected_code == "excluded-by-user":
        assert patient[SCORE] == slides["low0"][SCORE]
    if other_line == "p,high,No":
        assert (slides["high"]["status"], slides["high"][CALL]) == ("not-assessable", "")
    elif other_line.startswith("p,high,"):
        assert "high" not in slides


@pytest.mark.parametrize("lines", [["p,low1,maybe"], ["p,low1,yes", "p,low1,no"]])
def test_an_invalid_statement_fails_its_slide(tmp_path, score, read_rows, lines):
    table = write_slide_table(
        tmp_path / "t.csv", "p,low0,yes", *lines, header="PATIENT,FILENAME,Tumor"
    )
    score("--slide-table", table, exit_code=3)
    slides = read_rows(tmp_path / "out/slides.csv")
    assert slides["low1"]["status"] == "failed"
    assert "t.csv" in slides["low1"]["reason"]
    assert slides["low0"][CALL] == "Undetermined"


def test_filtered_inputs_are_listed_as_exclusions(tmp_path, score, read_rows):
    score("--include", "low*", "--exclude", "*2")
    assert list(read_rows(tmp_path / "out/slides.csv")) == ["low0", "low1"]
    assert (tmp_path / "out/left-out.csv").read_text().count("excluded") == 2
    assert "none of the 4 inputs" in score("--include", "*.svs", exit_code=1)


@pytest.mark.parametrize(
    ("precision", "offset", "call"), [("int8", 1e-4, "MSS-AI"), ("fp16", 0, "Undetermined")]
)
def test_a_score_near_the_threshold_is_computed_again(
    tmp_path, bundle, inputs, scorer, precision, offset, call
):
    options = {"device": "cpu", "precision": precision, "qc": False, "tumour_confirmed": True}
    exact = scorer.score(inputs / "low0").probabilities[SCORE]
    near_bundle = copy_with_threshold(bundle, tmp_path / "bundle", exact + offset)
    with stainline.Scorer(near_bundle, **options) as near_scorer:
        result = near_scorer.score(inputs / "low0")
        assert near_scorer.score(inputs / "high").precision == precision
    assert (result.precision, result.probabilities[SCORE]) == ("fp32", exact)
    assert ReasonCode.RESCORED_AT_FP32 in result.reason_codes
    assert result.calls["isMSIH"] == call


def test_reduced_precision_features_near_the_threshold_do_not_rule_out(
    tmp_path, run_cli_in_process, bundle, inputs, scorer
):
    run_cli_in_process("extract", bundle, inputs / "low0", "--precision", "int8", "-o", tmp_path)
    threshold = scorer.score(tmp_path / "low0.h5").probabilities[SCORE] + 1e-4
    near_bundle = copy_with_threshold(bundle, tmp_path / "near_bundle", threshold)
    with stainline.Scorer(near_bundle, qc=False, tumour_confirmed=True) as near_scorer:
        result = near_scorer.score(tmp_path / "low0.h5")
    assert result.calls == {"isMSIH": "Undetermined"}
    assert ReasonCode.WITHIN_SCORE_ERROR in result.reason_codes


def test_a_partly_scanned_slide_does_not_rule_out(
    tmp_path, run_cli_in_process, run_score, read_rows, bundle, scene
):
    for name in ("complete", "partial"):
        path = tiffs.write_aperio(tmp_path / f"{name}.svs", scene[:1536, :1536], 0.5, side_px=256)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for tag in map(tiff.pages.first.tags.get, ("TileOffsets", "TileByteCounts")):
            tag.overwrite((*tag.value[:24], *[0] * 12))
    lenient_bundle = copy_with_threshold(bundle, tmp_path / "bundle", 1.0)
    run_cli_in_process("extract", bundle, path, "--precision", "fp32", "-o", tmp_path / "features")
    inputs = [tmp_path / "complete.svs", path, tmp_path / "features/partial.h5"]
    run_score(lenient_bundle, *inputs, "--precision", "fp32", "-o", tmp_path / "out")
    complete, *partial = read_rows(tmp_path / "out/slides.csv").values()
    assert complete[CALL] == "MSS-AI"
    for row in partial:
        assert row[CALL] == "Undetermined"
        assert "incomplete-scan" in get_codes(row)


def test_mpp_only_fills_in_a_missing_resolution(
    tmp_path, run_score, read_rows, bundle, scene, write_tiff
):
    for name, mpp in {"stated": 0.25, "absent": None, "implausible": 0.001, "listed": 0.25}.items():
        write_tiff(tmp_path / f"in/{name}.svs", scene, mpp=mpp)
    run_score(bundle, tmp_path / "in", "-o", tmp_path / "out", exit_code=3)
    assert get_codes(read_rows(tmp_path / "out/slides.csv")["absent.svs"]) == {"missing-resolution"}
    table = write_slide_table(tmp_path / "t.csv", "p,listed,0.5", header="PATIENT,FILENAME,MPP")
    options = ["--mpp", 0.5, "--slide-table", table]
    run_score(bundle, tmp_path / "in", *options, "-o", tmp_path / "out")
    tile_counts = {
        name: row["tiles"] for name, row in read_rows(tmp_path / "out/slides.csv").items()
    }
    assert tile_counts == {
        "stated.svs": "1",
        **dict.fromkeys(["absent.svs", "implausible.svs", "listed.svs"], "9"),
    }


def test_the_scanner_model_reaches_the_tables_from_slides_and_features(
    tmp_path, run_batch, run_score, read_rows, bundle, scene, write_tiff
):
    for name, fields in {
        "a": "|ScannerType = GT450|ScanScope ID = 7",
        "b": "|ScanScope ID = 8",
    }.items():
        write_tiff(tmp_path / f"in/{name}.svs", scene, mpp=f"0.5{fields}")
    run_batch("extract", bundle, tmp_path / "in", "-o", tmp_path / "features")
    for directory in ("in", "features"):
        run_score(bundle, tmp_path / directory, "--overwrite", "-o", tmp_path / "out")
        models = [row["scanner_model"] for row in read_rows(tmp_path / "out/slides.csv").values()]
        assert models == ["GT450", "aperio 8"]
