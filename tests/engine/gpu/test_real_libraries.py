"""Checks against NVIDIA's real libraries that need no GPU."""

import enum
import inspect
import json
import os
import re
import subprocess
import sys

import cupy_double
import pytest
import tensorrt_double

from stainline import StainlineError
from stainline.engine.gpu.cuda import (
    DECODE_THREADS,
    THREADS_PER_BLOCK,
    build_kernel_source,
    find_gpus,
)
from stainline.engine.gpu.tensorrt import TensorRtBackend
from stainline.engine.scoring.in_process import InProcessScorer

PRINT_DOCSTRINGS = """
import functools, importlib, json, sys
module, docstrings = importlib.import_module(sys.argv[1]), {}
for path in json.load(sys.stdin):
    docstrings[path] = functools.reduce(getattr, path.split("."), module).__doc__
print(json.dumps(docstrings))
"""


def run_python(directory, *arguments, exit_code=0, stdin=""):
    environment = os.environ | {"PYTHONPATH": str(directory), "CUDA_VISIBLE_DEVICES": ""}
    environment["LD_LIBRARY_PATH"] = os.pathsep.join(
        [str(directory), os.environ.get("LD_LIBRARY_PATH", "")]
    )
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment, input=stdin, capture_output=True, text=True)
    assert result.returncode == exit_code, result.stderr
    return result


def read_docstrings(directory, module, paths):
    """Return the docstring of each attribute in `paths`. Fail if the real `module` lacks one."""
    return json.loads(
        run_python(directory, "-c", PRINT_DOCSTRINGS, module, stdin=json.dumps(paths)).stdout
    )


@pytest.mark.parametrize("architecture", ["sm_75", "sm_87", "sm_90"])
def test_every_kernel_compiles(architecture):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(build_kernel_source().encode(), b"kernels.cu", 0, [], [])
    options = [f"--gpu-architecture={architecture}".encode(), b"--ptxas-options=--verbose"]
    [status] = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    cubin = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
    nvrtc.nvrtcGetCUBIN(program, cubin)
    kernels = re.findall(r"^\w*KERNEL (\w+)", build_kernel_source(), re.MULTILINE)
    assert all(f".text.{name}\0".encode() in cubin for name in kernels)
    registers = re.findall(r"(?s)entry function '(\w+)'.*?Used (\d+) registers", log.decode())
    assert len(registers) == len(kernels) == 11
    for name, count in registers:
        threads = DECODE_THREADS if name == "decode_jpeg" else THREADS_PER_BLOCK
        assert int(count) * threads <= 65536, f"a block of {name} exceeds a multiprocessor"


def test_cupy_double_has_only_real_cupy_attributes(find_nvidia_package):
    def list_public_names(owner, prefix):
        return [prefix + name for name in vars(owner) if not name.startswith("_")]

    paths = [
        name
        for name, value in vars(cupy_double).items()
        if getattr(value, "__module__", "") == "cupy_double" and name[0] != "_"
    ]
    paths = [f"cuda.{name}" if hasattr(cupy_double.cuda, name) else name for name in paths]
    for path in paths[:]:
        if inspect.isclass(owner := getattr(cupy_double, path.removeprefix("cuda."))):
            paths += list_public_names(owner, f"{path}.")
    paths += list_public_names(cupy_double.cuda, "cuda.") + list_public_names(
        cupy_double.cuda.runtime, "cuda.runtime."
    )
    assert "cuda.Stream.end_capture" in read_docstrings(
        find_nvidia_package("cupy"), "cupy", [*paths, "cuda.MemoryPool.free_bytes"]
    )
    assert (
        "pinned"
        in read_docstrings(find_nvidia_package("cupy"), "cupyx", ["empty_pinned"])["empty_pinned"]
    )


def accepts_types(docstring, argument_types):
    """Whether one of a pybind11 function's signatures takes arguments of these types."""
    type_patterns = {
        "int": "int|SupportsInt",
        "bytes": "[bB]uffer",
        "tuple": "Dims|tuple",
        "Logger": "ILogger",
    }
    for signature in re.findall(
        r"^(?:\d+\. )?\w+\(self: [\w.]+(.*)\) -> ", docstring, re.MULTILINE
    ):
        parameters = re.split(r", (?=\w+: )", signature)[1:]
        required = sum(" = " not in parameter for parameter in parameters)
        if required <= len(argument_types) <= len(parameters) and all(
            re.search(rf"\b({type_patterns.get(kind, kind)})\b", parameter.partition(": ")[2])
            for kind, parameter in zip(argument_types, parameters, strict=False)
        ):
            return True
    return False


