"""Schedules, folds, resuming, and the stored training run."""

import json
import shutil
import tracemalloc

import h5py
import numpy as np
import psutil
import pytest
import torch
from scipy.stats import norm

from stainline import StainlineError
from stainline.analysis.datasets.training_patients import load_training_patients
from stainline.analysis.stats.training_threshold import derive_threshold
from stainline.benchmarks.training import write_cohort
from stainline.engine.bundle.loader import Bundle
from stainline.models.datasets import bags
from stainline.models.datasets.plan import split_folds
from stainline.models.datasets.settings import TrainingSettings
from stainline.models.heads.attmil import AttMIL
from stainline.models.heads.ensemble import load_run, read_run_record
from stainline.models.training import bagwise, cross_validation, fitting


@pytest.fixture
def train(run_cli, tmp_path):
    def run(directory, *options, features=None, exit_code=0):
        tables = [f"--{name}-table={directory}/{name}.csv" for name in ("clini", "slide")]
        target = ["--target", "isMSIH", "--positive", "MSIH", *options]
        command = ["train", features or directory / "features", *tables, *target]
        return run_cli(*command, "-o", tmp_path / "run", exit_code=exit_code)

    return run


def test_one_cycle_schedule_matches_paper():
    points = [
        fitting.OneCycleSchedule().compute_hyperparameters(progress)
        for progress in (0, 0.125, 0.25, 0.625, 1)
    ]
    expected = [(4e-6, 0.95), (5.2e-5, 0.9), (1e-4, 0.85), (5.00005e-5, 0.9), (1e-9, 0.95)]
    peak = bagwise.SCHEDULES["paper"].peak_lr
    assert np.allclose([(peak * share, beta) for share, beta in points], expected, atol=0)


def test_class_weights_match_paper():
    labels = np.repeat([0, 1], [245, 1529])
    assert fitting.compute_class_weights(labels).tolist() == pytest.approx([0.862, 0.138], abs=1e-3)


def test_folds_are_stratified_and_disjoint():
    labels, tested = np.repeat([0, 1], [20, 80]), []
    for fold in split_folds(labels, "ab", 5, seed=0):
        parts = fold.train, fold.valid, fold.test
        assert sorted(np.concatenate(parts)) == list(range(100))
        assert [(len(p), (labels[p] == 0).sum()) for p in parts] == [(60, 12), (20, 4), (20, 4)]
        tested += fold.test.tolist()
    assert sorted(tested) == list(range(100))


