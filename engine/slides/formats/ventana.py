"""Ventana BIF, whose tiles overlap by an amount that the file gives for each joint.

OpenSlide uses one average overlap, which leaves seams and blurs by resampling, and it refuses the
DP 200's joints. Where it does open the file, it reads the coarse levels and sets the origin.
"""

from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element, fromstring

import numpy as np
import tifffile

from stainline.engine.common.arrays import Ints
from stainline.engine.common.errors import StainlineError
from stainline.engine.inputs.tiff_resolution import read_tiff_resolutions
from stainline.engine.slides.codecs import Size
from stainline.engine.slides.focal_planes import describe_plane
from stainline.engine.slides.formats.openslide import OpenSlideReader
from stainline.engine.slides.formats.tiff_tiles import (
    get_page_size,
    get_tile_size,
    open_tiff_tiles,
    read_page_encoding,
)
from stainline.engine.slides.mosaic import PyramidReader
from stainline.engine.slides.scanner import parse_scanner_info
from stainline.engine.slides.segments import SegmentTable
from stainline.engine.slides.slide import Slide
from stainline.engine.slides.stored_grid import compute_grid_shape
from stainline.engine.slides.stored_tiles import StoredTiles

_XMP_TAG = 700


def open_ventana(path: Path, tiff: tifffile.TiffFile, fill: int) -> Slide:
    pages = (page.aspage() for page in tiff.pages)
    page = next((page for page in pages if "level=0" in page.description.split()), None)
    if page is None:
        raise StainlineError("the file is cut short: level 0 is missing")
    scanner = next(_parse_xmp(tiff.pages.first).iter("iScan"))
    mpp = float(scanner.get("ScanRes", "0").replace(",", "."))
    stitched = _XMP_TAG in page.tags and _parse_xmp(page).tag == "EncodeInfo"
    reader = None
    with suppress(StainlineError):
        reader = OpenSlideReader(path, fill)
    if stitched:
        stored = _stitch_tiles(path, page, fill, from_stage_origin=bool(reader))
    else:
        stored = open_tiff_tiles(path, page, fill)
    if reader:
        reader.levels_px = (stored.size_px, *reader.levels_px[1:])
    name = parse_scanner_info({f"ventana.{key}": text for key, text in scanner.attrib.items()})
    levels = reader or PyramidReader([stored], fill)
    sources = ({"ScanRes": (mpp, mpp)} if mpp else {}) | read_tiff_resolutions(page)
    note = describe_plane(range(page.imagedepth))
    return Slide("ventana", levels, sources, stored, scanner=name, note=note)


def _parse_xmp(page: tifffile.TiffPage) -> Element:
    return fromstring(page.tags[_XMP_TAG].value.strip(b"\0 \r\n"))


def _stitch_tiles(
    path: Path, page: tifffile.TiffPage, fill: int, *, from_stage_origin: bool
) -> StoredTiles:
    """With `from_stage_origin`, x starts at the stage's origin; otherwise at the first tile."""
    segments, codec = read_page_encoding(path, page, fill)
    tile_px, root = get_tile_size(page), _parse_xmp(page)
    column_count, row_count = compute_grid_shape(get_page_size(page), tile_px)
    table = np.arange(len(segments.offsets)).reshape(row_count, column_count)
    indices, corners = [], []
    areas = root.findall("SlideStitchInfo/ImageInfo")
    for area, origin in zip(areas, root.findall("AoiOrigin/*"), strict=True):
        if not _read_int(area, "AOIScanned"):
            continue
        column = _read_int(origin, "OriginX") // tile_px[0]
        row = _read_int(origin, "OriginY") // tile_px[1]
        shape = (_read_int(area, "NumRows"), _read_int(area, "NumCols"))
        area_indices = table[row : row + shape[0], column : column + shape[1]]
        area_tile_px = _read_int(area, "Width"), _read_int(area, "Height")
        if area_indices.shape != shape or area_tile_px != tile_px:
            raise StainlineError("a scanned area in the stitching data does not fit its tiles")
        tile_origins = _compute_tile_origins(area, shape, tile_px)
        # Pos-Y runs upwards, to the area's lower edge.
        top = -_read_int(area, "Pos-Y") - tile_origins[:, 1].max() - tile_px[1]
        indices.append(area_indices.ravel())
        corners.append(tile_origins + np.array([_read_int(area, "Pos-X"), top]))
    if not indices:
        raise StainlineError("the stitching data lists no scanned area")
    tile_indices, origins = np.concatenate(indices), np.concatenate(corners)
    origins -= (0 if from_stage_origin else origins[:, 0].min(), origins[:, 1].min())
    boxes = np.hstack([origins, origins + tile_px])
    width, height = boxes[:, 2:].max(axis=0).tolist()
    segments = SegmentTable([path], segments.offsets[tile_indices], segments.lengths[tile_indices])
    return StoredTiles(segments, codec, (width, height), tile_px, boxes)


def _compute_tile_origins(area: Element, shape: Size, tile_px: Size) -> Ints:
    """Return origins in row order. Joints are matched by tile number, as direction names vary."""
    rows, columns = shape
    overlaps = np.full((2, rows, columns), np.nan)  # With the tile to the left, and the one above.
    for joint in area.iter("TileJointInfo"):
        ends = []
        for key in ("Tile1", "Tile2"):  # Serpentine order from the lower left, starting at 1.
            from_bottom, step = divmod(_read_int(joint, key) - 1, columns)
            ends.append((rows - 1 - from_bottom, columns - 1 - step if from_bottom % 2 else step))
        (row_before, column_before), (row, column) = sorted(ends)
        axis = row - row_before
        if axis + abs(column - column_before) != 1 or row_before < 0 or row >= rows:
            raise StainlineError("the stitching data joins tiles that are not neighbours")
        if _read_int(joint, "Confidence") > 0:
            overlaps[axis, row, column] = float(joint.attrib["Overlap" + "XY"[axis]])
    for values in overlaps:  # A joint on bare glass has no measurement, and gets the mean.
        values[np.isnan(values)] = np.nansum(values) / max(np.isfinite(values).sum(), 1)
    x_steps, y_steps = np.reshape(tile_px, (2, 1, 1)) - overlaps
    x_steps[:, 0] = y_steps[0] = 0
    corners = np.stack([x_steps.cumsum(axis=1), y_steps.cumsum(axis=0)], axis=-1)
    return corners.reshape(-1, 2).round().astype(np.int64)


def _read_int(element: Element, name: str) -> int:
    return int(float(element.attrib[name]))
