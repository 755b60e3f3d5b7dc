"""`evaluate` and `compare`, as users run them."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from stainline.engine.common.tables import read_table, write_table

TARGET = ("--truth", "MSI", "--positive", "MSI-H", "--score", "s", "--draws", 100)
HEADER = "PATIENT,MSI,s\n"
FOUR_PATIENTS = HEADER + "a,MSI-H,0.9\nb,MSI-H,0.4\nc,MSS,0.5\nd,MSS,0.1\n"
TRUTH = np.arange(100) % 4 == 0


@pytest.fixture
def run_evaluate(run_json):
    return partial(run_json, "evaluate", *TARGET)


def write_csv(text, name="t.csv"):
    Path(name).write_text(text)
    return name


def write_model_scores(name, seed, keep=slice(None), *, prefix="p", folds=False):
    scores = 1 / (1 + np.exp(-TRUTH.astype(int) - np.random.default_rng(seed).normal(size=100)))
    rows = [
        [f"{prefix}{i}", "MSI-H" if TRUTH[i] else "MSS", scores[i], 30 + i, i % 5]
        for i in range(100)
    ]
    write_table(Path(name), ["PATIENT", "MSI", "s", "age", "fold" if folds else "x"], rows[keep])
    return scores


def get_counts(calls):
    return [calls[name] for name in ("tp", "fp", "fn", "tn")]


def get_exclusion_reasons(result):
    return {row["name"]: row["reason"] for row in result["left_out"]}


def test_real_score_tables(run_evaluate, shared_data):
    study = [shared_data / "tables/evaluations_user_study.xlsx", "--truth", "ground_truth"]
    study += ["--positive", "1", "--score", "logits"]
    result = run_evaluate(*study)
    assert [round(result[name], 4) for name in ("n", "auroc", "auprc_positive")] == [
        583,
        0.968,
        0.8338,
    ]
    assert [calls["source"] for calls in result["thresholds"]] == ["95% sensitivity here"]
    assert get_counts(run_evaluate(*study, "--logits")["thresholds"][1]) == [79, 65, 3, 436]
    tcga = shared_data / "tables/msi-resnet-18_test_pidmean.csv"
    result = run_evaluate(tcga, "--truth", "label", "--positive", "1", "--score", "score")
    assert (result["n"], round(result["auroc"], 4)) == (60, 0.7887)


def test_published_counts_in_table_without_ids(run_cli):
    text = "MSI,s\n" + "MSI-H,0.21\n" * 236 + "MSS,0.21\n" * 639 + "MSI-H,0\n" * 9 + "MSS,0\n" * 890
    output = run_cli("evaluate", write_csv(text), *TARGET)
    [line] = [line for line in output.splitlines() if line.startswith("0.21 (95%")]
    cells = [word for word in line.split()[4:] if "(" not in word]
    assert cells == ["236", "639", "9", "890", "96.3", "58.2", "27.0", "99.0"]
    assert "optimistic" in output


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (FOUR_PATIENTS, []),
        ("Scores\n\nCase ID;msi;S\na;msi h;0,9\nb;MSIH;0,4\n;;\nc;mss;0,5\nd; MSS;1e-1\n", []),
        (HEADER + "a,1.0,0.9\nb,1,0.4\nc,0.0,0.5\nd,0,0.1\n", ["--positive", "1"]),
        (FOUR_PATIENTS.replace("c,MSS", "c,MSI-L"), ["--map", "MSI-L=MSS"]),
        (FOUR_PATIENTS.replace("c,MSS", "c,non-MSI-H"), ["--negative=non-MSI-H", "--negative=MSS"]),
        (FOUR_PATIENTS.replace("a,MSI-H", "a,**MSIH**"), ["--map", "**MSIH**=MSI-H"]),
        (FOUR_PATIENTS.replace("a,MSI-H", "a,dMMR"), ["--map", "dmmr=MSI-H"]),
        (FOUR_PATIENTS.replace("PATIENT", "Nr") + "A,MSIH,0.9\n", ["--column", "PATIENT=Nr"]),
        (FOUR_PATIENTS.replace("b,MSI-H,0.4", "b,MSI-H,0.6\nb,,0.2"), []),
    ],
)
def test_equivalent_table_formats_give_same_result(run_evaluate, text, options):
    result = run_evaluate(write_csv(text), *options)
    assert (result["n"], result["auroc"], result["left_out"]) == (4, 0.75, [])
    assert get_counts(result["thresholds"][1]) == [1, 1, 1, 1]
    assert [(m["patient"], m["error"]) for m in result["misclassified"]] == [
        ("b", "false negative"),
        ("c", "false positive"),
    ]


def test_every_excluded_row_has_reason(run_evaluate):
    result = run_evaluate(
        write_csv(FOUR_PATIENTS + "e,MSS,NaN\nf,MSS,\ng,NA,0.3\n,MSS,0.2\nh,MSS,-inf\n")
    )
    assert result["n"] == 4
    assert get_exclusion_reasons(result) == {
        "e": "no score (NaN)",
        "f": "no score (empty)",
        "g": "no label",
        "row 9": "no id",
        "h": "no score (-inf)",
    }


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (FOUR_PATIENTS, ["--positive", "MSI"], "classes: MSI-H (2), MSS (2)"),
        (FOUR_PATIENTS, ["--map", "MSS="], "needs a second class"),
        (FOUR_PATIENTS, ["--score", "p"], "lacks p, and seems to have: PATIENT, MSI, s"),
        (FOUR_PATIENTS, ["--by", "sex"], "lacks sex"),
        (FOUR_PATIENTS + "A,MSS,0.3\n", [], "a has conflicting labels for MSI"),
        (FOUR_PATIENTS + "e,**MSIH**,0.3\n", [], "'**MSIH**' (1), which looks like MSI-H"),
        (FOUR_PATIENTS + "e,MSI-high,0.3\n", [], "which looks like"),
        (FOUR_PATIENTS + "e,MSHI,0.3\n", [], "which looks like"),
        (FOUR_PATIENTS + "e,dMMR,0.3\n", [], "which looks like"),
        (FOUR_PATIENTS + "e,MSS,high\n", [], "row 6: s is 'high'"),
        (FOUR_PATIENTS + "e,MSS,0,3\n", [], "more cells in row 6"),
        (HEADER, [], "no rows"),
        (FOUR_PATIENTS, ["--reference", "t.csv"], "4 patients are in both"),
        (FOUR_PATIENTS, ["--clini-table", "other.csv"], "conflicting labels"),
        ("PATIENT,s\nz,1\n", ["--clini-table", "other.csv"], "such as z, is in other.csv"),
        (FOUR_PATIENTS, ["other.csv"], "a is in 2 folds"),
        (FOUR_PATIENTS.replace("PATIENT", "x"), ["other.csv"], "no column of patients"),
    ],
)
def test_bad_tables_are_refused_by_name(run_cli, text, options, cause):
    write_csv(HEADER + "a,MSS,0.2\n", "other.csv")
    output = run_cli("evaluate", write_csv(text), *TARGET, *options, exit_code=1)
    assert cause in output
    assert "t.csv" in output


def test_folds_in_one_table_or_in_marugoto_directories(run_evaluate):
    scores = write_model_scores("run/patient-preds.csv", 0, folds=True)
    for fold in range(5):
        write_model_scores(f"cv/fold-{fold}/patient-preds.csv", 0, slice(fold, None, 5))
    fold_aurocs = [roc_auc_score(TRUTH[fold::5], scores[fold::5]) for fold in range(5)]
    for result in (
        run_evaluate("run"),
        run_evaluate("cv"),
        run_evaluate("run", "run/patient-preds.csv"),
    ):
        assert (result["n"], result["auroc"]) == (100, pytest.approx(roc_auc_score(TRUTH, scores)))
        assert result["across_folds"]["auroc"]["value"] == pytest.approx(np.mean(fold_aurocs))
        assert result["thresholds"][-1]["threshold"] == np.sort(scores[TRUTH])[1]


def test_models_of_one_cohort_are_averaged_and_not_pooled(run_evaluate):
    scores = [write_model_scores(f"test/fold-{i}.csv", i, slice(i == 2, None)) for i in range(3)]
    scores = np.array(scores)[:, 1:]
    result = run_evaluate("test")
    assert (result["n"], get_exclusion_reasons(result)) == (99, {"p0": "not scored by every model"})
    assert result["auroc"] == pytest.approx(roc_auc_score(TRUTH[1:], scores.mean(0)))
    fold_aurocs = [roc_auc_score(TRUTH[1:], row) for row in scores]
    assert [fold["auroc"] for fold in result["folds"].values()] == pytest.approx(fold_aurocs)


def test_slides_table_is_joined_with_clinical_table(run_evaluate):
    rows = ["a.svs,scored,,0.9", "b.svs,scored,,0.4", "c.svs,scored,,0.5", "d.svs,scored,,0.1"]
    rows += ["e.svs,not-assessable,blurred,0.01", "f.svs,failed,damaged,"]
    write_csv("\n".join(["slide,status,reason,s", *rows]), "slides.csv")
    write_csv("PATIENT,MSI,sex\na,MSI-H,F\nb,MSI-H,m\nc,MSS,f\nd,MSS,\ne,MSI-H,F\n", "clini.csv")
    result = run_evaluate("slides.csv", "--clini-table", "clini.csv", "--by", "sex")
    assert (result["n"], result["auroc"]) == (4, 0.75)
    assert get_exclusion_reasons(result) == {
        "e.svs": "not-assessable: blurred",
        "f.svs": "failed: damaged",
    }
    assert [(g["value"], get_counts(g["calls"])) for g in result["subgroups"]] == [
        ("F", [1, 1, 0, 0]),
        ("m", [0, 0, 1, 0]),
        ("(missing)", [0, 0, 0, 1]),
    ]
    write_csv("PATIENT,FILENAME\na,a\na,b\nc,c\n", "slide.csv")
    result = run_evaluate("slides.csv", "--clini-table", "clini.csv", "--slide-table", "slide.csv")
    assert (result["n"], result["auroc"]) == (2, 1)
    assert get_exclusion_reasons(result)["d.svs"] == "not in the slide table"


def test_external_cohort_writes_tables_and_plots(run_evaluate, run_cli):
    reference_scores, test_scores = (
        write_model_scores("in.csv", 0),
        write_model_scores("out.csv", 1, prefix="=q"),
    )
    write_csv("PATIENT,$\\b$\n" + "".join(f"=q{i},{i % 7}\n" for i in range(100)), "braf.csv")
    options = ["--reference", "in.csv", "--by", "age", "--clini-table", "braf.csv", "-o", "stats"]
    result = run_evaluate("out.csv", *options, "--correlate", "$\\b$")
    threshold = np.sort(reference_scores[TRUTH])[1]
    assert result["working_threshold"] == threshold
    assert result["domain_shift"][1]["reference_median"] == np.median(reference_scores[~TRUTH])
    assert [(g["value"], g["n"]) for g in result["subgroups"]] == [("<= 79.5", 50), ("> 79.5", 50)]
    r = np.corrcoef(test_scores, np.arange(100) % 7)[0, 1]
    assert result["correlations"][0]["pearson"]["value"] == pytest.approx(r)
    assert json.loads(Path("stats/evaluation.json").read_text()) == result
    misclassified = Path("stats/misclassified.csv").read_text().splitlines()[1:]
    assert [line[:3] for line in misclassified] == ["'=q"] * (
        (test_scores >= threshold) != TRUTH
    ).sum()
    assert "$\\b$" in Path("stats/correlation.svg").read_text()
    plots = {path.stem for path in Path("stats").glob("*.png")}
    assert plots == {"roc", "precision-recall", "domain-shift", "correlation"}
    run_cli("evaluate", "out.csv", *TARGET, "-o", "stats")
    assert {path.stem for path in Path("stats").glob("*.png")} == {
        "roc",
        "precision-recall",
        "scores",
    }
    write_csv("mine", "stats/notes.txt")
    assert "would lose notes.txt" in run_cli(
        "evaluate", "out.csv", *TARGET, "-o", "stats", exit_code=1
    )


def test_compare_pairs_patients_by_id(run_json, run_cli):
    first, second = (
        write_model_scores("a.csv", 0, folds=True),
        write_model_scores("b.csv", 1, slice(99, 0, -1), folds=True),
    )
    result = run_json("compare", "a.csv", "b.csv", *TARGET, "-o", "stats")
    assert (result["n"], get_exclusion_reasons(result)) == (99, {"p0": "not scored by every model"})
    [pair] = result["pairs"]
    difference = roc_auc_score(TRUTH[1:], first[1:]) - roc_auc_score(TRUTH[1:], second[1:])
    assert pair["auroc_difference"]["value"] == pytest.approx(difference)
    assert pair["pearson"] == pytest.approx(np.corrcoef(first[1:], second[1:])[0, 1])
    assert 0 < pair["anova_p"] == result["anova_p"] < 1
    assert read_table(Path("stats/pairs.csv"), ["delong_p"]) == [
        {"delong_p": str(pair["delong_p"])}
    ]
    assert "s      age" in run_cli("compare", "a.csv", *TARGET, "--score", "age")
    assert "two or more" in run_cli("compare", "a.csv", *TARGET, exit_code=2)
    write_csv(HEADER + "p0,MSS,0.1\np1,MSI-H,0.2\n", "c.csv")
    assert "conflicting labels" in run_cli("compare", "a.csv", "c.csv", *TARGET, exit_code=1)
    assert "no patient with" in run_cli(
        "compare", "a.csv", write_csv(FOUR_PATIENTS), *TARGET, exit_code=1
    )


def test_evaluate_imports_no_slow_module():
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "stainline",
        "evaluate",
        write_csv(FOUR_PATIENTS),
    ]
    log = subprocess.run([*command, *map(str, TARGET)], capture_output=True, text=True, check=True)
    modules = {line.split("|")[-1].strip() for line in log.stderr.splitlines()}
    assert "numpy" in modules
    assert not modules & {"torch", "sklearn", "scipy.stats", "matplotlib", "numba", "openvino"}


LABEL_OPTIONS = ("--truth", "y", "--positive", "MSIH", "--score", "p", "--draws", 100)


def write_labels(labels):
    lines = [f"p{i},{label},{1 / (i + 1)},{1 / (i + 2)}\n" for i, label in enumerate(labels)]
    return write_csv("PATIENT,y,p,q\n" + "".join(lines))


@pytest.mark.parametrize(
    "label", ["FAIL", "?", "not done", "Pending", "QC failed", "#REF!", "n.d."]
)
def test_label_without_test_result_is_never_negative(run_cli, label):
    for others in ([], ["MSS"]):
        path = write_labels(["MSIH", label, *others])
        for command in (["evaluate"], ["evaluate", "--negative", label], ["compare", "--score=q"]):
            assert f"negative: {label!r}" in run_cli(*command, path, *LABEL_OPTIONS, exit_code=1)
    assert '"n": 2,' in run_cli("evaluate", path, *LABEL_OPTIONS, "--map", f"{label}=", "--json")


@pytest.mark.parametrize("label", ["MSS", "nonMSIH", "not detected", "negative", "0", "other"])
def test_other_of_two_labels_is_negative(run_cli, label):
    assert '"auroc": 1.0' in run_cli(
        "evaluate", write_labels(["MSIH", label]), *LABEL_OPTIONS, "--json"
    )


def test_more_than_two_labels_must_be_declared_or_mapped(run_cli):
    command = ["evaluate", write_labels(["MSIH", "MSS", "MSI-L", "xyz"]), *LABEL_OPTIONS, "--json"]
    assert "'MSS', 'MSI-L', 'xyz'" in run_cli(*command, exit_code=1)
    assert "are: 'xyz'." in run_cli(*command, "--negative=mss", "--negative=MSI-L", exit_code=1)
    assert "are: 'xyz'." in run_cli(
        *command, "--map=MSS=", "--map=MSI-L=", "--negative=MSS", exit_code=1
    )
    assert "both --positive and --negative" in run_cli(*command, "--negative=MSI-H", exit_code=1)
    for options in (["--map=MSI-L=MSS"], ["--negative=MSS", "--negative=MSI-L"]):
        assert '"n": 3,' in run_cli(*command, "--map=xyz=", *options)


def test_a_run_and_scores_give_their_target_and_class(run_json, run_cli_in_process, cohort, bundle):
    evaluate = partial(run_json, "evaluate", "--draws", 100)
    flags = ("--truth", "isMSIH", "--positive", "MSIH", "--score", "isMSIH_MSIH")
    tables = ("--slide-table", cohort / "slide.csv", "--clini-table", cohort / "clini.csv")
    run_cli_in_process("score", bundle, cohort / "features", "--no-qc", *tables, "-o", "scores")
    for path in (cohort / "run", "scores", "scores/patients.csv"):
        assert evaluate(path) == evaluate(path, *flags)
    assert evaluate("scores", "--positive", "nonmsih")["score"] == "isMSIH_nonMSIH"
    assert evaluate("scores", "--score", "isMSIH_nonMSIH")["positive"] == "nonMSIH"
    assert run_json("compare", cohort / "run", "scores", "--draws", 100)["positive"] == "MSIH"

    for path in Path("scores").glob("details/*/result.json"):
        record = json.loads(path.read_text())
        rules = record["result"]["rules"]
        record["result"]["rules"] = {"BRAF": rules["isMSIH"], **rules}
        path.write_text(json.dumps(record))
    assert evaluate("scores")["score"] == "isMSIH_MSIH"
    output = run_cli_in_process("evaluate", "scores/slides.csv", exit_code=1)
    assert "one of BRAF_MSIH, isMSIH_MSIH" in output
    output = run_cli_in_process("evaluate", write_csv(FOUR_PATIENTS), "--score", "s", exit_code=1)
    assert "give --truth and --positive" in output