def test_sites_that_leave_a_fold_without_positives_are_refused():
    labels = np.repeat([0, 1], [20, 80])
    with pytest.raises(StainlineError, match="use fewer --folds"):
        split_folds(labels, "ab", 5, 0, [str(i // 10) for i in range(100)])


def test_paper_schedule_samples_512_tiles_and_validates_on_all(tmp_path, monkeypatch):
    calls, forward = [], AttMIL.forward

    def record_forward(self, tiles, sizes):
        calls.append((self.training, sizes))
        return forward(self, tiles, sizes)

    monkeypatch.setattr(AttMIL, "forward", record_forward)
    cohort = write_cohort(tmp_path, patient_count=58, tile_count=600, width=4)
    cross_validation.train_model(
        cohort, "isMSIH", "MSIH", TrainingSettings(schedule="paper", epochs=1), tmp_path / "run"
    )
    assert calls[:14] == [(True, [512] * 32), (True, [512] * 2), *[(False, [600])] * 12]


def test_bags_in_a_batch_are_independent():
    model, tiles = AttMIL(8, 2).eval(), torch.randn(10, 8)
    separate = torch.cat([model(tiles[:3], [3]), model(tiles[3:], [7])])
    assert torch.allclose(model(tiles, [3, 7]), separate, atol=1e-6)


def test_a_run_stores_held_out_predictions_and_their_threshold(cohort, read_rows):
    run = json.loads((cohort / "run/run.json").read_text())
    predictions = list(read_rows(cohort / "run/patient-preds.csv").values())
    assert ",".join(predictions[0]) == "PATIENT,isMSIH,pred,isMSIH_MSIH,isMSIH_nonMSIH,loss,fold"
    scores = sorted(float(row["isMSIH_MSIH"]) for row in predictions if row["isMSIH"] == "MSIH")
    assert (len(predictions), len(scores), run["format"]) == (40, 20, 3)
    assert run["task"]["threshold"] == scores[1]


def test_card_gives_kept_count_and_interval(bundle):
    expected = "keeps 19 of 20 positive patients out of fold: sensitivity 95.0%, 95% CI 75.1% to"
    assert expected in (bundle / "MODEL_CARD.md").read_text()


@pytest.mark.parametrize(
    ("positive_count", "shift", "expected"),
    [
        (19, 3, "had 19 positive patients"),
        (20, 3, "keeps 19 of 20"),
        (29, 3, "keeps 28 of 29"),
        (38, 3, "keeps 37 of 38"),
        (38, 0.2, "not clearly above 0.5"),
        (38, -0.8, "not clearly above 0.5"),
    ],
)
def test_threshold_needs_enough_positives_and_discrimination(positive_count, shift, expected):
    quantiles = [norm.ppf(np.linspace(0.01, 0.99, count)) for count in (positive_count, 100)]
    is_positive = np.arange(positive_count + 100) < positive_count
    threshold = derive_threshold(is_positive, np.concatenate(quantiles) + shift * is_positive)
    assert expected in threshold.source
    assert (threshold.value is not None) == expected.startswith("keeps")


def test_train_and_card_say_why_there_is_no_threshold(tmp_path, train, run_cli):
    write_cohort(tmp_path, patient_count=38, tile_count=2, width=4)
    expected = "training had 19 positive patients, and a threshold needs 20"
    assert f"never rules out: {expected}" in train(tmp_path, "--epochs", 1, "--folds", 2)
    run_cli("export", "--heads", tmp_path / "run", "-o", tmp_path / "bundle")
    assert Bundle.from_directory(tmp_path / "bundle").manifest.targets[0].threshold is None
    assert f"never rules out, since {expected}" in (tmp_path / "bundle/MODEL_CARD.md").read_text()


@pytest.fixture
def format_2_run(tmp_path, cohort):
    directory = tmp_path / "old"
    directory.mkdir()
    for name in ("heads.safetensors", "patient-preds.csv"):
        shutil.copy(cohort / "run" / name, directory)
    run = json.loads((cohort / "run/run.json").read_text()) | {"format": 2}
    run["task"] |= {"threshold": 0.999, "threshold_source": "mean of 5 folds"}
    (directory / "run.json").write_text(json.dumps(run))
    return directory


def test_export_recovers_threshold_and_patients_of_older_run(
    tmp_path, run_cli, cohort, format_2_run
):
    run_cli("export", "--heads", format_2_run, "-o", tmp_path / "bundle")
    bundle = Bundle.from_directory(tmp_path / "bundle")
    [target] = bundle.manifest.targets
    assert target.threshold == read_run_record(cohort / "run").task.threshold != 0.999
    assert "keeps 19 of 20" in target.threshold_source
    record = load_training_patients(bundle, target)
    assert [record.contains_any([("patient", name)]) for name in ("p39", "p40")] == [True, False]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda text: None, "is missing"),
        (lambda text: "", "is not a table"),
        (lambda text: text[: text.rindex("\np")], "does not have the patients"),
        (lambda text: text.replace("\np1,", "\np3,"), "lists a patient twice"),
        (lambda text: text.replace(",0.", ",7.", 1), "outside 0 to 1"),
        (lambda text: text.replace(",0.", ",x", 1), "not a number"),
        (lambda text: text.replace("H_MSIH,isMSIH_nonMSIH", "H_nonMSIH,isMSIH_MSIH"), "AUROC"),
    ],
)
def test_older_run_with_unusable_predictions_has_no_threshold(format_2_run, edit, expected):
    path = format_2_run / "patient-preds.csv"
    text = edit(path.read_text())
    path.unlink()
    if text is not None:
        path.write_text(text)
    task = load_run(format_2_run).task
    assert task.threshold is None
    assert expected in task.threshold_source


def test_same_seed_reproduces_weights(tmp_path, train, cohort):
    def train_heads(seed):
        train(cohort, "--epochs", 2, "--folds", 2, "--seed", seed)
        return (tmp_path / "run/heads.safetensors").read_bytes()

    first, other, again = train_heads(1), train_heads(2), train_heads(1)
    assert first == again != other


