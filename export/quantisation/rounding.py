"""Weight rounding with error feedback, which minimises a layer's output error on sample inputs.

Rounding to nearest causes errors that are the same for every tile, so pooling does not reduce them.
Here each weight first compensates for the errors so far, according to the correlations of the
layer's inputs (the idea of GPTQ, Frantar et al. 2023).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stainline.engine.common.arrays import Floats, Pixels
from stainline.export.quantisation.graph_editor import GraphEditor, Layer

INPUT_STEP = 1 / 64

_SAMPLE_TILE_COUNT = 16
_ROWS_PER_TILE = 256
_DAMPING = 0.03
_BLOCK_SIZE = 128

type RoundFunction = Callable[[Floats], Floats]


@dataclass(frozen=True)
class LinearLayer:
    """A layer as `inputs @ weights + bias`."""

    layer: Layer
    stored_shape: tuple[int, ...]
    weights: Floats
    """(inputs, outputs)."""
    bias: Floats | None
    sample_inputs: Floats | None
    """(samples, inputs). None for a convolution that is grouped or not 2-D."""

    def to_stored_layout[T: np.generic](self, weights: NDArray[T]) -> NDArray[T]:
        return np.ascontiguousarray(
            (weights.T if self.layer.is_conv else weights).reshape(self.stored_shape)
        )

    def round_parameters(
        self, round_nearest: RoundFunction, *, exact_bias: bool
    ) -> tuple[Floats, Floats | None]:
        """Return the weights and the bias. `round_nearest` takes one weight per output."""
        if self.sample_inputs is None:
            return round_nearest(self.weights), self.bias
        if self.bias is None:
            return _round_with_feedback(self.weights, self.sample_inputs, round_nearest), None
        if exact_bias:  # The bias absorbs the mean error, so compensate only the rest.
            mean = self.sample_inputs.mean(axis=0)
            weights = _round_with_feedback(self.weights, self.sample_inputs - mean, round_nearest)
            return weights, self.bias - mean @ (weights - self.weights)
        with_ones = np.pad(self.sample_inputs, ((0, 0), (0, 1)), constant_values=1)
        parameters = _round_with_feedback(
            np.vstack([self.weights, self.bias]), with_ones, round_nearest
        )
        return parameters[:-1], parameters[-1]


def sample_linear_layers(editor: GraphEditor, tiles: Pixels) -> Iterator[LinearLayer]:
    """Yield each layer with a sample of its inputs on a subset of `tiles`."""
    layers, rng = list(editor.iter_layers()), np.random.default_rng(0)
    samples: list[list[Floats]] = [[] for _ in layers]
    sample_tiles = tiles[:: -(-len(tiles) // _SAMPLE_TILE_COUNT)]
    for activations in editor.capture_activations(
        [layer.node.input[0] for layer in layers], sample_tiles
    ):
        for layer, rows in zip(layers, samples, strict=True):
            kernel = tuple(editor.constants[layer.node.input[1]].dims[2:])
            if layer.attributes.get("group", 1) == 1 and len(kernel) in (0, 2):
                all_rows = _unfold_activation(layer, activations[layer.node.input[0]], kernel)
                rows.append(all_rows[rng.permutation(len(all_rows))[:_ROWS_PER_TILE]])
    for layer in layers:
        stored, rows = editor.get_constant((layer.node, 1)), samples.pop(0)
        weights = stored.reshape(len(stored), -1).T if layer.is_conv else stored
        bias = editor.get_constant(layer.bias) if layer.bias else None
        yield LinearLayer(
            layer, stored.shape, weights, bias, np.concatenate(rows) if rows else None
        )


def fold_input_normalisation(editor: GraphEditor) -> tuple[list[Layer], Floats]:
    """Feed the first layers integers times `INPUT_STEP`, which are exact in 8 significant bits.

    The scale moves into their weights, and the fractional part of the offset into their biases.
    Returns those layers, and the pixel level that maps to zero in each channel. Both are empty if
    the graph does not have the expected structure.
    """
    subtract = next(node for node in editor.nodes if node.op_type == "Sub")
    [multiply] = editor.find_consumers(subtract.output[0])
    consumers = editor.find_consumers(multiply.output[0])
    input_layers = [layer for layer in editor.iter_layers() if layer.node in consumers]
    convolutions = [
        f for f in input_layers if f.is_conv and f.bias and f.attributes.get("group", 1) == 1
    ]
    if multiply.op_type != "Mul" or len(convolutions) != len(consumers):
        return [], np.zeros(0)
    offset, scale = editor.get_constant((subtract, 1)), editor.get_constant((multiply, 1))
    for layer in convolutions:
        assert layer.bias
        weights = editor.get_constant((layer.node, 1)) * scale
        shift = (weights * (offset.round() - offset)).sum(axis=(1, 2, 3))
        editor.offset_constant(layer.bias, shift)
        editor.set_constant((layer.node, 1), weights / INPUT_STEP)
    editor.set_constant((subtract, 1), offset.round())
    editor.set_constant((multiply, 1), np.full_like(scale, INPUT_STEP))
    return convolutions, offset.round()


def _unfold_activation(layer: Layer, activation: Floats, kernel: tuple[int, ...]) -> Floats:
    if not layer.is_conv:
        return activation.reshape(-1, activation.shape[-1])
    import torch

    attributes = layer.attributes
    patches = torch.nn.functional.unfold(
        torch.from_numpy(activation),
        kernel,
        dilation=attributes.get("dilations", 1),
        padding=attributes.get("pads", [0, 0])[:2],
        stride=attributes.get("strides", 1),
    )
    return patches[0].T.numpy()


def _round_with_feedback(weights: Floats, inputs: Floats, round_nearest: RoundFunction) -> Floats:
    """Minimise |inputs @ errors|. With the Gram matrix L L^T, cancel L^T errors row by row."""
    import torch

    rows = torch.from_numpy(inputs)
    gram = rows.T @ rows
    gram.diagonal().add_(_DAMPING * gram.diagonal().mean() + 1e-12)
    lower = torch.linalg.cholesky(gram)
    feedback = (lower / lower.diagonal()).T.contiguous().numpy()
    result, errors = np.empty(weights.shape, np.float32), np.empty(weights.shape, np.float32)
    for stop in range(len(weights), 0, -_BLOCK_SIZE):
        start = max(stop - _BLOCK_SIZE, 0)
        compensated = weights[start:stop] - feedback[start:stop, stop:] @ errors[stop:]
        for i in reversed(range(start, stop)):
            result[i] = round_nearest(
                compensated[i - start] - feedback[i, i + 1 : stop] @ errors[i + 1 : stop]
            )
            errors[i] = result[i] - weights[i]
    return result
