"""Conversion of the float32 encoder graph to bfloat16 and float16."""

import numpy as np
import onnx
from ml_dtypes import bfloat16
from onnx import TensorProto, helper, numpy_helper

from stainline.engine.common.arrays import Floats, Pixels
from stainline.export.quantisation.graph_editor import GraphEditor, NodeInput
from stainline.export.quantisation.rounding import fold_input_normalisation, sample_linear_layers


def convert_to_bfloat16(source: onnx.ModelProto, tiles: Pixels) -> onnx.ModelProto:
    """Return a float32 graph whose parameters are exact in bfloat16, for OpenVINO's bf16 mode.

    That mode also rounds biases. Without compensation, they are the largest source of error.
    """
    editor = GraphEditor(source)
    fold_input_normalisation(editor)

    def store_constant(port: NodeInput, value: Floats) -> None:
        constant_name = editor.add_constant(value.astype(bfloat16))
        port[0].input[port[1]] = editor.add_node("Cast", constant_name, to=TensorProto.FLOAT)

    for linear in sample_linear_layers(editor, tiles):
        weights, bias = linear.round_parameters(_round_to_bfloat16, exact_bias=False)
        store_constant((linear.layer.node, 1), linear.to_stored_layout(weights))
        if linear.layer.bias and bias is not None:
            store_constant(linear.layer.bias, bias)
    return editor.build_model()


def convert_to_float16(source: onnx.ModelProto) -> onnx.ModelProto:
    """Convert every tensor except the output. TensorRT takes its precision from these types."""
    model = GraphEditor(source).build_model()
    graph = model.graph
    attributes = [(node, attribute) for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(a.t for _, a in attributes if a.HasField("t"))):
        if tensor.data_type == TensorProto.FLOAT:
            float16_values = numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(float16_values, tensor.name))
    for node, attribute in attributes:
        if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.FLOAT):
            attribute.i = TensorProto.FLOAT16
    output = graph.output[0].name
    for node in graph.node:
        node.output[:] = [f"{name}_16" if name == output else name for name in node.output]
    graph.node.append(helper.make_node("Cast", [f"{output}_16"], [output], to=TensorProto.FLOAT))
    return model


def _round_to_bfloat16(values: Floats) -> Floats:
    return values.astype(bfloat16).astype(np.float32)
