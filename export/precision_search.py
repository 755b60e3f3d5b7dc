"""The search for an int8 graph that passes the parity gate, with its worst layers in float32."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from stainline.engine.bundle.manifest import (
    MAX_FEATURE_ERROR,
    MAX_PROBABILITY_ERROR,
    GraphEntry,
    Parity,
)
from stainline.engine.common.arrays import Floats, Pixels
from stainline.engine.common.choices import Precision
from stainline.engine.inference.runners import CpuRuntime, Runner
from stainline.export.parity_gate import ParityGate
from stainline.export.quantisation.graph_editor import GraphEditor
from stainline.export.quantisation.prefix_tokens import split_prefix_tokens
from stainline.export.quantisation.token_int8 import TokenLayer, build_token_graph, fit_token_layers

log = logging.getLogger(__name__)

_PROBE_TILE_COUNT = 4
_MIN_SPEEDUP = 1.1
_MAX_WEIGHT_BYTES = 2_100_000_000
_MAX_GROUP_COUNT = 48
"""Layers are ranked in at most this many groups, because each group needs a compilation."""
_TARGET_ERROR_RATIO = 0.9
"""Each step aims at this fraction of the gate's limits."""


def search_int8_graph(
    source: onnx.ModelProto,
    tiles: Pixels,
    gate: ParityGate,
    directory: Path,
    entries: Mapping[Precision, GraphEntry],
) -> GraphEntry:
    """Return the int8 entry for the bundle in `directory`, whose graphs so far are `entries`.

    If `entries["int8"]` failed the gate, its file is replaced by a graph that passes, provided that
    this is faster than each precision that `auto` could otherwise select.
    """
    runtime = CpuRuntime.from_backend()
    passed = [name for name, entry in entries.items() if entry.parity and entry.parity.passed]
    if "int8" in passed:
        return entries["int8"]
    baselines = [
        runtime.load_graph(directory / entries[name].file, name)
        for name in passed
        if name in runtime.fast_precisions
    ]
    editor = GraphEditor(source)
    split_prefix_tokens(editor, tiles)
    float_graph, layers = editor.build_model(), list(fit_token_layers(editor, tiles))
    probe_tiles = tiles[:: -(-len(tiles) // _PROBE_TILE_COUNT)]
    layer_count, noise_by_name = len(layers), dict[str, float]()
    while layers:
        graph = build_token_graph(float_graph, layers)
        # A ViT's graph also keeps its float32 weights, for the class token.
        if sum(len(tensor.raw_data) for tensor in graph.graph.initializer) > _MAX_WEIGHT_BYTES:
            log.info("Omitting int8 by token, because the graph would exceed 2 GB")
            break
        speedup = measure_speedup(_load_graph(graph), baselines, probe_tiles)
        summary = f"int8 by token in {len(layers)} of {layer_count} layers ({speedup:.2f}x speed)"
        if speedup < _MIN_SPEEDUP:
            log.info("%s is too slow to keep", summary)
            break
        parity = gate.measure_parity(graph.SerializeToString(), "int8")
        assert parity
        log.info("%s: %s", summary, parity)
        if parity.passed:
            onnx.save(graph, directory / entries["int8"].file)
            return GraphEntry(entries["int8"].file, parity)
        noise_by_name = noise_by_name or _measure_noise(float_graph, layers, probe_tiles)
        layers = _select_layers(layers, noise_by_name, parity)
    return entries["int8"]


def measure_speedup(runner: Runner, baselines: list[Runner], tiles: Pixels) -> float:
    """Compare the CPU time of `runner` with that of the fastest of `baselines`."""

    def measure_seconds(timed_runner: Runner) -> float:
        start_s = time.process_time()
        timed_runner(tiles)
        return time.process_time() - start_s

    rounds = [[measure_seconds(r) for r in (runner, *baselines)] for _ in range(3)]
    runner_s, *baselines_s = np.min(rounds, axis=0)
    return float(min(baselines_s) / runner_s)


def _measure_noise(
    float_graph: onnx.ModelProto, layers: list[TokenLayer], tiles: Pixels
) -> dict[str, float]:
    """Return the squared error of the features that each layer causes if it alone is int8."""

    def encode_tiles(int8_layers: list[TokenLayer]) -> Floats:
        return _load_graph(build_token_graph(float_graph, int8_layers))(tiles)[0]

    expected, noise_by_name = encode_tiles([]), dict[str, float]()
    group_size = -(-len(layers) // _MAX_GROUP_COUNT)
    for start in range(0, len(layers), group_size):
        group = layers[start : start + group_size]
        noise = float(np.square(encode_tiles(group) - expected).sum()) / len(group)
        noise_by_name |= {layer.name: noise for layer in group}
    return noise_by_name


def _select_layers(
    layers: list[TokenLayer], noise_by_name: Mapping[str, float], parity: Parity
) -> list[TokenLayer]:
    """Drop the layers with the most noise per multiplication, assuming that squared errors add."""
    error_ratio = max(
        parity.feature_error / MAX_FEATURE_ERROR,
        (parity.probability_error or 0) / MAX_PROBABILITY_ERROR,
    )
    ranked = sorted(layers, key=lambda x: noise_by_name[x.name] / x.multiplication_count)
    cumulative_noise = np.cumsum([noise_by_name[layer.name] for layer in ranked])
    max_noise = cumulative_noise[-1] * (_TARGET_ERROR_RATIO / error_ratio) ** 2
    return ranked[: np.count_nonzero(cumulative_noise < max_noise)]


def _load_graph(graph: onnx.ModelProto) -> Runner:
    return CpuRuntime.from_backend().load_graph(graph.SerializeToString(), "int8")
