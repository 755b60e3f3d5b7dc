"""Parses a baseline JPEG header into the arguments of the `decode_jpeg` kernel."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from stainline.engine.common.arrays import Ints
from stainline.engine.common.errors import StainlineError

_SOF0, _DHT, _SOS, _DQT, _DRI = 0xC0, 0xC4, 0xDA, 0xDB, 0xDD
_LUMA_BLOCKS = {b"\x11\x11\x11": (1, 1), b"\x21\x11\x11": (2, 1), b"\x22\x11\x11": (2, 2)}
"""Keyed by the components' sampling factors, for 4:4:4, 4:2:2 and 4:2:0."""


@dataclass(frozen=True)
class JpegHeader:
    huffman_tables: NDArray[np.uint16]
    """Each component's DC and AC table, (3, 2, 65536), from `_expand_huffman_table`."""
    quantisation_tables: Ints
    """Each component's quantisation table in zigzag order, (3, 64)."""
    table_period: int
    """The number of blocks after which the sequence of Huffman tables repeats."""
    restart_interval: int
    """The number of MCUs between restart markers, or 0."""
    size_px: tuple[int, int]
    luma_blocks: tuple[int, int]
    """The number of columns and rows of first-component blocks in an MCU."""
    is_rgb: bool


def measure_header(stream: bytes) -> int:
    """Return the offset of the entropy-coded scan."""
    return max(end for _, _, end in _iterate_segments(stream))


def parse_header(stream: bytes) -> JpegHeader:
    """Parse a header that libjpeg accepts. Raise if `decode_jpeg` does not support it."""
    frame = scan = b""
    huffman, quantisation, restart_interval = {}, {}, 0
    for marker, body, _ in _iterate_segments(stream):
        if marker == _SOF0:
            frame = body
        elif marker == _SOS:
            scan = body
        elif marker == _DRI:
            restart_interval = int.from_bytes(body)
        while marker == _DHT and body:
            end = 17 + sum(body[1:17])
            huffman[body[0]], body = body[1:end], body[end:]
        while marker == _DQT and body:
            if body[0] >> 4:
                raise StainlineError("16-bit quantisation tables are not supported")
            quantisation[body[0]], body = [*body[1:65]], body[65:]
    if frame[7::3] not in _LUMA_BLOCKS or scan[1:-3:2] != frame[6::3]:
        raise StainlineError("only baseline 4:4:4, 4:2:2 and 4:2:0 in a single scan are supported")
    luma_columns, luma_rows = _LUMA_BLOCKS[frame[7::3]]
    height, width, colour_space, _ = simplejpeg.decode_jpeg_header(stream)
    try:
        tables = [(huffman[ids >> 4], huffman[16 + ids % 16]) for ids in scan[2:-3:2]]
    except KeyError:
        raise StainlineError("implicit Huffman tables are not supported") from None
    return JpegHeader(
        np.array([[_expand_huffman_table(table) for table in pair] for pair in tables]),
        np.array([quantisation[index] for index in frame[8::3]], np.int32),
        1 if len(set(tables)) == 1 else luma_columns * luma_rows + 2,
        restart_interval,
        (width, height),
        (luma_columns, luma_rows),
        colour_space == "RGB",
    )


def _iterate_segments(stream: bytes) -> Iterator[tuple[int, bytes, int]]:
    """Yield each segment's marker, body and end offset, up to the start of the scan."""
    marker, end = 0, 2
    while marker != _SOS:
        start = stream.index(b"\xff", end)
        marker = stream[start + 1]
        is_padding = marker == 0xFF
        end = start + (1 if is_padding else 2 + int.from_bytes(stream[start + 2 : start + 4]))
        yield marker, stream[start + 4 : end], end


def _expand_huffman_table(table: bytes) -> NDArray[np.uint16]:
    """Map the next 16 bits of a scan to 256 x code length + symbol, or to 0 if invalid."""
    lengths = np.repeat(np.arange(1, 17), [*table[:16]])
    codes = np.repeat(256 * lengths + [*table[16:]], 1 << (16 - lengths))
    return np.pad(codes, (0, (1 << 16) - len(codes))).astype(np.uint16)
