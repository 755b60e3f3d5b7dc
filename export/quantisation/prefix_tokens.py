"""Separation of a ViT's class and register tokens from its patch tokens, without changing outputs.

Attention averages the rounding errors of the patch tokens, but the class token's errors reach the
features directly, and registers hold outliers. Once they have layers of their own, these few tokens
can stay in float32 at little cost.
"""

from math import isqrt

import numpy as np
import onnx
from onnx import helper

from stainline.engine.common.arrays import Pixels
from stainline.export.quantisation.graph_editor import GraphEditor

_ELEMENTWISE_OPS = {"Add", "Sub", "Mul", "Div", "Erf", "Tanh", "Sigmoid", "Relu"}
_CHANNEL_AXIS_OPS = {"LayerNormalization": -1, "Split": 0}
"""Operators that treat each token separately if `axis` is the last one, with its default."""
_PARTS = ("prefix", "patches")


def split_prefix_tokens(editor: GraphEditor, tiles: Pixels) -> None:
    """Duplicate each per-token node. A graph without prefix tokens is not modified."""
    names = [node.input[0] for node in editor.nodes if node.op_type == "LayerNormalization"]
    names += [layer.node.input[0] for layer in editor.iter_layers()]
    activations = next(editor.capture_activations(names, tiles[:1]))
    token_counts = {name: a.shape[1] for name, a in activations.items() if a.ndim == 3}
    token_count = max(token_counts.values(), default=0)
    prefix_count = token_count - isqrt(token_count) ** 2  # Patches form a square grid.
    if not prefix_count:
        return
    token_tensors = {name for name, count in token_counts.items() if count == token_count}
    sizes = editor.add_constant(np.array([prefix_count, token_count - prefix_count], np.int64))
    nodes = []
    for node in editor.nodes:
        if _is_per_token(editor, node, token_tensors):
            for part in _PARTS:
                copy = onnx.NodeProto(op_type=node.op_type, attribute=node.attribute)
                copy.input.extend(f"{n}_{part}" if n in token_tensors else n for n in node.input)
                copy.output.extend(f"{name}_{part}" for name in node.output)
                nodes.append(copy)
            nodes += [helper.make_node("Concat", _name_parts(n), [n], axis=1) for n in node.output]
            token_tensors.update(node.output)
            continue
        if node.op_type == "Gather" and node.input[0] in token_tensors:
            indices = editor.get_constant((node, 1)) if node.input[1] in editor.constants else -1
            if _get_axis(node, 0) == 1 and np.isin(indices, range(prefix_count)).all():
                node.input[0] += "_prefix"  # Most of the last block's patch nodes become unused.
        nodes.append(node)
        for name in token_tensors.intersection(node.output):
            nodes.append(helper.make_node("Split", [name, sizes], _name_parts(name), axis=1))
    editor.nodes = nodes
    editor.remove_unused_nodes()


def _is_per_token(editor: GraphEditor, node: onnx.NodeProto, token_tensors: set[str]) -> bool:
    if node.op_type in _CHANNEL_AXIS_OPS:
        if _get_axis(node, _CHANNEL_AXIS_OPS[node.op_type]) not in (-1, 2):
            return False
    elif node.op_type == "MatMul":
        weights = editor.constants.get(node.input[1])
        return node.input[0] in token_tensors and weights is not None and len(weights.dims) == 2
    elif node.op_type not in _ELEMENTWISE_OPS:
        return False
    others = {*node.input} - token_tensors
    return others != {*node.input} and all(
        name in editor.constants and len(editor.constants[name].dims) <= 1 for name in others
    )


def _get_axis(node: onnx.NodeProto, default: int) -> int:
    return next((item.i for item in node.attribute if item.name == "axis"), default)


def _name_parts(name: str) -> list[str]:
    return [f"{name}_{part}" for part in _PARTS]
