"""Cross-validation by patient, for every model: heads, held-out predictions and a threshold."""

import logging
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import asdict, replace

from stainline import __version__
from stainline.analysis.datasets.training_patients import RUN_FILE_NAME, TrainingPatients
from stainline.analysis.stats.metrics import CurveAreas, compute_areas
from stainline.analysis.stats.training_threshold import TrainingThreshold, derive_threshold
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import compute_sha256, write_directory_atomically, write_json
from stainline.engine.inputs.exclusions import EXCLUSIONS_FILE, ExclusionLog
from stainline.models.datasets import selection
from stainline.models.datasets.bags import BagStore, load_bags
from stainline.models.datasets.plan import TrainingPlan, plan_training
from stainline.models.datasets.settings import CohortConfig, TrainingSettings
from stainline.models.encoders.definitions import ENCODER_FILE
from stainline.models.heads import ensemble
from stainline.models.heads.ensemble import HEADS_FILE, read_run_record
from stainline.models.heads.stored_runs import PREDICTIONS_FILE
from stainline.models.heads.task import RUN_FILE, PredictionTask
from stainline.models.training import fitting
from stainline.models.training.bagwise import FeatureTrainer
from stainline.models.training.predictions import write_predictions
from stainline.models.training.tilewise import TileTrainer

log = logging.getLogger(__name__)

_RUN_FILES = (HEADS_FILE, PREDICTIONS_FILE, ENCODER_FILE, RUN_FILE_NAME, EXCLUSIONS_FILE)


@dataclass(frozen=True)
class TrainingSummary:
    patients: int
    folds: list[CurveAreas[float]]
    threshold: TrainingThreshold


def train_model(
    cohort: CohortConfig,
    target: str,
    positive: str,
    settings: TrainingSettings,
    output_directory: Path,
    progress: fitting.EpochCallback = lambda *_: None,
) -> TrainingSummary:
    """Keep an identical run in `output_directory`, or resume an interrupted one."""
    settings.validate_options()
    stored_key, exclusions = _read_stored_key(output_directory, target, settings), ExclusionLog()
    cases = selection.select_cases(
        cohort, target, exclusions, settings.clinical, settings.site, uses_tiles=settings.uses_tiles
    )
    # Report errors in the tables before any slide is read.
    plan_training(cases, cohort, target, positive, settings)
    weights = settings.weights and compute_sha256(settings.weights)
    identity = replace(settings, device="auto", weights=None), weights, cohort.mpp, exclusions.rows
    digests = selection.hash_sources(cases)
    fingerprints = selection.fingerprint_cases(cases, digests)
    key = fitting.compute_cache_key(target, positive, identity, fingerprints)
    checkpoints = fitting.CheckpointStore(output_directory, key)
    if key == stored_key:
        log.info("%s already holds this run", output_directory)
    else:
        output = write_directory_atomically(output_directory, marker=RUN_FILE, patterns=_RUN_FILES)
        with output as directory, closing(BagStore(directory)) as bags:
            trainer = TileTrainer(settings) if settings.uses_tiles else FeatureTrainer(settings)
            compute = fitting.ComputeConfig.from_options(settings.device, settings.precision)
            cases = load_bags(bags, cases, trainer.create_reader(cohort.mpp), exclusions)
            exclusions.log_warnings()
            exclusions.write_csv(directory)
            plan = plan_training(cases, cohort, target, positive, settings)
            record = _describe_training(plan, settings, compute)
            task, areas = _train_folds(trainer, bags, plan, directory, checkpoints, progress)
            record |= {"fold_aurocs": [area.auroc for area in areas], "fold_areas": areas}
            record |= {"where": cohort.where, "key": key}
            write_json(directory / RUN_FILE, ensemble.RunRecord(ensemble.RUN_FORMAT, task, record))
            _write_training_patients(directory, cases, digests)
    checkpoints.clear()
    run = read_run_record(output_directory)
    folds = [CurveAreas(**fold) for fold in run.training["fold_areas"]]
    value, source = run.task.drop_inverted_threshold().threshold, run.task.threshold_source
    patient_count = sum(run.training["patients"].values())
    return TrainingSummary(patient_count, folds, TrainingThreshold(value, source))


