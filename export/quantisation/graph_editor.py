"""A mutable copy of an ONNX graph, with the edits that quantisation needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from stainline.engine.common.arrays import Floats, Pixels
from stainline.engine.inference.runners import CpuRuntime

type NodeInput = tuple[onnx.NodeProto, int]
"""A node and the index of one of its inputs."""
type ActivationRanges = dict[str, tuple[float, float]]
"""The lowest and highest value to represent, by tensor name."""


@dataclass(frozen=True)
class Layer:
    """A convolution, or a product with a constant matrix."""

    node: onnx.NodeProto
    bias: NodeInput | None

    @property
    def is_conv(self) -> bool:
        return bool(self.node.op_type == "Conv")

    @property
    def attributes(self) -> dict[str, Any]:
        return {item.name: helper.get_attribute_value(item) for item in self.node.attribute}


class GraphEditor:
    def __init__(self, source: onnx.ModelProto) -> None:
        self._model = onnx.ModelProto()
        self._model.CopyFrom(source)
        self.nodes = list(self._model.graph.node)
        self.constants = {tensor.name: tensor for tensor in self._model.graph.initializer}
        self._added_nodes: dict[str, onnx.NodeProto] = {}

    def iter_layers(self) -> Iterator[Layer]:
        for node in self.nodes:
            if node.op_type == "Conv" and node.input[1] in self.constants:
                yield Layer(node, (node, 2) if any(node.input[2:]) else None)
            elif node.op_type == "MatMul" and node.input[1] in self.constants:
                add, *others = self.find_consumers(node.output[0]) or [node]
                bias = self.constants.get(add.input[-1]) if add.op_type == "Add" else None
                is_bias = bias and bias.dims == self.constants[node.input[1]].dims[1:]
                yield Layer(node, (add, 1) if is_bias and not others else None)

    def find_consumers(self, name: str) -> list[onnx.NodeProto]:
        return [node for node in self.nodes if name in node.input]

    def get_constant(self, node_input: NodeInput) -> Floats:
        return numpy_helper.to_array(self.constants[node_input[0].input[node_input[1]]])

    def set_constant(self, node_input: NodeInput, value: Floats) -> None:
        """Replace the constant for this input only. Other consumers keep the old value."""
        node_input[0].input[node_input[1]] = self.add_constant(value)

    def multiply_constant(self, node_input: NodeInput, factor: Floats | np.float32) -> None:
        self.set_constant(node_input, self.get_constant(node_input) * factor)

    def offset_constant(self, node_input: NodeInput, offset: Floats | np.float32) -> None:
        self.set_constant(node_input, self.get_constant(node_input) + offset)

    def add_constant(self, value: NDArray[Any]) -> str:
        name = f"constant_{len(self.constants)}"
        while name in self.constants:
            name += "_"
        self.constants[name] = numpy_helper.from_array(value, name)
        return name

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        name = f"{inputs[0]}_{op_type}"
        self._added_nodes[name] = helper.make_node(op_type, inputs, [name], **attributes)
        return name

    def remove_unused_nodes(self) -> None:
        used_names, used_nodes = {output.name for output in self._model.graph.output}, []
        for node in reversed(self.nodes):
            if used_names.intersection(node.output):
                used_names.update(node.input)
                used_nodes.append(node)
        self.nodes = used_nodes[::-1]

    def capture_activations(
        self, names: Sequence[str], tiles: Pixels
    ) -> Iterator[dict[str, Floats]]:
        """Yield the float32 tensors `names` for each of `tiles`."""
        probe, names = self.build_model(), list(dict.fromkeys(names))
        probe.graph.ClearField("output")
        probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        runner = CpuRuntime.from_backend().load_graph(probe.SerializeToString(), "fp32")
        return (dict(zip(names, runner(tile[None]), strict=True)) for tile in tiles)

    def build_model(self) -> onnx.ModelProto:
        """Insert each added node before its first consumer. Drop unused additions."""
        pending, ordered = dict(self._added_nodes), []

        def visit_node(node: onnx.NodeProto) -> None:
            for name in node.input:
                if name in pending:
                    visit_node(pending.pop(name))
            ordered.append(node)

        for node in self.nodes:
            visit_node(node)
        used_names, source = {name for node in ordered for name in node.input}, self._model.graph
        constants = [tensor for name, tensor in self.constants.items() if name in used_names]
        graph = helper.make_graph(ordered, source.name, source.input, source.output, constants)
        return helper.make_model(
            graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version
        )
