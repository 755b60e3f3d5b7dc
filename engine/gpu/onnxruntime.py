"""The onnxruntime-gpu back end, for machines without TensorRT. It uses IO binding."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from stainline.engine.common import optional_imports
from stainline.engine.common.choices import Precision
from stainline.engine.common.errors import StainlineError
from stainline.engine.gpu.cuda import DeviceArray, Gpu

_PROVIDER = "CUDAExecutionProvider"


class OnnxRuntimeBackend:
    name = "onnxruntime"
    precisions: Sequence[Precision] = ("fp16", "fp32")  # Its CUDA provider has no int8 convolution.

    def __init__(self) -> None:
        self._ort = optional_imports.import_optional("onnxruntime")
        if _PROVIDER not in self._ort.get_available_providers():
            raise StainlineError(
                "this ONNX Runtime is the CPU build; run: pip uninstall onnxruntime "
                'onnxruntime-gpu, then in the checkout: pip install ".[gpu]"'
            )
        self._ort.preload_dlls()

    def bind_buffers(
        self, gpu: Gpu, graph: Path, precision: Precision, tiles: DeviceArray, features: DeviceArray
    ) -> Callable[[], None]:
        options = self._ort.SessionOptions()
        options.intra_op_num_threads = 1
        settings = {
            "device_id": str(gpu.index),
            "user_compute_stream": str(gpu.stream.ptr),
            "prefer_nhwc": "1",
            "use_tf32": "0",
            "cudnn_conv_algo_search": "HEURISTIC",
            "arena_extend_strategy": "kSameAsRequested",
        }
        session = self._ort.InferenceSession(graph, options, providers=[(_PROVIDER, settings)])
        # If the provider does not load, ONNX Runtime only logs that and falls back to the CPU.
        if session.get_providers()[0] != _PROVIDER:
            raise StainlineError(
                "ONNX Runtime could not start its CUDA provider, which needs CUDA 13 and cuDNN 9; "
                'in the checkout, run: pip install ".[gpu]"'
            )
        session.disable_fallback()
        binding = session.io_binding()
        binding.bind_input("tiles", "cuda", gpu.index, tiles.dtype, tiles.shape, tiles.data.ptr)
        binding.bind_output(
            "features", "cuda", gpu.index, features.dtype, features.shape, features.data.ptr
        )
        run_options = self._ort.RunOptions()
        run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        return partial(session.run_with_iobinding, binding, run_options)
