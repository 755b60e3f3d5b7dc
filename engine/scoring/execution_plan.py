"""Selection of the device, backend and pipeline. A requested GPU never falls back to the CPU."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from stainline.engine.bundle.loader import Bundle
from stainline.engine.bundle.score_error import estimate_score_error, find_graph
from stainline.engine.common.choices import Precision
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.features.pipeline import CpuPipeline, Pipeline
from stainline.engine.gpu.backends import choose_backend
from stainline.engine.gpu.cuda import find_gpus
from stainline.engine.gpu.decoders import AUTO_DECODERS
from stainline.engine.gpu.pipeline import load_gpu_pipeline
from stainline.engine.inference.runners import CpuRuntime
from stainline.engine.scoring.config import ScoringConfig

log = logging.getLogger(__name__)

_NVIDIA_DRIVER_PATH = Path("/dev/nvidiactl")
_MAX_FIRST_PASS_ERROR = 0.05
"""The largest mean-feature error at which the gate's probability error is trusted for others."""


@dataclass(frozen=True)
class ExecutionPlan:
    device: str
    backend: str
    decoder: str
    pipeline: Pipeline | None
    """None for a bundle without an encoder."""
    head_runtime: CpuRuntime
    fast_precisions: Sequence[Precision]
    gpu_error: str = ""
    """Why `--device auto` chose the CPU, on a host that has CuPy or NVIDIA's driver."""


@dataclass(frozen=True)
class Int8FirstPass:
    """An int8 pipeline that is faster than the run's precision but failed the parity gate."""

    pipeline: Pipeline
    score_error: float
    """The bound on its error in a probability."""


def plan_execution(bundle: Bundle, pool: ThreadPool, config: ScoringConfig) -> ExecutionPlan:
    device, precision = config.requested_device, config.precision
    backend, decoder = config.backend, config.decoder
    needs_cpu = device.kind == "cpu" or backend == "openvino" or precision == "bf16"
    needs_gpu = (
        device.kind == "cuda"
        or backend not in ("auto", "openvino", "onnxruntime")
        or decoder not in ("auto", "cpu")
    )
    if needs_cpu and needs_gpu:
        raise StainlineError(
            "the options conflict: --device cpu, openvino and bf16 are for the CPU; "
            "--device cuda, tensorrt and every decoder but cpu are for a GPU"
        )
    may_have_gpu, gpu_error = find_spec("cupy") or _NVIDIA_DRIVER_PATH.exists(), ""
    if needs_gpu or (not needs_cpu and bundle.manifest.encoder and may_have_gpu):
        try:
            gpus = find_gpus(device.gpu_index)
            if not bundle.manifest.encoder:
                raise StainlineError(f"{bundle.path} has only heads, which run on the CPU")
            gpu_backend = choose_backend(backend) if isinstance(backend, str) else backend
            rivals = [name for name in AUTO_DECODERS if name != "cucim" or not config.is_restart]
            decoders = rivals if decoder == "auto" else [decoder]
            gpu_pipeline = load_gpu_pipeline(bundle, pool, gpus, gpu_backend, precision, decoders)
            heads = CpuRuntime.from_backend(thread_count=device.worker_count)
            device_names = ", ".join(map(str, gpus))
            return ExecutionPlan(
                device_names, gpu_backend.name, decoder, gpu_pipeline, heads, gpu_backend.precisions
            )
        except Exception as error:  # CUDA's libraries raise classes of their own.
            if needs_gpu:
                raise StainlineError(f"cannot run on a GPU: {error}") from error
            gpu_error = f"Using the CPU, since a GPU cannot be used: {error}"
            log.warning("%s", gpu_error)
    runtime = CpuRuntime.from_backend(str(backend), thread_count=device.worker_count)
    pipeline = CpuPipeline(bundle, pool, runtime, precision) if bundle.manifest.encoder else None
    return ExecutionPlan(
        "cpu", runtime.name, "cpu", pipeline, runtime, runtime.fast_precisions, gpu_error
    )


def plan_first_pass(
    bundle: Bundle, pool: ThreadPool, config: ScoringConfig, main_plan: ExecutionPlan
) -> Int8FirstPass | None:
    on_cpu = main_plan.device == "cpu"
    assert main_plan.pipeline
    graph = find_graph(bundle.manifest, "int8", on_cpu=on_cpu)
    is_faster = (
        main_plan.fast_precisions[0] == "int8" and main_plan.pipeline.encoder.precision != "int8"
    )
    parity = graph.parity if graph else None
    if not (is_faster and parity and parity.feature_error <= _MAX_FIRST_PASS_ERROR):
        return None
    try:
        pipeline = load_pipeline_at_precision(bundle, pool, config, main_plan, "int8")
    except StainlineError as error:
        log.warning("Triage skips the int8 first pass: %s", error)
        return None
    return Int8FirstPass(pipeline, estimate_score_error(bundle.manifest, "int8", on_cpu=on_cpu))


def load_pipeline_at_precision(
    bundle: Bundle,
    pool: ThreadPool,
    config: ScoringConfig,
    main_plan: ExecutionPlan,
    precision: Precision,
) -> Pipeline:
    """Load the encoder at another `precision`, on the devices of `main_plan`."""
    device = "cpu" if main_plan.device == "cpu" else config.device.replace("auto", "cuda")
    sibling_config = replace(config, device=device, precision=precision, decoder=main_plan.decoder)
    pipeline = plan_execution(bundle, pool, sibling_config).pipeline
    assert pipeline
    return pipeline
