"""How far an encoder's precision may move a probability from its float32 value."""

import math

from stainline.engine.bundle.manifest import MAX_PROBABILITY_ERROR, GraphEntry, Manifest

_LARGE_BAG_TILE_COUNT = 128
"""Twice the most tiles of one input that the parity gate measures on."""
_MAX_SMALL_BAG_FACTOR = 4.0
_UNMEASURED_INT8_ERROR = 0.05


def estimate_score_error(
    manifest: Manifest, precision: str, *, on_cpu: bool, tile_count: int = _LARGE_BAG_TILE_COUNT
) -> float:
    """Return the bound for a bag of `tile_count` tiles, which is 0 at float32.

    It is twice the worst error that export measured, because export sees few inputs. Saturated
    probabilities hardly move, so it is at least the features' error and the gate's limit. Rounding
    errors average out over a bag, so it is larger for a small bag. A `whole-bag` head is not a
    mean over tiles, so it always gets the bound of the smallest bag.
    """
    if precision in ("", "fp32"):  # Empty for another tool's features, which are taken as given.
        return 0.0
    graph = find_graph(manifest, precision, on_cpu=on_cpu)
    if parity := graph and graph.parity:
        probability_error = parity.probability_error or 0
        error = max(2 * probability_error, parity.feature_error, MAX_PROBABILITY_ERROR)
    else:
        error = _UNMEASURED_INT8_ERROR if precision == "int8" else 2 * MAX_PROBABILITY_ERROR
    if any(target.pooling == "whole-bag" for target in manifest.targets):
        return error * _MAX_SMALL_BAG_FACTOR
    small_bag_factor = math.sqrt(_LARGE_BAG_TILE_COUNT / max(tile_count, 1))
    return error * min(max(small_bag_factor, 1.0), _MAX_SMALL_BAG_FACTOR)


def find_graph(manifest: Manifest, precision: str, *, on_cpu: bool) -> GraphEntry | None:
    if not (entry := manifest.encoder):
        return None
    if precision == "int8" and not on_cpu:
        return entry.gpu_int8
    return next((graph for name, graph in entry.precisions.items() if name == precision), None)
