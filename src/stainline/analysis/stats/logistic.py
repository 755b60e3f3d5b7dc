"""Logistic regression without a penalty, with Wald's tests, which scikit-learn lacks."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, ndtr

from stainline.analysis.stats.intervals import NORMAL_QUANTILE, Interval
from stainline.engine.common.arrays import Floats, Mask

_MAX_ITERATIONS = 25
"""Newton's method needs about ten, and diverges if the classes are separable."""


@dataclass(frozen=True)
class Coefficient:
    variable: str
    coefficient: Interval
    standard_error: float
    z: float
    p: float


def fit_logistic(truth: Mask, variables: Mapping[str, Floats]) -> list[Coefficient]:
    """Return the intercept, then each variable; an empty list if there is no unique finite fit."""
    design = np.column_stack([np.ones(len(truth)), *variables.values()])
    if np.linalg.matrix_rank(design) < design.shape[1]:
        return []
    weights = np.zeros(design.shape[1])
    for _ in range(_MAX_ITERATIONS):
        fitted = expit(design @ weights)
        covariance = np.linalg.inv(design.T * (fitted * (1 - fitted)) @ design)
        weights += (step := covariance @ design.T @ (truth - fitted))
        if np.abs(step).max() < 1e-9:
            break
    else:
        return []
    coefficients, names = [], ("Intercept", *variables)
    errors = np.sqrt(covariance.diagonal()).tolist()
    for name, weight, error in zip(names, weights.tolist(), errors, strict=True):
        interval, z = Interval.from_margin(weight, NORMAL_QUANTILE * error), weight / error
        coefficients.append(Coefficient(name, interval, error, z, float(2 * ndtr(-abs(z)))))
    return coefficients
