"""Graph execution: an array in, arrays out, from any number of threads at once."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stainline.engine.common import optional_imports
from stainline.engine.common.arrays import Floats
from stainline.engine.common.choices import Precision
from stainline.engine.common.errors import StainlineError
from stainline.engine.inference.openvino_rewrites import optimise_encoder


class Runner(Protocol):
    def __call__(self, inputs: NDArray[Any], /) -> list[Floats]: ...


class Runtime(Protocol):
    """A back end on one device."""

    @property
    def name(self) -> str: ...

    @property
    def fast_precisions(self) -> Sequence[Precision]:
        """The precisions that this device accelerates, fastest first, ending with float32."""

    def load_graph(self, graph: Path, precision: Precision, /) -> Runner: ...


class OpenVinoRunner:
    """One single-threaded stream for each caller: no core waits at a barrier for another."""

    def __init__(self, graph: Path | bytes, precision: Precision, *, thread_count: int) -> None:
        core = optional_imports.get_openvino_core()
        is_native = precision in optional_imports.get_cpu_precisions()
        arithmetic = {"bf16": "bf16", "fp16": "f16"}.get(precision, "f32") if is_native else "f32"
        settings = {
            "INFERENCE_PRECISION_HINT": arithmetic,
            "NUM_STREAMS": thread_count,
            "INFERENCE_NUM_THREADS": thread_count,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,
        }
        model = core.read_model(graph)
        self._is_single_tile = arithmetic == "f32" and optimise_encoder(model)
        self._model = core.compile_model(model, "CPU", settings)
        self._local, self._first_call_lock = threading.local(), threading.Lock()

    def __call__(self, inputs: NDArray[Any], /) -> list[Floats]:
        if not hasattr(self._local, "request"):
            # The bindings deadlock if two threads make the process's first call together.
            with self._first_call_lock:
                self._local.request = self._model.create_infer_request()
                return self(inputs)
        if self._is_single_tile and len(inputs) > 1:
            return [np.concatenate([self(tile[None])[0] for tile in inputs])]
        return list(self._local.request.infer([inputs], share_inputs=True).to_tuple())


class OnnxRuntimeRunner:
    """Each call runs only on the calling thread."""

    def __init__(self, graph: Path | bytes) -> None:
        ort = optional_imports.import_optional("onnxruntime")
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        self._session = ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._input_name = self._session.get_inputs()[0].name

    def __call__(self, inputs: NDArray[Any], /) -> list[Floats]:
        return list(self._session.run(None, {self._input_name: inputs}))


@dataclass(frozen=True)
class CpuRuntime:
    name: str
    thread_count: int

    @classmethod
    def from_backend(cls, backend: str = "auto", *, thread_count: int = 1) -> "CpuRuntime":
        """`auto` prefers OpenVINO, which is as fast at float32 and also supports bfloat16."""
        if backend == "auto":
            backend = optional_imports.detect_cpu().default_backend
        return cls(backend, thread_count)

    @property
    def fast_precisions(self) -> list[Precision]:
        order: list[Precision] = ["int8", "bf16", "fp16"] if self.name == "openvino" else ["int8"]
        return [*(name for name in order if name in optional_imports.get_cpu_precisions()), "fp32"]

    def can_run(self, precision: Precision) -> bool:
        """bfloat16 is a mode of OpenVINO that needs its instructions; the others are graphs."""
        return precision != "bf16" or precision in self.fast_precisions

    def load_graph(self, graph: Path | bytes, precision: Precision, /) -> Runner:
        if not self.can_run(precision):
            raise StainlineError(
                "bf16 needs OpenVINO and a processor with bfloat16 instructions, and this is "
                f"{self.name} on {optional_imports.get_cpu_name()}; use --precision auto"
            )
        if self.name == "onnxruntime":
            return OnnxRuntimeRunner(graph)
        return OpenVinoRunner(graph, precision, thread_count=self.thread_count)
