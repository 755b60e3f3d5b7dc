"""Conversion of the float32 encoder graph to int8, with QuantizeLinear and DequantizeLinear."""

from functools import partial

import cv2
import numpy as np
import onnx
from onnx import helper

from stainline.engine.common.arrays import Pixels
from stainline.export.quantisation.activation_shift import (
    list_pass_through_inputs,
    shift_activations,
)
from stainline.export.quantisation.equalisation import equalise_channels
from stainline.export.quantisation.graph_editor import ActivationRanges, GraphEditor, NodeInput
from stainline.export.quantisation.projections import fuse_projections
from stainline.export.quantisation.rounding import (
    INPUT_STEP,
    fold_input_normalisation,
    sample_linear_layers,
)
from stainline.export.quantisation.saturation import (
    UNLIMITED_PAIR_SUM,
    find_max_pair_sum,
    round_to_int8,
)

_FEATURE_MAP_PX, _RANGE_PERCENTILES = (14, 28), (92, 75)
"""The percentile of the per-tile extremes that sets a tensor's range, by feature map size. Early
layers lose more to coarse steps. Deep layers lose more to clipping, because they respond strongly
to rare shapes such as the edge of the tissue.
"""
_HEADROOM = 1.1
_MIN_RANGE = 1e-6
"""Keeps the scale of an all-zero tensor positive."""


def convert_to_int8(
    source: onnx.ModelProto, tiles: Pixels
) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """Return the graph for a CPU and the graph for TensorRT.

    Zero points are 0, and scales are per output channel for weights and per tensor for activations.
    A non-negative activation is unsigned on a CPU. TensorRT accepts only signed activations.
    Scales and biases stay float32, because a bias that undoes a shift is too large for float16's
    precision.
    """
    editor, tiles = GraphEditor(source), _add_tissue_edges(tiles)
    equalise_channels(editor, tiles)
    pixel_inputs = _centre_input_levels(editor)
    ranges = _calibrate_ranges(editor, tiles)
    ranges |= dict.fromkeys(pixel_inputs, (-127 * INPUT_STEP, 127 * INPUT_STEP))
    # Quantising before a max pool as well keeps its result, and lets it run on 8-bit values.
    pools = [n for n in editor.nodes if n.op_type == "MaxPool" and n.output[0] in ranges]
    ranges |= {pool.input[0]: ranges[pool.output[0]] for pool in pools}
    fuse_projections(editor, ranges)
    quantise_graph = partial(_quantise_graph, editor.build_model(), ranges, tiles)
    return quantise_graph(signed=False), quantise_graph(signed=True)


def _quantise_graph(
    source: onnx.ModelProto, ranges: ActivationRanges, tiles: Pixels, *, signed: bool
) -> onnx.ModelProto:
    editor = GraphEditor(source)
    node_inputs = _list_activation_inputs(editor) + list_pass_through_inputs(editor, ranges)
    max_pair_sum = UNLIMITED_PAIR_SUM if signed else find_max_pair_sum()
    weight_inputs = _round_weights(editor, tiles, max_pair_sum)
    full_range_names = {name for name, (low, _) in ranges.items() if low >= 0}
    if signed:
        full_range_names = shift_activations(editor, ranges)
    for node, name in weight_inputs:
        node.input[1] = name
    for node, index in node_inputs:
        name = node.input[index]
        low, high = ranges[name]
        is_full_range = name in full_range_names
        scale = np.asarray(max(-low, high) / (255 if is_full_range else 127), np.float32)
        zero_point = np.zeros((), np.uint8 if is_full_range and not signed else np.int8)
        qparams = editor.add_constant(scale), editor.add_constant(zero_point)
        steps = editor.add_node("QuantizeLinear", name, *qparams)
        node.input[index] = editor.add_node("DequantizeLinear", steps, *qparams)
    return editor.build_model()


def _round_weights(
    editor: GraphEditor, tiles: Pixels, max_pair_sum: int
) -> list[tuple[onnx.NodeProto, str]]:
    """Round each layer's float weights. Return its node, and the name of their int8 equivalent."""
    weight_inputs = []
    for linear in sample_linear_layers(editor, tiles):
        layer, (steps, scale, bias) = linear.layer, round_to_int8(linear, max_pair_sum)
        editor.set_constant((layer.node, 1), linear.to_stored_layout(steps * scale))
        if layer.bias and bias is not None:
            editor.set_constant(layer.bias, bias)
        steps = linear.to_stored_layout(steps)
        inputs = map(editor.add_constant, (steps, scale, np.zeros_like(scale, np.int8)))
        axis = int(not layer.is_conv)
        weight_inputs.append((layer.node, editor.add_node("DequantizeLinear", *inputs, axis=axis)))
    return weight_inputs


