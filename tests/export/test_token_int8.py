"""int8 with a scale for each token, and the search for the layers that need float32."""

import numpy as np
import onnx
import pytest
import timm
import torch

from stainline.engine.bundle.manifest import GraphEntry, Parity
from stainline.engine.common.optional_imports import get_openvino_core
from stainline.engine.inference import openvino_rewrites
from stainline.engine.inference.encoder import compute_relative_error
from stainline.engine.inference.runners import CpuRuntime
from stainline.export import precision_search
from stainline.export.graphs import export_encoder_graph
from stainline.export.parity_gate import ParityGate
from stainline.export.quantisation.graph_editor import GraphEditor
from stainline.export.quantisation.prefix_tokens import split_prefix_tokens
from stainline.export.quantisation.token_int8 import build_token_graph, fit_token_layers
from stainline.models.encoders.pretrained import TileEncoder

INPUT_PX = 48


@pytest.fixture(scope="module")
def tiles(scene):
    return np.stack([scene[n : n + INPUT_PX, n : n + INPUT_PX] for n in range(0, 1200, 50)])


def create_encoder(architecture, **options):
    torch.manual_seed(0)
    overlay = {"input_size": (3, INPUT_PX, INPUT_PX)}
    network = timm.create_model(
        architecture, num_classes=0, pretrained_cfg_overlay=overlay, **options
    )
    return TileEncoder("small", network, licence="")


@pytest.fixture(scope="module")
def vit():
    """An encoder with an outlier channel, and its graph."""
    sizes = {"img_size": INPUT_PX, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2}
    encoder = create_encoder("vit_small_patch14_reg4_dinov2", init_values=1.0, **sizes)
    for block in encoder.network.blocks:
        block.attn.qkv.weight *= 3
        block.norm1.weight[0] *= 100
        block.attn.qkv.weight[:, 0] /= 100
    return encoder, export_encoder_graph(encoder)


def run_graph(model, tiles, backend="openvino"):
    return CpuRuntime.from_backend(backend).load_graph(model.SerializeToString(), "int8")(tiles)[0]


def count_int8_layers(model):
    return [node.op_type for node in model.graph.node].count("QuantizeLinear")


def test_splitting_prefix_tokens_keeps_the_features(vit, tiles):
    encoder, graph = vit
    editor = GraphEditor(graph)
    split_prefix_tokens(editor, tiles)
    names = [layer.node.output[0] for layer in editor.iter_layers()]
    assert sum(name.endswith("_prefix") for name in names) == 12
    assert sum(name.endswith("_patches") for name in names) == 9, "the last block needs only qkv"
    actual = run_graph(editor.build_model(), tiles)
    assert compute_relative_error(actual, encoder.encode_tiles(tiles)) < 1e-3


@pytest.mark.parametrize("speedup", [1.5, 1.0])
def test_the_search_raises_the_worst_layer_and_keeps_only_a_faster_graph(
    tmp_path, monkeypatch, vit, tiles, speedup
):
    encoder, graph = vit

    def fit_with_one_bad_layer(*arguments):
        layers = list(fit_token_layers(*arguments))
        layers[7].bias[::2] += 1
        return layers

    monkeypatch.setattr(precision_search, "fit_token_layers", fit_with_one_bad_layer)
    monkeypatch.setattr(precision_search, "measure_speedup", lambda *_: speedup)
    entries = {
        "fp32": GraphEntry("fp32.onnx", Parity(0, None, 0, "")),
        "int8": GraphEntry("int8.onnx", Parity(0.5, None, 0.5, "")),
    }
    for entry in entries.values():
        onnx.save(graph, tmp_path / entry.file)
    gate = ParityGate(encoder, [], np.split(tiles, 2), tiles[:1])
    entry = precision_search.search_int8_graph(graph, tiles[::2], gate, tmp_path, entries)
    stored = onnx.load(tmp_path / entry.file)
    if speedup == 1:
        assert (entry, count_int8_layers(stored)) == (entries["int8"], 0)
        return
    assert entry.parity.passed and entry.parity == gate.measure_parity(
        tmp_path / entry.file, "int8"
    )
    assert count_int8_layers(stored) == 8
    for backend in ("openvino", "onnxruntime"):
        actual = run_graph(stored, tiles[1::2], backend)
        assert compute_relative_error(actual, encoder.encode_tiles(tiles[1::2])) < 0.02

    monkeypatch.setattr(openvino_rewrites, "_lacks_vnni", lambda: True)
    model = get_openvino_core().read_model(tmp_path / entry.file)
    assert openvino_rewrites.optimise_encoder(model)
    assert [node.get_type_name() for node in model.get_ops()].count("Convolution") == 1 + 8


def test_the_speedup_is_relative_to_the_fastest_baseline():
    def create_runner(size):
        return lambda _: sum(range(size))

    baselines = [create_runner(1_600_000), create_runner(400_000)]
    assert 2 < precision_search.measure_speedup(create_runner(100_000), baselines, None) < 8


@pytest.mark.parametrize("conv_mlp", [False, True])
def test_feature_maps_are_quantised_without_overflow(tiles, conv_mlp):
    sizes = {"depths": (1, 1, 1, 1), "dims": (16, 16, 16, 16), "ls_init_value": 1.0}
    encoder = create_encoder("convnext_atto", conv_mlp=conv_mlp, **sizes)
    for stage in encoder.network.stages:
        stage.blocks[0].mlp.fc1.weight *= 10  # Reaches the minimum of GELU.
    graph = export_encoder_graph(encoder)
    layers = list(fit_token_layers(GraphEditor(graph), tiles[::2]))
    assert [layer.is_signed for layer in layers] == [True, False] * 2, "small maps stay in float32"
    for layer in layers:
        pair_sums = layer.weights[::2].astype(int) + layer.weights[1::2]
        assert 2**14 < 200 * np.abs(pair_sums).max() < 2**15
    actual = run_graph(build_token_graph(graph, layers), tiles[1::2])
    assert 1e-5 < compute_relative_error(actual, encoder.encode_tiles(tiles[1::2])) < 0.01
