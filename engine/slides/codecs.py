"""Decode a stored tile's bytes to RGB. Each codec raises on any corruption that it detects."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast

import cv2
import numpy as np
import simplejpeg

from stainline.engine.common.arrays import Pixels
from stainline.engine.common.errors import StainlineError
from stainline.engine.slides.colour_space import describe_conflict, resolve_is_ycbcr

Size = tuple[int, int]
TileSegments = Sequence[bytes]
"""The segments of the file that hold one tile."""

_ADOBE_RGB_MARKER = bytes.fromhex("ffee000e41646f626500640000000000")
"""Aperio's RGB-coded tiles lack this marker, and would be decoded as YCbCr without it."""


class Codec(ABC):
    name: str
    note = ""
    """Set if the tiles contradict the container's colour space, which other readers trust."""

    def build_stream(self, parts: TileSegments) -> bytes:
        """Return the tile as a self-contained stream."""
        return b"".join(parts)

    @abstractmethod
    def decode_tile(
        self, parts: TileSegments, index: int, tile_px: Size, max_reduction: int
    ) -> tuple[Pixels, int]:
        """Return the pixels and their reduction factor, a divisor of `max_reduction`."""


@dataclass(frozen=True)
class JpegCodec(Codec):
    header: bytes = b"\xff\xd8"
    """Replaces each tile's start-of-image marker."""
    note: str = ""
    name = "jpeg"

    @classmethod
    def from_samples(
        cls, samples: Iterable[bytes], *, rgb: bool, tables: bytes = b""
    ) -> "JpegCodec":
        """A tile's own marker or subsampling overrides `rgb`, the container's colour space.

        If the tiles have neither, their pixels can override it.
        """
        unmarked = cls(b"\xff\xd8" + tables[2:-2])
        marked = cls(b"\xff\xd8" + _ADOBE_RGB_MARKER + tables[2:-2])
        samples = sorted(samples, key=len, reverse=True)
        for sample in samples:
            with suppress(ValueError, KeyError):
                *_, stated, subsampling = simplejpeg.decode_jpeg_header(
                    unmarked.build_stream([sample])
                )
                forced = simplejpeg.decode_jpeg_header(marked.build_stream([sample]))[2]
                ycbcr = subsampling != "444" or forced != "RGB"
                if not ycbcr and stated != "RGB":  # The stream has no marker.
                    ycbcr = resolve_is_ycbcr(samples, marked._decode_sample, stated=not rgb)
                elif ycbcr and rgb and subsampling == "444":
                    _require_luma_and_chroma(unmarked._decode_sample(sample))
                needs_marker = not ycbcr and (rgb or stated != "RGB")
                note = describe_conflict(stated=not rgb, actual=ycbcr)
                return replace(marked if needs_marker else unmarked, note=note)
        return marked if rgb else unmarked

    def _decode_sample(self, sample: bytes) -> Pixels:
        return simplejpeg.decode_jpeg(self.build_stream([sample]))

    def build_stream(self, parts: TileSegments) -> bytes:
        return self.header + parts[0][2:]

    def decode_tile(
        self, parts: TileSegments, index: int, tile_px: Size, max_reduction: int
    ) -> tuple[Pixels, int]:
        stream = self.build_stream(parts)
        height, width, colours, subsampling = simplejpeg.decode_jpeg_header(stream)
        require_within_tile((width, height), tile_px)
        if colours == "RGB" and subsampling != "444":
            raise ValueError(f"the tile is labelled RGB, but has subsampling {subsampling}")
        # libjpeg's reduced transforms give block means at a quarter less cost, but clip after
        # averaging, which moves a mean feature by 0.3%. Subsampled colour would move it more.
        scale = max_reduction if subsampling == "444" and (width, height) == tile_px else 1
        size = {"min_width": width // scale, "min_height": height // scale}
        return simplejpeg.decode_jpeg(stream, **size), scale


def _require_luma_and_chroma(pixels: Pixels) -> None:
    """Tissue varies far more in brightness than in hue. R, G and B vary about equally."""
    luma, _, chroma = cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb).std(axis=(0, 1))
    if chroma > luma / 2:
        raise StainlineError(
            "ambiguous colour space: the file states RGB, and its JPEG tiles state YCbCr"
        )


def require_within_tile(shape: Size, tile_px: Size) -> None:
    if shape[0] > tile_px[0] or shape[1] > tile_px[1]:
        raise ValueError(f"the tile has {shape[0]} x {shape[1]} px; expected at most {tile_px}")


def flatten_alpha(rgba: Pixels, fill: int, *, premultiplied: bool = False) -> Pixels:
    """Return RGB, composited over the grey level `fill`."""
    rgb, alpha = cast(Pixels, cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)), rgba[..., 3:]
    if alpha.min() == 255:
        return rgb
    opacity = alpha / np.float32(255)
    blend = (rgb if premultiplied else rgb * opacity) + fill * (1 - opacity)
    return (blend + 0.5).clip(0, 255).astype(np.uint8)
