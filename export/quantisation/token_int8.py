"""int8 for matrix products and 1x1 convolutions, with a scale for each token at run time.

A token is a patch of a ViT, or a pixel of a feature map. All other nodes stay in float32,
including the residual stream, LayerNorm, softmax and depthwise convolutions.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from stainline.engine.common.arrays import Floats, Pixels
from stainline.export.quantisation.graph_editor import GraphEditor, Layer
from stainline.export.quantisation.rounding import LinearLayer, sample_linear_layers
from stainline.export.quantisation.saturation import (
    compute_max_pair_sum,
    compute_weight_scales,
    round_to_int8,
)

_MAX_LEVEL = 200
_MAX_PAIR_SUM = compute_max_pair_sum(max_level=_MAX_LEVEL)
"""These limits cannot saturate, so the graph suits every CPU. They trade some activation levels
for finer weights.
"""
_MIN_TOKEN_COUNT = 32
"""A layer with fewer tokens in a tile costs little, and its errors are not averaged."""
_SMOOTHING_EXPONENTS = (0, 0.2, 0.35, 0.5, 0.65)
_TILE_MEAN_WEIGHT = 10
"""Errors that all tokens of a tile share are not averaged, so rounding weights them more."""
_EPSILON = np.float32(1e-12)


@dataclass(frozen=True)
class TokenLayer:
    """A layer as `(inputs * gains + offsets) @ weights * weight_scales + bias`."""

    name: str
    """The output of the float32 node."""
    multiplication_count: int
    gains: Floats
    offsets: Floats
    is_signed: bool
    weights: NDArray[np.int8]
    weight_scales: Floats
    bias: Floats


def fit_token_layers(editor: GraphEditor, tiles: Pixels) -> Iterator[TokenLayer]:
    """Yield the int8 parameters of each layer that can be quantised."""
    layers = list(editor.iter_layers())
    tile_means, token_counts = [list[Floats]() for _ in layers], [0] * len(layers)
    for activations in editor.capture_activations([x.node.input[0] for x in layers], tiles):
        for index, layer in enumerate(layers):
            tokens = np.moveaxis(activations[layer.node.input[0]], 1 if layer.is_conv else -1, -1)
            tokens = tokens.reshape(-1, tokens.shape[-1])
            tile_means[index].append(tokens.mean(axis=0))
            token_counts[index] = len(tokens)
    linears = sample_linear_layers(editor, tiles)
    for linear, means, token_count in zip(linears, tile_means, token_counts, strict=True):
        if token_count >= _MIN_TOKEN_COUNT and _is_pointwise(linear):
            yield _fit_layer(linear, np.stack(means), token_count)


def build_token_graph(source: onnx.ModelProto, layers: Iterable[TokenLayer]) -> onnx.ModelProto:
    """Return `source` with `layers` in int8."""
    editor, by_name = GraphEditor(source), {layer.name: layer for layer in layers}
    replacements: dict[str, list[onnx.NodeProto]] = {}
    for layer in editor.iter_layers():
        if (name := layer.node.output[0]) in by_name:
            nodes = _build_layer_nodes(editor, layer, by_name[name])
            output = nodes[-1].output[0] = (layer.bias[0] if layer.bias else layer.node).output[0]
            replacements |= {name: [], output: nodes}
    editor.nodes = [new for n in editor.nodes for new in replacements.get(n.output[0], [n])]
    return editor.build_model()


def _is_pointwise(linear: LinearLayer) -> bool:
    attributes = linear.layer.attributes
    return (
        linear.sample_inputs is not None
        and linear.stored_shape[2:] == ((1, 1) if linear.layer.is_conv else ())
        and linear.weights.ndim == 2
        and {*attributes.get("strides", [1])} == {1}
        and not any(attributes.get("pads", []))
    )


def _fit_layer(linear: LinearLayer, tile_means: Floats, token_count: int) -> TokenLayer:
    inputs, weights = linear.sample_inputs, linear.weights
    assert inputs is not None
    mean, lowest = tile_means.mean(axis=0), inputs.min()
    # After GELU or SiLU, every channel has the same lower bound, so a sign would waste one bit.
    is_signed = bool(np.median(inputs.min(axis=0)) > 0.9 * lowest or -lowest > 0.5)
    centre = mean if is_signed else np.full_like(mean, min(lowest, 0))
    gains = _choose_gains(linear, inputs - centre, is_signed=is_signed)
    mean_weight = (_TILE_MEAN_WEIGHT * len(inputs) / len(tile_means)) ** 0.5
    rows = np.concatenate([inputs - mean, mean_weight * (tile_means - mean)]) * gains
    smoothed = replace(linear, weights=weights / gains[:, None], bias=None, sample_inputs=rows)
    steps, scales, _ = round_to_int8(smoothed, _MAX_PAIR_SUM)
    bias = mean @ weights - ((mean - centre) * gains) @ (steps * scales)
    return TokenLayer(
        name=linear.layer.node.output[0],
        multiplication_count=token_count * weights.size,
        gains=gains,
        offsets=-centre * gains,
        is_signed=is_signed,
        weights=steps,
        weight_scales=scales,
        bias=bias if linear.bias is None else bias + linear.bias,
    )


def _choose_gains(linear: LinearLayer, inputs: Floats, *, is_signed: bool) -> Floats:
    """Move outliers from `inputs` into the weights (as in SmoothQuant, Xiao et al. 2023).

    Returns the per-channel factors for `inputs` with the least expected rounding noise.
    """
    magnitudes, variances = np.abs(inputs), inputs.var(axis=0)
    spreads = np.sqrt(np.square(inputs).mean(axis=0)) + magnitudes.max(axis=0) / 10
    norms = np.linalg.norm(linear.weights, axis=1)
    spreads, norms = (np.maximum(v / (v.mean() + _EPSILON), 0.01) for v in (spreads, norms))

    def estimate_noise(gains: Floats) -> float:
        smoothed = replace(linear, weights=linear.weights / gains[:, None])
        steps = (magnitudes * gains).max(axis=1) / _get_peak_level(is_signed=is_signed)
        input_noise = np.square(steps).mean() * np.square(smoothed.weights).sum()
        weight_scales = compute_weight_scales(smoothed, _MAX_PAIR_SUM)
        weight_noise = np.square(weight_scales).sum() * (variances @ gains**2)
        return float(input_noise + weight_noise)

    return min((norms ** (1 - e) / spreads**e for e in _SMOOTHING_EXPONENTS), key=estimate_noise)


def _get_peak_level(*, is_signed: bool) -> int:
    return _MAX_LEVEL // 2 if is_signed else _MAX_LEVEL


def _build_layer_nodes(
    editor: GraphEditor, layer: Layer, parameters: TokenLayer
) -> list[onnx.NodeProto]:
    nodes: list[onnx.NodeProto] = []

    def add_node(op_type: str, *inputs: Any, **attributes: Any) -> str:
        names = [i if isinstance(i, str) else editor.add_constant(np.asarray(i)) for i in inputs]
        output = f"{parameters.name}_int8_{len(nodes)}"
        nodes.append(helper.make_node(op_type, names, [output], **attributes))
        return output

    values, peak_level = layer.node.input[0], _get_peak_level(is_signed=parameters.is_signed)
    if layer.is_conv:
        values = add_node("Transpose", values, perm=[0, 2, 3, 1])
    values = add_node("Add", add_node("Mul", values, parameters.gains), parameters.offsets)
    magnitudes = add_node("Abs", values) if parameters.is_signed else values
    peaks = add_node("Max", add_node("ReduceMax", magnitudes, np.array([-1], np.int64)), _EPSILON)
    qparams = np.float32(1 / peak_level), np.uint8(_MAX_LEVEL - peak_level)
    levels = add_node("QuantizeLinear", add_node("Div", values, peaks), *qparams)
    zero_points = np.zeros_like(parameters.weight_scales, np.int8)
    product = add_node(
        "MatMul",
        add_node("DequantizeLinear", levels, *qparams),
        add_node("DequantizeLinear", parameters.weights, parameters.weight_scales, zero_points),
    )
    values = add_node("Add", add_node("Mul", product, peaks), parameters.bias)
    if layer.is_conv:
        add_node("Transpose", values, perm=[0, 3, 1, 2])
    return nodes
