"""Export of PyTorch models to a bundle: ONNX graphs, reduced precisions and the parity gate."""
