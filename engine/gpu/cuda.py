"""Access to a GPU through CuPy: memory, streams and kernel launches."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from stainline.engine.common import optional_imports
from stainline.engine.common.errors import StainlineError
from stainline.engine.gpu.transpiler import transpile_functions
from stainline.engine.preprocessing import (
    background,
    brightness,
    edges,
    resize,
    stain_fit,
    tile_metrics,
)

DeviceArray = Any
"""A C-contiguous `cupy.ndarray`."""

THREADS_PER_BLOCK = 512
DECODE_THREADS = 128
"""With more threads, each chunk of a JPEG scan is too short for Huffman codes to resynchronise."""
BIN_COUNT = 8192
"""An int32 histogram with this many bins fits in a block's 48 KB of shared memory."""
ROW_BLOCK_COUNT = 32
"""The number of blocks that share a tile's rows, in a kernel that does not reduce the tile."""
PATCH_PX = 128
"""The side of the part of a region that one block assembles, in source pixels."""

_STAIN_FIT = (
    stain_fit.compute_density,
    stain_fit.fit_stain_plane,
    stain_fit.fit_stain_vectors,
    stain_fit.fit_output_stains,
)
_METRICS = (
    tile_metrics.compute_fold_limit,
    tile_metrics.add_stain_sums,
    tile_metrics.add_artefact_sums,
    tile_metrics.add_sharpness_sums,
    tile_metrics.compute_metrics,
)


@cache
def build_kernel_source() -> str:
    constants = {
        "THREADS": THREADS_PER_BLOCK,
        "DECODE_THREADS": DECODE_THREADS,
        "ZIGZAG_INDICES": ", ".join(map(str, _compute_zigzag_indices())),
        "BINS": BIN_COUNT,
        "PATCH_PX": PATCH_PX,
        "BAND_STEP_PX": tile_metrics.BAND_STEP_PX,
        "SUM_COUNT": tile_metrics.SUM_COUNT,
        "METRIC_COUNT": tile_metrics.METRIC_COUNT,
        "FRACTION_BITS": resize.FRACTION_BITS,
        "CANNY_LOW": edges.CANNY_LOW,
        "CANNY_HIGH": edges.CANNY_HIGH,
        "TAN_22_5": edges.TAN_22_5,
        "MIN_DENSITY": f"{stain_fit.MIN_DENSITY}f",
        "LASSO_PENALTY": f"{stain_fit.LASSO_PENALTY}f",
        "MAX_ANGLE": f"{stain_fit.MAX_ANGLE}f",
        "MAX_CONCENTRATION": f"{stain_fit.MAX_CONCENTRATION}f",
    }
    paths = sorted((Path(__file__).parent / "kernels").glob("*.cu"))
    common, *kernels = (path.read_text() for path in paths)
    rules = (background.whiten_line, brightness.compute_brightness)
    portable = transpile_functions([*rules, *_STAIN_FIT, *_METRICS])
    definitions = [f"#define {name} {value}" for name, value in constants.items()]
    return "\n".join([*definitions, common, portable, *kernels])


def _compute_zigzag_indices() -> list[int]:
    """Return the zigzag index of each coefficient of a JPEG block, in row-major order."""
    y, x = np.divmod(np.arange(64), 8)
    return np.lexsort((np.where((x + y) % 2, y, x), x + y)).argsort().tolist()


class Gpu:
    """One CUDA device. Allocations, copies and kernel launches must run inside `use_stream`."""

    def __init__(self, index: int, cupy: Any, cupyx: Any) -> None:
        self.xp, self._cupyx = cupy, cupyx
        self.index, self._device = index, self.xp.cuda.Device(index)
        self.name = self.xp.cuda.runtime.getDeviceProperties(index)["name"].decode()
        self.capability = str(self._device.compute_capability)
        self._module = self.xp.RawModule(code=build_kernel_source())
        self._kernels: dict[str, Any] = {}

    def __str__(self) -> str:
        return f"cuda:{self.index} ({self.name})"

    def create_stream(self) -> Any:
        with self.xp.cuda.Device(self.index):
            return self.xp.cuda.Stream(non_blocking=True)

    @contextmanager
    def use_stream(self, stream: Any) -> Iterator[None]:
        """Make this GPU and `stream` current for the calling thread."""
        with self.xp.cuda.Device(self.index), stream:
            try:
                yield
            except BaseException:
                stream.synchronize()  # A pending copy must end before its pinned memory is freed.
                raise

    @property
    def stream(self) -> Any:
        return self.xp.cuda.get_current_stream()

    def get_free_bytes(self) -> int:
        with self.xp.cuda.Device(self.index):
            return int(self._device.mem_info[0] + self.xp.get_default_memory_pool().free_bytes())

    def allocate_pinned(self, shape: int | tuple[int, ...], dtype: Any = np.uint8) -> NDArray[Any]:
        """Allocate from CuPy's pinned host memory pool, so that copies need no staging buffer."""
        return cast(NDArray[Any], self._cupyx.empty_pinned(shape, dtype))

    def upload(self, array: NDArray[Any], dtype: Any = None) -> DeviceArray:
        """Enqueue a copy of a small array, in the C order that kernels expect."""
        return self.xp.asarray(np.ascontiguousarray(array, dtype))

    def download(self, array: DeviceArray) -> NDArray[Any]:
        """Copy `array` to pinned host memory. Use it for large results with a short lifetime."""
        return cast(NDArray[Any], array.get(out=self.allocate_pinned(array.shape, array.dtype)))

    def enqueue_download(self, array: DeviceArray) -> NDArray[Any]:
        """Like `download`, but the result is only valid after the next synchronisation."""
        pinned = self.allocate_pinned(array.shape, array.dtype)
        return cast(NDArray[Any], array.get(out=pinned, blocking=False))

    def launch_kernel(
        self,
        kernel: str,
        grid: tuple[int, int],
        *arguments: DeviceArray | int,
        thread_count: int = THREADS_PER_BLOCK,
    ) -> None:
        """Enqueue `kernel` on the current stream, with `grid` as (tiles, blocks per tile)."""
        if kernel not in self._kernels:
            self._kernels[kernel] = self._module.get_function(kernel)
        if grid[0]:
            typed = tuple(np.int32(a) if isinstance(a, int | np.integer) else a for a in arguments)
            self._kernels[kernel](grid, (thread_count,), typed)


def find_gpus(index: int | None = None) -> list[Gpu]:
    """Return the GPU with `index`, or every GPU if `index` is None."""
    cupy, cupyx = map(optional_imports.import_optional, ("cupy", "cupyx"))
    runtime = cupy.cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise StainlineError(
            f"CUDA finds no GPU ({error}); install NVIDIA's driver, 580 or later for CUDA 13, "
            "and check it with nvidia-smi"
        ) from error
    if (index or 0) >= count:
        raise StainlineError(
            f"there is no cuda:{index or 0}: CUDA finds {count} GPUs; list them with nvidia-smi"
        )
    return [Gpu(i, cupy, cupyx) for i in (range(count) if index is None else [index])]
