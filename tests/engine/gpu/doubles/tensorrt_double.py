"""A double for TensorRT and TensorRT-RTX that runs ONNX Runtime on the CPU.

`test_real_libraries` checks the recorded `calls` against the real bindings. It proves nothing about
hardware.
"""

import ctypes
import enum
import functools
from pathlib import Path

import cupy_double
import numpy as np

from stainline.engine.common.optional_imports import import_optional

__version__ = "11.4.0"
calls = []


def load_graph(graph):
    """Return a function of the tiles. It runs Q/DQ in float, since integer kernels may saturate."""
    ort = import_optional("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    return lambda tiles: session.run(None, {"tiles": tiles})


def _record_calls(cls):
    def wrap_method(name, method):
        @functools.wraps(method)
        def record_call(self, *arguments):
            calls.append((cls.__name__, name, [type(argument).__name__ for argument in arguments]))
            return method(self, *arguments)

        return record_call

    for name, method in list(vars(cls).items()):
        if callable(method) and (not name.startswith("_") or name == "__init__"):
            setattr(cls, name, wrap_method(name, method))
    return cls


NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", ["STRONGLY_TYPED"])
BuilderFlag = enum.Enum("BuilderFlag", ["TF32", "REQUIRE_USER_ALLOCATION"])
ComputeCapability = enum.Enum("ComputeCapability", ["CURRENT", "SM86", "SM89"])
MemoryPoolType = enum.Enum("MemoryPoolType", ["WORKSPACE"])
RTX_ONLY_VALUES = ("BuilderFlag.REQUIRE_USER_ALLOCATION", "ComputeCapability.")


@_record_calls
class Logger:
    WARNING = enum.Enum("Severity", ["WARNING"]).WARNING

    def __init__(self, severity):
        pass


class INetworkDefinition:
    _graph = b""


@_record_calls
class OnnxParser:
    num_errors = 1

    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, path):
        self._network._graph = Path(path).read_bytes()
        return bool(self._network._graph)

    def get_error(self, index):
        return "the file is empty"


@_record_calls
class IOptimizationProfile:
    def set_shape(self, name, min_shape, opt_shape, max_shape):
        self._shape = max_shape


@_record_calls
class ITimingCache:
    def serialize(self):
        return b"timings"


@_record_calls
class IBuilderConfig:
    def clear_flag(self, flag):
        pass

    def set_flag(self, flag):
        pass

    def set_compute_capability(self, capability, index):
        return index < self.num_compute_capabilities

    def set_memory_pool_limit(self, pool, size):
        pass

    def add_optimization_profile(self, profile):
        assert profile._shape

    def create_timing_cache(self, serialised):
        return ITimingCache() if serialised in (b"", b"timings") else None

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timings = cache
        return True

    def get_timing_cache(self):
        return self._timings


@_record_calls
class Builder:
    def __init__(self, logger):
        pass

    def create_network(self, flags):
        assert flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        return b"plan" + network._graph


@_record_calls
class Runtime:
    def __init__(self, logger):
        pass

    def deserialize_cuda_engine(self, plan):
        if not plan.startswith(b"plan"):
            return None
        engine = ICudaEngine()
        engine._runner = load_graph(plan[4:])
        return engine


@_record_calls
class IRuntimeCache:
    def deserialize(self, serialised):
        return serialised == b"kernels"

    def serialize(self):
        return b"kernels"


@_record_calls
class IRuntimeConfig:
    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        return True


@_record_calls
class ICudaEngine:
    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config=None):
        context = IExecutionContext()
        context._runner, context._addresses = self._runner, {}
        return context


@_record_calls
class IExecutionContext:
    def set_input_shape(self, name, shape):
        self._shape = shape
        return name == "tiles"

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return name in ("tiles", "features")

    def execute_async_v3(self, stream):
        def run():
            pointer = ctypes.cast(self._addresses["tiles"], ctypes.POINTER(ctypes.c_uint8))
            [features] = self._runner(np.ctypeslib.as_array(pointer, self._shape))
            ctypes.memmove(self._addresses["features"], features.ctypes.data, features.nbytes)

        current = cupy_double.cuda.get_current_stream()
        current._enqueue(run)
        return stream == current.ptr
