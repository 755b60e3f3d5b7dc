"""Hamamatsu NDPI: JPEG XR tiles, or one JPEG whose restart intervals are stacked into tiles."""

import struct
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import tifffile

from stainline.engine.common.errors import StainlineError
from stainline.engine.inputs.tiff_resolution import read_tiff_resolutions
from stainline.engine.slides.codecs import JpegCodec, Size, TileSegments
from stainline.engine.slides.focal_planes import describe_plane
from stainline.engine.slides.formats.tiff_tiles import (
    get_page_size,
    open_tiff_tiles,
    require_last_page,
)
from stainline.engine.slides.formats.verification import open_verified_slide
from stainline.engine.slides.mosaic import PyramidReader
from stainline.engine.slides.scanner import parse_scanner_info
from stainline.engine.slides.segments import SegmentTable
from stainline.engine.slides.slide import Slide
from stainline.engine.slides.stored_grid import require_valid_size
from stainline.engine.slides.stored_tiles import StoredTiles, UnsupportedLayoutError

_JPEG, _MODEL_TAG = 7, 272
_MAGNIFICATION_TAG, _FOCAL_PLANE_TAG, _SERIAL_TAG = 65421, 65424, 65442
_INTERVALS_PER_TILE = 8
_RESTART_MARKERS = [bytes([0xFF, 0xD0 + count]) for count in range(_INTERVALS_PER_TILE - 1)]


@dataclass(frozen=True)
class _RestartIntervalCodec(JpegCodec):
    """`height_offset` is the position of the image height within `header`."""

    height_offset: int = 0
    interval_px: int = 8

    def build_stream(self, parts: TileSegments) -> bytes:
        """Each interval ends in a restart marker, and they have to count up from 0."""
        present = [part[:-2] for part in parts if part]
        height = struct.pack(">H", len(present) * self.interval_px)
        ends = [*_RESTART_MARKERS[: len(present) - 1], b"\xff\xd9"]
        coded = (piece for pair in zip(present, ends, strict=True) for piece in pair)
        before, after = self.header[: self.height_offset], self.header[self.height_offset + 2 :]
        return b"".join([before, height, after, *coded])


def open_ndpi(path: Path, fill: int) -> Slide:
    with tifffile.TiffFile(path, is_ndpi=True) as tiff:
        pages = [page.aspage() for page in tiff.pages]
        require_last_page(tiff)
    # The macro image and the focus map have negative magnifications.
    pages = [page for page in pages if page.tags.valueof(_MAGNIFICATION_TAG, 1) > 0]
    if not pages:
        raise StainlineError("the file is cut short: it has no scan")
    size_px = max(map(get_page_size, pages))
    offsets = [_get_focal_offset(page) for page in pages if get_page_size(page) == size_px]
    nominal = min(offsets, key=abs)  # NDPI's offsets are relative to the autofocus plane.
    pages = [page for page in pages if _get_focal_offset(page) == nominal]
    first, *coarser = sorted(pages, key=get_page_size, reverse=True)
    note = describe_plane(offsets, nominal)
    if first.compression != _JPEG:
        levels = [open_tiff_tiles(path, page, fill) for page in (first, *coarser)]
    elif nominal:  # OpenSlide reads only the offset 0.
        levels = [_open_restart_intervals(path, first, size_px)]
    else:
        open_tiles = partial(_open_restart_intervals, path, first)
        return replace(open_verified_slide(path, "hamamatsu", fill, open_tiles), note=note)
    properties = {"tiff.Model": _MODEL_TAG, "hamamatsu.NDP.S/N": _SERIAL_TAG}
    scanner = parse_scanner_info({k: str(first.tags.valueof(v, "")) for k, v in properties.items()})
    reader, sources = PyramidReader(levels, fill), read_tiff_resolutions(first)
    return Slide("hamamatsu", reader, sources, levels[0], scanner=scanner, note=note)


def _get_focal_offset(page: tifffile.TiffPage) -> float:
    return float(page.tags.valueof(_FOCAL_PLANE_TAG, 0))


def _open_restart_intervals(path: Path, page: tifffile.TiffPage, size_px: Size) -> StoredTiles:
    if not page.jpegheader or min(page.databytecounts) < 1:  # Old files' offsets wrap at 4 GB.
        raise UnsupportedLayoutError("the list of restart markers is missing or unreliable")
    width, height = page.tilewidth, page.tilelength
    require_valid_size(size_px, (width, height))
    tables = np.array([page.dataoffsets, page.databytecounts]).reshape(2, -1, size_px[0] // width)
    tables = np.pad(tables, [(0, 0), (0, -tables.shape[1] % _INTERVALS_PER_TILE), (0, 0)])
    stacks = tables.reshape(2, -1, _INTERVALS_PER_TILE, tables.shape[2]).swapaxes(2, 3)
    offsets, lengths = np.ascontiguousarray(stacks).reshape(2, -1, _INTERVALS_PER_TILE)
    height_offset = page.jpegheader.index(b"\x08" + struct.pack(">HH", height, width)) + 1
    codec = _RestartIntervalCodec(page.jpegheader, height_offset=height_offset, interval_px=height)
    tile_px = width, _INTERVALS_PER_TILE * height
    return StoredTiles(SegmentTable([path], offsets, lengths), codec, size_px, tile_px)
