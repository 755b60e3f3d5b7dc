"""The threshold and patient record of a format 1 or 2 run, from its stored predictions."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from stainline.analysis.datasets.negatives import is_no_result
from stainline.analysis.datasets.training_patients import (
    RUN_FILE_NAME,
    Key,
    TrainingPatients,
    read_training_patients,
)
from stainline.analysis.stats.training_threshold import TrainingThreshold, derive_threshold
from stainline.engine.common.arrays import Floats, Mask
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import compute_sha256
from stainline.engine.common.tables import normalise_key, normalise_label, parse_number, read_table
from stainline.engine.inputs.cohort import read_patient_ids

log = logging.getLogger(__name__)

PREDICTIONS_FILE = "patient-preds.csv"


def recompute_threshold(
    run_directory: Path,
    target: str,
    classes: Sequence[str],
    positive: str,
    class_counts: Mapping[str, int] | None,
) -> TrainingThreshold:
    """`class_counts` is from `run.json`. The result names no path or patient."""
    if no_results := [name for name in classes if name != positive and is_no_result(name)]:
        reason = f"the run learnt {no_results[0]!r}, which is no test result, as a class"
        return TrainingThreshold(None, reason)
    path = run_directory / PREDICTIONS_FILE
    prefix = f"the threshold of this older run must be recomputed, and its {PREDICTIONS_FILE}"
    if not path.is_file():
        return TrainingThreshold(None, f"{prefix} is missing")
    try:
        is_positive, scores = _read_scores(path, target, positive, class_counts)
    except StainlineError:
        return TrainingThreshold(None, f"{prefix} is not a table with the run's columns")
    except ValueError as error:
        return TrainingThreshold(None, f"{prefix} {error}")
    return derive_threshold(is_positive, scores)


def recover_training_patients(run_directory: Path, heads_path: Path) -> TrainingPatients | None:
    """Return the stored record, else one built from the ids in the predictions, else None."""
    if (run_directory / RUN_FILE_NAME).is_file():
        return read_training_patients(run_directory / RUN_FILE_NAME)
    try:
        patient_ids = read_patient_ids(run_directory / PREDICTIONS_FILE)
    except StainlineError as error:
        log.warning("The training patients of %s are not known: %s", run_directory, error)
        return None
    keys: list[Key] = [("patient", patient_id) for patient_id in patient_ids]
    return TrainingPatients.from_keys(keys, compute_sha256(heads_path))


def _read_scores(
    path: Path, target: str, positive: str, class_counts: Mapping[str, int] | None
) -> tuple[Mask, Floats]:
    """Raise ValueError with a message that completes a sentence about the file."""
    score_column = f"{target}_{positive}"
    rows = read_table(path, ["PATIENT", target, score_column, "fold"])
    try:
        scores = np.array([parse_number(row[score_column]) for row in rows])
    except ValueError:
        raise ValueError(f"has a {score_column} that is not a number") from None
    if not ((scores >= 0) & (scores <= 1)).all():
        raise ValueError(f"has a {score_column} outside 0 to 1")
    if len({normalise_key(row["PATIENT"]) for row in rows}) < len(rows):
        raise ValueError("lists a patient twice")
    labels = [normalise_label(row[target]) for row in rows]
    if class_counts and Counter(labels) != {normalise_label(c): n for c, n in class_counts.items()}:
        raise ValueError("does not have the patients that run.json counts")
    is_positive = np.array([label == normalise_label(positive) for label in labels], bool)
    if is_positive.all() or not is_positive.any():
        raise ValueError(f"does not have both {positive} and another class")
    return is_positive, scores
