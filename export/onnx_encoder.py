"""An encoder of the user's own, as an ONNX file. This module does not import torch."""

import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, numpy_helper, version_converter

from stainline.engine.bundle.feature_space import EncoderOptions, FeatureSpace
from stainline.engine.bundle.recipe import Recipe
from stainline.engine.common.arrays import Floats, Pixels
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.model_choices import TokenPooling
from stainline.engine.inference.encoder import compute_relative_error
from stainline.engine.inference.runners import OpenVinoRunner
from stainline.export.large_graphs import is_large_graph

OPSET = 19


class OnnxEncoder:
    """A graph from normalised float32 images, (n, 3, side, side), to features or tokens.

    `encode_tiles` runs the original file, with normalisation and pooling in NumPy. It is the
    parity gate's reference for `graph`, which has those steps as nodes.
    """

    licence = "not stated"
    file = None

    def __init__(self, path: Path, options: EncoderOptions) -> None:
        if not (options.mean and options.std):
            raise StainlineError(
                f"{path} does not record its input normalisation; give --mean and --std. For "
                "values from 0 to 1, they are --mean 0 0 0 --std 1 1 1"
            )
        self.name, self.options = path.name, options
        self._offset = 255 * np.array(options.mean, np.float32).reshape(1, 3, 1, 1)
        self._scale = 1 / (255 * np.array(options.std, np.float32).reshape(1, 3, 1, 1))
        try:
            model = onnx.load(path)
            self.input_px = _get_input_size(model, options.input_px)
            self._runner = OpenVinoRunner(path, "fp32", thread_count=1)
            shape = (2, self.input_px, self.input_px, 3)
            tiles = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
            outputs = self._run_source(tiles)
            self._token_weights = _compute_token_weights(outputs.shape, options.pooling)
            features = self._pool_tokens(outputs)
            if not compute_relative_error(self.encode_tiles(tiles), features) < 1e-3:
                raise ValueError("its output is not finite, or depends on the batch's other tiles")
            self.width: int = features.shape[1]
            self.digest = self._compute_digest(model)
            self.graph = self._wrap_graph(model)
        except Exception as error:
            cause = " ".join(str(error).split())[-300:]
            raise StainlineError(f"{path} is not a usable ONNX encoder: {cause}") from error

    def encode_tiles(self, tiles: Pixels) -> Floats:
        return np.concatenate([self._pool_tokens(self._run_source(tile[None])) for tile in tiles])

    def get_feature_space(self, recipe: Recipe) -> FeatureSpace:
        return FeatureSpace(
            self.name, self.digest, self.width, recipe, encoder_options=self.options
        )

    def _run_source(self, tiles: Pixels) -> Floats:
        images = (tiles.transpose(0, 3, 1, 2) - self._offset) * self._scale
        return self._runner(np.ascontiguousarray(images))[0]

    def _pool_tokens(self, outputs: Floats) -> Floats:
        pooled = outputs if self._token_weights is None else self._token_weights @ outputs
        return pooled.reshape(len(outputs), -1)

    def _compute_digest(self, model: onnx.ModelProto) -> str:
        options = self.options
        digest = hashlib.sha256(
            f"onnx {options.mean} {options.std} {self.input_px} {options.pooling}".encode()
        )
        for item in (*model.graph.node, model.graph.output[0]):
            digest.update(item.SerializeToString(deterministic=True))
        for tensor in model.graph.initializer:
            digest.update(tensor.name.encode() + numpy_helper.to_array(tensor).tobytes())
        return digest.hexdigest()

    def _wrap_graph(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """Edit `model` to take uint8 `tiles`, and to give pooled `features`."""
        [opset] = (item.version for item in model.opset_import if item.domain in ("", "ai.onnx"))
        if opset < OPSET and not is_large_graph(model):
            model = version_converter.convert_version(model, OPSET)
        graph = compose.add_prefix_graph(model.graph, "source/", inplace=True)
        constants: dict[str, Floats] = {"offset": self._offset, "scale": self._scale}
        nodes = [
            helper.make_node("Cast", ["tiles"], ["levels"], to=TensorProto.FLOAT),
            helper.make_node("Transpose", ["levels"], ["planes"], perm=(0, 3, 1, 2)),
            helper.make_node("Sub", ["planes", "offset"], ["centred"]),
            helper.make_node("Mul", ["centred", "scale"], [_get_inputs(model)[0].name]),
        ]
        for node in reversed(nodes):
            graph.node.insert(0, node)
        output = graph.output[0].name
        if self._token_weights is not None:
            constants["token_weights"] = self._token_weights
            graph.node.append(helper.make_node("MatMul", ["token_weights", output], ["pooled"]))
            output = "pooled"
        graph.node.append(helper.make_node("Flatten", [output], ["features"]))
        graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in constants.items())
        for node in graph.node:  # Stack traces, with the paths of the machine that exported it.
            node.ClearField("metadata_props")
            node.ClearField("doc_string")
        del graph.input[:], graph.output[:], graph.value_info[:]
        shape: list[str | int] = ["tiles", self.input_px, self.input_px, 3]
        graph.input.append(helper.make_tensor_value_info("tiles", TensorProto.UINT8, shape))
        graph.output.append(
            helper.make_tensor_value_info("features", TensorProto.FLOAT, ["tiles", self.width])
        )
        return model


def _get_inputs(model: onnx.ModelProto) -> list[Any]:
    """Older exporters list the weights as inputs too."""
    constant_names = {tensor.name for tensor in model.graph.initializer}
    return [item for item in model.graph.input if item.name not in constant_names]


def _get_input_size(model: onnx.ModelProto, stated_px: int | None) -> int:
    types = [item.type.tensor_type for item in _get_inputs(model)]
    shapes = [[axis.dim_value or None for axis in item.shape.dim] for item in types]
    match shapes:
        case [[None, 3 | None, height, width]] if types[0].elem_type == TensorProto.FLOAT:
            sizes = {int(size) for size in (height, width, stated_px) if size}
            if len(sizes) != 1:
                raise ValueError(
                    f"its input has the shape {shapes[0]}, and --input-px is {stated_px}; "
                    "together they must give one side of a square"
                )
            return sizes.pop()
    raise ValueError(
        "it must have one float32 input, (n, 3, side, side), with a dynamic batch size n, and has "
        + ", ".join(map(helper.printable_value_info, _get_inputs(model)))
    )


def _compute_token_weights(shape: tuple[int, ...], pooling: TokenPooling | None) -> Floats | None:
    """Return the matrix, (parts, tokens), that pools an output of `shape`; None for features.

    The patches are the largest square number of tokens. The class token and registers precede them.
    """
    is_vector = len(shape) in (2, 4) and math.prod(shape[2:]) == 1
    if is_vector and not pooling:
        return None
    if len(shape) != 3 or not pooling:
        raise ValueError(
            f"it outputs {shape[1:]} for each tile; expected one vector without --pooling, or "
            "(tokens, width) with --pooling cls, mean or cls+mean"
        )
    patch_count = math.isqrt(shape[1]) ** 2
    if patch_count == shape[1] and pooling != "mean":
        raise ValueError(f"its {shape[1]} tokens include no class token; use --pooling mean")
    indices = np.arange(shape[1])
    rows = {"cls": indices == 0, "mean": (indices >= shape[1] - patch_count) / patch_count}
    return np.array([rows[part] for part in pooling.split("+")], np.float32)
