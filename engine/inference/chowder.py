"""Chowder's pooling: a small network maps the highest and lowest tile scores to logits.

Each fold is an ensemble of members, and its logits are the mean of the members' logits.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stainline.engine.bundle.manifest import Target
from stainline.engine.common.arrays import Floats, compute_sigmoid

_CURVE_POINT_COUNT = 128


@dataclass(frozen=True)
class ChowderNetworks:
    layers: list[tuple[Floats, Floats]]
    """Weights, (folds, members, inputs, outputs), and biases, (folds, members, 1, outputs)."""

    @classmethod
    def from_target(cls, target: Target, bundle: Path) -> "ChowderNetworks | None":
        if not target.slide_networks:
            return None
        with np.load(bundle / target.slide_networks, allow_pickle=False) as file:
            arrays = [file[name].astype(np.float64) for name in file.files]
        return cls(list(zip(arrays[::2], arrays[1::2], strict=True)))

    @property
    def extreme_count(self) -> int:
        """The number of highest scores, and of lowest scores, that the network takes."""
        return int(self.layers[0][0].shape[2]) // 2

    def select_extremes(self, scores: Floats) -> Floats:
        """Return, ascending, the (tiles, folds, members) scores that can be extremes of a bag."""
        ascending = np.sort(scores, axis=0)
        return np.delete(ascending, np.s_[self.extreme_count : -self.extreme_count], axis=0)

    def compute_logits(self, extremes: Floats) -> Floats:
        """Return logits of shape (folds, classes)."""
        return self._apply_layers(self._build_input(extremes))[:, :, 0].mean(axis=1)

    def compute_tile_logits(self, scores: Floats) -> Floats:
        """Return (tiles, folds, classes) logits, interpolated from a curve of score to logit."""
        low, high = scores.min(axis=0), scores.max(axis=0)
        grid = np.linspace(low, high, _CURVE_POINT_COUNT, axis=-1)
        curves = self._apply_layers(grid[..., None].repeat(2 * self.extreme_count, axis=-1))
        folds, members, _, classes = curves.shape
        logits = np.zeros((len(scores), folds, classes))
        for f, m, c in np.ndindex(folds, members, classes):
            logits[:, f, c] += np.interp(scores[:, f, m], grid[f, m], curves[f, m, :, c]) / members
        return logits

    def compute_attributions(self, scores: Floats, positive: int) -> Floats:
        """Return each tile's fraction of the squared effect on the `positive` logit.

        The effect of the highest (or lowest) scores is the change in the logit when they are set
        to the median. A tile's part is proportional to its distance from the median on that side.
        """
        inputs = self._build_input(self.select_extremes(scores))
        median = np.median(scores, axis=0)
        is_high = np.arange(2 * self.extreme_count) < self.extreme_count
        flattened = np.where([is_high, ~is_high], median[..., None, None], inputs)
        logits = self._apply_layers(np.concatenate([inputs, flattened], axis=2))
        margins = logits[..., positive] - logits.mean(axis=-1)
        squares = np.zeros(len(scores))
        for end, offsets in enumerate((scores - median, median - scores), 1):
            fractions = offsets.clip(0) / np.maximum(offsets.max(axis=0), 1e-30)
            squares += ((fractions * (margins[..., 0] - margins[..., end])) ** 2).sum(axis=(1, 2))
        squares += 1e-300  # Identical tiles get equal fractions.
        return squares / squares.sum()

    def _build_input(self, ascending: Floats) -> Floats:
        """Return (folds, members, 1, inputs). A small bag repeats scores: zeros reveal its size."""
        count = self.extreme_count
        ranks = np.arange(count) * min(len(ascending), count) // count
        extremes = np.concatenate([ascending[::-1][ranks], ascending[ranks]])
        return np.moveaxis(extremes, 0, -1)[:, :, None]

    def _apply_layers(self, values: Floats) -> Floats:
        for index, (weights, biases) in enumerate(self.layers):
            values = (compute_sigmoid(values) if index else values) @ weights + biases
        return values
