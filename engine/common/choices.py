"""The valid values of the engine's options. `--help` imports this, so it must load quickly."""

from typing import Literal

BackendName = Literal["openvino", "onnxruntime", "tensorrt", "tensorrt-rtx"]
DecoderName = Literal["cuda", "nvimgcodec", "nvimgcodec-cuda", "cucim", "cpu"]
Precision = Literal["fp32", "bf16", "fp16", "int8"]
RecipeName = Literal["standard", "niehues-2023", "msintuit"]
CoordsUnit = Literal["um", "px"]
ResizeFilter = Literal["bilinear", "bicubic"]
Stain = Literal["macenko", "none"]

DEVICE_PATTERN = r"auto|cpu|cuda(:\d+)?"
