"""The host's CPU time in the GPU pipeline, measured with a device whose calls return at once."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from stainline.engine.bundle.loader import Bundle
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.common.timing import StageTimer
from stainline.engine.gpu.cuda import Gpu
from stainline.engine.gpu.pipeline import LARGE_GPU_SIZES, GpuPipeline
from stainline.engine.gpu.runner import GpuRuntime
from stainline.engine.gpu.shared_encoder import SharedEncoder
from stainline.engine.inference.encoder import Encoder
from stainline.engine.inputs.discovery import find_single_source
from stainline.engine.preprocessing.tile_metrics import TileMetricsCollector


@dataclass(frozen=True)
class HostTime:
    slide: str
    mpp: float
    tiles: int
    host_us_per_tile: float
    """The CPU time of all threads, from opening the slide to its features, less the next two."""
    read_us_per_tile: float
    tissue_search_us_per_tile: float
    """It runs on the worker threads, while the previous slide is on the GPU."""
    synchronisations_per_batch: float
    synchronisations_per_slide: int
    """Those of the decoder check, which are not part of a batch."""
    device_calls_per_batch: float
    """A real device adds CuPy's time for each allocation, copy and launch."""


def measure_host_time(
    bundle_path: Path, slides: Sequence[Path], *, repeats: int, mpp: float | None
) -> Iterator[HostTime]:
    """Yield each slide's median run, with the batch size of a large GPU. Every tile is kept."""
    bundle, device = Bundle.from_directory(bundle_path), _NullDevice()
    if not (entry := bundle.manifest.encoder):
        raise StainlineError(f"{bundle_path} has no encoder; export it with --encoder")
    gpu, width = Gpu(0, device, device), bundle.manifest.space.width
    backend: Any = SimpleNamespace(precisions=["fp16"], bind_buffers=lambda *_: device.launch)
    runtime = GpuRuntime(gpu, backend, entry.input_px, width, LARGE_GPU_SIZES.batch_size)
    encoder = Encoder(runtime.load_graph(bundle_path, "fp16"), "fp16", entry.input_px)
    shared = SharedEncoder(gpu, [(gpu.create_stream(), encoder)], runtime.batch_size, width)
    with (
        closing(ThreadPool(1, backlog=3)) as pool,
        closing(GpuPipeline(bundle, pool, [shared], 1, ["cuda"])) as pipeline,
    ):
        for slide in slides:
            _, *runs = (_time_slide(pipeline, device, slide, mpp) for _ in range(1 + repeats))
            yield sorted(runs, key=lambda run: run.host_us_per_tile)[repeats // 2]


def _time_slide(
    pipeline: GpuPipeline, device: "_NullDevice", slide: Path, mpp: float | None
) -> HostTime:
    selection_calls, batch_count, read_s = Counter[str](), 0, 0.0

    def count_batch(*_: int) -> None:
        nonlocal batch_count
        batch_count += 1

    def end_selection(stage: str) -> None:
        if stage == "decode" and not selection_calls:
            selection_calls.update(device.calls)

    def read_and_time(*arguments: Any, read: Callable[..., int] = os.preadv) -> int:
        nonlocal read_s
        start = time.thread_time()
        byte_count = read(*arguments)
        read_s += time.thread_time() - start
        return byte_count

    device.calls.clear()
    source, timer = find_single_source(slide), StageTimer(end_selection, time.thread_time)
    with mock.patch("os.preadv", read_and_time):
        start = time.process_time()
        features, provenance = pipeline.extract_features(
            source, mpp, timer, count_batch, TileMetricsCollector()
        )
        total_s = time.process_time() - start
    if provenance["decoder"] != "cuda-jpeg" or not features.layout.mpp:
        raise StainlineError(f"{slide}: the built-in JPEG decoder does not support it")
    search_s = timer.seconds["find tissue"]
    count, batch_calls = len(features.values), device.calls - selection_calls
    return HostTime(
        slide.name,
        features.layout.mpp[0],
        count,
        1e6 * (total_s - read_s - search_s) / count,
        1e6 * read_s / count,
        1e6 * search_s / count,
        batch_calls["synchronise"] / batch_count,
        selection_calls["synchronise"],
        batch_calls.total() / batch_count,
    )


@dataclass
class _NullArray:
    """An array without memory. A download gives zeros: no tile is rejected or dropped."""

    device: "_NullDevice"
    shape: tuple[int, ...]
    dtype: Any
    data = SimpleNamespace(ptr=256)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "_NullArray":
        return self

    def set(self, *_: object) -> None:
        self.device.calls["copy"] += 1

    __setitem__ = set

    def get(self, out: Any, blocking: bool = True) -> Any:
        self.device.calls["synchronise" if blocking else "copy"] += 1
        out.view(np.uint8).fill(0)
        return out


class _NullDevice:
    """The part of CuPy that the pipeline uses. It only counts the calls."""

    def __init__(self) -> None:
        self.calls, self._read_buffer = Counter[str](), np.empty(0, np.uint8)
        self.launch, self.zeros = self._make_counter("launch"), self.empty
        stream, device = _NullContext(), _NullContext()
        stream.synchronize = self._make_counter("synchronise")
        device.compute_capability, device.mem_info = "90", (80 << 30,)
        self.cuda = SimpleNamespace(
            Device=lambda _: device,
            Stream=lambda non_blocking: stream,
            get_current_stream=lambda: stream,
            runtime=SimpleNamespace(getDeviceProperties=lambda _: {"name": b"none"}),
        )
        self.RawModule = lambda code: SimpleNamespace(get_function=lambda _: self.launch)
        self.get_default_memory_pool = lambda: SimpleNamespace(free_bytes=lambda: 0)

    def empty(self, shape: int | tuple[int, ...], dtype: Any) -> _NullArray:
        self.calls["allocate"] += 1
        return _NullArray(self, shape if isinstance(shape, tuple) else (shape,), dtype)

    def empty_pinned(self, shape: int | tuple[int, ...], dtype: Any) -> Any:
        """Reuse the buffer for compressed bytes, as CuPy's pool of pinned memory does."""
        if not isinstance(shape, int):
            return np.empty(shape, dtype)
        if shape > len(self._read_buffer):
            self._read_buffer = np.empty(2 * shape, np.uint8)
        return self._read_buffer[:shape]

    def asarray(self, values: Any, dtype: Any = None) -> _NullArray:
        if isinstance(values, _NullArray):
            return values
        staged = np.array(values, dtype)  # CuPy also copies it on the host.
        return self.empty(staged.shape, staged.dtype)

    def _make_counter(self, kind: str) -> Callable[..., None]:
        return lambda *_: self.calls.update([kind])


class _NullContext(SimpleNamespace, nullcontext[None]):
    enter_result = None
