"""Grad-CAM (Selvaraju et al., 2017) without torch.

If a tile's feature is the mean of the last feature map, Grad-CAM weights each channel by the head's
gradient. Its value at one position is then the directional derivative of the tile's score along
that position's vector. Central differences through the head's graph give that for any kind of head.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from stainline.engine.bundle.loader import Bundle
from stainline.engine.common import optional_imports
from stainline.engine.common.arrays import Floats, Pixels
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.provenance import MppOrigin
from stainline.engine.common.thread_pool import ThreadPool
from stainline.engine.common.worker_process import IsolatedDecoder
from stainline.engine.inference.encoder import compute_relative_error
from stainline.engine.inference.heads import load_heads
from stainline.engine.inference.runners import CpuRuntime
from stainline.engine.inputs.discovery import Source
from stainline.engine.report import images
from stainline.engine.report.details import SlideDetails
from stainline.engine.report.layers import SEQUENTIAL_PALETTE

_FINITE_DIFFERENCE_STEP = 2e-3
"""Relative to the feature's norm. Less adds float32 rounding error; more crosses ReLU kinks."""


class GradCam:
    def __init__(self, bundle: Bundle, pool: ThreadPool) -> None:
        entry, self._recipe = bundle.manifest.encoder, bundle.manifest.space.recipe
        if not entry:
            raise StainlineError("the bundle has no encoder")
        self._input_px, self._pool = entry.input_px, pool
        self._encoder = _compile_feature_map_encoder(bundle, entry.precisions["fp32"].file)
        heads = load_heads(bundle, CpuRuntime.from_backend(), pool)
        self._heads = {head.target.name: head for head in heads}

    def load_input_tiles(
        self, decoder: IsolatedDecoder, source: Source, details: SlideDetails
    ) -> dict[int, Pixels]:
        """Return the encoder's input for the top tiles, by row index in tiles.csv."""
        assert self._recipe
        keys: Mapping[int, images.TileKey]
        if source.kind == "tiles":
            keys = {row: path.name for row, path in details.find_top_files(source).items()}
        else:
            keys = details.get_top_corners_px()
        provenance = details.result.typed_provenance
        given_mpp = None if provenance.mpp_origin is MppOrigin.FILE else provenance.mpp
        source = replace(source, mpp=given_mpp[0] if given_mpp else None)
        exact = details.result.precision == "fp32"
        return decoder.call(
            images.decode_encoder_inputs, source, keys, self._recipe, self._input_px, exact=exact
        )

    def compute_gradients(self, tile: Pixels, target: str) -> Floats:
        """Return the Grad-CAM of the tile's score before its ReLU, with shape (rows, columns)."""
        head = self._heads[target]
        if head.target.clinical:
            raise StainlineError(f"the {target} heads take clinical values, which no result stores")
        [maps] = self._encoder(tile[None])[1]
        vectors = maps.reshape(len(maps), -1).T
        feature = vectors.mean(axis=0)
        norms = np.linalg.norm(vectors, axis=1).clip(1e-30)
        step = _FINITE_DIFFERENCE_STEP * np.linalg.norm(feature).clip(1e-30)
        offsets = vectors / norms[:, None] * step
        perturbed = np.vstack([feature + offsets, feature - offsets])
        up, down = head(perturbed, self._pool)[1].probability.reshape(2, -1)
        return ((up - down) / (2 * step) * norms / len(vectors)).reshape(maps.shape[1:])


def render_overlay(tile: Pixels, gradients: Floats) -> Pixels:
    """Draw the positive `gradients`, scaled to their maximum, over `tile` in greyscale."""
    heatmap = gradients.clip(0) / max(gradients.max(), 1e-300)
    heatmap = cv2.resize(heatmap, (images.DISPLAY_TILE_PX,) * 2, interpolation=cv2.INTER_LINEAR)
    colours = SEQUENTIAL_PALETTE[(heatmap * (len(SEQUENTIAL_PALETTE) - 1)).round().astype(int)]
    grey = cv2.cvtColor(images.resize_for_display(tile), cv2.COLOR_RGB2GRAY)[..., None]
    opacity = 0.7 * np.sqrt(heatmap)[..., None]
    return (opacity * colours + (1 - opacity) * grey).astype(np.uint8)


def _compile_feature_map_encoder(bundle: Bundle, graph: str) -> Any:
    """Compile the encoder with the input of its final mean as a second output."""
    core, known_answers = optional_imports.get_openvino_core(), bundle.known_answers
    model = core.read_model(bundle.path / graph)
    node = model.get_results()[0]
    while node.get_type_name() in ("Result", "Reshape", "Squeeze"):
        node = node.input_value(0).get_node()
    if node.get_type_name() == "ReduceMean":
        model.add_outputs(node.input_value(0))
        encoder = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        maps, features = encoder(known_answers["tiles"][:1])[1], known_answers["features"][:1]
        is_map = maps.ndim == 4 and maps.shape[:2] == features.shape
        if is_map and compute_relative_error(maps.mean(axis=(2, 3)), features) < 0.002:
            return encoder
    raise StainlineError(
        f"the encoder, {bundle.manifest.space.encoder}, does not end in the mean of a feature "
        "map, as a ResNet does"
    )
