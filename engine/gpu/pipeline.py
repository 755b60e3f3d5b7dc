"""Feature extraction on GPUs.

One thread enqueues a batch on one CUDA stream, from its compressed tiles to the encoder's input,
and then waits once. The kept tiles of all streams fill the batches of the GPU's `SharedEncoder`.
"""

import math
import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from stainline.engine.bundle.loader import Bundle
from stainline.engine.common.arrays import Ints
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.common.timing import StageTimer
from stainline.engine.features.pipeline import (
    BatchOutput,
    BatchSchedule,
    Pipeline,
    stack_kept_tiles,
)
from stainline.engine.gpu.cuda import DeviceArray, Gpu
from stainline.engine.gpu.decoder_selection import DecoderSelector
from stainline.engine.gpu.decoders import DecodedTiles
from stainline.engine.gpu.regions import GpuRegionReader
from stainline.engine.gpu.runner import ENCODER_BATCH_SIZES, GpuBackend, GpuRuntime
from stainline.engine.gpu.shared_encoder import SharedEncoder
from stainline.engine.gpu.tile_batch import GpuTileBatch
from stainline.engine.inference.encoder import load_encoder
from stainline.engine.preprocessing.preprocessor import TilePreprocessor, make_test_region
from stainline.engine.slides.tiles import CandidateTiles, StoredSlide

_MAX_DECODED_BYTES = 512 << 20
"""The limit per batch for every decoder except "cuda". `CpuDecoder` pins as much host memory."""
_BAND_ROW_COUNT = 12
"""Makes batches roughly square, because a stored tile that two batches share is decoded twice."""

type _PreparedBatch = tuple[DeviceArray, Ints, Ints]
"""Complete encoder inputs, the rows of them that were kept, and those rows' candidate indices."""


@dataclass(frozen=True)
class GpuSizes:
    """For each GPU."""

    stream_count: int
    encoder_count: int
    batch_size: int


LARGE_GPU_SIZES = GpuSizes(6, 2, max(ENCODER_BATCH_SIZES))
SMALL_GPU_SIZES = GpuSizes(3, 1, min(ENCODER_BATCH_SIZES))
_LARGE_GPU_BYTES = 32 << 30


def load_gpu_pipeline(
    bundle: Bundle,
    pool: ThreadPool,
    gpus: Sequence[Gpu],
    backend: GpuBackend,
    precision: str,
    decoders: Sequence[str],
) -> "GpuPipeline":
    """Load the encoder on each GPU, and check it and the kernels against known answers."""
    entry, space = bundle.manifest.encoder, bundle.manifest.space
    assert entry and space.recipe
    graphs = dict(entry.precisions)
    if entry.gpu_int8:
        graphs["int8"] = entry.gpu_int8
    is_large = min(gpu.get_free_bytes() for gpu in gpus) >= _LARGE_GPU_BYTES
    sizes, encoders = LARGE_GPU_SIZES if is_large else SMALL_GPU_SIZES, []
    for gpu in gpus:
        runtime, instances = (
            GpuRuntime(gpu, backend, entry.input_px, space.width, sizes.batch_size),
            [],
        )
        for stream in (gpu.create_stream() for _ in range(sizes.encoder_count)):
            with gpu.use_stream(stream):
                instances.append((stream, load_encoder(bundle, graphs, runtime, precision)))
                precision = instances[-1][1].precision
        with gpu.use_stream(stream):
            check_kernels(gpu, TilePreprocessor(space.recipe, entry.input_px))
        encoders.append(SharedEncoder(gpu, instances, sizes.batch_size, space.width))
    return GpuPipeline(bundle, pool, encoders, sizes.stream_count, decoders)


