"""Selection of the GPU inference back end."""

from stainline.engine.common.errors import StainlineError
from stainline.engine.gpu.onnxruntime import OnnxRuntimeBackend
from stainline.engine.gpu.runner import GpuBackend
from stainline.engine.gpu.tensorrt import TensorRtBackend, TensorRtRtxBackend


def choose_backend(name: str = "auto") -> GpuBackend:
    """Load the back end `name`. "auto" tries TensorRT, TensorRT-RTX, then ONNX Runtime."""
    errors = []
    for backend in (TensorRtBackend, TensorRtRtxBackend, OnnxRuntimeBackend):
        try:
            if name in ("auto", backend.name):
                return backend()
        except StainlineError as error:
            errors.append(str(error))
    raise StainlineError(". Alternatively: ".join(errors))