def assert_calls_match(directory, module, excluded_values=()):
    """Check the double's recorded calls and its enum values against the real `module`."""
    calls = {f"{owner}.{name}": types for owner, name, types in tensorrt_double.calls}
    enums = [kind for kind in vars(tensorrt_double).values() if isinstance(kind, enum.EnumType)]
    values = [f"{kind.__name__}.{member.name}" for kind in enums for member in kind]
    values = [value for value in values if not value.startswith(excluded_values)]
    real = read_docstrings(
        directory, module, [*calls, *values, "Logger.WARNING", "OnnxParser.num_errors"]
    )
    assert len(calls) > 20
    assert [path for path, types in calls.items() if not accepts_types(real[path], types)] == []
    assert not accepts_types(real["IExecutionContext.set_tensor_address"], ["int", "str"])


# TensorRT 10's bindings have no build for Python 3.14.
@pytest.mark.parametrize("version", [10, 11] if sys.version_info < (3, 14) else [11])
def test_tensorrt_calls_match_the_real_bindings(
    tmp_path, emulated_host, find_nvidia_package, bundle, version
):
    tensorrt_double.calls.clear()
    InProcessScorer(bundle, device="cuda", precision="fp16").close()
    [gpu], unreadable = find_gpus(), tmp_path / "empty.onnx"
    unreadable.touch()
    with (
        gpu.use_stream(gpu.create_stream()),
        pytest.raises(StainlineError, match="the file is empty"),
    ):
        TensorRtBackend().bind_buffers(gpu, unreadable, "fp16", gpu.xp.zeros((1, 1), "u1"), None)

    # The bindings import against libraries that export the required symbols as empty functions.
    (tmp_path / "tensorrt_bindings").symlink_to(
        find_nvidia_package(f"tensorrt{version}") / "tensorrt_bindings"
    )
    factories = ["InferBuilder", "InferRefitter", "InferRuntime", "NvOnnxParser"]
    symbols = [f"create{name}_INTERNAL" for name in (*factories, "NvOnnxParserRefitter")]
    symbols += ["getBuilderPluginRegistry", "getNvOnnxParserVersion", "getPluginRegistry"]
    source = "".join(f"void* {s}() {{ return 0; }}" for s in (*symbols, "initLibNvInferPlugins"))
    for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        library = tmp_path / f"lib{name}.so.{version}"
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)

    assert_calls_match(tmp_path, "tensorrt_bindings", tensorrt_double.RTX_ONLY_VALUES)


def test_tensorrt_rtx_calls_match_the_real_bindings(
    emulated_host, find_nvidia_package, bundle, monkeypatch
):
    monkeypatch.setattr(cupy_double.Device, "compute_capability", "89")
    tensorrt_double.calls.clear()
    for _ in range(2):  # The second scorer loads the first one's compiled kernels.
        InProcessScorer(bundle, backend="tensorrt-rtx", precision="fp16").close()
    assert ("IRuntimeCache", "deserialize", ["bytes"]) in tensorrt_double.calls
    assert_calls_match(find_nvidia_package("tensorrt_rtx"), "tensorrt_rtx_bindings")


IMPORT_CUCIM_AFTER_TORCH = """
import faulthandler, sys
from pathlib import Path
import torch
from stainline.engine.common.optional_imports import import_optional
assert "libcufile" in Path("/proc/self/maps").read_text(), "torch no longer loads libcufile"
faulthandler.dump_traceback_later(60, exit=True)
print(import_optional("cucim.clara").CuImage(sys.argv[1]).read_region((0, 0), (8, 4)).shape)
"""


def test_cucim_loads_after_torch(tmp_path, decoder_libraries, slide):
    """libcufile, which torch loads and cuCIM then initializes, can hang without /proc/modules."""
    paths = [path for path in sys.path if not path.endswith("doubles")]  # They would replace cuCIM.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    environment.pop("CUFILE_ENV_PATH_JSON", None)
    command = [sys.executable, "-c", IMPORT_CUCIM_AFTER_TORCH, slide]
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "[4, 8, 3]" in result.stdout


def test_without_a_gpu_cuda_fails_and_auto_warns(tmp_path, find_nvidia_package, bundle, slide):
    command = ["-m", "stainline", "score", "--no-qc", bundle, slide, "-o", tmp_path / "out"]
    cupy = find_nvidia_package("cupy")
    output = run_python(cupy, *command, "--device", "cuda", exit_code=1).stderr
    assert "install NVIDIA's driver" in output
    assert not (tmp_path / "out").exists()
    output = run_python(cupy, *command).stderr
    assert "Using the CPU" in output
    assert "install NVIDIA's driver" in output
    assert "Running on cpu" in output
    assert "failed  GPU driver" in run_python(cupy, "-m", "stainline", "doctor", exit_code=1).stdout