class GpuPipeline(Pipeline):
    opens_inputs_early = True

    def __init__(
        self,
        bundle: Bundle,
        pool: ThreadPool,
        encoders: Sequence[SharedEncoder],
        stream_count: int,
        decoders: Sequence[str],
    ) -> None:
        """`decoders` is the requested decoder, or several for an automatic choice."""
        self.encoders, thread_count = encoders, stream_count * len(encoders)
        self._idle_streams = queue.SimpleQueue[tuple[GpuRegionReader, SharedEncoder]]()
        for encoder in [*encoders] * stream_count:
            reader = GpuRegionReader(encoder.gpu, encoder.gpu.create_stream(), pool)
            self._idle_streams.put((reader, encoder))
        # The other half is for the decoders' own buffers, and fragmentation in CuPy's pool.
        self._batch_bytes = min(e.gpu.get_free_bytes() for e in encoders) // 2 // stream_count
        # Decoder selection has its own stream, so it does not wait for the previous slide.
        gpu, self._selection_lock = encoders[0].gpu, threading.Lock()
        self._selection_reader = reader = GpuRegionReader(gpu, gpu.create_stream(), pool)
        if len(decoders) == 1:  # It must load. The automatic choice loads them only if needed.
            with gpu.use_stream(reader.stream):
                reader.open_decoder(decoders[0])
        self.selector = DecoderSelector(decoders, reader.read_stored_tiles)
        batch_pool = ThreadPool(thread_count, backlog=2 * thread_count)
        super().__init__(bundle, encoders[0].instances[0][1], pool, batch_pool)

    def _schedule_batches(
        self, tiles: CandidateTiles, indices: Ints, preprocessor: TilePreprocessor, *, encode: bool
    ) -> BatchSchedule:
        batch_size = self.encoders[0].batch_size
        source: _CpuSource | _StoredSource
        if (slide := tiles.stored) and len(indices):
            indices = order_candidates(slide, indices)
            name, errors = self._select_decoder(slide, indices[:batch_size], preprocessor.timer)
            source = _StoredSource(slide, preprocessor, name, errors)
            batch_size = min(batch_size, source.count_fitting_tiles(self._batch_bytes))
        else:
            source = _CpuSource(tiles, indices, self._pool)

        def process_batch(batch: Ints) -> BatchOutput:
            with self._acquire_stream() as (reader, encoder):
                with encoder.expect_tiles():
                    inputs, rows, kept = source.prepare_batch(reader, batch)
                if not len(kept):
                    return kept, None
                if not encode:
                    return kept, inputs.get()[rows]
                with preprocessor.timer("encoder"):
                    tile_bytes = math.prod(inputs.shape[1:])
                    return kept, encoder.encode_tiles(inputs.data.ptr + tile_bytes * rows)

        batches = np.split(indices, range(batch_size, len(indices), batch_size))
        return BatchSchedule(filter(len, batches), process_batch, source.describe_decoders)

    def _select_decoder(
        self, slide: StoredSlide, candidates: Ints, timer: StageTimer
    ) -> tuple[str, list[str]]:
        reader = self._selection_reader
        with self._selection_lock, reader.gpu.use_stream(reader.stream), timer("choose decoder"):
            indices = slide.find_stored_tiles(candidates)
            return self.selector.select_decoder(slide.stored_tiles, indices)

    @contextmanager
    def _acquire_stream(self) -> Iterator[tuple[GpuRegionReader, SharedEncoder]]:
        reader, encoder = self._idle_streams.get()
        try:
            with reader.gpu.use_stream(reader.stream):
                yield reader, encoder
        finally:
            self._idle_streams.put((reader, encoder))


class _CpuSource:
    """Tiles that are decoded and preprocessed on the CPU, since no GPU decoder can read them."""

    def __init__(self, tiles: CandidateTiles, indices: Ints, pool: ThreadPool) -> None:
        self._tiles, self._load_tiles = tiles, partial(pool.map, tiles.make_loader(indices))

    def prepare_batch(self, reader: GpuRegionReader, indices: Ints) -> _PreparedBatch:
        kept, pixels = stack_kept_tiles(indices, self._load_tiles(indices.tolist()))
        inputs = None if pixels is None else reader.gpu.xp.asarray(pixels)
        reader.stream.synchronize()
        return inputs, np.arange(len(kept)), kept

    def describe_decoders(self) -> str:
        return self._tiles.provenance["decoder"]


