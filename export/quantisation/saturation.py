"""int8 weights for kernels that saturate.

Without VNNI, x86 adds the uint8-by-int8 products of input channels 2i and 2i + 1 in 16 bits, with
saturation. Limiting the sum of each such pair of weights prevents that, and gives finer steps than
limiting each weight to 7 bits.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from onnx import parser

from stainline.engine.common.arrays import Floats
from stainline.engine.inference.runners import CpuRuntime
from stainline.export.quantisation.rounding import LinearLayer

UNLIMITED_PAIR_SUM = 2 * 127

_CHANNEL_COUNT = 64
_PROBE_GRAPH = f"""
<ir_version: 10, opset_import: ["" : 19]>
probe (float[1, {_CHANNEL_COUNT}, 8, 8] input) => (float[1, 2, 8, 8] output)
<
    float scale = {{1}}, uint8 input_zero = {{0}}, int8 weight_zero = {{0}},
    int8[2, {_CHANNEL_COUNT}, 1, 1] weights = {{{", ".join(["127"] * 2 * _CHANNEL_COUNT)}}}
>
{{
    input_steps = QuantizeLinear(input, scale, input_zero)
    real_input = DequantizeLinear(input_steps, scale, input_zero)
    real_weights = DequantizeLinear(weights, scale, weight_zero)
    output = Conv(real_input, real_weights)
}}
"""


@cache
def find_max_pair_sum() -> int:
    """Return the largest sum of two weights with which a convolution is exact here."""
    runner = CpuRuntime.from_backend().load_graph(
        parser.parse_model(_PROBE_GRAPH).SerializeToString(), "int8"
    )
    [output] = runner(np.full((1, _CHANNEL_COUNT, 8, 8), 255, np.float32))
    is_exact = np.allclose(output, 255 * 127 * _CHANNEL_COUNT)
    return UNLIMITED_PAIR_SUM if is_exact else compute_max_pair_sum(max_level=255)


def compute_max_pair_sum(*, max_level: int) -> int:
    return (2**15 - 1) // max_level


def compute_weight_scales(linear: LinearLayer, max_pair_sum: int) -> Floats:
    """Return the quantisation step of each output."""
    scales = np.abs(linear.weights).max(axis=0) / _get_max_weight(linear, max_pair_sum)
    pair_sums = np.abs(_view_pairs(linear, linear.weights).sum(axis=1))
    return np.maximum(scales, pair_sums.max(axis=(0, 1), initial=0) / max_pair_sum).clip(min=1e-6)


def round_to_int8(
    linear: LinearLayer, max_pair_sum: int
) -> tuple[NDArray[np.int8], Floats, Floats | None]:
    """Return the weights in steps, (inputs, outputs), each output's step, and the bias."""
    scales, limit = (
        compute_weight_scales(linear, max_pair_sum),
        _get_max_weight(linear, max_pair_sum),
    )
    weights, bias = linear.round_parameters(
        lambda values: np.round(values / scales).clip(-limit, limit) * scales, exact_bias=True
    )
    steps = np.ascontiguousarray(np.round(weights / scales))
    # Rounding can move a pair slightly past its limit.
    first, second = _view_pairs(linear, steps).swapaxes(0, 1)
    second.clip(-max_pair_sum - first, max_pair_sum - first, out=second)
    return steps.astype(np.int8), scales, bias


def _count_channels(linear: LinearLayer) -> int:
    return linear.stored_shape[int(linear.layer.is_conv)]


def _get_max_weight(linear: LinearLayer, max_pair_sum: int) -> int:
    """With an odd channel count, which weights form a pair depends on the runtime."""
    return max_pair_sum // 2 if _count_channels(linear) % 2 else 127


def _view_pairs(linear: LinearLayer, weights: Floats) -> Floats:
    """Return `weights` as (channel pairs, 2, kernel positions, outputs)."""
    channel_count = _count_channels(linear)
    by_channel = weights.reshape(channel_count, -1, weights.shape[-1])
    return by_channel[: channel_count // 2 * 2].reshape(-1, 2, *by_channel.shape[1:])
