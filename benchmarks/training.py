"""Five-fold attMIL training with the paper's schedule, against a loader that rereads its files.

Both use the same folds, batch size, epochs and tiles per bag, validate on every tile after each
epoch, and predict the held-out patients. The files are in the page cache for both.
"""

import copy
import logging
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import h5py
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, Subset

from stainline.analysis.stats.metrics import compute_auroc
from stainline.engine.common.arrays import Ints
from stainline.engine.common.device import count_usable_cores
from stainline.engine.common.optional_imports import get_cpu_name
from stainline.engine.common.storage import write_json
from stainline.engine.common.tables import write_table
from stainline.models.datasets.plan import Fold, split_folds
from stainline.models.datasets.settings import CohortConfig, TrainingSettings
from stainline.models.heads.attmil import AttMIL
from stainline.models.training.bagwise import MAX_BAG_TILES, SCHEDULES
from stainline.models.training.cross_validation import train_model
from stainline.models.training.fitting import ComputeConfig, OneCycleSchedule, compute_class_weights

log = logging.getLogger(__name__)

_FEATURE_WIDTH = 2048


@dataclass(frozen=True)
class TrainingTimingRow:
    contender: str
    seconds: float
    cpu_seconds: float
    speed: float
    """Relative to the plain loader."""
    auroc: float


def measure_training(
    output_directory: Path, *, patient_count: int, tile_count: int, epoch_count: int
) -> list[TrainingTimingRow]:
    rows: list[TrainingTimingRow] = []

    def measure_trainer(name: str, train: Callable[[], list[float]]) -> None:
        log.info("Timing %s", name)
        start, cpu_start = time.perf_counter(), time.process_time()
        auroc = float(np.mean(train()))
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        speed = rows[0].seconds / seconds if rows else 1.0
        rows.append(TrainingTimingRow(name, seconds, cpu_seconds, speed, auroc))

    with tempfile.TemporaryDirectory() as directory:
        cohort = write_cohort(Path(directory), patient_count=patient_count, tile_count=tile_count)
        baseline = partial(_train_baseline, cohort.inputs, patient_count, epoch_count)
        measure_trainer("plain loader, cpu in float32", baseline)
        for precision in ("auto", "fp32"):
            name = f"stainline, {ComputeConfig.from_options('cpu', precision)}"
            if name != rows[-1].contender:  # Without bfloat16, auto is fp32.
                measure_trainer(name, partial(_train_stainline, cohort, epoch_count, precision))
    size = {"patients": patient_count, "tiles": tile_count, "epochs": epoch_count}
    machine = {"cpu": get_cpu_name(), "cores": count_usable_cores()}
    report = {"benchmark": "training", **machine, "torch": str(torch.__version__), **size}
    write_json(output_directory / "training.json", report | {"rows": rows})
    return rows


def write_cohort(
    directory: Path, *, patient_count: int, tile_count: int, width: int = _FEATURE_WIDTH
) -> CohortConfig:
    """Write random feature files. In every second patient, the first 5% of tiles have a signal."""
    rng = np.random.default_rng(0)
    signal = rng.normal(size=width).astype(np.float32)
    (directory / "features").mkdir()
    for patient in range(patient_count):
        features = rng.standard_normal((tile_count, width), np.float32)
        features[: tile_count // 20] += signal / 2 * (patient % 2 == 0)
        with h5py.File(directory / f"features/{patient}.h5", "w") as file:
            file["feats"], file.attrs["extractor"] = features.astype(np.float16), "generated"
    ids = range(patient_count)
    write_table(directory / "slide.csv", ["PATIENT", "FILENAME"], ([i, i] for i in ids))
    labels = ([i, "MSS" if i % 2 else "MSIH"] for i in ids)
    write_table(directory / "clini.csv", ["PATIENT", "isMSIH"], labels)
    return CohortConfig(directory / "features", directory / "clini.csv", directory / "slide.csv")


@dataclass
class _FeatureFileDataset(Dataset[tuple[Tensor, int]]):
    directory: Path
    labels: Ints
    max_tile_count: int | None

    def __getitem__(self, patient: int) -> tuple[Tensor, int]:
        with h5py.File(self.directory / f"{patient}.h5", "r") as file:
            bag = torch.from_numpy(file["feats"][:]).float()
        if self.max_tile_count:
            bag = bag[torch.randperm(len(bag))[: self.max_tile_count]]
        return bag, int(self.labels[patient])


def _train_stainline(
    cohort: CohortConfig, epoch_count: int, precision: Literal["auto", "fp32"]
) -> list[float]:
    settings = TrainingSettings(
        schedule="paper", epochs=epoch_count, device="cpu", precision=precision
    )
    summary = train_model(cohort, "isMSIH", "MSIH", settings, cohort.inputs.with_name(precision))
    return [fold.auroc for fold in summary.folds]


def _train_baseline(directory: Path, patient_count: int, epoch_count: int) -> list[float]:
    labels = np.arange(patient_count) % 2
    folds = split_folds(labels, "ab", 5, seed=0)
    return [_train_baseline_fold(directory, labels, fold, epoch_count) for fold in folds]


def _train_baseline_fold(directory: Path, labels: Ints, fold: Fold, epoch_count: int) -> float:
    schedule, model = SCHEDULES["paper"], AttMIL(_FEATURE_WIDTH, 2)
    train_set = Subset(_FeatureFileDataset(directory, labels, MAX_BAG_TILES), fold.train.tolist())
    drop_last = len(train_set) % schedule.batch_size == 1
    loader = DataLoader(train_set, schedule.batch_size, shuffle=True, drop_last=drop_last)
    optimiser = torch.optim.AdamW(model.parameters(), eps=1e-5)

    def compute_loss(logits: Tensor, truth: Tensor) -> Tensor:
        weights = compute_class_weights(labels[fold.train])
        return cross_entropy(logits, truth, weights, reduction="none").mean()

    @torch.no_grad()
    def predict_logits(head: AttMIL, patients: Sequence[int]) -> Tensor:
        loader = DataLoader(Subset(_FeatureFileDataset(directory, labels, None), patients))
        return torch.cat([head.eval()(bag[0], [bag.shape[1]]) for bag, _ in loader])

    best_model, best_loss = model, math.inf
    for epoch in range(epoch_count):
        for step, (bags, truth) in enumerate(loader):
            progress = (epoch + step / len(loader)) / epoch_count
            lr_factor, beta = OneCycleSchedule().compute_hyperparameters(progress)
            optimiser.param_groups[0].update(lr=lr_factor * schedule.peak_lr, betas=(beta, 0.99))
            optimiser.zero_grad()
            logits = model.train()(bags.flatten(0, 1), [bags.shape[1]] * len(bags))
            compute_loss(logits, truth).backward()
            optimiser.step()
        logits = predict_logits(model, fold.valid.tolist())
        valid_loss = compute_loss(logits, torch.tensor(labels[fold.valid])).item()
        if valid_loss < best_loss:
            best_model, best_loss = copy.deepcopy(model), valid_loss
    scores = predict_logits(best_model, fold.test.tolist()).softmax(dim=1)[:, 0]
    return compute_auroc(labels[fold.test] == 0, scores.numpy())