def convert_to_float_arithmetic(source: onnx.ModelProto) -> onnx.ModelProto:
    """Replace Q/DQ in the signed graph `source` with float32 operators that give the same values.

    A CPU runtime would otherwise select integer kernels, which saturate on x86 without VNNI.
    """
    editor = GraphEditor(source)
    bounds = [editor.add_constant(np.array(bound, np.float32)) for bound in (-128, 127)]
    for node in editor.nodes:
        if node.op_type == "QuantizeLinear":
            steps = editor.add_node("Round", editor.add_node("Div", *node.input[:2]))
            node.CopyFrom(helper.make_node("Clip", [steps, *bounds], node.output))
        elif node.op_type == "DequantizeLinear" and node.input[0] in editor.constants:
            weights = editor.get_constant((node, 0)).swapaxes(node.attribute[0].i, -1)
            weights = (weights * editor.get_constant((node, 1))).swapaxes(node.attribute[0].i, -1)
            node.CopyFrom(helper.make_node("Identity", [editor.add_constant(weights)], node.output))
        elif node.op_type == "DequantizeLinear":
            node.CopyFrom(helper.make_node("Mul", node.input[:2], node.output))
    return editor.build_model()


def _centre_input_levels(editor: GraphEditor) -> list[str]:
    """Feed the first layers each pixel level minus 128, which is exact in int8.

    Returns the names of those input tensors. After the shift, zero represents another colour, so
    the convolution's padding moves to a Pad node before the shift.
    """
    input_layers, zero_levels = fold_input_normalisation(editor)
    shift = (zero_levels - 128) * np.float32(INPUT_STEP)
    for layer in input_layers:
        assert layer.bias
        top, left, bottom, right = layer.attributes.get("pads", [0] * 4)
        margins = editor.add_constant(np.array([0, 0, top, left, 0, 0, bottom, right], np.int64))
        padded = editor.add_node("Pad", layer.node.input[0], margins)
        layer.node.input[0] = editor.add_node("Add", padded, editor.add_constant(shift))
        for attribute in layer.node.attribute:
            if attribute.name == "pads":
                attribute.ints[:] = [0] * 4
        bias_shift = (editor.get_constant((layer.node, 1)) * shift).sum(axis=(1, 2, 3))
        editor.offset_constant(layer.bias, -bias_shift)
    return [layer.node.input[0] for layer in input_layers]


def _list_activation_inputs(editor: GraphEditor) -> list[NodeInput]:
    """Return each layer's input and each residual skip input, which an Add needs to be fused.

    A skip input that a convolution produces is not quantised: it is signed, and would increase
    the error by half.
    """
    layers = list(editor.iter_layers())
    convolved = {layer.node.output[0] for layer in layers if layer.is_conv}
    skips = [
        (node, int(node.input[0] in convolved))
        for node in editor.nodes
        if node.op_type == "Add"
        and len(convolved & {*node.input}) == 1
        and not editor.constants.keys() & {*node.input}
    ]
    return [*((layer.node, 0) for layer in layers), *skips]


def _calibrate_ranges(editor: GraphEditor, tiles: Pixels) -> ActivationRanges:
    names = list(dict.fromkeys(node.input[i] for node, i in _list_activation_inputs(editor)))
    extremes, map_sizes_px = {name: list[tuple[float, float]]() for name in names}, {}
    for activations in editor.capture_activations(names, tiles):
        for name, values in activations.items():
            extremes[name].append((-float(values.min()), float(values.max())))
            map_sizes_px[name] = values.shape[-1] if values.ndim == 4 else 0
    ranges = {}
    for name in names:
        percentile = np.interp(map_sizes_px[name], _FEATURE_MAP_PX, _RANGE_PERCENTILES)
        down, up = _HEADROOM * np.percentile(extremes[name], percentile, axis=0)
        ranges[name] = -down, max(up, _MIN_RANGE)
    return ranges


def _add_tissue_edges(tiles: Pixels) -> Pixels:
    """Replace part of every fourth tile with glass, since preselected tiles often lack edges."""
    rng, output_tiles = np.random.default_rng(0), tiles.copy()
    for tile in output_tiles[3::4]:
        noise = sum(
            cv2.resize(rng.random((n, n)), tile.shape[:2], interpolation=cv2.INTER_CUBIC) / n
            for n in (2, 4, 16)
        )
        tile[noise < np.quantile(noise, rng.uniform(0.1, 0.5))] = 253
    return output_tiles