def _read_stored_key(directory: Path, target: str, settings: TrainingSettings) -> str | None:
    """Return the cache key of a complete run in `directory`. Raise if it has another target."""
    if not (directory / RUN_FILE).exists():
        return None
    run = read_run_record(directory)
    if run.task.target != target:
        raise StainlineError(
            f"{directory} holds the run for {run.task.target}; choose another output directory"
        )
    names = [name for name in _RUN_FILES if name != ENCODER_FILE or settings.uses_tiles]
    return run.training.get("key") if all((directory / n).is_file() for n in names) else None


def _describe_training(
    plan: TrainingPlan, settings: TrainingSettings, compute: fitting.ComputeConfig
) -> dict[str, object]:
    """Log the class counts and the effective settings, and return them for `run.json`."""
    task, schedule = plan.task, settings.select_schedule(len(plan.labels))
    patients = dict(zip(task.classes, np.bincount(plan.labels).tolist(), strict=True))
    counts = ", ".join(f"{name} {count}" for name, count in patients.items())
    log.info("Patients by class of %s: %s", task.target, counts)
    for item in task.clinical:
        log.info("%s is taken to be %s", item.name, item.accepted_values)
    log.info("Training on %s, with the %s schedule", compute, schedule)
    return {
        "stainline": __version__,
        **asdict(settings),
        "weights": settings.weights and settings.weights.name,
        "schedule": schedule,
        "epochs": settings.epoch_count,
        "device": str(compute),
        "patients": patients,
    }


def _train_folds(
    trainer: FeatureTrainer | TileTrainer,
    bags: BagStore,
    plan: TrainingPlan,
    directory: Path,
    checkpoints: fitting.CheckpointStore,
    progress: fitting.EpochCallback,
) -> tuple[PredictionTask, list[CurveAreas[float]]]:
    """Write the weights and held-out predictions. Return the final task and the folds' areas."""
    task, cases, labels, seed = plan.task, plan.cases, plan.labels, trainer.settings.seed
    # A slide that fails in only one attempt changes the folds. Resuming would then test a
    # fold's model on its own training patients.
    checkpoints = checkpoints.extend_key([case.patient for case in cases], bags.sizes)
    probabilities, fold_indices = np.empty((len(cases), len(task.classes))), np.empty_like(labels)
    heads, areas = [], []
    for index, fold in enumerate(plan.folds):
        torch.manual_seed(100 * seed + index)
        learner = trainer.create_learner(bags, plan, fold)
        fitting.fit_learner(learner, seed, checkpoints, progress, index, len(plan.folds))
        heads.append(learner.detach_head())
        model = ensemble.Ensemble(task, heads[-1:])
        for patient in fold.test:
            features, values = learner.get_features(patient), cases[patient].clinical_values
            [probabilities[patient]] = model.compute_probabilities(features, values)
        learner.cpu()  # `TileTrainer` keeps the encoder, which must not stay in GPU memory.
        fold_indices[fold.test] = index
        areas.append(compute_areas(labels[fold.test] == 0, probabilities[fold.test, 0]))
        log.info("Fold %d of %d: AUROC %.3f", index + 1, len(plan.folds), areas[-1].auroc)
    space = trainer.merge_folds(heads, directory)
    ensemble.save_heads(directory / HEADS_FILE, heads)
    path = directory / PREDICTIONS_FILE
    write_predictions(path, task, cases, labels, probabilities, fold=fold_indices)
    if trainer.settings.shuffle_labels:
        threshold = TrainingThreshold(None, "the labels were shuffled")
    elif task.label_inversion:
        threshold = TrainingThreshold(None, task.label_inversion)
    else:
        threshold = derive_threshold(labels == 0, probabilities[:, 0])
    task = replace(task, space=space, threshold=threshold.value, threshold_source=threshold.source)
    return task, areas


def _write_training_patients(
    directory: Path, cases: list[selection.TrainingCase], digests: selection.Digests
) -> None:
    """Salt with the digest of the heads, which differs between runs but is reproducible."""
    keys = [key for case in cases for key in selection.iterate_case_keys(case, digests)]
    keys += [("slide", source.name) for case in cases for source in case.sources]
    record = TrainingPatients.from_keys(keys, compute_sha256(directory / HEADS_FILE))
    write_json(directory / RUN_FILE_NAME, record)
