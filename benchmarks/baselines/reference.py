"""The reference pipeline: OpenSlide, OpenCV, NumPy and eager PyTorch, run sequentially.

It is deliberately unoptimised, and shares no numerical code with the engine.
"""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import openslide
import torch
from PIL import Image
from torchvision import transforms

from stainline.engine.bundle.feature_space import EncoderOptions
from stainline.engine.bundle.loader import Bundle
from stainline.engine.bundle.recipe import Recipe
from stainline.engine.common.arrays import Floats, Pixels
from stainline.engine.common.errors import StainlineError
from stainline.engine.inputs.clinical import encode_clinical_values, make_example_values
from stainline.engine.preprocessing.stain_fit import REFERENCE_P99, REFERENCE_STAINS
from stainline.engine.slides.grid import choose_mpp
from stainline.models.encoders.pretrained import TileEncoder, load_encoder, parse_encoder_name
from stainline.models.encoders.trained import read_encoder
from stainline.models.heads.ensemble import load_heads

type Origin = tuple[int, int]


def load_bundle_encoder(bundle: Bundle, weights: Path | None) -> TileEncoder:
    """The PyTorch encoder that the bundle was exported from."""
    space, entry = bundle.manifest.space, bundle.manifest.encoder
    name, block = parse_encoder_name(space)
    if name.lower().endswith(".onnx"):
        raise StainlineError(
            f"the encoder of {bundle.path} is an ONNX file, so PyTorch cannot run it"
        )
    if entry and entry.weights:
        encoder = read_encoder(bundle.path / entry.weights)[0].select_block(block)
    else:
        input_size = EncoderOptions(input_px=entry.input_px if entry else None)
        options = space.encoder_options.apply_defaults(input_size)
        encoder = load_encoder(name, weights, options, assume_normalisation=True)
        encoder = encoder.select_block(block)
    if encoder.digest != space.encoder_digest:
        raise StainlineError(f"{bundle.path} has other weights for {space.encoder}; give --weights")
    return encoder


def create_input_transform(recipe: Recipe, input_px: int) -> Callable[[Image.Image], Image.Image]:
    """Return torchvision's resize and crop of a tile to the encoder's input."""
    transform = recipe.get_input_transform(input_px)
    mode = transforms.InterpolationMode(transform.interpolation)
    resize = transforms.Resize((transform.resize_px,) * 2, mode)
    return transforms.Compose([resize, transforms.CenterCrop(input_px)])


@dataclass(frozen=True)
class ReferenceResult:
    origins: list[Origin]
    features: Floats
    probabilities: dict[str, float]


class ReferencePipeline:
    def __init__(self, bundle: Bundle, weights: Path | None) -> None:
        assert bundle.manifest.space.recipe
        self._recipe, self._targets = bundle.manifest.space.recipe, bundle.manifest.targets
        self._encoder = load_bundle_encoder(bundle, weights)
        self._heads = []
        for target in self._targets:
            if not target.weights:
                raise StainlineError(
                    f"the reference runs heads in PyTorch, and {target.name} is an ONNX head; "
                    "use a bundle of the encoder alone"
                )
            self._heads.append(load_heads(bundle.path / target.weights, target.model))
        self.clinical_values = make_example_values(
            [item for target in self._targets for item in target.clinical]
        )

    @torch.inference_mode()
    def score_slide(self, path: Path, mpp: float | None) -> ReferenceResult:
        origins, batches = [], [torch.empty(0, self._encoder.width)]
        tiles = self.iter_tiles(path, mpp)
        mean, std = (torch.tensor(v).view(3, 1, 1) for v in (self._encoder.mean, self._encoder.std))
        while batch := list(islice(tiles, 64)):
            origins += [origin for origin, _ in batch]
            images = [torch.tensor(tile).permute(2, 0, 1).contiguous() / 255 for _, tile in batch]
            batches.append(self._encoder.network((torch.stack(images) - mean) / std))
        features = torch.cat(batches).half().float()
        probabilities: dict[str, float] = {}
        for target, heads in zip(self._targets, self._heads, strict=True) if origins else ():
            values = torch.from_numpy(encode_clinical_values(target.clinical, self.clinical_values))
            bag = torch.cat([features, values.expand(len(features), -1)], dim=1)
            bag = bag[:, -heads[0].width :]  # A clinical-only head takes just those last columns.
            by_fold = torch.cat([head(bag, [len(bag)]).softmax(dim=1) for head in heads])
            probabilities.update(zip(target.columns, by_fold.mean(dim=0).tolist(), strict=True))
        return ReferenceResult(origins, features.numpy(), probabilities)

    def iter_tiles(self, path: Path, mpp: float | None) -> Iterator[tuple[Origin, Pixels]]:
        """Yield each tissue tile's level-0 origin and its pixels at the encoder's input size."""
        recipe = self._recipe
        transform = create_input_transform(recipe, self._encoder.input_px)
        extract_tiles = (
            _extract_tiles_as_published if recipe.follows_authors_code else _extract_tiles
        )
        with openslide.OpenSlide(path) as slide:
            mpp_x = float(slide.properties.get("openslide.mpp-x", 0))
            mpp_y = float(slide.properties.get("openslide.mpp-y", mpp_x))
            (mpp_x, mpp_y), _, _ = choose_mpp((mpp_x, mpp_y), override=None, fallback=mpp)
            for origin, tile in extract_tiles(slide, recipe, mpp_x, mpp_y):
                if (processed := preprocess_tile(tile, recipe)) is not None:
                    yield origin, np.asarray(transform(Image.fromarray(processed)))


