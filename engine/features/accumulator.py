"""Collect the feature rows of one input, and choose the candidate tiles to read next."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stainline.engine.common.arrays import Ints
from stainline.engine.features.feature_file import Features
from stainline.engine.features.sampling import TileSample
from stainline.engine.preprocessing.preprocessor import TilePreprocessor
from stainline.engine.preprocessing.tile_layout import TileLayout
from stainline.engine.slides.tiles import CandidateTiles

TileSampler = Callable[[TileLayout, int, Callable[[], Features]], Iterator[Ints]]
"""Yield samples of candidate indices, given the layout, the candidate count and a function that
returns the features extracted so far.
"""


class FeatureAccumulator:
    def __init__(
        self, tiles: CandidateTiles, preprocessor: TilePreprocessor, template: Features
    ) -> None:
        self._tiles, self._preprocessor, self._template = tiles, preprocessor, template
        self._rows = template.values
        self._kept_mask, self._read_mask = np.zeros((2, tiles.count), bool)

    def add_rows(self, read_indices: Ints, kept_indices: Ints, rows: NDArray[Any] | None) -> None:
        self._read_mask[read_indices] = True
        if rows is not None:
            if not len(self._rows):
                self._rows = np.empty((self._tiles.count, *rows.shape[1:]), rows.dtype)
            self._rows[kept_indices], self._kept_mask[kept_indices] = rows, True

    def build_features(self) -> Features:
        tiles, kept, collector = self._tiles, self._kept_mask, self._preprocessor.metrics_collector
        damaged_mm2, note = 0.0, ""
        if tiles.damage:  # The authors' code skips a tile on any read error.
            drop_full_cells = self._preprocessor.recipe.follows_authors_code
            kept, damaged_mm2, note = tiles.damage.compute_loss(
                kept, drop_full_cells=drop_full_cells
            )
        kept_indices = np.flatnonzero(kept).tolist()
        sample = TileSample(int(self._read_mask.sum()), tiles.count)
        return replace(
            self._template,
            values=self._rows if kept.all() else self._rows[kept_indices],
            layout=tiles.layout.select_tiles(kept_indices),
            note="; ".join(filter(None, (self._template.note, *tiles.notes, note))),
            damaged_mm2=damaged_mm2,
            tile_metrics=collector.build_metrics(tiles.layout, kept) if collector else None,
            sample=None if self._read_mask.all() else sample,
        )

    def iterate_samples(self, sampler: TileSampler | None) -> Iterator[Ints]:
        """Yield the indices to read. Damage ends sampling, because its extent needs every tile."""
        tiles, damage = self._tiles, self._tiles.damage
        if sampler and not (damage and damage.has_damage):
            for indices in sampler(tiles.layout, tiles.count, self.build_features):
                yield indices
                if damage and damage.has_damage:
                    break
            else:
                return
        yield np.flatnonzero(~self._read_mask)
