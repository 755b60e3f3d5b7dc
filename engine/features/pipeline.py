"""The extraction pipeline: each worker decodes, preprocesses and encodes a batch of tiles."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from stainline.engine.bundle.loader import Bundle
from stainline.engine.common.arrays import Ints, Pixels
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.common.timing import QUEUE_STAGE, ProgressCallback, StageTimer
from stainline.engine.features.accumulator import FeatureAccumulator, TileSampler
from stainline.engine.features.feature_file import Features
from stainline.engine.inference.encoder import Encoder, load_encoder
from stainline.engine.inference.runners import Runtime
from stainline.engine.inputs.discovery import Source
from stainline.engine.preprocessing.preprocessor import TilePreprocessor, warm_up_kernels
from stainline.engine.preprocessing.tile_layout import TileLayout
from stainline.engine.preprocessing.tile_metrics import TileMetricsCollector
from stainline.engine.slides.tiles import CandidateTiles, open_tiles

type BatchOutput = tuple[Ints, NDArray[Any] | None]
"""The indices of the kept tiles, and their rows, or None if no tile is kept."""

_CPU_BATCH_SIZE = 4
"""ResNet-50 is 7% slower on single tiles, as its weights exceed the cache, and no faster on 8."""


@dataclass(frozen=True)
class BatchSchedule:
    batches: Iterable[Ints]
    """Together, the batches contain each requested candidate once."""
    process_batch: Callable[[Ints], BatchOutput]
    get_decoder_name: Callable[[], str]
    """Called after the last batch, because a decoder can fall back to another."""


type _BatchJob = tuple[BatchSchedule, Ints]


def _run_batch_job(job: _BatchJob) -> tuple[Ints, BatchOutput]:
    schedule, batch = job
    return batch, schedule.process_batch(batch)


class Pipeline(ABC):
    """Thread-safe. One input at a time submits its batches to `batch_pool`, which runs them."""

    opens_inputs_early = False
    """Whether an input is opened and searched for tissue while the previous one is encoded."""

    def __init__(
        self, bundle: Bundle, encoder: Encoder, pool: ThreadPool, batch_pool: ThreadPool
    ) -> None:
        cv2.setNumThreads(1)  # Tiles are already processed in parallel.
        self.encoder, self._space = encoder, bundle.manifest.space
        self._pool, self._batch_pool = pool, batch_pool
        self._submit_lock = threading.Lock()

    @abstractmethod
    def _schedule_batches(
        self,
        tiles: CandidateTiles,
        indices: Ints,
        preprocessor: TilePreprocessor,
        *,
        encode: bool,
    ) -> BatchSchedule:
        """With `encode`, a tile's row is its float16 features. Otherwise it is its pixels."""

    def extract_features(
        self,
        source: Source,
        mpp: float | None,
        timer: StageTimer,
        progress: ProgressCallback | None,
        metrics_collector: TileMetricsCollector | None = None,
        sampler: TileSampler | None = None,
        *,
        encode: bool = True,
    ) -> tuple[Features, dict[str, str]]:
        """Return the features, or without `encode` the input tiles, and their provenance."""
        encoder = self.encoder
        preprocessor = replace(
            encoder.make_preprocessor(self._space, timer), metrics_collector=metrics_collector
        )
        template = Features(
            np.empty(0, np.float16), TileLayout(), self._space, encoder.precision, encoder.note
        )
        with ExitStack() as stack, ExitStack() as lock_holder:

            def wait_for_turn() -> None:
                with timer(QUEUE_STAGE):
                    lock_holder.enter_context(self._submit_lock)

            def iterate_jobs(schedule: BatchSchedule, is_last: bool) -> Iterator[_BatchJob]:
                yield from ((schedule, batch) for batch in schedule.batches)
                if is_last:
                    lock_holder.close()  # The next input starts during the last batches.

            if not self.opens_inputs_early:
                wait_for_turn()
            tiles = stack.enter_context(open_tiles(source, preprocessor, self._pool, mpp=mpp))
            accumulator = FeatureAccumulator(tiles, preprocessor, template)
            done_count, decoders = 0, list[str]()
            for indices in accumulator.iterate_samples(sampler):
                schedule = self._schedule_batches(tiles, indices, preprocessor, encode=encode)
                if self.opens_inputs_early and not decoders:
                    wait_for_turn()
                jobs = iterate_jobs(schedule, done_count + len(indices) == tiles.count)
                for batch, output in self._batch_pool.map(_run_batch_job, jobs):
                    accumulator.add_rows(batch, *output)
                    done_count += len(batch)
                    if progress:
                        progress(done_count, tiles.count)
                decoders.append(schedule.get_decoder_name())
        decoder = ", then ".join(dict.fromkeys(filter(None, decoders)))
        return accumulator.build_features(), tiles.provenance | {"decoder": decoder}

    def extract_pixels(self, source: Source, mpp: float | None) -> tuple[NDArray[Any], TileLayout]:
        """Return the encoder's input tiles and their layout."""
        features, _ = self.extract_features(source, mpp, StageTimer(), None, encode=False)
        return features.values, features.layout

    def close(self) -> None:
        self._batch_pool.close()


class CpuPipeline(Pipeline):
    def __init__(self, bundle: Bundle, pool: ThreadPool, runtime: Runtime, precision: str) -> None:
        assert bundle.manifest.encoder
        with ThreadPoolExecutor(1) as executor:
            executor.submit(warm_up_kernels)
            encoder = load_encoder(bundle, bundle.manifest.encoder.precisions, runtime, precision)
        super().__init__(bundle, encoder, pool, batch_pool=pool)

    def _schedule_batches(
        self,
        tiles: CandidateTiles,
        indices: Ints,
        preprocessor: TilePreprocessor,
        *,
        encode: bool,
    ) -> BatchSchedule:
        load_tile = tiles.make_loader(indices)

        def process_batch(batch: Ints) -> BatchOutput:
            kept, pixels = stack_kept_tiles(batch, map(load_tile, batch.tolist()))
            if pixels is None or not encode:
                return kept, pixels
            with preprocessor.timer("encoder"):
                return kept, self.encoder(pixels).astype(np.float16)

        batches = split_into_batches(indices, self._pool.worker_count)
        return BatchSchedule(batches, process_batch, lambda: tiles.provenance["decoder"])


def stack_kept_tiles(
    indices: Ints, prepared: Iterable[Pixels | None]
) -> tuple[Ints, Pixels | None]:
    kept = {index: tile for index, tile in zip(indices, prepared, strict=True) if tile is not None}
    return np.array([*kept], np.int64), np.stack([*kept.values()]) if kept else None


def split_into_batches(indices: Ints, worker_count: int) -> Iterator[Ints]:
    """Yield batches that shrink towards the end, so that the workers finish together."""
    while len(indices):
        batch_size = min(-(-len(indices) // worker_count), _CPU_BATCH_SIZE)
        batch, indices = np.split(indices, [batch_size])
        yield batch
