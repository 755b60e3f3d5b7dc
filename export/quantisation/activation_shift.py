"""A constant shift that gives a ReLU's output all 256 values of a signed, symmetric int8 range.

The producer's bias subtracts 128 quantisation steps, and each consumer's bias adds them back.
QuantizeLinear then saturates at -128 where the ReLU clipped at 0, so the ReLU is removed and the
graph gains no node. The input of a padded convolution is not shifted: its padding would be wrong.
"""

import numpy as np
import onnx

from stainline.export.quantisation.graph_editor import ActivationRanges, GraphEditor, NodeInput


def list_pass_through_inputs(editor: GraphEditor, ranges: ActivationRanges) -> list[NodeInput]:
    """Return the inputs of each MaxPool and Concat that can run on 8-bit values of one scale."""
    return [
        (node, index)
        for node in editor.nodes
        if node.op_type in ("MaxPool", "Concat")
        and node.output[0] in ranges
        and all(ranges.get(name) == ranges[node.output[0]] for name in node.input)
        for index in range(len(node.input))
    ]


def shift_activations(editor: GraphEditor, ranges: ActivationRanges) -> set[str]:
    """Shift each tensor that allows it, and return their names. The weights must be final.

    The graph is correct again only once these tensors are quantised with a scale of `high / 255`.
    """
    biases = _find_biases(editor)
    names = _find_shiftable_tensors(editor, ranges, biases)
    producers = {node.output[0]: node for node in editor.nodes}
    for name in sorted(names):
        shift = np.float32(128 * ranges[name][1] / 255)
        if producers[name].op_type == "Relu":
            editor.offset_constant(biases[producers[name].input[0]], -shift)
        for node in editor.find_consumers(name):
            if node.op_type == "Conv":
                weight_sums = editor.get_constant((node, 1)).sum(axis=(1, 2, 3))
                editor.offset_constant((node, 2), shift * weight_sums)
            elif node.op_type == "Add":
                editor.offset_constant(biases[node.output[0]], shift)
    for relu in (producers[name] for name in names if producers[name].op_type == "Relu"):
        producers[relu.input[0]].output[0] = relu.output[0]
        editor.nodes.remove(relu)
    return names


def _find_biases(editor: GraphEditor) -> dict[str, NodeInput]:
    """Map the output of a convolution or a residual Add to a bias that offsets no other tensor."""
    biases: dict[str, NodeInput] = {}
    convolutions = {c.node.output[0]: c.bias for c in editor.iter_layers() if c.is_conv}
    for node in editor.nodes:
        bias = convolutions.get(node.output[0])
        if node.op_type == "Add":
            bias = next((biases[n] for n in node.input if n in biases and n in convolutions), None)
        if bias and len(editor.find_consumers(node.output[0])) == 1:
            biases[node.output[0]] = bias
    return biases


def _find_shiftable_tensors(
    editor: GraphEditor, ranges: ActivationRanges, biases: dict[str, NodeInput]
) -> set[str]:
    pass_through_nodes = [node for node, _ in list_pass_through_inputs(editor, ranges)]
    unpadded_convolutions = [
        layer.node
        for layer in editor.iter_layers()
        if layer.is_conv and layer.bias and not any(layer.attributes.get("pads", []))
    ]

    def can_undo_shift(node: onnx.NodeProto) -> bool:
        is_residual = node.op_type == "Add" and node.output[0] in biases
        return is_residual or node in unpadded_convolutions or node in pass_through_nodes

    names = {
        node.output[0]
        for node in editor.nodes
        if node.output[0] in ranges
        and (node in pass_through_nodes or (node.op_type == "Relu" and node.input[0] in biases))
        and all(map(can_undo_shift, editor.find_consumers(node.output[0])))
    }
    # The tensors of a pass-through node are shifted all together, or not at all.
    groups = [{*node.input, *node.output} for node in pass_through_nodes]
    while partial_groups := [group for group in groups if group & names and group - names]:
        names = names.difference(*partial_groups)
    return names
