"""Channel equalisation, so that one int8 range per tensor suits all of its channels.

ReLU, max pooling and residual addition commute with a positive per-channel factor. A convolution
can therefore scale up an output channel if every consumer divides its weights by the same factor.
"""

from collections.abc import Iterator

import numpy as np

from stainline.engine.common.arrays import Floats, Pixels
from stainline.export.quantisation.graph_editor import GraphEditor, Layer

_SCALE_EQUIVARIANT_OPS = {"Relu", "MaxPool", "Add"}
_PEAK_PERCENTILE = 97
_MIN_RELATIVE_PEAK = 0.05
_FEATURE_MAP_PX, _GAIN_EXPONENTS = (7, 14, 28), (0.25, 0.5, 0.85)
"""A channel's gain is its relative peak to the power of minus this exponent, which is interpolated
by feature map size. Deep channels activate rarely, so they get less gain and keep more headroom.
"""


def equalise_channels(editor: GraphEditor, tiles: Pixels) -> None:
    """Rescale channels without changing the graph's output. A ViT, for example, is not modified."""
    groups = list(_find_scaling_groups(editor))
    names = [layer.node.input[0] for _, consumers in groups for layer in consumers]
    peaks, map_sizes_px = {name: list[Floats]() for name in names}, {}
    for activations in editor.capture_activations(names, tiles) if names else ():
        for name, maps in activations.items():
            peaks[name].append(np.abs(maps[0]).max(axis=(1, 2)))
            map_sizes_px[name] = maps.shape[-1]
    for producers, consumers in groups:
        input_names = [layer.node.input[0] for layer in consumers]
        group_peaks = [peaks[name] for name in input_names]
        typical = np.percentile(group_peaks, _PEAK_PERCENTILE, axis=1)
        relative_peaks = (typical / (typical.max(axis=1, keepdims=True) + 1e-30)).max(axis=0)
        exponent = np.interp(map_sizes_px[input_names[0]], _FEATURE_MAP_PX, _GAIN_EXPONENTS)
        gains = (np.maximum(relative_peaks, _MIN_RELATIVE_PEAK) ** -exponent).astype(np.float32)
        for layer in producers:
            editor.multiply_constant((layer.node, 1), gains[:, None, None, None])
            if layer.bias:
                editor.multiply_constant(layer.bias, gains)
        for layer in consumers:
            editor.multiply_constant((layer.node, 1), 1 / gains[:, None, None])


def _find_scaling_groups(editor: GraphEditor) -> Iterator[tuple[list[Layer], list[Layer]]]:
    """Yield the producers and consumers of each tensor group that only 2-D convolutions use."""
    layers_2d = [
        c for c in editor.iter_layers() if len(editor.constants[c.node.input[1]].dims) == 4
    ]
    convolutions = [c for c in layers_2d if c.is_conv and c.attributes.get("group", 1) == 1]
    equivariant_nodes = [node for node in editor.nodes if node.op_type in _SCALE_EQUIVARIANT_OPS]
    groups = {name: {name} for node in editor.nodes for name in (*node.input, *node.output)}
    for node in equivariant_nodes:
        joined = set().union(*(groups[name] for name in (*node.input, *node.output)))
        groups |= dict.fromkeys(joined, joined)
    for group in {min(group): group for group in groups.values()}.values():
        producers = [layer for layer in convolutions if layer.node.output[0] in group]
        consumers = [layer for layer in convolutions if layer.node.input[0] in group]
        inner = [node for node in equivariant_nodes if node.output[0] in group]
        consumer_count = sum(not group.isdisjoint(node.input) for node in editor.nodes)
        has_other_producer = len(group) != len(producers) + len(inner)
        has_other_consumer = consumer_count != len(consumers) + len(inner)
        if consumers and not (has_other_producer or has_other_consumer):
            yield producers, consumers
