"""Patient selection from a lab's tables, external validation, and experiment grids."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest

from stainline import StainlineError
from stainline.benchmarks.training import write_cohort
from stainline.engine.inputs.cohort import read_patients
from stainline.engine.inputs.discovery import Source
from stainline.models.datasets.covariates import encode_cases, infer_clinical_input
from stainline.models.datasets.selection import TrainingCase
from stainline.models.training.experiments import read_experiments

MSI = ["--target", "isMSIH", "--positive", "MSIH", "--epochs", 1]


@pytest.fixture
def lab(tmp_path):
    write_cohort(tmp_path, patient_count=40, tile_count=2, width=4)
    lines = [
        f"{i},{['MSIH', 'MSS'][i % 2]},{['MUT', 'WT'][i // 2 % 2]},s{i // 4}\n" for i in range(40)
    ]
    (tmp_path / "clini.csv").write_text("PATIENT,isMSIH,BRAF,SITE\n" + "".join(lines))
    return tmp_path


@pytest.fixture
def train(run_cli, lab):
    def run(*options, exit_code=0):
        tables = ["--clini-table", lab / "clini.csv", "--slide-table", lab / "slide.csv"]
        return run_cli(
            "train",
            lab / "features",
            *tables,
            *MSI,
            *options,
            "-o",
            lab / "run",
            exit_code=exit_code,
        )

    return run


def replace_text(path, *changes):
    text = path.read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new, 1)
    path.write_text(text)


def test_exclusions_are_listed_with_reasons(lab, train, read_rows):
    replace_text(lab / "clini.csv", ("\n0,MSIH", "\n0,NA"), ("\n1,", "\nother,"))
    replace_text(lab / "slide.csv", ("\n2,2", "\n2,gone"), ("\n4,4", "\n5,4"))
    (lab / "features/3.h5").write_bytes(b"cut short")
    with h5py.File(lab / "features/4.h5", "r+") as file:
        file["feats"][:] = 0
    assert "Patients left out (no label for isMSIH): 0\n" in train()
    with (lab / "run/left-out.csv").open() as file:
        actual = {(row["kind"], row["name"]): row["reason"] for row in csv.DictReader(file)}
    assert "not a readable feature file" in actual.pop(("slide", "3.h5"))
    assert "blank" in actual.pop(("slide", "4.h5"))
    assert actual == {
        ("patient", "0"): "no label for isMSIH",
        ("patient", "1"): "not in the clinical table",
        ("patient", "other"): "not in the slide table",
        ("patient", "4"): "not in the slide table",
        ("patient", "2"): "no slide among the inputs",
        ("patient", "3"): "no usable slide",
        ("slide", "gone"): "in the slide table, but not among the inputs",
        ("slide", "2.h5"): "not in the slide table",
    }
    assert set(read_rows(lab / "run/patient-preds.csv")) == {str(i) for i in range(5, 40)}


def test_mapped_headings_and_labels_give_identical_heads(lab, train):
    train()
    expected = (lab / "run/heads.safetensors").read_bytes()
    replace_text(lab / "clini.csv", ("PATIENT,isMSIH", "Fall,Status"), (",MSS", ",MSI-L"))
    replace_text(lab / "slide.csv", ("FILENAME", "Bild"))
    names = ["--column=PATIENT=Fall", "--column=isMSIH=Status", "--column=FILENAME=Bild"]
    assert "'MSI-L' (1)" in train(*names, exit_code=1)
    assert "MSI-L has 1" in train(*names, "--negative=MSS", "--negative=MSI-L", exit_code=1)
    train(*names, "--map", "msil=MSS")
    assert (lab / "run/heads.safetensors").read_bytes() == expected


@pytest.mark.parametrize("count", [6, 20])
def test_failed_test_is_not_learnt_as_class(lab, train, count):
    replace_text(lab / "clini.csv", *[(",MSS", ",FAIL")] * count)
    assert f"'FAIL' ({count})" in train(exit_code=1)


def test_conflicting_rows_are_an_error(lab, train):
    replace_text(lab / "clini.csv", ("\n0,MSIH,MUT,s0", "\n0,MSIH,MUT,s0\n0,msi-h,WT,"))
    train("--site", "SITE")
    assert "gives 0 two labels for BRAF: MUT and WT" in train("--clinical", "BRAF", exit_code=1)


def test_where_selects_subgroup_and_site_stays_in_one_fold(lab, train, read_rows):
    train("--where", "BRAF=mut", "--site", "SITE")
    predictions = read_rows(lab / "run/patient-preds.csv")
    assert sorted(map(int, predictions)) == [i for i in range(40) if i % 4 < 2]
    assert len({(int(id_) // 4, row["fold"]) for id_, row in predictions.items()}) == 10


def test_tcga_names_match_without_their_uuid(shared_data):
    files = [Source(path.name, path) for path in sorted((shared_data / "features").iterdir())]
    [patient] = read_patients(shared_data / "tables/TCGA-CRC-DX_SLIDE.csv", files)
    assert (patient.id, patient.slide_indices) == ("TCGA-A6-2671", [1])


@pytest.mark.parametrize(
    ("cells", "categories", "invalid_cell"),
    [
        (["F", "female", "M", "", "Male"], ("female", "male"), "femal"),
        (["L", "left", "Right", "transverse"], ("left", "right", "transverse"), "unknown"),
        (["A", "L", "m"], ("A", "L", "m"), "NA"),
        (["0", "1", "1.0", "1"], ("0", "1"), "n/a"),
        (["61", "70,5", "", "55"], (), "sixty"),
    ],
)
def test_clinical_column_type_is_inferred_from_cells(cells, categories, invalid_cell):
    cases = [
        TrainingCase(str(i), [], "", "", {"X": cell})
        for i, cell in enumerate([*cells, invalid_cell])
    ]
    item = infer_clinical_input("X", cases)
    assert item.categories == categories
    assert list(encode_cases([item], cases[:-1], Path())[:, -1]) == [not cell for cell in cells]
    with pytest.raises(StainlineError, match=f"t.csv, patient {len(cells)}: X must be"):
        encode_cases([item], cases, Path("t.csv"))


def write_other_cohort(lab):
    """Write tables that give the same files other patient ids, and return their options."""
    for name in ("clini.csv", "slide.csv"):
        (lab / f"other-{name}").write_text((lab / name).read_text().strip().replace("\n", "\nx"))
    return ["--clini-table", lab / "other-clini.csv", "--slide-table", lab / "other-slide.csv"]


def test_external_validation(run_cli, lab, train, read_rows):
    train("--clinical", "BRAF")
    command = [
        "validate",
        lab / "run",
        lab / "features",
        *write_other_cohort(lab),
        "-o",
        lab / "test",
    ]
    output = run_cli(*command, exit_code=1)
    assert "40 patients" in output and "x0, x1, " in output
    (lab / "run/training-patients.json").unlink()  # As in an older run, only ids are then known.
    run_cli(*command)
    folds = [read_rows(lab / f"test/fold-{fold}.csv") for fold in range(5)]
    ensemble = read_rows(lab / "test/patient-preds.csv")
    for id_, row in read_rows(lab / "run/patient-preds.csv").items():
        scores = [float(fold[f"x{id_}"]["isMSIH_MSIH"]) for fold in folds]
        assert scores[int(row["fold"])] == pytest.approx(float(row["isMSIH_MSIH"]), abs=1e-6)
        assert float(ensemble[f"x{id_}"]["isMSIH_MSIH"]) == pytest.approx(np.mean(scores))
    replace_text(lab / "other-clini.csv", ("x9,MSS", "x9,MSI-L"))
    assert "are: 'MSI-L'" in run_cli(*command, exit_code=1)
    assert "x9 has the label MSI-L" in run_cli(*command, "--negative", "MSI-L", exit_code=1)
    for name in ("other-clini.csv", "other-slide.csv"):
        replace_text(lab / name, ("x7,", "7,"))
    assert "in the training cohort" in run_cli(*command, exit_code=1)


def test_unnormalised_features_require_stain_option(tmp_path, run_cli, cohort):
    for file in (cohort / "features").glob("*.h5"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
        with h5py.File(tmp_path / file.name, "r+") as copy:
            copy.attrs["stainline_space"] = copy.attrs["stainline_space"].replace("macenko", "none")
    for name in ("clini.csv", "slide.csv"):
        (tmp_path / name).write_bytes((cohort / name).read_bytes())
    ignored = shutil.ignore_patterns("training-patients.json")
    run = shutil.copytree(cohort / "run", tmp_path / "run", ignore=ignored)
    command = ["validate", run, tmp_path, *write_other_cohort(tmp_path), "-o", tmp_path / "t"]
    assert "another encoder or recipe" in run_cli(*command, exit_code=1)
    run_cli(*command, "--stain", "none")
    assert json.loads((tmp_path / "t/validation.json").read_text())["stain"] == "none"


GRID = """
defaults = { epochs = 1, inputs = "noise" }
targets.MSI = { column = "isMSIH", positive = "MSIH" }
targets.KRAS = { column = "KRAS", positive = "MUT" }
models = { attMIL = {}, Chowder = { model = "chowder", members = 1 } }
subgroups.mutant = { BRAF = "MUT" }
grid = [
  { targets = ["MSI"], models = ["attMIL", "Chowder"], train = "ours", test = ["ours", "theirs"] },
  { targets = ["KRAS", "MSI"], models = ["attMIL"], train = "ours", subgroups = ["mutant"] },
]
[cohorts.ours]
clini_table = "clini.csv"
slide_table = "slide.csv"
inputs.noise = "features"
[cohorts.theirs]
clini_table = "other-clini.csv"
slide_table = "other-slide.csv"
inputs.noise = "other-features"
"""


def test_grid_writes_table_and_skips_finished_runs(run_cli, lab, read_rows):
    write_other_cohort(lab)
    for path in shutil.copytree(lab / "features", lab / "other-features").iterdir():
        with h5py.File(path, "r+") as file:
            file["feats"][0] += 1
    (lab / "grid.toml").write_text(GRID)
    command = ["experiment", lab / "grid.toml", "-o", lab / "out"]
    assert run_cli(*command, exit_code=3).count("Training on") == 3
    table = read_rows(lab / "out/table-1.csv")
    assert [(r["test"], r["model"], r["patients"]) for r in table.values()] == [
        ("ours", "attMIL", "40"),
        ("ours", "Chowder", "40"),
        ("theirs", "attMIL", "40"),
        ("theirs", "Chowder", "40"),
        ("ours+mutant", "attMIL", ""),
        ("ours+mutant", "attMIL", "20"),
    ]
    assert "KRAS" in table["5"]["error"]
    run = json.loads((lab / "out/runs/ours/attMIL/MSI/run.json").read_text())
    aurocs = run["training"]["fold_aurocs"]
    expected = np.mean(aurocs), 2.776 * np.std(aurocs, ddof=1) / 5**0.5
    actual = float(table["1"]["auroc"]), float(table["1"]["auroc_margin"])
    assert actual == pytest.approx(expected, abs=1e-3)
    assert run_cli(*command, exit_code=3).count("already holds") == 5
    assert read_rows(lab / "out/table-1.csv") == table


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("epochs", "epocs", "unknown field `epocs`"),
        ('"theirs"]', '"thiers"]', "'thiers' is not in"),
        ("cohorts.theirs", 'cohorts."../x"', "matching regex"),
        ('model = "chowder", ', "", "--members does not apply"),
        ("[cohorts.ours]", "[cohorts.ours", "line 11"),
        ('"slide.csv"', '"slides.csv"', "slides.csv, which does not exist"),
    ],
)
def test_invalid_experiment_file_fails_before_training(run_cli, lab, old, new, cause):
    (lab / "grid.toml").write_text(GRID.replace(old, new))
    assert cause in run_cli("experiment", lab / "grid.toml", "-o", lab / "out", exit_code=1)
    assert not (lab / "out").exists()


def test_experiment_target_declares_negative_labels(run_cli, lab, read_rows):
    replace_text(lab / "clini.csv", *[(",MSS", ",MSI-L")] * 6)
    grid = GRID.replace('["ours", "theirs"]', '["ours"]').replace(', "Chowder"]', "]")
    command = ["experiment", lab / "grid.toml", "-o", lab / "out"]
    (lab / "grid.toml").write_text(grid)
    run_cli(*command, exit_code=3)
    assert "'MSI-L' (6)" in read_rows(lab / "out/table-1.csv")["1"]["error"]
    (lab / "grid.toml").write_text(
        grid.replace('"MSIH" }', '"MSIH", negative = ["MSS", "MSI-L"] }')
    )
    run_cli(*command, exit_code=3)
    assert read_rows(lab / "out/table-1.csv")["1"]["patients"] == "40"


def test_example_lists_the_47_published_experiments():
    actual = read_experiments(Path(__file__).parents[2] / "examples/niehues-2023.toml")
    names = dict(enumerate((experiment.names[:4] for experiment in actual), 1))
    assert len(actual) == len(set(names.values())) == 47
    assert list(Counter(test for _, _, test, _ in names.values()).values())[:3] == [25, 10, 8]
    assert names[6] == ("MSI", "QUASAR", "QUASAR", "Wang-attMIL")
    assert names[33] == ("BRAF", "QUASAR", "DACHS", "multi-input")
    assert (actual[37].test_stain, actual[46].train_cohort.where) == ("none", {"BRAF": "MUT"})
