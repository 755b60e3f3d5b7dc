"""The distance of a bag from an attMIL head's training bags, by its BatchNorm statistics."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open

from stainline.engine.bundle.manifest import Target
from stainline.engine.common.arrays import Floats
from stainline.engine.inference.heads import build_head_input
from stainline.engine.inference.pooling import softmax
from stainline.engine.inputs import clinical

MAX_NOVELTY_DISTANCE = 5.0
"""H&E from other laboratories reached 2.5."""

_MAX_TILE_COUNT = 128
_MIN_RELATIVE_STD = 0.25
"""Relative to the mean's norm. Without it, heads from a uniform cohort reject other cohorts."""


@dataclass(frozen=True)
class NoveltyDetector:
    """The first fold's layers up to its BatchNorm, whose input the graph does not output."""

    target: Target
    weights: dict[str, Floats]

    @classmethod
    def from_target(cls, target: Target, bundle: Path) -> "NoveltyDetector":
        assert target.weights
        with safe_open(bundle / target.weights, "numpy") as file:
            names = [name for name in file.keys() if name.startswith("0.")]  # noqa: SIM118
            return cls(target, {name[2:]: file.get_tensor(name) for name in names})

    def compute_distance(self, features: Floats, values: clinical.ClinicalValues | None) -> float:
        """Return the pooled embedding's distance from its training mean, in standard deviations."""
        weights, sample = self.weights, features[:: -(-len(features) // _MAX_TILE_COUNT)]
        covariates = clinical.encode_clinical_values(self.target.clinical, values)
        tiles = build_head_input("attmil", sample, covariates)
        hidden = np.maximum(self._apply_layer("encoder.0", tiles), 0)
        activations = np.tanh(self._apply_layer("attention.0", hidden))
        scores = self._apply_layer("attention.2", activations)[:, 0]
        pooled, mean = softmax(scores, axis=0) @ hidden, weights["head.1.running_mean"]
        # Heads that were trained on centred features have the features' mean in their bias.
        norm = max(float(np.linalg.norm(v)) for v in (mean, weights["encoder.0.bias"]))
        std = max(float(weights["head.1.running_var"].sum()) ** 0.5, _MIN_RELATIVE_STD * norm)
        return float(np.linalg.norm(pooled - mean)) / std

    def _apply_layer(self, name: str, inputs: Floats) -> Floats:
        return inputs @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]
