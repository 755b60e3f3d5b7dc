"""The engine on NVIDIA GPUs: decoders, CuPy kernels, TensorRT and ONNX Runtime."""
