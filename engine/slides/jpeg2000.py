"""JPEG 2000 tiles, at reduced resolution where the codestream allows."""

import re
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

import cv2
import numpy as np

from stainline.engine.common.arrays import Pixels
from stainline.engine.slides.codecs import Codec, Size, TileSegments, require_within_tile
from stainline.engine.slides.colour_space import (
    convert_ycbcr_to_rgb,
    describe_conflict,
    resolve_is_ycbcr,
)

_SIZ, _COD, _QCD, _COM, _SOT = 0xFF51, 0xFF52, 0xFF5C, 0xFF64, 0xFF90
_BLOCK_MEAN_FILTER = np.array([0.008, -0.089, 0.854, 0.28, -0.053])
"""Fitted to the 9/7 wavelet's low-pass filter. Without it, half resolution is offset by a quarter
of a pixel, which moves a mean feature by 2%. The lossless 5/3 wavelet deviates too much with it.
"""
_START_MARKERS = b"\xff\x4f\xff\x51"
_SYCC_BOX = b"colr\1\0\0\0\0\0\x12"
_INVALID_MARKER_PATTERN = re.compile(rb"\xff[\x94-\xfe]")


@dataclass(frozen=True)
class Jpeg2000Codec(Codec):
    ycbcr: bool = False
    """The components' colour space. It applies only if the codestream does no conversion itself."""
    note: str = ""
    name = "jpeg2000"

    @classmethod
    def from_samples(
        cls,
        samples: Iterable[bytes],
        tile_px: Size,
        *,
        ycbcr: bool,
        expects_transform: bool = False,
    ) -> "Jpeg2000Codec":
        """Check `ycbcr`, the container's colour space, if the codestream does not state one.

        `expects_transform` means that the container attributes the conversion to the codestream.
        """
        unconverted, states_ycbcr = [], False
        for sample in samples:
            with suppress(struct.error, LookupError):
                wrapper, _, rest = sample.partition(_START_MARKERS)
                segments, _ = _parse_main_header(_START_MARKERS + rest)
                states_ycbcr |= _SYCC_BOX in wrapper or segments[_SIZ][40] != 1
                if not (_is_converted(segments) or _SYCC_BOX in wrapper):
                    unconverted.append(sample)
        if not unconverted:
            return cls(ycbcr, describe_conflict(stated=ycbcr, actual=ycbcr or states_ycbcr))
        actual = resolve_is_ycbcr(
            unconverted, lambda sample: cls().decode_tile([sample], 0, tile_px, 2)[0], stated=ycbcr
        )
        note = describe_conflict(stated=ycbcr, actual=actual)
        if expects_transform and actual:
            note = "the tiles lack the colour transform of their label, and are read as YCbCr"
        return cls(actual, note)

    def decode_tile(
        self, parts: TileSegments, index: int, tile_px: Size, max_reduction: int
    ) -> tuple[Pixels, int]:
        import imagecodecs  # Deferred, because JPEG slides do not need it.

        # Strip any JP2 wrapper, because the decoder would apply its colour profile.
        wrapper, marker, rest = parts[0].partition(_START_MARKERS)
        stream = marker + rest
        segments, body = _parse_main_header(stream)
        size = segments[_SIZ]
        shape = cast(Size, struct.unpack_from(">II", size, 2))
        require_within_tile(shape, tile_px)
        if size[34:36] != b"\0\3" or set(size[36::3]) != {7}:
            raise ValueError("the JPEG 2000 tile does not have three 8-bit components")
        # The decoder accepts nearly any bytes, so validate the coded data here.
        data, end, _ = body.rpartition(b"\xff\xd9")
        coded = data.partition(b"\xff\x93")[2]
        if not end or bytes(256) in coded or _INVALID_MARKER_PATTERN.search(coded):
            raise ValueError("the JPEG 2000 tile's coded data is corrupt")
        reduced = halve_resolution(stream) if max_reduction > 1 and shape == tile_px else None
        pixels = imagecodecs.jpeg2k_decode(reduced or stream, numthreads=1)
        if reduced:
            pixels = cv2.sepFilter2D(pixels, -1, _BLOCK_MEAN_FILTER, _BLOCK_MEAN_FILTER)
        if (self.ycbcr or _SYCC_BOX in wrapper) and not _is_converted(segments):
            pixels = convert_ycbcr_to_rgb(pixels)
        return cast(Pixels, pixels), 2 if reduced else 1


def _is_converted(segments: dict[int, bytes]) -> bool:
    """The decoder converts to RGB if the stream requests it, or if chroma is subsampled."""
    return bool(segments[_COD][4] or segments[_SIZ][40] != 1)


def _parse_main_header(stream: bytes) -> tuple[dict[int, bytes], bytes]:
    """Return the main header's segments by marker, and the bytes after the header."""
    segments, offset = {}, 2
    while (fields := struct.unpack_from(">HH", stream, offset))[0] != _SOT:
        segments[fields[0]] = stream[offset + 4 : offset + 2 + fields[1]]
        offset += 2 + fields[1]
    return segments, stream[offset:]


def halve_resolution(stream: bytes) -> bytes | None:
    """Rewrite the header so that the decoder stops at half resolution; None if not possible.

    imagecodecs has no such option, and Pillow's holds the GIL. The stream must have one tile and
    one coding style, and its packets must be ordered from the coarsest resolution.
    """
    segments, body = _parse_main_header(stream)
    size, style, steps = segments[_SIZ], segments[_COD], segments[_QCD]
    extents = struct.unpack_from(">8I", size, 2)
    order, layers, levels, lossless = struct.unpack_from(">BHxB3xB", style, 1)
    width, height = extents[:2]
    if not (
        levels
        and not lossless
        and segments.keys() <= {_SIZ, _COD, _QCD, _COM}
        and size[:2] in (b"\0\0", b"\0\1", b"\0\2")  # Part 1 profiles
        and extents[2:4] == extents[6:] == (0, 0)
        and (extents[4] >= width and extents[5] >= height and body[12:14] == b"\xff\x93")
        and (order in (1, 2) or (order, layers) == (0, 1))
    ):
        return None
    half_extents = (width // 2, height // 2, 0, 0)
    step_bytes = 2 if steps[0] & 31 == 2 else 0  # Else they derive from the first step size.
    new_segments = {
        _SIZ: size[:2] + struct.pack(">8I", *half_extents, *half_extents) + size[34:],
        _COD: style[:5] + bytes([levels - 1]) + style[6:10] + style[10:-1],
        _QCD: steps[: len(steps) - 3 * step_bytes],
    }
    header = (struct.pack(">HH", key, len(data) + 2) + data for key, data in new_segments.items())
    return b"".join([b"\xff\x4f", *header, body])
