"""Changes to an encoder's OpenVINO model that make it faster, and keep its output."""

from importlib import import_module
from typing import Any


def optimise_encoder(model: Any) -> bool:
    """Modify `model` if it is an encoder that consists mostly of matrix products.

    Returns whether it now takes exactly one tile. With static shapes, OpenVINO fuses the
    elementwise nodes and removes transposes, and one tile's tensors stay in the cache.
    """
    if "tiles" not in model.input(0).get_names() or len(model.outputs) > 1:
        return False
    products = [node for node in model.get_ops() if node.get_type_name() == "MatMul"]
    if len(products) < 2:  # A convolutional network has at most a final projection.
        return False
    model.reshape([1, *list(model.input(0).get_partial_shape())[1:]])
    if _lacks_vnni() and not model.is_dynamic():
        for product in filter(_has_int8_weights, products):
            _replace_with_convolution(product)
    return True


def _lacks_vnni() -> bool:
    features = import_module("llvmlite.binding").get_host_cpu_features()
    return bool(features.get("avx2") and not (features["avxvnni"] or features["avx512vnni"]))


def _has_int8_weights(product: Any) -> bool:
    node = product.input_value(1).get_node()
    # A node that `reshape` replaced, as it does in Swin, still has its dynamic shape.
    if product.get_output_partial_shape(0).is_dynamic or len(product.input_value(1).shape) != 2:
        return False
    while node.get_type_name() in ("Multiply", "Subtract", "Convert"):
        node = node.input_value(0).get_node()
    return node.get_type_name() == "Constant" and node.get_element_type().get_type_name() == "i8"


def _replace_with_convolution(product: Any) -> None:
    """Without VNNI, an int8 MatMul is no faster than float32, but a 1x1 convolution is."""
    ops = import_module("openvino.opset13")
    inputs, weights = product.input_values()
    input_count, output_count = weights.shape
    maps = ops.transpose(ops.reshape(inputs, [1, 1, -1, input_count], False), [0, 3, 1, 2])
    kernel = ops.reshape(ops.transpose(weights, [1, 0]), [output_count, input_count, 1, 1], False)
    maps = ops.transpose(
        ops.convolution(maps, kernel, [1, 1], [0, 0], [0, 0], [1, 1]), [0, 2, 3, 1]
    )
    product.output(0).replace(ops.reshape(maps, list(product.shape), False).output(0))