@dataclass
class _StoredSource:
    """Tiles that are assembled from a slide's stored tiles and preprocessed on the GPU."""

    slide: StoredSlide
    preprocessor: TilePreprocessor
    decoder: str
    errors: list[str]
    used_decoders: set[str] = field(default_factory=set)

    def prepare_batch(self, reader: GpuRegionReader, indices: Ints) -> _PreparedBatch:
        with self.preprocessor.timer("decode"):
            decoded = self._decode_tiles(reader, self.slide.find_stored_tiles(indices))
        prepared = self._preprocess_regions(reader, decoded, indices)
        if completed := reader.decode_rejected_tiles(decoded):
            self.used_decoders.add("cpu")
            if collector := self.preprocessor.metrics_collector:
                collector.remove_rows(indices)
            prepared = self._preprocess_regions(reader, completed, indices)
        return prepared

    def describe_decoders(self) -> str:
        codec = self.slide.stored_tiles.codec.name
        names = " and ".join(f"{decoder}-{codec}" for decoder in sorted(self.used_decoders))
        return f"{names} ({'; '.join(dict.fromkeys(self.errors))})" if self.errors else names

    def count_fitting_tiles(self, batch_bytes: int) -> int:
        """Return the largest batch size whose buffers fit in `batch_bytes`."""
        grid, (stored_width, stored_height) = self.slide.grid, self.slide.stored_tiles.tile_px
        # In the worst case, a region shares no stored tile with another.
        decoded_bytes = 3 * (grid.size_px[0] + stored_width) * (grid.size_px[1] + stored_height)
        region_bytes = 3 * math.prod(grid.size_px) // grid.reduction**2
        working_bytes = 2 * region_bytes + 3 * 3 * self.preprocessor.recipe.tile_px**2
        count = batch_bytes // (decoded_bytes + working_bytes)
        if self.decoder != "cuda":
            count = min(count, _MAX_DECODED_BYTES // decoded_bytes)
        return max(count, 1)

    def _decode_tiles(self, reader: GpuRegionReader, stored_indices: Ints) -> DecodedTiles:
        stored = self.slide.stored_tiles
        if self.decoder != "cpu":
            try:
                decoded = reader.decode_tiles(self.decoder, stored, stored_indices)
                self.used_decoders.add(self.decoder)
                return decoded
            except Exception as error:  # noqa: BLE001 - Any error falls back to the CPU.
                self.errors.append(f"{self.decoder} failed: {error}")
                reader.stream.synchronize()
        self.used_decoders.add("cpu")
        return reader.decode_tiles("cpu", stored, stored_indices)

    def _preprocess_regions(
        self, reader: GpuRegionReader, decoded: DecodedTiles, indices: Ints
    ) -> _PreparedBatch:
        slide, grid = self.slide, self.slide.grid
        regions = reader.assemble_regions(
            decoded, slide.origins_px[indices], grid.size_px, grid.reduction, slide.fill
        )
        batch = GpuTileBatch(reader.gpu, regions, indices)
        if slide.background:
            batch.whiten_background(slide.background)
        self.preprocessor.apply_recipe(batch, known_dark=slide.known_dark)
        with self.preprocessor.timer("gpu"):
            rows = batch.wait_for_kept_rows()
        return batch.tiles, rows, indices[rows]


def order_candidates(slide: StoredSlide, candidates: Ints) -> Ints:
    """Sort `candidates` by band of `_BAND_ROW_COUNT` grid rows, then by column, then by row."""
    x, y = slide.origins_px[candidates].T
    return candidates[np.lexsort((y, x, y // (_BAND_ROW_COUNT * slide.grid.size_px[1])))]


def check_kernels(gpu: Gpu, preprocessor: TilePreprocessor) -> None:
    """Compile the kernels, and raise if their output for a test region differs from the CPU's."""
    region = make_test_region()
    batch = GpuTileBatch(gpu, gpu.xp.asarray(region[None]), np.arange(1))
    preprocessor.apply_recipe(batch, known_dark=False)
    is_kept, actual = len(batch.wait_for_kept_rows()), batch.tiles.get().astype(np.int16)
    if not is_kept or np.abs(actual[0] - preprocessor.process_region(region)).mean() > 1:
        raise StainlineError(f"the kernels on {gpu} do not give the CPU's pixels; use --device cpu")
