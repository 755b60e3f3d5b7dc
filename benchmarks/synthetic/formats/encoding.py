"""Tiling and codecs for the slide writers, and a label image that readers must ignore."""

from collections.abc import Callable, Iterator
from functools import cache

import cv2
import imagecodecs
import numpy as np

from stainline.engine.common.arrays import Pixels
from stainline.engine.preprocessing.resize import compute_block_means
from stainline.export.synthetic import GLASS_LEVEL, generate_tissue

type TileCodec = Callable[[Pixels], bytes]

BARCODE = "LABEL-0451"
JPEG_QUALITY = 90


@cache
def generate_label_image() -> Pixels:
    """The label looks like tissue, so a reader that takes it for the scan finds tiles in it."""
    return generate_tissue(99, side_px=640)


def pad_to_multiple(pixels: Pixels, width_px: int, height_px: int) -> Pixels:
    """Pad the right and bottom with glass, to multiples of `width_px` and `height_px`."""
    padding = [(0, -len(pixels) % height_px), (0, -pixels.shape[1] % width_px), (0, 0)]
    return np.pad(pixels, padding, constant_values=GLASS_LEVEL)


def split_into_tiles(pixels: Pixels, side_px: int) -> Iterator[Pixels]:
    padded = pad_to_multiple(pixels, side_px, side_px)
    for y, x in np.ndindex(padded.shape[0] // side_px, padded.shape[1] // side_px):
        yield padded[y * side_px : (y + 1) * side_px, x * side_px : (x + 1) * side_px].copy()


def downsample_4x(pixels: Pixels) -> Pixels:
    return compute_block_means(pad_to_multiple(pixels, 4, 4), 4)


def encode_jpeg(tile: Pixels, subsampling: str = "420") -> bytes:
    return bytes(imagecodecs.jpeg8_encode(tile, level=JPEG_QUALITY, subsampling=subsampling))


def encode_jpeg2000(tile: Pixels, *, ycbcr: bool = False, reversible: bool = False) -> bytes:
    """With `ycbcr`, convert the colours before encoding, as Aperio's compression 33003 does."""
    if ycbcr:
        tile = cv2.cvtColor(tile, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]].astype(np.uint8, order="C")
    level = None if reversible else 44
    return bytes(
        imagecodecs.jpeg2k_encode(
            tile, level, codecformat="j2k", reversible=reversible, mct=not ycbcr, numthreads=1
        )
    )
