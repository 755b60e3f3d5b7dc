"""The preprocessed tiles on which a bundle is calibrated and its parity is measured.

The decoder worker imports this module, so it must not import torch.
"""

from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

from stainline.engine.bundle.recipe import Recipe
from stainline.engine.common.arrays import Pixels
from stainline.engine.common.device import count_usable_cores
from stainline.engine.common.errors import NotAssessableError, StainlineError
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.common.worker_process import IsolatedDecoder, Monitor
from stainline.engine.inputs.discovery import Source, find_sources
from stainline.engine.preprocessing.preprocessor import TilePreprocessor
from stainline.engine.slides.tiles import open_tiles
from stainline.export.synthetic import generate_tissue


def generate_tile_samples(preprocessor: TilePreprocessor) -> list[Pixels]:
    """Return four inputs of up to nine tiles, which differ in stain and lymphocyte density."""
    samples = []
    for scene in _generate_scenes(3 * preprocessor.recipe.tile_px):
        regions = [tile.copy() for band in np.vsplit(scene, 3) for tile in np.hsplit(band, 3)]
        tiles = [preprocessor.process_image(tile, is_jpeg=False) for tile in regions]
        samples.append(np.stack([tile for tile in tiles if tile is not None]))
    return samples


def read_tile_samples(
    paths: Sequence[Path], preprocessor: TilePreprocessor, *, mpp: float | None
) -> list[Pixels]:
    """Return a seeded sample of 8 to 64 tiles from each input, aiming at 512 tiles in total.

    The inputs are decoded in a worker process, so a decoder crash raises `StainlineError`.
    """
    sources, samples = find_sources(paths), []
    tile_count = min(max(512 // len(sources), 8), 64)
    arguments = preprocessor.recipe, preprocessor.input_px, tile_count, mpp
    with closing(IsolatedDecoder()) as decoder:
        for source in sources:
            try:
                samples.append(decoder.call(_read_sample, source.make_absolute(), *arguments))
            except StainlineError as error:
                raise StainlineError(f"cannot calibrate on {source.path}: {error}") from error
    return samples


@lru_cache(maxsize=1)  # They take about 2 s to generate.
def _generate_scenes(side_px: int) -> list[Pixels]:
    return [generate_tissue(i, side_px=side_px, lymphocyte_density=i / 3) for i in range(4)]


def _read_sample(
    monitor: Monitor,
    source: Source,
    recipe: Recipe,
    input_px: int,
    tile_count: int,
    mpp: float | None,
) -> Pixels:
    """Runs in the worker. Each stage that `monitor.timer` measures sends a heartbeat."""
    preprocessor = TilePreprocessor(recipe, input_px, timer=monitor.timer)
    with (
        closing(ThreadPool(count_usable_cores(), backlog=2 * count_usable_cores())) as pool,
        open_tiles(source, preprocessor, pool, mpp=mpp) as candidates,
    ):
        indices = np.random.default_rng(0).permutation(candidates.count).tolist()
        loaded = (candidates.loader(index) for index in indices)
        tiles = list(islice((tile for tile in loaded if tile is not None), tile_count))
    if not tiles:
        raise NotAssessableError("the input has no tissue")
    return np.stack(tiles)
