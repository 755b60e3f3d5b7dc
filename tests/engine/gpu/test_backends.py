"""The TensorRT, TensorRT-RTX and ONNX Runtime back ends, with test doubles."""

import cupy_double
import emulation
import numpy as np
import pytest
import tensorrt_double

from stainline import StainlineError
from stainline.engine.common import optional_imports
from stainline.engine.gpu.backends import choose_backend
from stainline.engine.gpu.runner import ENCODER_BATCH_SIZES
from stainline.engine.inference.encoder import compute_relative_error
from stainline.engine.scoring import diagnostics
from stainline.engine.scoring.in_process import InProcessScorer


@pytest.fixture
def rtx_host(emulated_host, monkeypatch):
    """Emulate a GPU with a compute capability that TensorRT-RTX supports."""
    monkeypatch.setattr(cupy_double.Device, "compute_capability", "89")
    return emulated_host


def pop_build_count():
    count = sum(call[1] == "build_serialized_network" for call in tensorrt_double.calls)
    tensorrt_double.calls.clear()
    return count


@pytest.mark.parametrize(
    ("backend", "precision"),
    [("tensorrt", "int8"), ("tensorrt-rtx", "fp16"), ("onnxruntime", "fp16")],
)
def test_each_backend_matches_the_cpu(rtx_host, bundle, scorer, slide, backend, precision):
    with InProcessScorer(
        bundle, device="cuda", backend=backend, precision=precision, qc=False
    ) as gpu_scorer:
        result = gpu_scorer.score(slide, rescore=False)
    assert (result.typed_provenance.backend, result.precision) == (backend, precision)
    actual, expected = (r.features.values.astype(float) for r in (result, scorer.score(slide)))
    assert compute_relative_error(actual, expected) < (0.05 if precision == "int8" else 0.005)


def test_plans_are_built_once_and_again_when_stale(
    tmp_path, emulated_host, run_cli_in_process, bundle, monkeypatch
):
    pop_build_count()
    command = ["build", bundle, "--precision", "fp16"]
    assert "tensorrt at fp16" in run_cli_in_process(*command)
    assert pop_build_count() == 1
    run_cli_in_process(*command)
    assert pop_build_count() == 0
    cached = sorted((tmp_path / "cache/stainline").iterdir(), key=lambda file: file.suffix)
    assert [file.suffix for file in cached] == [".plan", ".timings"]
    for file in cached:
        file.write_text("damaged")
    run_cli_in_process(*command)
    assert pop_build_count() == 1
    monkeypatch.setattr(tensorrt_double, "__version__", "10.16.1")
    run_cli_in_process(*command)
    run_cli_in_process("build", bundle, "--precision", "fp32")
    assert pop_build_count() == 2


def test_scoring_loads_the_plans_built_without_a_gpu(
    tmp_path, rtx_host, run_cli_in_process, bundle, monkeypatch
):
    def count_builds_at_start_up():
        pop_build_count()
        InProcessScorer(bundle, backend="tensorrt-rtx", precision="fp32", qc=False).close()
        return pop_build_count()

    rtx_host.gpu_count = 0
    output = run_cli_in_process("build", bundle, "--for", "sm_89", "--precision", "fp16")
    assert str(tmp_path / "cache/stainline") in output
    assert len(list(tmp_path.rglob("*.plan"))) == 2 * len(ENCODER_BATCH_SIZES), "fp16 and fp32"
    rtx_host.gpu_count = 1
    assert count_builds_at_start_up() == 0
    monkeypatch.setattr(cupy_double.Device, "compute_capability", "86")
    assert count_builds_at_start_up() == 1
    [kernels_file] = (tmp_path / "cache/stainline").glob("*.kernels")
    assert kernels_file.read_bytes() == b"kernels"


@pytest.mark.parametrize(
    ("options", "exit_code", "message"),
    [
        (["--for", "sm_90"], 1, "builds for sm_86, sm_89, not sm_90"),
        (["--backend", "tensorrt-rtx"], 1, "not sm_90"),
        (["--for", "sm_89", "--precision", "bf16"], 1, "at fp16, int8, fp32, not bf16"),
        (["--for", "sm_89", "--backend", "tensorrt"], 2, "--for uses no GPU"),
        (["--for", "sm_89", "--device", "cuda"], 2, "--for uses no GPU"),
    ],
)
def test_build_rejects_unsatisfiable_options(
    tmp_path, emulated_host, run_cli_in_process, bundle, options, exit_code, message
):
    assert message in run_cli_in_process("build", bundle, *options, exit_code=exit_code)
    assert not list(tmp_path.rglob("*.plan"))


def test_build_for_a_target_fails_if_the_cache_is_unwritable(
    tmp_path, emulated_host, run_cli_in_process, bundle
):
    (tmp_path / "cache").touch()
    assert "cache" in run_cli_in_process("build", bundle, "--for", "sm_89", exit_code=1)


def test_plan_that_fails_the_known_answers_is_rejected(emulated_host, bundle, monkeypatch):
    load = tensorrt_double.Runtime.deserialize_cuda_engine
    fp32_graph = (bundle / "encoder-fp32.onnx").read_bytes()

    def load_with_overflow(self, plan):
        engine = load(self, plan)
        if fp32_graph not in plan:
            runner = engine._runner
            engine._runner = lambda tiles: [runner(tiles)[0] * np.nan]
        return engine

    monkeypatch.setattr(tensorrt_double.Runtime, "deserialize_cuda_engine", load_with_overflow)
    with InProcessScorer(bundle, device="cuda", qc=False) as gpu_scorer:
        assert gpu_scorer.encoder.precision == "fp32"
    with pytest.raises(StainlineError, match="misses the known answers"):
        InProcessScorer(bundle, device="cuda", precision="fp16")


def test_auto_backend_falls_back_to_tensorrt_rtx_then_onnx_runtime(emulated_host, monkeypatch):
    def import_without_rtx(name):
        if name == "tensorrt_rtx_bindings":
            raise StainlineError(f"{name} does not load")
        return emulation.import_emulated(name)

    assert choose_backend().name == "tensorrt"
    monkeypatch.setattr(tensorrt_double, "__version__", "8.6.1")
    assert choose_backend().name == "tensorrt-rtx"
    monkeypatch.setattr(optional_imports, "import_optional", import_without_rtx)
    assert choose_backend().name == "onnxruntime"


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_runtime_cpu_fallback_is_an_error(emulated_host, bundle, monkeypatch):
    onnxruntime = emulation.import_optional("onnxruntime")
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("needs the CPU build of ONNX Runtime")
    monkeypatch.setattr(
        optional_imports,
        "import_optional",
        lambda name: emulation.import_emulated(name, backends=False),
    )
    with pytest.raises(StainlineError, match="the CPU build"):
        InProcessScorer(bundle, device="cuda", backend="onnxruntime")
    # The GPU build lists its provider even where that cannot start.
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    with pytest.raises(StainlineError, match="could not start its CUDA provider"):
        InProcessScorer(bundle, device="cuda", backend="onnxruntime")


def test_doctor_checks_the_gpu_and_driver(emulated_host, decoder_libraries, monkeypatch):
    monkeypatch.setattr(diagnostics, "find_spec", lambda name: True)
    states = [d.state for d in diagnostics.run_diagnostics() if d.subject.startswith("GPU")]
    assert states == ["ok"] * 5
    monkeypatch.setattr(cupy_double.cuda.runtime, "driverGetVersion", lambda: 12040)
    output = "\n".join(map(str, diagnostics.run_diagnostics()))
    assert "failed  GPU driver: the driver is for CUDA 12" in output
