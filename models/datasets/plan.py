"""The plan of a cross-validation: the task, each patient's encoded values, and the folds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, train_test_split

from stainline.analysis.datasets.sample import count_classes
from stainline.engine.common.arrays import Floats, Ints
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import normalise_label
from stainline.models.datasets.covariates import encode_cases, infer_clinical_input
from stainline.models.datasets.selection import TrainingCase, encode_labels, require_known_labels
from stainline.models.datasets.settings import CohortConfig, TrainingSettings
from stainline.models.heads.task import PredictionTask


@dataclass(frozen=True)
class Fold:
    train: Ints
    valid: Ints
    """A quarter of the patients who are not in `test`."""
    test: Ints


@dataclass(frozen=True)
class TrainingPlan:
    cases: Sequence[TrainingCase]
    task: PredictionTask
    """It has no feature space or threshold yet. The positive class has index 0."""
    labels: Ints
    clinical_values: Floats
    """Each patient's encoded values of `task.clinical`."""
    folds: list[Fold]


def plan_training(
    cases: Sequence[TrainingCase],
    cohort: CohortConfig,
    target: str,
    positive: str,
    settings: TrainingSettings,
) -> TrainingPlan:
    names, positive_key = count_classes(case.label for case in cases), normalise_label(positive)
    negatives = sorted(
        (n for n in names if normalise_label(n) != positive_key), key=normalise_label
    )
    if len(negatives) in (0, len(names)):
        raise StainlineError(
            f"{target} must have the class {positive} and at least one more, "
            f"but has: {', '.join(sorted(names)[:20])}"
        )
    require_known_labels(cases, target, positive, cohort)
    classes = (*names.keys() - negatives, *negatives)
    labels = encode_labels(cases, classes)
    if settings.shuffle_labels:
        labels = np.random.default_rng(settings.seed).permutation(labels)
    inputs = tuple(infer_clinical_input(name, cases) for name in settings.clinical)
    task = PredictionTask(target, classes, classes[0], None, None, "none", settings.model, inputs)
    clinical_values = encode_cases(inputs, cases, cohort.clini_table)
    sites = [case.site for case in cases] if settings.site else None
    folds = split_folds(labels, classes, settings.folds, settings.seed, sites)
    return TrainingPlan(cases, task, labels, clinical_values, folds)


def split_folds(
    labels: Ints,
    classes: Sequence[str],
    fold_count: int,
    seed: int,
    sites: Sequence[str] | None = None,
) -> list[Fold]:
    """Stratify by class. With `sites`, also keep each site within one test set."""
    min_class_size = max(fold_count, 5)
    for name, count in zip(classes, np.bincount(labels, minlength=len(classes)), strict=True):
        if count < min_class_size:
            raise StainlineError(
                f"each class needs {min_class_size} patients, and {name} has {count}"
            )
    if sites and len({*sites}) < fold_count:
        raise StainlineError(
            f"{fold_count} folds need as many sites, and there are {len({*sites})}; "
            "use fewer --folds"
        )
    splitter_type = StratifiedGroupKFold if sites else StratifiedKFold
    splitter = splitter_type(fold_count, shuffle=True, random_state=seed)
    folds = []
    for non_test, test in splitter.split(labels, labels, sites):
        has_small_class = np.bincount(labels[non_test], minlength=len(classes)).min() < 3
        if has_small_class or len({*(labels[test] == 0)}) < 2:
            raise StainlineError(
                f"the sites cannot be split into {fold_count} folds that each have {classes[0]} "
                "and another class, and leave 3 of each class for training; use fewer --folds"
            )
        valid_size = max(math.ceil(len(non_test) / 4), len(classes))
        train, valid = train_test_split(
            non_test, test_size=valid_size, stratify=labels[non_test], random_state=seed
        )
        folds.append(Fold(train, valid, test))
    return folds
