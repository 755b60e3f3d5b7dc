"""Patients' predictions as marugoto writes them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from stainline.engine.common.arrays import Floats, Ints
from stainline.engine.common.tables import write_table
from stainline.models.datasets.selection import TrainingCase
from stainline.models.heads.task import PredictionTask


def write_predictions(
    path: Path,
    task: PredictionTask,
    cases: Sequence[TrainingCase],
    labels: Ints,
    probabilities: Floats,
    **extra_columns: Ints,
) -> None:
    """Sort by marugoto's `loss`, which takes the probabilities as if they were logits."""
    losses = torch.nn.functional.cross_entropy(
        torch.from_numpy(probabilities), torch.from_numpy(labels), reduction="none"
    ).numpy()
    classes, order = np.array(task.classes), losses.argsort(kind="stable")
    header = ["PATIENT", task.target, "pred", *(f"{task.target}_{name}" for name in task.classes)]
    patients = np.array([case.patient for case in cases])
    columns = [patients, classes[labels], classes[probabilities.argmax(axis=1)], *probabilities.T]
    columns += [losses, *extra_columns.values()]
    rows = zip(*(column[order].tolist() for column in columns), strict=True)
    write_table(path, [*header, "loss", *extra_columns], rows)
