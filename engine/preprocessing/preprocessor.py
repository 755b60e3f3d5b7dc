"""Apply a recipe's steps to decoded pixels, on any device, to produce the encoder's input."""

import math
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from stainline.engine.bundle.recipe import RECIPES, Recipe
from stainline.engine.common.arrays import Pixels
from stainline.engine.common.timing import StageTimer
from stainline.engine.preprocessing.tile_metrics import TileMetricsCollector
from stainline.engine.preprocessing.tile_operations import CpuTile, TileDroppedError, TileOperations

_SECOND_EDGE_FRACTION = 0.02


@dataclass(frozen=True)
class TilePreprocessor:
    recipe: Recipe
    input_px: int
    exact: bool = True
    """False lets a finer scan's JPEG tiles be decoded at reduced scale."""
    timer: StageTimer = field(default_factory=StageTimer)
    metrics_collector: TileMetricsCollector | None = None

    def apply_recipe(self, tiles: TileOperations, *, known_dark: bool) -> None:
        """Process slide regions in place. `known_dark` ones passed the brightness rule earlier."""
        recipe, side = self.recipe, self.recipe.tile_px
        if not known_dark:
            with self.timer("rules"):
                tiles.drop_bright_tiles(recipe.max_brightness)
        with self.timer("resize"):
            if recipe.follows_authors_code:
                tiles.resize_aliased(side)
            else:
                tiles.resize_tiles(side, "bicubic")
        self._collect_metrics(tiles)
        with self.timer("rules"):
            tiles.drop_smooth_tiles(math.ceil(recipe.min_edge_share * side**2))
        self._round_trip_jpeg(tiles, quality=75)
        if recipe.follows_authors_code and recipe.stain == "macenko":
            with self.timer("rules"):
                tiles.drop_smooth_tiles(int(_SECOND_EDGE_FRACTION * side**2) + 1)
        self._normalise_and_resize(tiles)

    def process_region(
        self, region: Pixels, index: int = 0, *, known_dark: bool = False
    ) -> Pixels | None:
        """Process one slide region on the CPU. Return None if a rule drops it."""
        tile = CpuTile(region, index)
        with suppress(TileDroppedError):
            self.apply_recipe(tile, known_dark=known_dark)
            return tile.pixels
        return None

    def process_image(self, image: Pixels, index: int = 0, *, is_jpeg: bool) -> Pixels | None:
        """Process a tile image without the tissue rules. A JPEG file skips the first round trip."""
        tile = CpuTile(image, index)
        self._collect_metrics(tile)
        if not is_jpeg:
            self._round_trip_jpeg(tile, quality=75)
        with suppress(TileDroppedError):
            self._normalise_and_resize(tile)
            return tile.pixels
        return None

    def _collect_metrics(self, tiles: TileOperations) -> None:
        if self.metrics_collector:
            with self.timer("qc"):
                tiles.collect_metrics(self.metrics_collector, self.recipe.tile_um)

    def _normalise_and_resize(self, tiles: TileOperations) -> None:
        if self.recipe.stain == "macenko":
            with self.timer("stain"):
                tiles.normalise_stains()
            self._round_trip_jpeg(tiles, quality=95)
        with self.timer("resize"):
            transform = self.recipe.get_input_transform(self.input_px)
            crop = transform.compute_crop(self.input_px)
            tiles.resize_tiles(transform.resize_px, transform.interpolation, crop)

    def _round_trip_jpeg(self, tiles: TileOperations, *, quality: int) -> None:
        """The authors saved tiles as JPEG between steps, and their heads learnt the artefacts."""
        if self.recipe.follows_authors_code:
            with self.timer("jpeg"):
                tiles.round_trip_jpeg(quality)


def make_test_region() -> Pixels:
    """Return a random mix of two stains that passes every rule of every recipe."""
    amounts = np.random.default_rng(0).random((171, 171, 2)).repeat(3, axis=0).repeat(3, axis=1)
    return (245 * np.exp(-amounts @ [[0.65, 0.7, 0.3], [0.1, 0.95, 0.3]])).astype(np.uint8)


def warm_up_kernels() -> None:
    """Load the CPU's kernels, compiling them if this is their first use."""
    collector = TileMetricsCollector()
    preprocessor = TilePreprocessor(RECIPES["standard"], 224, metrics_collector=collector)
    preprocessor.process_region(make_test_region())
