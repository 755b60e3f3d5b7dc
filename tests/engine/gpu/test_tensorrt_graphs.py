"""The exported graphs follow TensorRT's rules, and the real TensorRT-RTX builds their plans."""

import re
from collections import Counter
from unittest import mock

import numpy as np
import onnx
import pytest
import tensorrt_double
import timm
import torch
from onnx import numpy_helper

from stainline.engine.bundle.loader import Bundle
from stainline.engine.gpu.runner import ENCODER_BATCH_SIZES
from stainline.engine.gpu.tensorrt import TensorRtRtxBackend
from stainline.engine.inference.encoder import compute_relative_error
from stainline.export.graphs import export_encoder_graph
from stainline.export.quantisation import half_precision, int8, rounding
from stainline.models.encoders.pretrained import TileEncoder


@pytest.fixture
def rtx_library(find_nvidia_package, monkeypatch):
    monkeypatch.syspath_prepend(find_nvidia_package("tensorrt_rtx"))


@pytest.fixture(scope="module")
def resnet50_graphs(tmp_path_factory, scene):
    """A directory with the graphs of a ResNet-50 with random weights."""
    torch.manual_seed(0)
    network = timm.create_model("resnet50", num_classes=0, zero_init_last=False)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.normal_(module.bias, std=0.1)  # The exporter omits a bias of zero.
    source = export_encoder_graph(TileEncoder("resnet50", network, digest=None, licence=""))
    # Error feedback takes most of the time, and does not change a graph's structure.
    with mock.patch.object(rounding, "_round_with_feedback", lambda w, _, nearest: nearest(w)):
        cpu_graph, gpu_graph = int8.convert_to_int8(source, scene[None, :224, :224])
    directory = tmp_path_factory.mktemp("resnet50")
    onnx.save(half_precision.convert_to_float16(source), directory / "fp16.onnx")
    onnx.save(cpu_graph, directory / "int8.onnx")
    onnx.save(gpu_graph, directory / "int8-gpu.onnx")
    return directory


def build_plan(graph):
    return TensorRtRtxBackend()._build_plan(graph, (256, 224, 224, 3), "sm_89", gpu=None)


def count_convolution_input_types(plan):
    """Count the convolutions by their input's declared type. A plan lists both as text."""
    types = dict(re.findall(rb'\n  tensor=\{[^\n]* name="([^"]+)"[^\n]* type=(\w+)', plan))
    inputs = re.findall(rb'\n  corrltn=\{[^\n]*? input=\{"([^"]+)"', plan)
    return Counter(types[name].decode() for name in inputs if name in types)


def find_fusion_violations(path):
    """Yield an int8 graph's violations of TensorRT's rules for Q/DQ and for fusing convolutions."""
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    producers = {name: node.op_type for node in graph.node for name in node.output}
    for node in graph.node:
        input_types = [producers.get(name) for name in node.input]
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero_point = (constants[name] for name in node.input[1:])
            if zero_point.dtype != np.int8 or zero_point.any():
                yield "not signed and symmetric"
            if not (scale > 0).all():
                yield "scale not positive"
            weights = constants.get(node.input[0])
            if scale.shape != (() if weights is None else weights.shape[:1]):
                yield "not by tensor for activations and by output channel for weights"
        elif node.op_type == "Conv":
            if input_types != ["DequantizeLinear", "DequantizeLinear", None]:
                yield "convolution without quantised input and weights, or with a quantised bias"
            if sum(node.output[0] in consumer.input for consumer in graph.node) != 1:
                yield "convolution with several consumers"
        elif (
            node.op_type == "Add"
            and "Conv" in input_types
            and "DequantizeLinear" not in input_types
        ):
            yield "residual whose skip input is not quantised"


def test_resnet50_int8_graph_follows_the_fusion_rules(resnet50_graphs):
    assert not set(find_fusion_violations(resnet50_graphs / "int8-gpu.onnx"))
    assert set(find_fusion_violations(resnet50_graphs / "int8.onnx")) == {
        "not signed and symmetric"
    }


def test_tensorrt_rtx_builds_resnet50_in_float16(rtx_library, resnet50_graphs):
    plan = build_plan(resnet50_graphs / "fp16.onnx")
    assert set(count_convolution_input_types(plan)) == {"half"}


def test_tensorrt_rtx_builds_resnet50_with_only_int8_convolutions(rtx_library, resnet50_graphs):
    plan = build_plan(resnet50_graphs / "int8-gpu.onnx")
    assert count_convolution_input_types(plan) == {"int8": 53 - 4}, "4 projections are fused"
    lower_bounds = {float.fromhex(text.decode()) for text in re.findall(rb"= (-0x\S+)f;", plan)}
    assert lower_bounds == {-128}, "shifted activations need the kernels to saturate at -128"


def test_build_for_a_target_needs_no_gpu(tmp_path, rtx_library, run_cli, bundle, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    run_cli("build", bundle, "--for", "sm_89")
    plans = {file.read_bytes() for file in tmp_path.glob("stainline/*.plan")}
    assert len(plans) == 3 * len(ENCODER_BATCH_SIZES)


def test_gate_measures_the_int8_graph_without_integer_kernels(bundle):
    loaded = Bundle.from_directory(bundle)
    entry, answers = loaded.manifest.encoder.gpu_int8, loaded.known_answers
    [features] = tensorrt_double.load_graph(bundle / entry.file)(answers["tiles"])
    error = compute_relative_error(features, answers["features"])
    assert entry.parity.known_answer_error == pytest.approx(error, rel=0.1)
    assert entry.parity.measured_on.endswith("widened to float32")
