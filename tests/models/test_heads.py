"""Each model, from `train` through `export` to `score`."""

import csv
import json
import shutil
from unittest.mock import ANY

import numpy as np
import pytest
import torch

from stainline import StainlineError
from stainline.analysis.stats.metrics import compute_auroc
from stainline.benchmarks.training import write_cohort
from stainline.engine.inference.heads import merge_bags
from stainline.engine.inputs.clinical import ClinicalInput, encode_clinical_values
from stainline.engine.scoring.in_process import InProcessScorer
from stainline.models.datasets.bags import BagStore
from stainline.models.datasets.plan import Fold, TrainingPlan
from stainline.models.datasets.settings import TrainingSettings
from stainline.models.heads.ensemble import load_run
from stainline.models.training import tilewise

MSI = ["--target", "isMSIH", "--positive", "MSIH"]
CLINICAL = ["--clinical", "AGE", "--clinical", "GENDER"]


def make_clinical_values(index):
    """Age predicts the label, and some cells are empty."""
    age = "" if index == 4 else str(50 + 20 * (index % 2) + index % 7)
    return {"AGE": age, "GENDER": ["F", "male", "Female", "M", ""][index % 5]}


@pytest.fixture(scope="module")
def lab(tmp_path_factory, run_cli, cohort, tiny_encoder):
    """Runs and bundles for every kind of head. iDaRS has the same head and export as INPT."""
    lab = tmp_path_factory.mktemp("lab")
    lines = [
        f"p{i},{'MSIH' if i % 2 else 'nonMSIH'},{'abc'[i % 3]},{row['AGE']},{row['GENDER']}\n"
        for i, row in enumerate(map(make_clinical_values, range(30)))
    ]
    (lab / "clini.csv").write_text("PATIENT,isMSIH,CMS,AGE,GENDER\n" + "".join(lines))
    common = [f"--clini-table={lab}/clini.csv", f"--slide-table={cohort}/slide.csv", "--folds=2"]
    three_classes = ["--target", "CMS", "--positive", "b", "--negative=a", "--negative=c"]
    for name, options in {
        "image-only": [*MSI, "--epochs", 4],
        "multi-input": [*MSI, *CLINICAL, "--epochs", 4],
        "clinical-only": [*MSI, *CLINICAL, "--model", "clinical-only"],
        "chowder": [*three_classes, "--model", "chowder", "--members", 2, "--epochs", 4],
    }.items():
        run_cli("train", cohort / "features", *common, *options, "-o", lab / "runs" / name)
    run_cli("export", *tiny_encoder, "--heads", lab / "runs", "-o", lab / "features-bundle")
    options = [*MSI, *tiny_encoder, "--model", "inpt", "--epochs", 1]
    run_cli("train", cohort / "tiles", *common, *options, "-o", lab / "runs/inpt")
    run_cli("export", "--heads", lab / "runs/inpt", "-o", lab / "inpt-bundle")
    return lab


@pytest.fixture(scope="module")
def scorers(lab):
    opened = {
        path.name: InProcessScorer(path, precision="fp32", qc=False)
        for path in lab.glob("*-bundle")
    }
    yield opened
    for scorer in opened.values():
        scorer.close()


each_model = pytest.mark.parametrize(
    ("run", "bundle", "name"),
    [
        ("multi-input", "features-bundle", "isMSIH+clinical"),
        ("clinical-only", "features-bundle", "isMSIH-clinical-only"),
        ("chowder", "features-bundle", "CMS"),
        ("inpt", "inpt-bundle", "isMSIH"),
    ],
)


@each_model
def test_engine_reproduces_held_out_predictions(lab, scorers, cohort, read_rows, run, bundle, name):
    task = load_run(lab / "runs" / run).task
    predictions = read_rows(lab / "runs" / run / "patient-preds.csv")
    for index in range(6):
        row = predictions[f"p{index}"]
        result = scorers[bundle].score(
            cohort / f"tiles/s{index}", clinical=make_clinical_values(index)
        )
        actual = torch.tensor(result.bags[name].logits[int(row["fold"])]).softmax(dim=0)
        expected = [float(row[f"{task.target}_{name}"]) for name in task.classes]
        assert actual.tolist() == pytest.approx(expected, abs=0.01)


