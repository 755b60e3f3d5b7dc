"""PyTorch modules as ONNX graphs."""

import logging
import warnings
from collections.abc import Sequence
from typing import cast

import onnx
import torch
from torch import Tensor, nn

from stainline.export.onnx_encoder import OPSET
from stainline.models.encoders.pretrained import TileEncoder
from stainline.models.heads.base import TileHead


def export_encoder_graph(encoder: TileEncoder) -> onnx.ModelProto:
    tiles = torch.zeros(2, encoder.input_px, encoder.input_px, 3, dtype=torch.uint8)
    return export_graph(encoder, tiles, "tiles", ["features"])


def export_heads_graph(heads: Sequence[TileHead]) -> onnx.ModelProto:
    """Export the heads' per-tile outputs, each with the shape (tiles, folds, ...)."""
    features = torch.zeros(2, heads[0].width)
    return export_graph(_TileOutputStack(heads), features, "features", heads[0].OUTPUTS)


class _TileOutputStack(nn.Module):
    def __init__(self, heads: Sequence[TileHead]) -> None:
        super().__init__()
        self.heads = nn.ModuleList(heads)

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        by_fold = [cast(TileHead, head).compute_tile_outputs(features) for head in self.heads]
        return tuple(torch.stack(output, dim=1) for output in zip(*by_fold, strict=True))


def export_graph(
    module: nn.Module,
    example_input: Tensor,
    input_name: str,
    output_names: list[str],
    dynamic_axis_count: int = 1,
) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module.eval(),
            (example_input,),
            input_names=[input_name],
            output_names=output_names,
            dynamic_shapes=(dict(enumerate(("tiles", "height", "width")[:dynamic_axis_count])),),
            opset_version=OPSET,
            verbose=False,
        )
    assert program
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")  # Stack traces, with the exporting machine's paths.
    return model
