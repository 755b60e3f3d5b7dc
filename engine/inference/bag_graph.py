"""A user's ONNX graph from the features of a whole bag to its logits."""

from dataclasses import dataclass

import numpy as np

from stainline.engine.common.arrays import Floats
from stainline.engine.common.errors import StainlineError
from stainline.engine.inference.runners import Runner
from stainline.engine.inference.transformer import BlockMapper


@dataclass(frozen=True)
class BagGraph:
    """The graph's outputs are the logits and, optionally, a weight for each tile."""

    runner: Runner
    has_batch_axis: bool

    def compute_bag_outputs(self, features: Floats, _: BlockMapper = map) -> tuple[Floats, Floats]:
        """Return the logits, (folds, classes), and each tile's unnormalised attention.

        A single logit is that of the first of two classes.
        """
        inputs = features.astype(np.float32)
        logits, *others = self.runner(inputs[None] if self.has_batch_axis else inputs)
        logits, attention = np.atleast_2d(logits), others[0] if others else np.ones(len(features))
        if attention.size != len(features) or (attention < 0).any():
            raise StainlineError(
                f"the graph's second output, with shape {attention.shape} for {len(features)} "
                "tiles, is not a non-negative attention weight for each tile"
            )
        if logits.shape[-1] == 1:
            logits = np.concatenate([logits, np.zeros_like(logits)], axis=-1)
        return logits, attention.ravel()

    def compute_tile_logits(self, features: Floats) -> Floats:
        """Return (tiles, folds, classes) logits, with each tile as a bag of its own."""
        return np.stack([self.compute_bag_outputs(tile)[0] for tile in features[:, None]])