def preprocess_tile(tile: Pixels, recipe: Recipe) -> Pixels | None:
    """Apply the edge filter, JPEG round trips and stain normalisation. None drops the tile."""
    if _compute_edge_fraction(tile) < recipe.min_edge_share:
        return None
    if recipe.follows_authors_code:
        tile = _round_trip_jpeg(tile, 75)
    if recipe.stain == "none":
        return tile
    if recipe.follows_authors_code and _compute_edge_fraction(tile) <= 0.02:
        return None
    normalised = normalise_macenko(tile)
    if recipe.follows_authors_code and normalised is not None:
        return _round_trip_jpeg(normalised, 95)
    return normalised


def normalise_macenko(tile: Pixels) -> Pixels | None:
    levels = np.clip(tile * 255.0 / np.percentile(tile, 90), 0, 255).astype(np.uint8)
    density = -np.log(np.maximum(levels, 1) / 255).reshape(-1, 3)
    stained = density[(density > 0.15).any(axis=1)]
    if len(stained) < 2:
        return None
    plane = np.linalg.eigh(np.cov(stained, rowvar=False))[1][:, [2, 1]]
    plane[:, plane[0] < 0] *= -1
    projected = stained @ plane
    angles = np.percentile(np.arctan2(projected[:, 1], projected[:, 0]), [1, 99])
    stains = np.array([plane @ [np.cos(angle), np.sin(angle)] for angle in angles])
    stains = stains[np.argsort(-stains[:, 0])]
    projections = density @ stains.T - 0.01
    concentrations = projections @ np.linalg.inv(stains @ stains.T)
    single_stain = np.maximum(projections, 0) * (
        projections == projections.max(axis=1, keepdims=True)
    )
    concentrations = np.where(
        (concentrations < 0).any(axis=1, keepdims=True), single_stain, concentrations
    )
    concentrations *= REFERENCE_P99 / np.percentile(concentrations, 99, axis=0)
    normalised: Pixels = (255 * np.exp(-concentrations @ REFERENCE_STAINS)).astype(np.uint8)
    return normalised.reshape(tile.shape)


def _extract_tiles(
    slide: Any, recipe: Recipe, mpp_x: float, mpp_y: float
) -> Iterator[tuple[Origin, Pixels]]:
    block = 1
    while block < 8 and recipe.tile_um / max(mpp_x, mpp_y) / (2 * block) >= 0.975 * recipe.tile_px:
        block *= 2
    size = (
        int(recipe.tile_um / mpp_x) // block * block,
        int(recipe.tile_um / mpp_y) // block * block,
    )
    for origin in _iter_origins(slide, *size):
        region = slide.read_region(origin, 0, size)
        image = Image.new("RGB", size, "white")
        image.paste(region, mask=region)
        image = image.reduce(block)
        if _compute_brightness(image) <= recipe.max_brightness:
            yield origin, np.asarray(image.resize((recipe.tile_px,) * 2, Image.Resampling.BICUBIC))


def _extract_tiles_as_published(
    slide: Any, recipe: Recipe, mpp_x: float, _: float
) -> Iterator[tuple[Origin, Any]]:
    side, coarsest_level = int(recipe.tile_um / mpp_x), slide.level_count - 1
    small_side = max(1, int(side * slide.level_dimensions[coarsest_level][0] / slide.dimensions[0]))
    for origin in _iter_origins(slide, side, side):
        thumbnail = slide.read_region(origin, coarsest_level, (small_side,) * 2)
        if _compute_brightness(thumbnail) <= recipe.max_brightness:
            region = np.asarray(slide.read_region(origin, 0, (side, side)).convert("RGB"))
            yield origin, cv2.resize(region, (recipe.tile_px,) * 2, interpolation=cv2.INTER_CUBIC)


def _iter_origins(slide: Any, width: int, height: int) -> Iterator[Origin]:
    for y in range(0, slide.dimensions[1] - height + 1, height):
        for x in range(0, slide.dimensions[0] - width + 1, width):
            yield x, y


def _compute_brightness(image: Image.Image) -> int:
    return int(np.median(np.asarray(image)[..., :3], axis=(0, 1)).sum())


def _compute_edge_fraction(tile: Pixels) -> float:
    return float((cv2.Canny(tile, 40, 100) > 0).mean())


def _round_trip_jpeg(tile: Pixels, quality: int) -> Pixels:
    file = io.BytesIO()
    Image.fromarray(tile).save(file, "JPEG", quality=quality, subsampling="4:2:0")
    return np.asarray(Image.open(file))
