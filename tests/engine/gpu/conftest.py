"""These tests run on a GPU if there is one, and otherwise on a CPU emulation of it."""

import sys
from importlib.util import find_spec
from pathlib import Path

import cupy_double
import emulation
import pytest

from stainline.benchmarks.gpu_steps import select_backend_name
from stainline.benchmarks.runner import BenchmarkConfig
from stainline.engine.common import optional_imports
from stainline.engine.common.errors import StainlineError
from stainline.engine.gpu.cuda import find_gpus


@pytest.fixture(scope="session")
def find_nvidia_package():
    """Find an NVIDIA package that `make test` installed outside `sys.path`."""

    def find_directory(name):
        path = Path(sys.prefix, "nvidia", name)
        return path if path.is_dir() else pytest.skip(f"needs {path}, which `make test` installs")

    return find_directory


@pytest.fixture(scope="session")
def decoder_libraries(find_nvidia_package):
    if not find_spec("cucim"):
        sys.path.append(str(find_nvidia_package("decoders")))


@pytest.fixture
def emulated_host(monkeypatch, tmp_path, find_program):
    """Emulate a GPU host. A test may set its `gpu_count` and `free_bytes`."""
    find_program("g++")
    monkeypatch.setattr(optional_imports, "import_optional", emulation.import_emulated)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    vars(cupy_double.machine).update(gpu_count=1, free_bytes=8 << 30, launches=[])
    return cupy_double.machine


@pytest.fixture
def gpu(request):
    try:
        return find_gpus(0)[0]
    except StainlineError:
        request.getfixturevalue("emulated_host")
        return find_gpus(0)[0]


@pytest.fixture
def active_gpu(gpu):
    """The GPU with a current stream, for a test that launches kernels directly."""
    with gpu.use_stream(gpu.create_stream()):
        yield gpu


@pytest.fixture
def create_gpu_scorer(gpu, bundle, tiny_encoder):
    options = {"device": "cuda:0", "backend": select_backend_name(), "precision": "fp32"}
    return BenchmarkConfig(bundle, tiny_encoder[-1], options).create_scorer
