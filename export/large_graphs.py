"""Encoder graphs above protobuf's limit of 2 GB, which keep their weights in a second file."""

import hashlib
import math
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from stainline.export.quantisation.half_precision import convert_to_float16

MAX_EMBEDDED_VALUES = 500_000_000
_MIN_EXTERNAL_VALUES = 4096
_ALIGNMENT_BYTES = 4096


def is_large_graph(model: onnx.ModelProto) -> bool:
    return sum(math.prod(tensor.dims) for tensor in model.graph.initializer) > MAX_EMBEDDED_VALUES


def save_large_graph(model: onnx.ModelProto, path: Path, *, as_float16: bool) -> None:
    """Write the float32 graph `model` to `path`, and its weights to `<stem>-<hash>.data`.

    The conversion to float16 runs on a graph with a placeholder for each weight. The weights then
    take their placeholders' types one at a time, so that memory never holds a second copy of them.
    """
    graph = model.graph
    weights = {t.name: t for t in graph.initializer if math.prod(t.dims) >= _MIN_EXTERNAL_VALUES}
    constants = [
        helper.make_tensor(t.name, t.data_type, [1], [0]) if t.name in weights else t
        for t in graph.initializer
    ]
    outline = helper.make_graph(graph.node, graph.name, graph.input, graph.output, constants)
    converted = helper.make_model(
        outline, opset_imports=model.opset_import, ir_version=model.ir_version
    )
    if as_float16:
        converted = convert_to_float16(converted)
    placeholders = [tensor for tensor in converted.graph.initializer if tensor.name in weights]
    digest, extents = hashlib.sha256(), []
    with path.with_suffix(".data").open("wb") as file:
        for tensor in placeholders:
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            values = np.ascontiguousarray(numpy_helper.to_array(weights[tensor.name]), dtype)
            file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
            extents.append({"offset": file.tell(), "length": values.nbytes})
            file.write(values)
            digest.update(values)
    # With the hash in the name, the graph's own hash identifies it, as TensorRT's cache assumes.
    data_path = path.with_name(f"{path.stem}-{digest.hexdigest()[:16]}.data")
    path.with_suffix(".data").rename(data_path)
    for tensor, extent in zip(placeholders, extents, strict=True):
        reference = TensorProto(
            name=tensor.name,
            data_type=tensor.data_type,
            dims=weights[tensor.name].dims,
            data_location=TensorProto.EXTERNAL,
        )
        for key, value in {"location": data_path.name, **extent}.items():
            reference.external_data.add(key=key, value=str(value))
        tensor.CopyFrom(reference)
    path.write_bytes(converted.SerializeToString())
