"""A TIFF image as stored tiles, in any compression that tifffile decodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
import tifffile

from stainline.engine.common.arrays import Ints, Pixels
from stainline.engine.common.errors import StainlineError
from stainline.engine.slides.codecs import Codec, JpegCodec, Size, TileSegments, flatten_alpha
from stainline.engine.slides.focal_planes import select_nominal_plane
from stainline.engine.slides.jpeg2000 import Jpeg2000Codec
from stainline.engine.slides.segments import SegmentTable
from stainline.engine.slides.stored_grid import require_valid_size
from stainline.engine.slides.stored_tiles import StoredTiles, UnsupportedLayoutError

_JPEG, _J2K_YCBCR, _J2K_RGB = 7, 33003, 33005
_J2K = (_J2K_YCBCR, 33004, _J2K_RGB, 34712)
_SELF_CONVERTING = (22610, 34934, 50001, 50002, 52546)
"""JPEG XR, WebP and JPEG XL decode to RGB, even if the page is tagged YCbCr."""
_RGB, _PALETTE, _YCBCR = 2, 3, 6
_PREMULTIPLIED = 1
_MAX_STRIP_PX = 40_000


def get_page_size(page: tifffile.TiffPage) -> Size:
    return page.imagewidth, page.imagelength


def get_tile_size(page: tifffile.TiffPage) -> Size:
    """A strip is a tile as wide as the image."""
    if page.is_tiled:
        return page.tilewidth, page.tilelength
    return page.imagewidth, page.rowsperstrip


def require_last_page(tiff: tifffile.TiffFile) -> None:
    """tifffile ignores a link to a missing page, so a truncated Z-stack would lose planes."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    if tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise StainlineError(f"the file is cut short or damaged after image {len(tiff.pages)}")


def open_tiff_tiles(path: Path, page: tifffile.TiffPage, fill: int) -> StoredTiles:
    segments, codec = read_page_encoding(path, page, fill)
    return StoredTiles(segments, codec, get_page_size(page), get_tile_size(page))


def read_page_encoding(
    path: Path, page: tifffile.TiffPage, fill: int
) -> tuple[SegmentTable, Codec]:
    require_valid_size(get_page_size(page), get_tile_size(page))
    if not page.is_tiled and page.imagewidth > _MAX_STRIP_PX:
        raise StainlineError(
            f"the image is over {_MAX_STRIP_PX:,} px wide; save it as a tiled TIFF"
        )
    if page.photometric == _PALETTE:
        raise UnsupportedLayoutError("palette images are not supported; save it as RGB")
    if page.samplesperpixel not in (3, 4) or page.photometric not in (_RGB, _YCBCR):
        raise StainlineError("the image is not RGB: greyscale or fluorescence cannot be scored")
    if page.dtype != np.uint8:
        raise StainlineError(f"the image has {page.bitspersample} bits per sample; save it with 8")
    planes = page.samplesperpixel if page.planarconfig == 2 else 1
    offsets = _reshape_by_plane(page.dataoffsets, planes, page.imagedepth)
    lengths = _reshape_by_plane(page.databytecounts, planes, page.imagedepth)
    segments = SegmentTable([path], offsets, lengths)
    if offsets.shape != lengths.shape:
        raise StainlineError("the tile table is damaged: offsets and lengths differ in count")
    is_interleaved = planes == 1 and page.samplesperpixel == 3
    if is_interleaved and page.compression == _JPEG:
        rgb, tables = page.photometric == _RGB, page.jpegtables or b""
        return segments, JpegCodec.from_samples(segments.read_samples(), rgb=rgb, tables=tables)
    if is_interleaved and page.compression in _J2K:
        labelled = page.photometric == _YCBCR and page.compression != _J2K_RGB
        ycbcr, samples = page.compression == _J2K_YCBCR or labelled, segments.read_samples()
        return segments, Jpeg2000Codec.from_samples(samples, get_tile_size(page), ycbcr=ycbcr)
    name = getattr(page.compression, "name", str(page.compression)).lower()
    is_rgb = page.photometric == _RGB or (is_interleaved and page.compression in _SELF_CONVERTING)
    if not is_rgb or page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise UnsupportedLayoutError(f"the compression ({name}) or colour layout is not supported")
    page.init_decode()
    return segments, _TifffileCodec(page, fill, name)


def _reshape_by_plane(values: Sequence[int], planes: int, depth: int) -> Ints:
    """Return (tiles, colour planes) for the nominal one of `depth` focal planes."""
    table = np.array(values, np.uint64).view(np.int64).reshape(planes, depth, -1)
    return np.ascontiguousarray(table[:, int(select_nominal_plane(range(depth)))].T)


@dataclass(frozen=True)
class _TifffileCodec(Codec):
    page: tifffile.TiffPage
    fill: int
    name: str

    def decode_tile(
        self, parts: TileSegments, index: int, tile_px: Size, max_reduction: int
    ) -> tuple[Pixels, int]:
        """`parts` are colour planes, which all have the shape of the tile at `index`."""
        decoded = [self.page.decode(part, index, jpegtables=self.page.jpegtables) for part in parts]
        planes = [cast(Pixels, plane)[0] for plane, _, _ in decoded]
        pixels = planes[0] if len(planes) == 1 else np.dstack(planes)
        if pixels.shape[2] == 3:
            return pixels, 1
        premultiplied = _PREMULTIPLIED in self.page.extrasamples
        return flatten_alpha(pixels, self.fill, premultiplied=premultiplied), 1
