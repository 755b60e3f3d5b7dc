"""Imports of the inference runtimes and of optional libraries, with their telemetry disabled."""

import os
import platform
import sys
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

from stainline.engine.common.choices import BackendName, Precision
from stainline.engine.common.errors import StainlineError

_EXTRA_BY_MODULE = {
    "cucim.clara": "cucim",
    "cupy": "gpu",
    "cupyx": "gpu",
    "isyntax": "isyntax",
    "nvidia.nvimgcodec": "gpu",
    "onnxruntime": "onnxruntime",
    "ray": "ray",
    "tensorrt": "tensorrt",
    "tensorrt_rtx_bindings": "tensorrt-rtx",
}


def import_optional(name: str) -> Any:
    """Import a module of an extra. Raises `StainlineError` with the command that installs it."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if name == "cucim.clara" and not os.access("/proc/modules", os.R_OK):
        _disable_cufile()
    try:
        return import_module(name)
    except (ImportError, OSError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise StainlineError(
            f"{name} does not load ({cause}); "
            f'in the checkout, run: pip install ".[{_EXTRA_BY_MODULE[name]}]"'
        ) from error


def _disable_cufile() -> None:
    """Make `cuFileDriverOpen` fail early, so that cuCIM reads files without GPUDirect Storage.

    cuCIM calls that function on import, and again when it loads a format plugin, if libcufile can
    be loaded, as it can after `import torch`. In compatibility mode the function reads
    /proc/modules until EOF. It loops forever if that file cannot be opened, as on a kernel without
    loadable modules. cufile.json turns compatibility mode off.
    """
    os.environ["CUFILE_ENV_PATH_JSON"] = str(Path(__file__).with_name("cufile.json"))
    os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)


@cache
def get_openvino_core() -> Any:
    # `import openvino` imports its model converter, which reports every import to Intel.
    converter = "openvino.tools.ovc"
    sys.modules.setdefault(converter, None)  # type: ignore[arg-type]
    try:
        return import_module("openvino").Core()
    finally:
        if sys.modules[converter] is None:
            del sys.modules[converter]


@dataclass(frozen=True)
class CpuInfo:
    default_backend: BackendName
    name: str
    precisions: frozenset[str]
    """The precisions that the processor is known to have instructions for."""


@cache
def detect_cpu() -> CpuInfo:
    """Choose the CPU backend. OpenVINO is a requirement, but an offline GPU host may lack it."""
    if not find_spec("openvino"):
        return CpuInfo("onnxruntime", platform.machine(), frozenset({"fp32"}))
    core = get_openvino_core()
    capabilities = core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return CpuInfo(
        "openvino",
        str(core.get_property("CPU", "FULL_DEVICE_NAME")).strip(),
        frozenset(map(str.lower, capabilities)).intersection(get_args(Precision)),
    )


def get_cpu_name() -> str:
    return detect_cpu().name


def get_cpu_precisions() -> set[str]:
    return set(detect_cpu().precisions)
