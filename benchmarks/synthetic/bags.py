"""Slide-sized bags that are difficult for triage, sampled from real tiles' head outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from stainline.engine.bundle.manifest import Target
from stainline.engine.common.arrays import Floats, Ints
from stainline.engine.inference.pooling import build_weighted_bag
from stainline.engine.preprocessing.tile_layout import TileLayout

_FOCUS_FRACTION = 0.01
_NEAR_THRESHOLD_MARGIN = 0.02
_MAX_ATTEMPTS = 50


@dataclass(frozen=True)
class TileOutputs:
    """One target's attention and logits for each tile."""

    target: Target
    attention: Floats
    logits: Floats

    def select_tiles(self, indices: Ints) -> "TileOutputs":
        return replace(self, attention=self.attention[indices], logits=self.logits[indices])

    @property
    def score(self) -> float:
        bag = build_weighted_bag(self.target.pooling, self.attention, self.logits)
        return bag.compute_probabilities()[self.target.classes.index(self.target.positive)]

    @property
    def margin(self) -> float:
        return self.score - (self.target.threshold or 0)


@dataclass(frozen=True)
class BagBuilder:
    """A method returns None if `source_tiles` cannot produce that kind of bag."""

    source_tiles: TileOutputs
    indices_by_input: Sequence[Ints]
    """Each input's tiles, as indices into `source_tiles`."""
    cells: Ints
    rng: np.random.Generator

    @property
    def layout(self) -> TileLayout:
        return TileLayout(self.cells)

    def build_heterogeneous_bag(self) -> TileOutputs:
        return self.source_tiles.select_tiles(self._sample_regions())

    def build_borderline_bag(self) -> TileOutputs | None:
        """Mix a ruled-out bag with one that is not, so that the score is near the threshold."""
        low, high = self._sample_by_call(below=True), self._sample_by_call(below=False)
        if low is None or high is None:
            return None
        positions = self.cells @ self.rng.normal(size=2)
        target_margin = self.rng.uniform(-_NEAR_THRESHOLD_MARGIN, _NEAR_THRESHOLD_MARGIN)

        def mix_bags(share: float) -> TileOutputs:
            return self.source_tiles.select_tiles(
                np.where(positions < np.quantile(positions, share), high, low)
            )

        return mix_bags(_bisect_minimum(lambda share: mix_bags(share).margin >= target_margin, 1.0))

    def build_focal_bag(self, *, compact: bool) -> TileOutputs | None:
        """Replace 1% of a ruled-out bag, and raise its attention until the call changes."""
        if (tiles := self._sample_by_call(below=True)) is None:
            return None
        target, logits = self.source_tiles.target, self.source_tiles.logits
        positive = target.classes.index(target.positive)
        positive_logits = (logits[..., positive] - logits.mean(axis=2)).mean(axis=1)
        order = self._sample_distances(1)[:, 0] if compact else self.rng.random(len(tiles))
        focus_indices = np.argsort(order)[: max(round(_FOCUS_FRACTION * len(tiles)), 1)]
        tiles[focus_indices] = self.rng.choice(
            np.argsort(-positive_logits)[: len(positive_logits) // 20 + 1], len(focus_indices)
        )
        bag = self.source_tiles.select_tiles(tiles)
        focus_mask = np.isin(np.arange(len(tiles)), focus_indices)[:, None]
        # With their original attention, one or two tiles would dominate the focus.
        level = np.median(bag.attention, axis=0) + self.rng.normal(size=focus_mask.shape)

        def boost_attention(by: float) -> TileOutputs:
            return replace(bag, attention=np.where(focus_mask, level + by, bag.attention))

        min_boost = _bisect_minimum(lambda by: boost_attention(by).margin >= 0, 20.0)
        boosted = boost_attention(min_boost + self.rng.uniform(0, 1))
        return boosted if boosted.margin >= 0 and bag.target.pooling == "attention" else None

    def _sample_regions(self) -> Ints:
        """Fill 2 to 12 regions, most from the same input. 10% of the tiles come from any input."""
        rng, region_count = self.rng, int(self.rng.integers(2, 13))
        input_indices = rng.integers(len(self.indices_by_input), size=region_count)
        input_indices[rng.random(region_count) < 0.6] = input_indices[0]
        nearest = (self._sample_distances(region_count) * rng.uniform(1, 3, region_count)).argmin(
            axis=1
        )
        tiles = rng.integers(len(self.source_tiles.logits), size=len(self.cells))
        for region, input_index in enumerate(input_indices):
            inside = (nearest == region) & (rng.random(len(tiles)) < 0.9)
            tiles[inside] = rng.choice(self.indices_by_input[input_index], inside.sum())
        return tiles

    def _sample_by_call(self, *, below: bool) -> Ints | None:
        candidates = (self._sample_regions() for _ in range(_MAX_ATTEMPTS))
        return next(
            (t for t in candidates if (self.source_tiles.select_tiles(t).margin < 0) == below), None
        )

    def _sample_distances(self, centre_count: int) -> Floats:
        return np.linalg.norm(
            self.cells[:, None] - self.rng.choice(self.cells, centre_count), axis=2
        )


def generate_tissue_cells(tile_count: int, rng: np.random.Generator) -> Ints:
    """Return the grid cells of irregular pieces of tissue, with the shape (tile_count, 2)."""
    side = int(np.ceil(np.sqrt(2 * tile_count)))
    noise = cv2.resize(rng.random((6, 6)), (side, side), interpolation=cv2.INTER_CUBIC)
    return np.stack(np.divmod(np.sort(noise.argsort(axis=None)[:tile_count]), side)[::-1], axis=1)


def _bisect_minimum(predicate: Callable[[float], bool], upper_bound: float) -> float:
    low, high = 0.0, upper_bound
    for _ in range(10):
        middle = (low + high) / 2
        low, high = (low, middle) if predicate(middle) else (middle, high)
    return high
