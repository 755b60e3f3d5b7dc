"""The graph rewrites for int8 preserve the output and reduce the quantisation error."""

import os
import platform
import subprocess
import sys

import numpy as np
import onnx
import pytest
import timm
import torch

from stainline.engine.inference.encoder import compute_relative_error
from stainline.engine.inference.runners import CpuRuntime
from stainline.export.graphs import export_encoder_graph
from stainline.export.quantisation import int8
from stainline.export.quantisation.equalisation import equalise_channels
from stainline.export.quantisation.graph_editor import GraphEditor
from stainline.export.quantisation.projections import fuse_projections
from stainline.models.encoders.pretrained import TileEncoder


@pytest.fixture(scope="module")
def graph():
    """A small bottleneck ResNet whose inner channels differ in scale by up to 30 times."""
    torch.manual_seed(0)
    sizes = {"layers": (2, 1, 1, 1), "channels": (8, 8, 16, 16), "zero_init_last": False}
    network = timm.create_model("resnet26", num_classes=0, **sizes)
    with torch.no_grad():
        for block in network.modules():
            if isinstance(block, timm.models.resnet.Bottleneck):
                gains = 30 ** -torch.rand(block.bn1.num_features)
                block.bn1.weight *= gains
                block.conv2.weight /= gains[:, None, None]
            elif isinstance(block, torch.nn.BatchNorm2d):
                block.bias.normal_(std=0.002)
    return export_encoder_graph(TileEncoder("small", network, digest=None, licence=""))


@pytest.fixture(scope="module")
def tiles(scene):
    return np.stack([scene[n : n + 224, n : n + 224] for n in range(0, 1200, 100)])


@pytest.fixture(scope="module")
def int8_graphs(graph, tiles):
    return int8.convert_to_int8(graph, tiles[::2])


def run_graph(model, tiles, backend="openvino", precision="fp32"):
    runner = CpuRuntime.from_backend(backend).load_graph(model.SerializeToString(), precision)
    return runner(tiles)[0]


def test_the_rewrites_are_exact(graph, tiles):
    editor = GraphEditor(graph)
    equalise_channels(editor, tiles)
    assert int8._centre_input_levels(editor)
    fuse_projections(editor, int8._calibrate_ranges(editor, tiles))
    assert [node.op_type for node in editor.nodes].count("Concat") == 4
    error = compute_relative_error(run_graph(editor.build_model(), tiles), run_graph(graph, tiles))
    assert error < 1e-3, "only the colour of the padding is rounded"


def test_equalisation_halves_the_error_on_both_backends(monkeypatch, graph, tiles, int8_graphs):
    expected = run_graph(graph, tiles)
    monkeypatch.setattr(int8, "equalise_channels", lambda *_: None)
    unequalised, _ = int8.convert_to_int8(graph, tiles[::2])
    baseline_error = compute_relative_error(
        run_graph(unequalised, tiles, precision="int8"), expected
    )
    for backend in ("openvino", "onnxruntime"):
        error = compute_relative_error(run_graph(int8_graphs[0], tiles, backend, "int8"), expected)
        assert error < min(baseline_error / 2, 0.01)


def test_shifted_activations_reduce_the_signed_graphs_error(monkeypatch, graph, tiles, int8_graphs):
    monkeypatch.setattr(int8, "shift_activations", lambda *_: set())
    _, unshifted = int8.convert_to_int8(graph, tiles[::2])
    expected = run_graph(graph, tiles)
    error, baseline_error = (
        compute_relative_error(run_graph(int8.convert_to_float_arithmetic(model), tiles), expected)
        for model in (int8_graphs[1], unshifted)
    )
    assert error < min(0.8 * baseline_error, 0.01)
    relu_count = [node.op_type for node in int8_graphs[1].graph.node].count("Relu")
    assert relu_count == 5 + 1, "one before each padded convolution, and one before the pooling"


_SATURATION_SCRIPT = """
import numpy as np, onnx
from stainline.engine.inference.runners import CpuRuntime
from stainline.export.quantisation import int8

graph, tiles = onnx.load("fp32.onnx"), np.load("tiles.npy")
for name in ("detected", "full-range"):
    model = int8.convert_to_int8(graph, tiles[::2])[0].SerializeToString()
    np.save(name, CpuRuntime.from_backend().load_graph(model, "int8")(tiles)[0])
    int8.find_max_pair_sum = lambda: int8.UNLIMITED_PAIR_SUM
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 kernels saturate")
def test_int8_does_not_saturate_without_vnni(tmp_path, graph, tiles):
    """oneDNN reads its instruction set limit once, so this needs a new process."""
    onnx.save(graph, tmp_path / "fp32.onnx")
    np.save(tmp_path / "tiles.npy", tiles)
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    command = [sys.executable, "-c", _SATURATION_SCRIPT]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    error, saturated_error = (
        compute_relative_error(np.load(tmp_path / f"{name}.npy"), run_graph(graph, tiles))
        for name in ("detected", "full-range")
    )
    assert error < 0.01 < saturated_error
