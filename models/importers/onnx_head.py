"""A head of the user's own, as an ONNX file. It is checked by running it, and needs no torch."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stainline.engine.common import optional_imports
from stainline.engine.common.arrays import Floats
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.model_choices import ModelName
from stainline.engine.inference.bag_graph import BagGraph
from stainline.engine.inference.pooling import build_weighted_bag
from stainline.engine.inference.runners import OpenVinoRunner, Runner
from stainline.models.heads.task import PredictionTask

_PROBE_TILE_COUNTS = (23, 7, 1)
_SHAPE_OPERATORS = ("Result", "Reshape", "Squeeze", "Unsqueeze", "Convert", "Identity")


@dataclass(frozen=True)
class OnnxHead:
    path: Path
    model: ModelName
    width: int
    output_count: int
    """The number of logits of one fold: the class count, or 1 for two classes."""
    has_batch_axis: bool
    runner: Runner


@dataclass(frozen=True)
class OnnxEnsemble:
    task: PredictionTask
    head: OnnxHead
    encoder = None
    training_patients = None

    @property
    def feature_width(self) -> int:
        return self.head.width

    def compute_logits(self, features: Floats) -> Floats:
        head = self.head
        if head.model == "onnx":
            return BagGraph(head.runner, head.has_batch_axis).compute_bag_outputs(features)[0]
        attention, logits = head.runner(features.astype(np.float32))
        return np.array(build_weighted_bag("attention", attention, logits).logits)


def read_onnx_head(path: Path) -> OnnxHead:
    """docs/heads.md gives the two signatures that a graph may have."""
    try:
        return _inspect_graph(path)
    except (RuntimeError, StainlineError) as error:
        cause = str(error).strip().splitlines()[-1][:300]
        raise StainlineError(f"{path} is not a usable ONNX head: {cause}") from error


def _inspect_graph(path: Path) -> OnnxHead:
    content = path.read_bytes()  # A graph with external data cannot be loaded from its bytes.
    graph = optional_imports.get_openvino_core().read_model(content)
    shape = graph.inputs[0].get_partial_shape() if len(graph.inputs) == 1 else None
    axes = [*shape] if shape is not None and shape.rank.is_static else []
    if not (len(axes) in (2, 3) and axes[-1].is_static and axes[-2].is_dynamic):
        raise StainlineError(
            "it must have one input, (tiles, width) or (1, tiles, width), with a dynamic tile "
            f"count, and has {', '.join(str(i.get_partial_shape()) for i in graph.inputs)}"
        )
    if (dtype := graph.inputs[0].get_element_type().get_type_name()) != "f32":
        raise StainlineError(f"its input has the type {dtype}; expected float32")
    width, has_batch_axis = axes[-1].get_length(), len(axes) == 3
    runner = OpenVinoRunner(content, "fp32", thread_count=1)
    features = np.random.default_rng(0).random((_PROBE_TILE_COUNTS[0], width), np.float32)
    bags = [features[:count] for count in _PROBE_TILE_COUNTS]
    outputs = [runner(bag[None] if has_batch_axis else bag) for bag in bags]
    if not all(np.isfinite(array).all() for output in outputs for array in output):
        raise StainlineError("it gives non-finite values for random features")
    names = [output.get_names() for output in graph.outputs]
    is_per_tile = len(names) == 2 and "attention" in names[0] and "logits" in names[1]
    if is_per_tile and not has_batch_axis:
        _validate_tile_outputs(outputs)
    elif len(shapes := {output[0].shape for output in outputs}) > 1 or outputs[0][0].ndim > 2:
        raise StainlineError(
            "its first output must be the bag's logits, (classes,) or (folds, classes), and has "
            f"the shapes {sorted(shapes)} for bags of {sorted(_PROBE_TILE_COUNTS)} tiles"
        )
    else:
        is_per_tile = False
        for bag in bags:  # This validates the attention.
            BagGraph(runner, has_batch_axis).compute_bag_outputs(bag)
    logits_index = 1 if is_per_tile else 0
    logits = np.stack([np.atleast_2d(output[logits_index])[0] for output in outputs])
    sums_to_one = (logits >= 0).all() and np.allclose(logits.sum(axis=-1), 1)
    if sums_to_one or _find_last_operator(graph.outputs[logits_index]) in ("Softmax", "Sigmoid"):
        raise StainlineError("it outputs probabilities; export it without its softmax or sigmoid")
    model: ModelName = "onnx-attention" if is_per_tile else "onnx"
    return OnnxHead(path, model, width, logits.shape[-1], has_batch_axis, runner)


def _validate_tile_outputs(outputs: list[list[Floats]]) -> None:
    """`outputs` has the attention and logits for the first `_PROBE_TILE_COUNTS` tiles of a bag."""
    attention, logits = outputs[0]
    has_shapes = logits.ndim == 3 and len(logits) == _PROBE_TILE_COUNTS[0] and logits.shape[2] > 1
    if not has_shapes or attention.shape != logits.shape[:2]:
        raise StainlineError(
            "outputs in the order `attention`, `logits` must have the shapes (tiles, folds) and "
            f"(tiles, folds, classes), and have {attention.shape} and {logits.shape}"
        )
    is_close = partial(np.allclose, rtol=1e-3, atol=1e-3)
    for count, output in zip(_PROBE_TILE_COUNTS, outputs, strict=True):
        if not all(map(is_close, output, (attention[:count], logits[:count]))):
            raise StainlineError(
                "a tile's `attention` or `logits` depends on the other tiles; output the attention "
                "before its softmax, or output the bag's logits first"
            )


def _find_last_operator(output: Any) -> str:
    node = output.get_node()
    while node.get_type_name() in _SHAPE_OPERATORS:
        node = node.input_value(0).get_node()
    return str(node.get_type_name())
