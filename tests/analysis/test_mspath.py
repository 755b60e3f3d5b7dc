"""`mspath`."""

from itertools import product
from pathlib import Path

import pytest

from stainline.engine.common.tables import write_table

HEADER = ["PATIENT", "AGE", "SITE", "HISTOLOGY", "GRADE", "CROHN", "TIL"]
ABSENT = ["70", "sigmoid colon", "adenocarcinoma", "moderate", "no", "0"]
PRESENT = ["49", "Right-sided", "signet ring", "poorly differentiated", "Yes", "1"]
TRUTH = ("--truth", "MSI", "--positive", "MSI-H")
# Saillard et al. (2023), supplementary table 9: MSPath, the call, and the MSS and MSI patients.
TABLE_9 = [
    (ABSENT, "MSS-AI", 31, 0),
    (ABSENT, "Undetermined", 35, 1),
    (PRESENT, "MSS-AI", 43, 1),
    (PRESENT, "Undetermined", 54, 37),
]


@pytest.fixture
def run_mspath(run_json):
    def run(rows, *arguments, extra_columns=()):
        write_table(
            Path("t.csv"), [*HEADER, *extra_columns], ([f"p{i}", *r] for i, r in enumerate(rows))
        )
        return run_json("mspath", "t.csv", *arguments)

    return run


def build_patient_rows(counts):
    return [
        [*features, call, label]
        for features, call, mss, msi in counts
        for label in ["MSS"] * mss + ["MSI-H"] * msi
    ]


def test_supplementary_tables_8_and_9(run_mspath, run_cli):
    options = ["--call", "call", *TRUTH]
    result = run_mspath(build_patient_rows(TABLE_9), *options, extra_columns=["call", "MSI"])
    either = result["rules"][-1]
    assert [either[name] for name in ("source", "tp", "fn", "tn")] == [
        "Either negative",
        37,
        2,
        109,
    ]
    assert [round(either[x]["value"], 2) for x in ("sensitivity", "specificity")] == [0.95, 0.67]
    table_8 = [
        [-6.9986, 1.425, -4.910, 0.000, -9.792, -4.205],
        [3.2081, 1.035, 3.100, 0.002, 1.180, 5.236],
        [3.4138, 1.032, 3.307, 0.001, 1.390, 5.437],
    ]
    for actual, expected in zip(result["logistic"], table_8, strict=True):
        value, *bounds = actual["coefficient"].values()
        rest = (actual["standard_error"], actual["z"], actual["p"], *bounds)
        assert [round(value, 4), *(round(x, 3) for x in rest)] == expected
    assert "3.4138 (1.390 to 5.437)" in run_cli("mspath", "t.csv", *options, "-o", "out")
    assert len(Path("out/mspath.csv").read_text().splitlines()) == 203


def test_calls_that_separate_the_classes_get_no_coefficients(run_mspath):
    counts = [*TABLE_9[:2], (PRESENT, "MSS-AI", 43, 0), TABLE_9[3]]
    result = run_mspath(
        build_patient_rows(counts), "--call", "call", *TRUTH, extra_columns=["call", "MSI"]
    )
    assert (result["logistic"], len(result["rules"])) == ([], 3)
    assert "no finite fit" in result["notes"][0]


def test_no_feature_combination_with_unknown_value_rules_out(run_mspath):
    states = list(product((False, True, None), repeat=6))
    rows = [
        [{False: ABSENT[i], True: PRESENT[i]}.get(x, "NA") for i, x in enumerate(s)] for s in states
    ]
    for state, actual in zip(states, run_mspath(rows)["patients"], strict=True):
        age, site, histology, grade, crohn, til = map(bool, state)
        positive = site or histology or til or age + grade + crohn >= 2
        assert (actual["mspath"] == "positive") == positive
        assert (actual["call"] == "No test needed") == (not positive and None not in state)


def test_combined_rule_needs_mspath_and_model_call(run_mspath):
    calls = [["p0", "scored", "MSS-AI"], ["P1", "scored", "Undetermined"], ["p2", "failed", ""]]
    calls += [["p3", "not-assessable", "MSS-AI"], ["p4", "scored", "MSS-AI"]]
    calls = [[*row, "ruled-out" * (row[2] == "MSS-AI")] for row in calls]
    write_table(Path("s/patients.csv"), ["PATIENT", "status", "isMSIH_call", "reason_codes"], calls)
    rows = [PRESENT, ABSENT, ABSENT, PRESENT, [*ABSENT[:5], ""], ABSENT]
    actual = [p["call"] for p in run_mspath(rows, "--scores", "s")["patients"]]
    assert actual == ["No test needed"] * 2 + ["Undetermined"] * 4


@pytest.mark.parametrize(
    ("column", "cell"),
    [("AGE", "999"), ("SITE", "colon"), ("SITE", "0"), ("GRADE", "1"), ("TIL", "7"), ("TIL", "-")],
)
def test_ambiguous_value_is_refused(run_mspath, run_cli, column, cell):
    row = list(ABSENT)
    row[HEADER.index(column) - 1] = cell
    [actual] = run_mspath([row], "--map", f"{column}:{cell}=")["patients"]
    assert (actual["mspath"], actual["missing"]) == ("unknown", column)
    assert f"t.csv, row 2: {column} is '{cell}'" in run_cli("mspath", "t.csv", exit_code=1)


def test_calls_without_qc_get_note_and_caveat(run_mspath):
    rows = [
        [f"p{i}", "scored", codes, "MSS-AI"]
        for i, codes in enumerate(["qc-off;ruled-out", "ruled-out"])
    ]
    write_table(Path("patients.csv"), ["PATIENT", "status", "reason_codes", "isMSIH_call"], rows)
    for truth in ((), TRUTH):
        table = [[*PRESENT, "MSI-H"], [*ABSENT, "MSS"]]
        result = run_mspath(table, "--scores", "patients.csv", *truth, extra_columns=["MSI"])
        assert "QC was off for 1 of 2 patients" in result["notes"][0]
        assert [patient["caveat"] for patient in result["patients"]] == ["QC was off", ""]


def test_all_row_errors_are_listed_together(run_cli):
    rows = [["a", "old", "ileum", *ABSENT[2:]], ["b", "70", "ileum", *ABSENT[2:]], ["a", *ABSENT]]
    write_table(Path("t.csv"), HEADER, rows)
    first, second, third = run_cli("mspath", "t.csv", exit_code=1).splitlines()
    assert "row 2: AGE is 'old'" in first and "row 2 and 1 more: SITE is 'ileum'" in second
    assert "row 4: a is also in row 2" in third


@pytest.mark.parametrize("column", ["reason", "reason_codes"])
def test_model_rule_out_needs_its_reason_code(run_mspath, column):
    header = ["PATIENT", "status", column, "isMSIH_call"]
    write_table(Path("patients.csv"), header, [["p0", "scored", "", "MSS-AI"]])
    result = run_mspath([PRESENT], "--scores", "patients.csv")
    assert result["patients"][0]["call"] == "Undetermined"
    assert "run `score` again" in result["notes"][0]


def test_metrics_refuse_label_without_test_result(run_mspath, run_cli):
    rows = [[*PRESENT, "MSI-H"], [*ABSENT, "MSS"], [*ABSENT, "not done"]]
    result = run_mspath(rows, *TRUTH, "--map", "not done=", extra_columns=["MSI"])
    assert result["rules"][0]["tn"] == 1
    assert "'not done' (1)" in run_cli("mspath", "t.csv", *TRUTH, exit_code=1)
