"""Tiles read per second from each slide format, against OpenSlide. No model runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit

import numpy as np
import openslide

from stainline.benchmarks.synthetic.formats.catalogue import SLIDE_WRITERS
from stainline.engine.bundle.recipe import RECIPES
from stainline.engine.common.arrays import Ints
from stainline.engine.common.device import count_usable_cores
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.inputs.discovery import Source, find_single_source, find_sources
from stainline.engine.slides.grid import TileGrid, choose_mpp
from stainline.engine.slides.opening import open_slide
from stainline.engine.slides.thumbnail import find_scanned_cells
from stainline.export.synthetic import generate_tissue

_MAX_TILE_COUNT = 2000
_BATCH_SIZE = 4


@dataclass(frozen=True)
class ReadThroughputRow:
    slide: str
    mpp: float
    decoder: str
    tiles: int
    tiles_per_s: float
    openslide_tiles_per_s: float | None
    """None where OpenSlide cannot read the file."""
    ratio: float | None


def measure_read_throughput(
    paths: Sequence[Path], *, tile_count: int, repeats: int, mpp: float | None
) -> list[ReadThroughputRow]:
    """Time both readers on the same tiles and threads, including opening. Keep the best runs."""
    worker_count = count_usable_cores()
    with closing(ThreadPool(worker_count, backlog=3 * worker_count)) as pool:
        sources = find_sources(paths) if paths else _generate_sources(tile_count)
        return [_compare_readers(source, pool, repeats, mpp) for source in sources]


def _generate_sources(tile_count: int) -> Iterator[Source]:
    for mpp in (0.499, 0.2495):
        side_px = int(np.ceil(np.sqrt(tile_count)) * 256 / mpp)
        texture = generate_tissue(0, side_px=1904, mpp=mpp)
        indices = np.arange(side_px) % len(texture)
        pixels = texture[np.ix_(indices, indices)]
        for name, write in SLIDE_WRITERS.items():
            with TemporaryDirectory() as directory:
                yield find_single_source(write(Path(directory, name), pixels, mpp))


def _compare_readers(
    source: Source, pool: ThreadPool, repeats: int, mpp: float | None
) -> ReadThroughputRow:
    source.require_usable()
    with closing(open_slide(source.path, series_files=source.files)) as slide:
        slide_mpp, decoder = choose_mpp(slide.mpp, override=None, fallback=mpp)[0], slide.decoder
        grid = TileGrid.from_slide_size(slide.reader.levels_px[0], slide_mpp, RECIPES["standard"])
        origins = grid.get_origins_px(find_scanned_cells(slide, grid))
    origins = origins[max(len(origins) - _MAX_TILE_COUNT, 0) // 2 :][:_MAX_TILE_COUNT]

    def read_all_tiles(read: Callable[[int, int], object]) -> None:
        def read_batch(batch: Ints) -> None:
            for x, y in batch.tolist():
                read(x, y)

        list(pool.map(read_batch, np.split(origins, range(_BATCH_SIZE, len(origins), _BATCH_SIZE))))

    def read_with_engine() -> None:
        with closing(open_slide(source.path, series_files=source.files)) as slide:
            read_all_tiles(slide.make_tile_reader(grid, origins, exact=False))

    def read_with_openslide() -> None:
        with openslide.OpenSlide(source.path) as slide:
            if slide.dimensions[0] < grid.column_count * grid.size_px[0] * 0.9:
                raise openslide.OpenSlideError("OpenSlide opened an image other than the scan")
            read_all_tiles(
                lambda x, y: np.asarray(slide.read_region((x, y), 0, grid.size_px).convert("RGB"))
            )

    rates, openslide_rates = [], []
    for _ in range(repeats):
        rates.append(len(origins) / timeit(read_with_engine, number=1))
        with suppress(openslide.OpenSlideError):
            openslide_rates.append(len(origins) / timeit(read_with_openslide, number=1))
    rate, openslide_rate = max(rates), max(openslide_rates, default=None)
    ratio = rate / openslide_rate if openslide_rate else None
    return ReadThroughputRow(
        source.name, slide_mpp[0], decoder, len(origins), rate, openslide_rate, ratio
    )
