"""Running a pixel tumour classifier on a sample of its own tiles, inside the scored tiles."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from pathlib import Path

import numpy as np

from stainline.engine.bundle.manifest import PixelClassifierSpec
from stainline.engine.bundle.recipe import Recipe
from stainline.engine.common.arrays import Ints, Mask, Pixels
from stainline.engine.common.errors import DamagedRegionError
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.common.timing import StageTimer
from stainline.engine.features.feature_file import Features
from stainline.engine.features.sampling import order_tiles
from stainline.engine.features.tumour_estimate import TumourEstimate, sample_until_settled
from stainline.engine.inference.runners import Runner
from stainline.engine.inputs.discovery import Source
from stainline.engine.preprocessing.resize import resize_image
from stainline.engine.preprocessing.tile_layout import TileLayout
from stainline.engine.qc.checks import compute_required_count, select_usable_tiles
from stainline.engine.slides.grid import TileGrid
from stainline.engine.slides.opening import open_slide
from stainline.engine.slides.slide import Slide
from stainline.engine.slides.tiles import read_tile_image

_BATCH_SIZE = 4

type _TileKey = tuple[str, int, int]
"""A slide's tile is ("", x_px, y_px). A tile image's is (file name, cell column, cell row)."""


@dataclass(frozen=True)
class PixelClassifier:
    spec: PixelClassifierSpec
    runner: Runner
    """From uint8 RGB tiles to the log-odds of tumour."""
    false_positive_rate: float


class _ResolutionTooCoarseError(Exception):
    pass


@dataclass
class TumourSampler:
    """Estimates one input's tumour area. It classifies no tile twice. Close it after use.

    Each scored tile is divided into as many square cells as hold one classifier tile each, and a
    cell has the class of the tile at its centre: 2 x 2 cells of 128 um for a 256 um tile.
    """

    classifier: PixelClassifier
    source: Source
    recipe: Recipe
    pool: ThreadPool
    timer: StageTimer
    settle_majority: bool
    """Whether to also determine if most of a small input is tumour."""

    def __post_init__(self) -> None:
        self._spec = self.classifier.spec
        self._cells_per_side = int(self.recipe.tile_um / self._spec.tile_um)
        self._is_tumour: dict[_TileKey, bool] = {}
        self._resources = ExitStack()

    def add_estimate(self, features: Features) -> Features:
        """Return `features` with an estimate, or unchanged if the resolution is too coarse."""
        layout, cells_per_tile = features.layout, self._cells_per_side**2
        if not len(features.values) or (layout.mpp and max(layout.mpp) > self._spec.max_mpp):
            return features
        indices = np.flatnonzero(select_usable_tiles(features)).tolist()
        usable = layout.select_tiles(indices)
        order = order_cells(usable, len(indices), cells_per_tile)
        rate = self.classifier.false_positive_rate
        thresholds = [compute_required_count(features, rate, cells_per_tile)]
        if self.settle_majority and not features.sample:
            thresholds.append(min(thresholds[0], len(order) // 2 + 1))
        try:
            counts = sample_until_settled(
                order, lambda cells: self._classify_cells(usable, cells), thresholds
            )
        except _ResolutionTooCoarseError:
            return features
        estimate = TumourEstimate(
            self._spec.sha256, rate, len(features.values), cells_per_tile, len(order), *counts
        )
        return replace(features, tumour_estimate=estimate)

    def close(self) -> None:
        self._resources.close()

    def _classify_cells(self, layout: TileLayout, cells: Ints) -> Mask:
        runner = self.classifier.runner
        keys = [self._get_tile_key(layout, cell) for cell in cells.tolist()]
        if new_keys := [key for key in keys if key not in self._is_tumour]:
            read = self._read_from_image if layout.files else self._make_reader(layout, new_keys)

            def classify_batch(batch: Sequence[_TileKey]) -> dict[_TileKey, bool]:
                with self.timer("qc"):
                    tiles = {key: tile for key in batch if (tile := read(key)) is not None}
                    logits = runner(np.stack([*tiles.values()]))[0].tolist() if tiles else []
                classes = {key: logit >= 0 for key, logit in zip(tiles, logits, strict=True)}
                return dict.fromkeys(batch, False) | classes

            batch_size = min(_BATCH_SIZE, -(-len(new_keys) // self.pool.worker_count))
            for classes in self.pool.map(classify_batch, batched(new_keys, batch_size)):
                self._is_tumour.update(classes)
        return np.array([self._is_tumour[key] for key in keys])

    def _get_tile_key(self, layout: TileLayout, cell: int) -> _TileKey:
        tile_index, cell_index = divmod(cell, self._cells_per_side**2)
        row, column = divmod(cell_index, self._cells_per_side)
        if layout.files:
            return layout.files[tile_index], column, row
        assert layout.origins_px is not None and layout.tile_px
        x_px, y_px = layout.origins_px[tile_index].tolist()
        left, top = map(self._compute_offset_px, layout.tile_px, (column, row))
        return "", x_px + left, y_px + top

    def _compute_size_px(self, scored_tile_px: int) -> int:
        size_px = round(scored_tile_px * self._spec.tile_um / self.recipe.tile_um)
        return min(size_px, scored_tile_px // self._cells_per_side)

    def _compute_offset_px(self, scored_tile_px: int, cell_index: int) -> int:
        cell_px = scored_tile_px // self._cells_per_side
        return cell_index * cell_px + (cell_px - self._compute_size_px(scored_tile_px)) // 2

    @cached_property
    def _slide(self) -> Slide:
        source, recipe = self.source, self.recipe
        with self.timer("open"):
            slide = open_slide(
                source.path,
                fill=recipe.fill_level,
                series_files=source.files,
                follow_authors_code=recipe.follows_authors_code,
            )
        return self._resources.enter_context(closing(slide))

    def _make_reader(
        self, layout: TileLayout, keys: Sequence[_TileKey]
    ) -> Callable[[_TileKey], Pixels | None]:
        """The reader returns None for a damaged tile, which is no evidence of tumour."""
        assert layout.mpp and layout.tile_px
        width_px, height_px = map(self._compute_size_px, layout.tile_px)
        grid = TileGrid(layout.mpp, (width_px, height_px), reduction=1, column_count=0, row_count=0)
        origins_px = np.array([key[1:] for key in keys])
        read_region = self._slide.make_tile_reader(grid, origins_px, exact=True)

        def read(key: _TileKey) -> Pixels | None:
            try:
                return resize_image(read_region(*key[1:]), self._spec.input_px, "bicubic")
            except DamagedRegionError:
                return None

        return read

    @cached_property
    def _image_paths(self) -> dict[str, Path]:
        return {path.name: path for path in self.source.files}

    def _read_from_image(self, key: _TileKey) -> Pixels:
        name, column, row = key
        image, _ = read_tile_image(self._image_paths[name])
        if self.recipe.tile_um / len(image) > self._spec.max_mpp:
            raise _ResolutionTooCoarseError
        size_px = self._compute_size_px(len(image))
        left, top = (self._compute_offset_px(len(image), index) for index in (column, row))
        region = np.ascontiguousarray(image[top : top + size_px, left : left + size_px])
        return resize_image(region, self._spec.input_px, "bicubic")


def order_cells(layout: TileLayout, tile_count: int, cells_per_tile: int) -> Ints:
    """Order the cells so that any prefix covers the tissue evenly: one of each tile per round."""
    tiles = order_tiles(layout, tile_count)
    cell_indices = np.tile(np.arange(cells_per_tile), (tile_count, 1))
    cell_indices = np.random.default_rng(0).permuted(cell_indices, axis=1)
    order: Ints = (tiles[:, None] * cells_per_tile + cell_indices).T.ravel()
    return order
