"""A transformer head in NumPy, in memory that is linear in the tile count.

Each tile attends to every other, so the head has no per-tile graph. Its attention matrices would
take 80 GB for 50,000 tiles; they are computed in blocks instead, and never stored.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from stainline.engine.common.arrays import Floats
from stainline.engine.inference.pooling import softmax

type BlockMapper = Callable[[Callable[[slice], Floats], Iterable[slice]], Iterable[Floats]]
"""Like `map`: applies a function to each block of rows, and yields the results in order."""

_BLOCK_ROW_COUNT = 256
_BLOCK_KEY_COUNT = 256
_LAYER_NORM_EPSILON = 1e-5


def concatenate_blocks(
    function: Callable[[slice], Floats], row_count: int, map_blocks: BlockMapper, axis: int = 0
) -> Floats:
    """Apply `function` to consecutive slices of `row_count` rows, and join the results."""
    starts = range(0, row_count, _BLOCK_ROW_COUNT)
    blocks = (slice(start, min(start + _BLOCK_ROW_COUNT, row_count)) for start in starts)
    return np.concatenate(list(map_blocks(function, blocks)), axis=axis)


class TransformerEnsemble:
    """The folds in a `heads-<i>.safetensors`, with the keys of `models.heads.transformer`."""

    def __init__(self, weights_path: Path) -> None:
        weights = load_file(weights_path)
        fold_count = sum(name.endswith(".class_token") for name in weights)
        self._folds = [_TransformerFold(weights, f"{index}.") for index in range(fold_count)]

    def compute_bag_outputs(
        self, features: Floats, map_blocks: BlockMapper
    ) -> tuple[Floats, Floats]:
        """Return the logits, (folds, classes), and each tile's unnormalised attention."""
        outputs = [fold(features[None], map_blocks) for fold in self._folds]
        logits, attention = (np.concatenate(output) for output in zip(*outputs, strict=True))
        return logits, attention.mean(axis=0)

    def compute_tile_logits(self, features: Floats) -> Floats:
        """Return (tiles, folds, classes) logits, with each tile as a bag of its own."""
        return np.stack([fold(features[:, None], map)[0] for fold in self._folds], axis=1)


class _TransformerFold:
    def __init__(self, weights: dict[str, Floats], prefix: str) -> None:
        self._weights = {
            k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)
        }
        self._layer_count = sum(name.endswith(".qkv.weight") for name in self._weights)
        self._norm_count = sum(name.startswith("norms.") for name in self._weights) // 2

    def __call__(self, bags: Floats, map_blocks: BlockMapper) -> tuple[Floats, Floats]:
        """Map (bags, tiles, width) features to (bags, classes) logits and (bags, tiles) attention.

        The attention is that of the class token, summed over the layers and the attention heads.
        """

        def embed_tiles(rows: slice) -> Floats:
            values = self._apply_linear("projection", bags[:, rows].astype(np.float32))
            return _apply_gelu(values) if self._weights["uses_gelu"] else values.clip(0)

        class_tokens = np.tile(self._weights["class_token"], (len(bags), 1, 1))
        tokens = concatenate_blocks(embed_tiles, bags.shape[1], map_blocks, axis=1)
        tokens, attention = np.concatenate([class_tokens, tokens], axis=1), np.zeros(bags.shape[:2])
        for index in range(self._layer_count):
            tokens, class_attention = self._apply_layer(index, tokens, map_blocks)
            attention += class_attention[:, 1:]
        output = tokens[:, 0]
        for index in range(self._norm_count):
            output = self._apply_norm(f"norms.{index}", output)
        return self._apply_linear("classifier", output), attention

    def _apply_layer(
        self, index: int, tokens: Floats, map_blocks: BlockMapper
    ) -> tuple[Floats, Floats]:
        """Return the next tokens, and the class token's attention to each of `tokens`."""
        layer, head_count = f"layers.{index}", int(self._weights["head_count"])

        def project_tokens(rows: slice) -> Floats:
            normalised = self._apply_norm(f"{layer}.norm1", tokens[:, rows])
            values = self._apply_linear(f"{layer}.qkv", normalised)
            values = values.reshape(*values.shape[:2], 3, head_count, -1)
            return np.ascontiguousarray(values.transpose(2, 0, 3, 1, 4))

        queries, keys, values = concatenate_blocks(project_tokens, tokens.shape[1], map_blocks, 3)
        queries *= queries.shape[-1] ** -0.5

        def update_tokens(rows: slice) -> Floats:
            context = _compute_context(queries[:, :, rows], keys, values).swapaxes(1, 2)
            context = context.reshape(*context.shape[:2], -1)
            result = tokens[:, rows] + self._apply_linear(f"{layer}.merge", context)
            hidden = self._apply_linear(f"{layer}.fc1", self._apply_norm(f"{layer}.norm2", result))
            return result + self._apply_linear(f"{layer}.fc2", _apply_gelu(hidden))

        # Only the class token is read after the last layer.
        row_count = tokens.shape[1] if index + 1 < self._layer_count else 1
        scores = (queries[:, :, :1] @ keys.mT)[:, :, 0].astype(np.float64)
        updated = concatenate_blocks(update_tokens, row_count, map_blocks, axis=1)
        return updated, softmax(scores, axis=2).sum(axis=1)

    def _apply_linear(self, name: str, values: Floats) -> Floats:
        rows = values.reshape(-1, values.shape[-1]) @ self._weights[f"{name}.weight"].T
        return (rows + self._weights[f"{name}.bias"]).reshape(*values.shape[:-1], -1)

    def _apply_norm(self, name: str, values: Floats) -> Floats:
        centred = values - values.mean(axis=-1, keepdims=True)
        std = np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + _LAYER_NORM_EPSILON)
        return centred / std * self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"]


def _compute_context(queries: Floats, keys: Floats, values: Floats) -> Floats:
    """Return softmax(queries @ keys.T) @ values, with a running softmax over blocks of keys."""
    peak = np.full_like(queries[..., :1], -np.inf)
    total, context = np.zeros_like(peak), np.zeros_like(queries)
    for start in range(0, keys.shape[2], _BLOCK_KEY_COUNT):
        block = np.s_[:, :, start : start + _BLOCK_KEY_COUNT]
        weights = queries @ keys[block].mT
        previous_peak, peak = peak, np.maximum(peak, weights.max(axis=-1, keepdims=True))
        weights -= peak
        np.exp(weights, out=weights)
        decay = np.exp(previous_peak - peak)
        total = total * decay + weights.sum(axis=-1, keepdims=True)
        context = context * decay + weights @ values[block]
    return context / total


def _apply_gelu(values: Floats) -> Floats:
    from scipy.special import ndtr  # Deferred, because no other head needs SciPy's import time.

    return values * ndtr(values)
