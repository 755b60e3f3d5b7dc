"""The choice of the CPU backend."""

import sys

import pytest

from stainline.engine.common.optional_imports import detect_cpu
from stainline.engine.inference.runners import CpuRuntime


@pytest.fixture(autouse=True)
def clear_cpu_cache():
    detect_cpu.cache_clear()
    yield
    detect_cpu.cache_clear()


def test_openvino_is_the_default_backend():
    assert CpuRuntime.from_backend().name == "openvino"
    assert "fp32" in detect_cpu().precisions


def test_a_host_without_openvino_uses_onnx_runtime_at_fp32(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    runtime = CpuRuntime.from_backend()
    assert (runtime.name, runtime.fast_precisions) == ("onnxruntime", ["fp32"])
