"""The part of CuPy that the engine uses, on the CPU. It proves nothing about hardware.

It is as strict as CuPy about mixing host and device arrays, and stricter about streams and devices.
"""

import ctypes
import functools
import re
import subprocess
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np

machine = SimpleNamespace(gpu_count=1, free_bytes=8 << 30, launches=[])
_LAUNCH_ERRORS = {1: "wrong argument types", 2: "divergent barrier"}
_current = threading.local()
_launch_lock = threading.Lock()


class ndarray:
    def __init__(self, values):
        self._values, self._device = values, _current.device
        self.shape, self.dtype = values.shape, values.dtype
        self.data = SimpleNamespace(ptr=values.ctypes.data)

    def _get_values(self):
        assert self._device == _current.device, "this array is on another GPU"
        return self._values

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, key):
        assert isinstance(key, slice)
        return ndarray(self._get_values()[key])

    def __setitem__(self, key, value):
        self._get_values()[key] = value._get_values()

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __dlpack__(self, **options):
        return self._values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._values.__dlpack_device__()

    def get(self, out=None, blocking=True):
        if not blocking:  # The result is wrong until the stream is synchronised.
            out[...], values = 77, self._get_values().copy()
            _current.stream._downloads.append((out, values))
            return out
        _current.stream.synchronize()
        if out is None:
            return self._get_values().copy()
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        out[...] = self._get_values()
        return out

    def set(self, arr, stream=None):
        assert (arr.shape, arr.dtype) == (self.shape, self.dtype)
        self._get_values()[...] = arr


def empty(shape, dtype):
    """Like a GPU's memory pool, return memory that is not zeroed."""
    return ndarray(np.full(shape, 77, dtype))


def zeros(shape, dtype):
    return ndarray(np.zeros(shape, dtype))


def asarray(a, dtype=None):
    return a if isinstance(a, ndarray) else ndarray(np.array(a, dtype))


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=lambda: 0)


class Device:
    compute_capability = "90"

    def __init__(self, device):
        self.id = device

    @property
    def mem_info(self):
        return machine.free_bytes, machine.free_bytes

    def synchronize(self):
        pass

    def __enter__(self):
        self._previous_device, _current.device = getattr(_current, "device", None), self.id

    def __exit__(self, *_):
        _current.device = self._previous_device


class Graph:
    def __init__(self, operations):
        self._operations = operations

    def launch(self, stream=None):
        assert stream is _current.stream, "this graph is launched on another stream"
        for run in self._operations:
            run()


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self._device, self._captured = id(self), _current.device, None
        self._downloads = []

    def __enter__(self):
        assert self._device == _current.device, "this stream is on another GPU"
        self._previous_stream, _current.stream = getattr(_current, "stream", None), self

    def __exit__(self, *_):
        _current.stream = self._previous_stream

    def synchronize(self):
        assert self._captured is None, "a capturing stream cannot be synchronised"
        while self._downloads:
            np.copyto(*self._downloads.pop())

    def begin_capture(self):
        self._captured = []

    def end_capture(self):
        graph, self._captured = Graph(self._captured), None
        return graph

    def _enqueue(self, run):
        run() if self._captured is None else self._captured.append(run)


class RawModule:
    def __init__(self, code):
        self._code = code

    def get_function(self, name):
        function = getattr(_compile_kernels(self._code), f"run_{name}")

        def launch(grid, block, arguments):
            assert grid[0] > 0
            type_codes, values = "", []
            for argument in arguments:
                if isinstance(argument, ndarray):
                    assert argument._get_values().flags.c_contiguous
                    type_codes += argument.dtype.char
                    values.append(argument.data.ptr)
                else:
                    assert type(argument) is np.int32
                    type_codes += "#"
                    values.append(argument)
            with _launch_lock:
                machine.launches.append((name, _current.device, _current.stream.ptr, grid[0]))
                packed = (ctypes.c_long * len(values))(*values)
                status = function(*grid, block[0], type_codes.encode(), packed)
            assert not status, f"{name}({type_codes}): {_LAUNCH_ERRORS[status]}"

        return launch


@functools.cache
def _compile_kernels(code):
    entries = "".join(
        f'extern "C" int run_{name}(int x, int y, int t, const char* l, const long* v)'
        f"{{ return launch_kernel({name}, x, y, t, l, v); }}\n"
        for name in re.findall(r"^\w*KERNEL (\w+)", code, re.MULTILINE)
    )
    header = Path(__file__).with_name("cuda_on_cpu.h")
    with tempfile.TemporaryDirectory() as directory:
        options = ["-std=c++17", "-O2", "-fwrapv", "-fno-strict-aliasing", "-shared", "-fPIC"]
        command = ["g++", *options, "-include", header, "-xc++", "-", "-o", f"{directory}/k.so"]
        subprocess.run(command, input=f"{code}\n{entries}", text=True, check=True)
        return ctypes.CDLL(f"{directory}/k.so")


cuda = SimpleNamespace(
    Device=Device,
    Graph=Graph,
    Stream=Stream,
    get_current_stream=lambda: _current.stream,
    runtime=SimpleNamespace(
        CUDARuntimeError=RuntimeError,
        driverGetVersion=lambda: 13000,
        runtimeGetVersion=lambda: 13000,
        getDeviceCount=lambda: machine.gpu_count,
        getDeviceProperties=lambda device: {"name": b"emulated on the CPU"},
    ),
)
