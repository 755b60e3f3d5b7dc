"""Pooling of a head's per-tile outputs into a bag's logits, in float64.

A `Bag` stores enough to merge bags exactly, so a patient's slides are pooled without their
features. After its attention an attMIL head is affine, so its logits are a weighted mean.
The exception is a `whole-bag` head, such as a transformer, which must run on all the tiles again.
"""

from dataclasses import dataclass

import msgspec
import numpy as np

from stainline.engine.common.arrays import Floats
from stainline.engine.common.model_choices import Pooling
from stainline.engine.inference.chowder import ChowderNetworks


class Bag(msgspec.Struct, frozen=True, omit_defaults=True):
    """The pooled state of one target's heads for a set of tiles, by fold."""

    log_weight: list[float]
    """The log of the summed unnormalised attention; without attention, of the tile count.

    With an attention branch for each class, it is (folds, classes), flattened.
    """
    logits: list[list[float]]
    pooling: Pooling = "attention"
    extremes: list[list[list[float]]] = []
    """Chowder's highest and lowest tile scores, (kept, folds, members), no tile twice."""

    def compute_probabilities(self) -> list[float]:
        """Return each class's probability, averaged over the folds."""
        return [float(p) for p in softmax(np.array(self.logits), axis=1).mean(axis=0)]


@dataclass(frozen=True)
class TileScores:
    """By tile, averaged over the folds."""

    attention: Floats
    """Sums to 1."""
    probability: Floats
    """Of the positive class, as if the tile were the whole bag."""


def build_weighted_bag(pooling: Pooling, log_weights: Floats, logits: Floats) -> Bag:
    """Pool over the first axis, which indexes either tiles or bags."""
    log_weights = log_weights.reshape(*logits.shape[:2], -1)
    total = np.logaddexp.reduce(log_weights, axis=0)
    if pooling == "mean":  # The log of the mean probability serves as the logit.
        log_probs = logits - np.logaddexp.reduce(logits, axis=2, keepdims=True)
        pooled = np.logaddexp.reduce(log_weights - total + log_probs, axis=0)
    else:
        pooled = (softmax(log_weights, axis=0) * logits).sum(axis=0)
    return Bag(total.ravel().tolist(), pooled.tolist(), pooling)


def build_extremes_bag(networks: ChowderNetworks, log_weights: Floats, scores: Floats) -> Bag:
    """Pool Chowder's `scores`, (tiles, folds, members)."""
    total, kept = np.logaddexp.reduce(log_weights, axis=0), networks.select_extremes(scores)
    return Bag(total.tolist(), networks.compute_logits(kept).tolist(), "extremes", kept.tolist())


def softmax(values: Floats, *, axis: int) -> Floats:
    weights: Floats = np.exp(values - values.max(axis=axis, keepdims=True))
    weights /= weights.sum(axis=axis, keepdims=True)
    return weights
