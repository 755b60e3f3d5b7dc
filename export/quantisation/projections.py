"""Fusion of a bottleneck's last convolution and its projection into one convolution.

Unfused, one output is written in float32 for the addition, which costs more than its arithmetic.
"""

import numpy as np
from onnx import helper

from stainline.export.quantisation.graph_editor import ActivationRanges, GraphEditor, Layer


def fuse_projections(editor: GraphEditor, ranges: ActivationRanges) -> None:
    """Fuse each such pair, and give its concatenated inputs the same range in `ranges`."""
    convolutions = {c.node.output[0]: c for c in editor.iter_layers() if c.is_conv and c.bias}
    relus = {node.output[0]: node.input[0] for node in editor.nodes if node.op_type == "Relu"}
    for add in [node for node in editor.nodes if node.op_type == "Add"]:
        pair = [convolutions[name] for name in add.input if name in convolutions]
        if len(pair) != 2 or not all(_is_pointwise(editor, layer) for layer in pair):
            continue
        last, projection = pair
        inner, skip = last.node.input[0], projection.node.input[0]
        producer = convolutions.get(relus.get(inner, ""))
        is_exclusive = (
            producer
            and len(editor.find_consumers(inner) + editor.find_consumers(relus[inner])) == 2
        )
        if not (producer and is_exclusive and {*last.attributes.get("strides", [1])} == {1}):
            continue
        if ranges[skip][0] < 0:
            continue
        gain = np.float32(ranges[skip][1] / ranges[inner][1])  # Gives both inputs the same range.
        editor.multiply_constant((producer.node, 1), gain)
        editor.multiply_constant((producer.node, 2), gain)
        editor.multiply_constant((last.node, 1), 1 / gain)
        weights = [editor.get_constant((layer.node, 1)) for layer in pair]
        editor.set_constant((last.node, 1), np.concatenate(weights, axis=1))
        editor.offset_constant((last.node, 2), editor.get_constant((projection.node, 2)))
        strides = projection.attributes.get("strides", [1, 1])
        subsample = helper.make_node(
            "MaxPool", [skip], [f"{skip}_thinned"], kernel_shape=[1, 1], strides=strides
        )
        subsampling = [subsample] if max(strides) > 1 else []
        concat_inputs = [inner, subsample.output[0] if subsampling else skip]
        concat = helper.make_node("Concat", concat_inputs, [f"{inner}_joined"], axis=1)
        last.node.input[0], last.node.output[0] = concat.output[0], add.output[0]
        removed_ids = [id(node) for node in (last.node, projection.node)]
        editor.nodes = [
            new
            for node in editor.nodes
            if id(node) not in removed_ids
            for new in ([*subsampling, concat, last.node] if node is add else [node])
        ]
        ranges |= dict.fromkeys([*concat_inputs, concat.output[0]], ranges[skip])


def _is_pointwise(editor: GraphEditor, layer: Layer) -> bool:
    is_dense = layer.attributes.get("group", 1) == 1 and not any(layer.attributes.get("pads", []))
    kernel = editor.constants[layer.node.input[1]].dims[2:]
    has_one_consumer = len(editor.find_consumers(layer.node.output[0])) == 1
    return is_dense and [*kernel] == [1, 1] and has_one_consumer
