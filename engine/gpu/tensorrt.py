"""TensorRT 10, 11 and RTX: strongly typed plans, cached on disk, and replayed as CUDA graphs."""

import hashlib
import logging
import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

from stainline.engine.bundle.loader import Bundle
from stainline.engine.common import optional_imports
from stainline.engine.common.choices import Precision
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import compute_sha256, write_file_atomically
from stainline.engine.gpu.cuda import DeviceArray, Gpu
from stainline.engine.gpu.runner import ENCODER_BATCH_SIZES

log = logging.getLogger(__name__)

type Shape = tuple[int, ...]


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stainline"


class TensorRtBackend:
    """Times kernels on the GPU while it builds, so a plan is valid for only that GPU model."""

    name = "tensorrt"
    precisions: Sequence[Precision] = ("int8", "fp16", "fp32")

    def __init__(self) -> None:
        self._trt = self._import_library()
        self._logger = self._trt.Logger(self._trt.Logger.WARNING)
        self._engines: dict[tuple[int, Path, Shape], tuple[Any, Any]] = {}

    def bind_buffers(
        self, gpu: Gpu, graph: Path, precision: Precision, tiles: DeviceArray, features: DeviceArray
    ) -> Callable[[], None]:
        key, stream = (gpu.index, graph, tiles.shape), gpu.stream
        if key not in self._engines:
            runtime = self._trt.Runtime(self._logger)  # It must outlive its engine.
            self._engines[key] = self._load_engine(runtime, gpu, graph, tiles.shape), runtime
        with self._create_context(self._engines[key][0], gpu) as context:
            if not (
                context
                and context.set_input_shape("tiles", tiles.shape)
                and context.set_tensor_address("tiles", tiles.data.ptr)
                and context.set_tensor_address("features", features.data.ptr)
                and context.execute_async_v3(stream.ptr)  # The first run cannot be captured.
            ):
                raise StainlineError(f"{self.name} cannot run {graph.name} on {gpu}")
            stream.synchronize()
        stream.begin_capture()
        is_enqueued = context.execute_async_v3(stream.ptr)
        cuda_graph = stream.end_capture()
        if not is_enqueued:
            raise StainlineError(f"{self.name} cannot capture {graph.name} as a CUDA graph")

        def launch_graph(_keep_alive: object = (self, context)) -> None:
            cuda_graph.launch(stream)

        return launch_graph

    def _load_engine(self, runtime: Any, gpu: Gpu, graph: Path, shape: Shape) -> Any:
        target = self._get_target(gpu)
        plan_file = self._get_plan_path(graph, shape, target)
        plan = _read_cache_file(plan_file)
        if plan and (engine := runtime.deserialize_cuda_engine(plan)):
            return engine
        plan = self._build_plan(graph, shape, target, gpu)
        _write_cache_file(plan_file, plan)
        if not (engine := runtime.deserialize_cuda_engine(plan)):
            raise StainlineError(f"{self.name} cannot load the plan that it built of {graph.name}")
        return engine

    def _build_plan(self, graph: Path, shape: Shape, target: str, gpu: Gpu | None) -> bytes:
        log.info("Building a plan of %s for %s, batch size %d", graph.name, target, shape[0])
        trt = self._trt
        builder = trt.Builder(self._logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self._logger)
        if not parser.parse_from_file(str(graph)):
            errors = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
            raise StainlineError(f"{self.name} cannot read {graph.name}: {errors}")
        config = builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)  # TF32 would reduce float32's precision.
        profile = builder.create_optimization_profile()
        profile.set_shape("tiles", shape, shape, shape)
        config.add_optimization_profile(profile)
        with self._configure_build(config, target, gpu):
            if (plan := builder.build_serialized_network(network, config)) is None:
                raise StainlineError(
                    f"{self.name} cannot build {graph.name} for {target}; see its messages"
                )
        return bytes(plan)

    def _get_plan_path(self, graph: Path, shape: Shape, target: str) -> Path:
        return self._get_cache_path(f"{target} {compute_sha256(graph)} {shape}", ".plan")

    def _get_cache_path(self, key: str, suffix: str) -> Path:
        key = f"{self.name} {self._trt.__version__} {sys.platform} {platform.machine()} {key}"
        return get_cache_directory() / (hashlib.sha256(key.encode()).hexdigest()[:32] + suffix)

    # `TensorRtRtxBackend` overrides the remaining methods.

    def _import_library(self) -> Any:
        trt = optional_imports.import_optional("tensorrt")
        if int(trt.__version__.split(".")[0]) < 10:
            raise StainlineError(
                f"TensorRT {trt.__version__} is too old; install version 10 or later"
            )
        return trt

    def _get_target(self, gpu: Gpu) -> str:
        return f"{gpu.name} (sm_{gpu.capability})"

    @contextmanager
    def _configure_build(self, config: Any, target: str, gpu: Gpu | None) -> Iterator[None]:
        assert gpu
        workspace_bytes = min(gpu.get_free_bytes() // 8, 4 << 30)
        config.set_memory_pool_limit(self._trt.MemoryPoolType.WORKSPACE, workspace_bytes)
        timings_file = self._get_cache_path(target, ".timings")
        for timings in (_read_cache_file(timings_file), b""):  # The file may be damaged.
            timing_cache = config.create_timing_cache(timings)
            if timing_cache and config.set_timing_cache(timing_cache, False):
                break
        yield
        _write_cache_file(timings_file, bytes(config.get_timing_cache().serialize()))

    @contextmanager
    def _create_context(self, engine: Any, gpu: Gpu) -> Iterator[Any]:
        """Yield an execution context for its first run. It stays valid afterwards."""
        yield engine.create_execution_context()


class TensorRtRtxBackend(TensorRtBackend):
    """Builds for a compute capability without a GPU, and compiles the kernels at the first run."""

    name = "tensorrt-rtx"
    # Its int8 plans write each convolution's output in float32, so fp16 should be faster.
    precisions: Sequence[Precision] = ("fp16", "int8", "fp32")

    def __init__(self) -> None:
        super().__init__()
        self._runtime_configs: list[tuple[Any, Any]] = []

    def build_plans(self, bundle: Bundle, targets: Sequence[str], precision: str) -> None:
        """Cache a plan for each target, batch size and graph that `precision` may load.

        For "auto" that is every graph. float32 is always included, because it rescores a slide.
        """
        if not (entry := bundle.manifest.encoder):
            raise StainlineError(f"{bundle.path} has only heads, which run on the CPU")
        graphs = {**entry.precisions, "int8": entry.gpu_int8}
        files = {name: stored.file for name in self.precisions if (stored := graphs.get(name))}
        if precision not in ("auto", *files):
            raise StainlineError(
                f"{self.name} runs {bundle.path} at {', '.join(files)}, not {precision}"
            )
        selected = [
            file
            for name, file in files.items()
            if precision == "auto" or name in (precision, "fp32")
        ]
        for target, file, batch_size in product(targets, selected, ENCODER_BATCH_SIZES):
            graph, shape = bundle.path / file, (batch_size, entry.input_px, entry.input_px, 3)
            with write_file_atomically(self._get_plan_path(graph, shape, target)) as plan_file:
                plan_file.write_bytes(self._build_plan(graph, shape, target, gpu=None))

    def _import_library(self) -> Any:
        return optional_imports.import_optional("tensorrt_rtx_bindings")

    def _get_target(self, gpu: Gpu) -> str:
        return f"sm_{gpu.capability}"

    @contextmanager
    def _configure_build(self, config: Any, target: str, gpu: Gpu | None) -> Iterator[None]:
        """Sets no workspace limit, because TensorRT-RTX counts every activation towards it."""
        capabilities = {
            name.replace("SM", "sm_"): member
            for name, member in self._trt.ComputeCapability.__members__.items()
            if name.startswith("SM")
        }
        config.set_flag(self._trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # For stream capture.
        config.num_compute_capabilities = 1
        if not (target in capabilities and config.set_compute_capability(capabilities[target], 0)):
            raise StainlineError(
                f"{self.name} builds for {', '.join(capabilities)}, not {target}; "
                "for another GPU, use --backend tensorrt"
            )
        yield

    @contextmanager
    def _create_context(self, engine: Any, gpu: Gpu) -> Iterator[Any]:
        kernels_file = self._get_cache_path(gpu.name, ".kernels")
        config = engine.create_runtime_config()
        kernel_cache = config.create_runtime_cache()
        if kernels := _read_cache_file(kernels_file):
            kernel_cache.deserialize(kernels)  # It stays empty if `kernels` is stale or damaged.
        config.set_runtime_cache(kernel_cache)
        self._runtime_configs.append((config, kernel_cache))  # They must outlive the context.
        yield engine.create_execution_context(config)
        _write_cache_file(kernels_file, bytes(kernel_cache.serialize()))


def _read_cache_file(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _write_cache_file(path: Path, data: bytes) -> None:
    try:
        with write_file_atomically(path) as temporary_path:
            temporary_path.write_bytes(data)
    except OSError as error:
        log.warning("Cannot cache %s: %s. Set XDG_CACHE_HOME to a writable directory", path, error)
