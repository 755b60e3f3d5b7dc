"""An input's preprocessed tiles as a stream, for training.

This runs in an `IsolatedDecoder`, so it must not import PyTorch.
"""

import logging
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from stainline.engine.bundle.recipe import Recipe
from stainline.engine.common.arrays import Pixels
from stainline.engine.common.device import count_usable_cores
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.common.worker_process import Monitor
from stainline.engine.inputs.discovery import Source
from stainline.engine.preprocessing.preprocessor import TilePreprocessor
from stainline.engine.slides.tiles import open_tiles

log = logging.getLogger(__name__)


def iterate_encoder_inputs(
    monitor: Monitor, source: Source, recipe: Recipe, input_px: int, mpp: float | None
) -> Iterator[Pixels]:
    """Yield each tile that `recipe` keeps as uint8, (1, input_px, input_px, 3)."""
    preprocessor = TilePreprocessor(recipe, input_px, timer=monitor.timer)
    core_count = count_usable_cores()
    with (
        closing(ThreadPool(core_count, backlog=4 * core_count)) as pool,
        open_tiles(source, preprocessor, pool, mpp=mpp) as tiles,
    ):
        is_kept = np.zeros(tiles.count, bool)
        for index, tile in enumerate(pool.map(tiles.loader, range(tiles.count))):
            if tile is not None:
                is_kept[index] = True
                yield tile[None]
        if tiles.damage and (note := tiles.damage.compute_loss(is_kept, drop_full_cells=False)[2]):
            log.warning("%s: %s", source.name, note)