@each_model
@pytest.mark.parametrize("split_indices", [[1], [3, 8], [25, 26, 50]])
def test_merged_bags_match_pytorch_pooling(lab, scorers, run, bundle, name, split_indices):
    scorer = scorers[bundle]
    [head] = [head for head in scorer.heads if head.target.name == name]
    shape = split_indices[-1] + 5, scorer.bundle.manifest.space.width
    features = (np.random.default_rng(0).random(shape) ** 4).astype(np.float16)
    parts = [
        head(part, scorer.pool, make_clinical_values(1))[0]
        for part in np.split(features, split_indices)
    ]
    expected = load_run(lab / "runs" / run).compute_logits(features, make_clinical_values(1))
    assert np.allclose(merge_bags(parts, head.networks).logits, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("bundle", ["features-bundle", "inpt-bundle"])
def test_parity_with_the_reference(tmp_path, run_cli, lab, slide, tiny_encoder, bundle):
    weights = tiny_encoder[2:] if bundle == "features-bundle" else []
    run_cli("bench", "parity", lab / bundle, slide, *weights, "--precision", "fp32", "-o", tmp_path)
    assert json.loads((tmp_path / "parity.json").read_text())["rows"][0]["probability_error"] < 2e-3


def test_clinical_only_model_learns_from_columns(lab):
    run = json.loads((lab / "runs/clinical-only/run.json").read_text())
    assert min(run["training"]["fold_aurocs"]) > 0.9
    assert run["task"]["clinical"][1] == {"name": "GENDER", "categories": ["female", "male"]}


def test_score_passes_clinical_table_to_heads(
    tmp_path, run_cli, run_cli_in_process, read_rows, lab, cohort
):
    (tmp_path / "slide.csv").write_text("PATIENT,FILENAME\na,s0\na,s2\nb,s1\nc,s3\nd,s4\n")
    inputs = [cohort / f"features/s{index}.h5" for index in range(6)]
    command = [
        "score",
        lab / "features-bundle",
        *inputs,
        "--no-qc",
        "--tumour-confirmed",
        "-o",
        tmp_path / "out",
    ]
    assert "also take AGE, GENDER" in run_cli_in_process(*command, exit_code=1)

    def score_with_age(age, run=run_cli_in_process):
        (tmp_path / "clini.csv").write_text(f"PATIENT;Alter;Sex\na;{age};F\nb;;\nc;60;X\n")
        tables = ["--slide-table", tmp_path / "slide.csv", "--clini-table", tmp_path / "clini.csv"]
        output = run(*command, *tables, "--column", "AGE=Alter", exit_code=3)
        return read_rows(tmp_path / "out/patients.csv"), output.count("from an earlier run")

    patients, _ = score_with_age(52, run_cli)
    calls = {id_: {row[c] for c in row if c.endswith("_call")} for id_, row in patients.items()}
    assert "" not in calls["a"] | calls["b"]
    assert calls["c"] == calls["d"] == {""}
    assert "GENDER must be female or male, and is 'X'" in patients["c"]["reason"]
    assert "d is not in" in patients["d"]["reason"]
    assert "not in the slide table" in read_rows(tmp_path / "out/slides.csv")["s5.h5"]["reason"]
    assert read_rows(tmp_path / "out/left-out.csv")["slide"]["name"] == "s5.h5"
    assert score_with_age("52,0")[0]["a"] | {"scored_at": ANY} == patients["a"]
    older, reused = score_with_age(74)
    assert reused == 1
    assert older["a"]["isMSIH_MSIH"] == patients["a"]["isMSIH_MSIH"]
    column = "isMSIH-clinical-only_MSIH"
    assert float(older["a"][column]) > 0.5 > float(patients["a"][column])


@pytest.mark.parametrize("model", ["attmil", "chowder"])
def test_sparse_signal_is_learnt_and_localised(tmp_path, run_cli, run_cli_in_process, model):
    write_cohort(tmp_path, patient_count=80, tile_count=100, width=128)
    tables = ["--clini-table", tmp_path / "clini.csv", "--slide-table", tmp_path / "slide.csv"]
    unseen = [shutil.move(tmp_path / f"features/{i}.h5", tmp_path) for i in (0, 2, 4)]
    options = [*tables, *MSI, "--model", model, "--folds", 3]
    options += ["--members", 2] if model == "chowder" else []
    run_cli("train", tmp_path / "features", *options, "-o", tmp_path / "run")
    run = json.loads((tmp_path / "run/run.json").read_text())
    assert np.mean(run["training"]["fold_aurocs"]) >= 0.95
    run_cli("export", "--heads", tmp_path / "run", "-o", tmp_path / "bundle")
    options = ["--no-qc", "--tumour-confirmed", "-o", tmp_path / "out"]
    run_cli_in_process("score", tmp_path / "bundle", *unseen, *options)
    for index in (0, 2, 4):
        with (tmp_path / f"out/details/{index}.h5/tiles.csv").open() as file:
            tiles = list(csv.DictReader(file))
        attention, score = (
            np.array([float(tile[f"isMSIH_{c}"]) for tile in tiles]) for c in ("attention", "score")
        )
        assert attention[:5].sum() > 0.25
        assert (
            min(compute_auroc(np.arange(100) < 5, column) for column in (attention, score)) > 0.95
        )


@pytest.fixture
def create_learner(tmp_path, tiny_encoder):
    def make(model, tiles):
        bags = BagStore(tmp_path)
        for _ in range(2):
            bags.end_bag(bags.append_rows([np.zeros((tiles, 4, 4, 3), np.uint8)]))
        fold = Fold(*[np.arange(2)] * 3)
        plan = TrainingPlan([], None, np.array([0, 1]), np.zeros((2, 0)), [fold])
        encoder = {"encoder": tiny_encoder[1], "weights": tiny_encoder[3]}
        trainer = tilewise.TileTrainer(TrainingSettings(model, device="cpu", **encoder))
        return trainer.create_learner(bags, plan, fold)

    return make


def test_inpt_follows_the_papers_schedule(create_learner):
    model, rng = create_learner("inpt", 100), np.random.default_rng(0)
    peaks = [peak for peak, _ in model.get_parameter_groups()]
    assert (model.epochs, peaks[0], peaks[-1]) == (33, pytest.approx(1e-5), pytest.approx(1e-3))
    assert sum(len(list(group)) for _, group in model.get_parameter_groups()) == len(
        list(model.parameters())
    )
    hyperparameters = [model.compute_hyperparameters(epochs) for epochs in (0.99, 1, 11, 33)]
    assert np.allclose(hyperparameters, [(2, 0.85), (0.2, 0.95), (1, 0.85), (1e-4, 0.95)], atol=0)
    for epoch, frozen in enumerate((True, False)):
        assert [len(batch) for batch in model.sample_batches(epoch, rng)] == [92, 92, 16]
        assert {weight.requires_grad for weight in model.encoder.parameters()} == {not frozen}


def test_inpt_rotation_and_flip_probabilities():
    rng = np.random.default_rng(0)
    tile = rng.integers(256, size=(16, 16, 3), dtype=np.uint8)
    augmented = [tilewise.augment_tile(tile, rng) for _ in range(2000)]
    shares = [np.mean([np.array_equal(s, same) for s in augmented]) for same in (tile, tile[::-1])]
    assert shares == pytest.approx([0.125, 0.125], abs=0.02)


def test_idars_keeps_top_tiles_and_resamples_the_rest(create_learner):
    model, rng = create_learner("idars", 5000), np.random.default_rng(0)
    [first, last] = model.sample_batches(0, rng)
    used = np.concatenate([first, last])
    logits = torch.tensor(used[:, 1:2] * [1e-4, 0], dtype=torch.float32)
    model.compute_tile_losses(used, logits)
    next_rows = np.concatenate(model.sample_batches(1, rng))
    for patient in (0, 1):
        before, after = (set(rows[rows[:, 0] == patient, 1]) for rows in (used, next_rows))
        assert len(before) == len(after) == 50
        assert set(sorted(before)[-tilewise.TOP_TILE_COUNT :]) <= after
        assert len(before & after) < 10


def test_tile_model_validates_with_and_without_stain_normalisation(
    tmp_path, run_cli, read_rows, lab, cohort
):
    for name in ("clini.csv", "slide.csv"):
        (tmp_path / name).write_text("\nq".join((cohort / name).read_text().split("\np")[:9]))
    tables = ["--clini-table", tmp_path / "clini.csv", "--slide-table", tmp_path / "slide.csv"]
    run = shutil.copytree(lab / "runs/inpt", tmp_path / "run")
    command = ["validate", run, cohort / "tiles", *tables, "-o", tmp_path / "test"]
    assert "8 patients" in run_cli(*command, exit_code=1)
    (run / "training-patients.json").unlink()  # As in an older run, only the ids are then known.

    def run_validation(*options):
        run_cli(*command, *options)
        return {
            id_: float(r["isMSIH_MSIH"])
            for id_, r in read_rows(tmp_path / "test/fold-0.csv").items()
        }

    held_out = read_rows(lab / "runs/inpt/patient-preds.csv")
    expected = {
        f"q{i}": float(row["isMSIH_MSIH"])
        for i in range(8)
        if (row := held_out[f"p{i}"])["fold"] == "0"
    }
    assert expected
    same, native = run_validation(), run_validation("--stain", "none")
    assert {id_: same[id_] for id_ in expected} == pytest.approx(expected, abs=1e-4)
    assert native != pytest.approx(same, abs=1e-4)


def test_clinical_inputs_accept_column_aliases():
    inputs = [ClinicalInput("GENDER", ("female", "male")), ClinicalInput("LEFT_RIGHT", ("left",))]
    assert encode_clinical_values(inputs, {"SEX": "F", "side": "L"}).tolist() == [1, 0, 0, 1, 0]
    with pytest.raises(StainlineError, match="both give GENDER"):
        encode_clinical_values(inputs, {"SEX": "F", "sex": "M", "side": "L"})
