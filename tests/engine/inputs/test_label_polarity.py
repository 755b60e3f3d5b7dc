"""A threshold applies only if the positive class is the one with the finding."""

import json
import shutil

import pytest

from stainline.benchmarks.training import write_cohort
from stainline.engine.bundle.loader import Bundle
from stainline.engine.inputs.label_polarity import detect_label_inversion
from stainline.models.heads.attmil import AttMIL
from stainline.models.importers.ensembles import load_ensembles
from stainline.models.importers.marugoto import MarugotoHead


@pytest.mark.parametrize(
    ("column", "finding", "others"),
    [
        ("isMSIH", "MSIH", ["nonMSIH"]),
        ("status", "MSI-H", ["MSS", "MSI-L"]),
        ("status", "MSI", ["MSS/MSI-L"]),
        ("status", "MSI+", ["MSI-"]),
        ("MMR", "dMMR", ["pMMR"]),
        ("MMR", "deficient", ["other"]),
        ("BRAF", "V600E", ["wild type"]),
        ("BRAF", "MUT", ["WT"]),
        ("TP53", "nonsense", ["TP53wt"]),
        ("KRAS", "1", ["0.0"]),
        ("KRAS", "Positive", ["negative"]),
        ("KRAS", "yes", ["No"]),
        ("type", "mucinous", ["nonmucinous"]),
        ("isMSS", "0", ["1"]),
    ],
)
def test_only_the_finding_may_be_the_positive_class(column, finding, others):
    classes = [finding, *others]
    assert not detect_label_inversion(column, classes, finding)
    assert all(detect_label_inversion(column, classes, other) for other in others)


@pytest.mark.parametrize("classes", [["CMS1", "CMS2", "CMS3"], ["1", "2", "3"], ["left", "right"]])
def test_any_neutral_class_name_may_be_positive(classes):
    assert not any(detect_label_inversion("kind", classes, name) for name in classes)


@pytest.fixture
def cohort_arguments(tmp_path):
    cohort = write_cohort(tmp_path, patient_count=20, tile_count=20, width=8)
    return [cohort.inputs, "--clini-table", cohort.clini_table, "--slide-table", cohort.slide_table]


def test_heads_for_the_negative_class_never_rule_out(tmp_path, run_cli, cohort_arguments):
    run, options = tmp_path / "run", ["--target", "isMSIH", "--positive", "MSS", "--epochs", 1]
    output = run_cli("train", *cohort_arguments, *options, "-o", run)
    assert "never rule out, since isMSIH = MSS is" in output and "Threshold" not in output
    stored = json.loads((run / "run.json").read_text())
    assert stored["task"]["threshold"] is None
    stored["task"]["threshold"] = 0.5
    (run / "run.json").write_text(json.dumps(stored))
    assert "never rules out, since" in run_cli("export", "--heads", run, "-o", tmp_path / "b")
    assert Bundle.from_directory(tmp_path / "b").manifest.targets[0].threshold is None
    (tmp_path / "s.csv").write_text("PATIENT,isMSIH_MSS\np,0.9\n")
    site = ["--site", "a", "--scanner", "b", "--all-positive", "--trust-scores"]
    command = ["calibrate", tmp_path / "b", tmp_path / "s.csv", *site, "-o", tmp_path / "c"]
    assert "must never rule out" in run_cli(*command, exit_code=1)


def test_an_imported_head_takes_the_finding_as_positive(tmp_path, monkeypatch):
    (path := tmp_path / "export.pkl").touch()
    head = MarugotoHead(path, "KRAS", ("negative", "positive"), AttMIL(8, 2), (), "")
    monkeypatch.setattr("stainline.models.importers.folds.read_marugoto_head", lambda _: head)
    [ensemble] = load_ensembles([path])
    assert (ensemble.task.positive, ensemble.task.rule_out_label) == ("positive", "negative-AI")


@pytest.mark.parametrize("replaced", [6, 10])
def test_a_second_name_of_the_positive_is_not_learnt_as_negative(
    tmp_path, run_cli, cohort_arguments, replaced
):
    table = tmp_path / "clini.csv"
    table.write_text(table.read_text().replace("MSS", "dMMR", replaced))
    target = ["--target", "isMSIH", "--positive", "MSIH", "--folds", 2]
    output = run_cli("train", *cohort_arguments, *target, "-o", tmp_path / "run", exit_code=1)
    assert f"'dMMR' ({replaced}), which looks like MSIH" in output


def test_a_second_name_of_the_positive_is_not_validated_as_negative(
    tmp_path, run_cli, cohort_arguments, cohort
):
    run = shutil.copytree(cohort / "run", tmp_path / "run")
    (run / "run.json").write_text((run / "run.json").read_text().replace("nonMSIH", "dMMR"))
    (table := tmp_path / "clini.csv").write_text(table.read_text().replace("MSS", "dMMR"))
    assert "looks like MSIH" in run_cli(
        "validate", run, *cohort_arguments, "-o", tmp_path / "v", exit_code=1
    )