@pytest.mark.parametrize("model", ["attmil", "idars"])
def test_interrupted_run_resumes_to_identical_weights(
    tmp_path, tmp_path_factory, monkeypatch, cohort, tiny_encoder, model
):
    settings, inputs = TrainingSettings(folds=2, epochs=3, schedule="paper"), cohort / "features"
    if model == "idars":
        start = {"encoder": tiny_encoder[1], "weights": tiny_encoder[3], "stain": "none"}
        settings, inputs = TrainingSettings(model, folds=2, epochs=2, **start), cohort / "tiles"
    clinical_table = tmp_path_factory.mktemp("table") / "clini.csv"
    clinical_table.write_text("\n".join((cohort / "clini.csv").read_text().splitlines()[:13]))
    tables = cross_validation.CohortConfig(inputs, clinical_table, cohort / "slide.csv")
    epochs, epoch = [], fitting._train_epoch
    monkeypatch.setattr(fitting, "CHECKPOINT_INTERVAL_S", 0)
    monkeypatch.setattr(
        fitting, "_train_epoch", lambda *args: epochs.append(args[2]) or epoch(*args)
    )

    def run(name, stop_at=None):
        def progress(done, _):
            if done == stop_at:
                raise KeyboardInterrupt

        epochs.clear()
        cross_validation.train_model(tables, "isMSIH", "MSIH", settings, tmp_path / name, progress)
        return {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}

    uninterrupted = run("uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        run("resumed", stop_at=5)
    assert not (tmp_path / "resumed").exists()
    assert (run("resumed"), epochs) == (uninterrupted, [2])
    assert (run("resumed"), epochs) == (uninterrupted, [])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "uninterrupted"]


def test_checkpoints_are_not_resumed_after_a_transient_read_error(tmp_path, monkeypatch):
    """An exclusion changes the folds, so resuming would test a model on its training set."""
    cohort = write_cohort(tmp_path, patient_count=14, tile_count=2, width=4)
    settings, read_features = TrainingSettings(folds=2, epochs=1), bags.read_features

    def fail_on_one_file(path):
        if path.name == "3.h5":
            raise StainlineError("read error")
        return read_features(path)

    def interrupt(*_):
        raise KeyboardInterrupt

    def train_heads(name, *progress):
        directory = tmp_path / name
        cross_validation.train_model(cohort, "isMSIH", "MSIH", settings, directory, *progress)
        return (directory / "heads.safetensors").read_bytes()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bags, "read_features", fail_on_one_file)
        train_heads("resumed", interrupt)
    assert any((tmp_path / ".resumed.unfinished").iterdir())
    assert train_heads("resumed") == train_heads("uninterrupted")


@pytest.mark.usefixtures("crashing_decoder")
def test_decoder_crash_excludes_only_that_slide(
    tmp_path, train, read_rows, cohort, slide, tiny_encoder
):
    inputs = tmp_path / "in"
    for index in range(2, 14):
        shutil.copytree(cohort / f"tiles/s{index}", inputs / f"s{index}")
    for name in ("crash.svs", "s1.svs"):
        shutil.copy(slide, inputs / name)
    for name in ("clini.csv", "slide.csv"):
        lines = (cohort / name).read_text().replace("p0,s0", "p0,crash").splitlines()
        (tmp_path / name).write_text("\n".join(lines[:15]))
    options = [*tiny_encoder, "--model", "inpt", "--epochs", 1, "--folds", 2]
    children = set(psutil.Process().children())
    train(tmp_path, *options, features=inputs)
    exclusions = read_rows(tmp_path / "run/left-out.csv")
    assert {kind: (row["name"], row["reason"]) for kind, row in exclusions.items()} == {
        "slide": ("crash.svs", "the decoder crashed (Segmentation fault)"),
        "patient": ("p0", "no usable slide"),
    }
    assert set(read_rows(tmp_path / "run/patient-preds.csv")) == {f"p{i}" for i in range(1, 14)}
    assert set(psutil.Process().children()) <= children


def test_changed_feature_file_or_label_triggers_retraining(tmp_path, train):
    write_cohort(tmp_path, patient_count=12, tile_count=2, width=4)
    train(tmp_path, "--epochs", 1)
    assert "already holds" in train(tmp_path, "--epochs", 1)
    with h5py.File(tmp_path / "features/3.h5", "r+") as file:
        file["feats"][0, 0] = 9
    assert "already holds" not in train(tmp_path, "--epochs", 1)
    table = tmp_path / "clini.csv"
    table.write_text(table.read_text().replace("MSS", "MSIH", 1))
    assert "already holds" not in train(tmp_path, "--epochs", 1)


def test_a_cohort_is_never_held_in_memory(tmp_path):
    cohort = write_cohort(tmp_path, patient_count=40, tile_count=4000, width=64)
    tracemalloc.start()
    cross_validation.train_model(
        cohort, "isMSIH", "MSIH", TrainingSettings(epochs=1, folds=2), tmp_path / "run"
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * 4000 * 64 * 2 / 4


def test_shuffled_labels_learn_nothing_and_never_rule_out(tmp_path, train):
    write_cohort(tmp_path, patient_count=80, tile_count=20, width=256)
    train(tmp_path, "--shuffle-labels", "--epochs", 8, "--folds", 2)
    run = json.loads((tmp_path / "run/run.json").read_text())
    assert np.mean(run["training"]["fold_aurocs"]) < 0.7
    assert run["task"]["threshold"] is None


def test_training_benchmark_reports_speed_relative_to_baseline(tmp_path, run_cli):
    run_cli("bench", "training", "--patients", 20, "--tiles", 20, "--epochs", 1, "-o", tmp_path)
    plain, ours, *_ = json.loads((tmp_path / "training.json").read_text())["rows"]
    assert ours["speed"] == pytest.approx(plain["seconds"] / ours["seconds"])


@pytest.mark.parametrize("extractor", ["another-tool", None])
def test_training_on_external_features(tmp_path, train, run_cli_in_process, read_rows, extractor):
    rng = np.random.default_rng(0)
    (tmp_path / "features").mkdir()
    for index in range(100):
        with h5py.File(tmp_path / f"features/{index}.h5", "w") as file:
            features = rng.normal(size=(20, 64)) + index % 2 * np.linspace(-1, 1, 64)
            file["feats"] = features.astype(np.float16)
            file.attrs.update({"extractor": extractor} if extractor else {})
    (tmp_path / "slide.csv").write_text(
        "PATIENT,FILENAME\n" + "".join(f"{i},{i}\n" for i in range(100))
    )
    labels = "".join(f"{i},{'MSIH' if i % 2 else 'MSS'}\n" for i in range(100))
    (tmp_path / "clini.csv").write_text("PATIENT,isMSIH\n" + labels)
    train(tmp_path, "--folds", 2, "--epochs", 8)
    assert min(json.loads((tmp_path / "run/run.json").read_text())["training"]["fold_aurocs"]) > 0.9
    run_cli_in_process("export", "--heads", tmp_path / "run", "-o", tmp_path / "bundle")
    command = ["score", tmp_path / "bundle", tmp_path / "features/1.h5", "-o", tmp_path]
    run_cli_in_process(*command, "--no-qc", "--tumour-confirmed", exit_code=0 if extractor else 3)
    row = read_rows(tmp_path / "slides.csv")["1.h5"]
    assert row["isMSIH_MSIH"]
    assert bool(row["isMSIH_call"]) == bool(extractor)


def test_label_spellings_merge_and_run_of_other_target_is_kept(tmp_path, train, cohort):
    shutil.copy(cohort / "slide.csv", tmp_path)
    labels = (cohort / "clini.csv").read_text().replace(",MSIH", ",msi-h", 5)
    (tmp_path / "clini.csv").write_text(labels.replace(",nonMSIH", ",[Not Available]", 6))
    assert "MSIH 20, nonMSIH 14\n" in train(tmp_path, "--epochs", 1, features=cohort / "features")
    assert "holds the run for isMSIH" in train(cohort, "--target", "BRAF", exit_code=1)


def test_train_rejects_invalid_options_and_inputs(tmp_path, train, cohort):
    assert "MSIH, nonMSIH" in train(cohort, "--positive", "yes", exit_code=1)
    assert "KRAS" in train(cohort, "--target", "KRAS", exit_code=1)
    assert "needs 21 patients" in train(cohort, "--folds", 21, exit_code=1)
    assert "--members does not apply" in train(cohort, "--members", 3, exit_code=1)
    assert "give --clinical" in train(cohort, "--model", "clinical-only", exit_code=1)
    assert "is the target" in train(cohort, "--clinical", "ismsih", exit_code=1)
    assert "learns from pixels" in train(cohort, "--model", "inpt", exit_code=1)
    assert "cannot train on cuda:99" in train(cohort, "--device", "cuda:99", exit_code=1)
    mixed = shutil.copytree(cohort / "features", tmp_path / "mixed")
    with h5py.File(mixed / "s7.h5", "r+") as file:
        file.attrs["stainline_space"] = file.attrs["stainline_space"].replace("macenko", "none")
    assert "s7.h5: another encoder or recipe" in train(cohort, features=mixed, exit_code=1)
    assert list(tmp_path.iterdir()) == [mixed]


def test_older_run_that_learnt_a_failed_test_has_no_threshold(format_2_run):
    for path in (format_2_run / "run.json", format_2_run / "patient-preds.csv"):
        path.write_text(path.read_text().replace("nonMSIH", "FAIL"))
    task = load_run(format_2_run).task
    assert task.threshold is None and "learnt 'FAIL'" in task.threshold_source
