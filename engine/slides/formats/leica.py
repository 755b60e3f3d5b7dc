"""Leica SCN: one TIFF pyramid for each scanned area, placed on the slide in nanometres."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree.ElementTree import Element, fromstring

import numpy as np
import tifffile

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.resolution import MPP_TOLERANCE
from stainline.engine.inputs.tiff_resolution import read_tiff_resolutions
from stainline.engine.slides.codecs import Size
from stainline.engine.slides.focal_planes import describe_plane, select_nominal_plane
from stainline.engine.slides.formats.tiff_tiles import (
    get_page_size,
    get_tile_size,
    read_page_encoding,
)
from stainline.engine.slides.formats.verification import open_verified_slide
from stainline.engine.slides.mosaic import PyramidReader
from stainline.engine.slides.scanner import parse_scanner_info
from stainline.engine.slides.segments import SegmentTable
from stainline.engine.slides.slide import Slide
from stainline.engine.slides.stored_grid import compute_grid_boxes
from stainline.engine.slides.stored_tiles import StoredTiles, UnsupportedLayoutError

_MIN_MACRO_RATIO = 3.5
"""The pixel size of a macro image or a pre-scan, relative to that of the scan."""


@dataclass(frozen=True)
class _Area:
    offset_nm: Size
    size_nm: Size
    pages: Sequence[tifffile.TiffPage]
    """The levels of the nominal focal plane, finest first."""
    planes: Sequence[float]

    def get_pixel_nm(self, level: int = 0) -> float:
        return self.size_nm[0] / self.pages[level].imagewidth

    def overlaps(self, other: "_Area") -> bool:
        distances = np.subtract(other.offset_nm, self.offset_nm)
        return bool(((distances < self.size_nm) & (-distances < other.size_nm)).all())


def open_scn(path: Path, tiff: tifffile.TiffFile, fill: int) -> Slide:
    [collection] = fromstring(tiff.pages.first.description).findall("{*}collection")
    areas, size_nm = _find_scanned_areas(collection, tiff), _read_xy_attributes(collection, "size")
    pixel_nm, planes = min(area.get_pixel_nm() for area in areas), areas[0].planes
    first, (_, height_nm) = areas[0].pages[0], areas[0].size_nm
    view_mpp = (areas[0].get_pixel_nm() / 1000, height_nm / first.imagelength / 1000)
    sources = read_tiff_resolutions(first) | {"the size of the SCN view": view_mpp}

    def open_level(level: int) -> StoredTiles:
        return _open_level(path, areas, level, size_nm, fill)

    # OpenSlide reads only the plane z=0, and trusts the container's colour space.
    is_z_stack = any(len(area.planes) > 1 for area in areas)
    if not (is_z_stack or _has_colour_conflict(path, areas, fill)):
        with suppress(StainlineError):  # It refuses the Versa's layout.
            slide = open_verified_slide(path, "leica", fill, lambda _: open_level(0))
            return replace(slide, mpp_sources=sources)
    levels = [open_level(0)]
    for level in range(1, min(len(area.pages) for area in areas)):
        with suppress(StainlineError):
            levels.append(open_level(level))
    left, top = (int(min(area.offset_nm[axis] for area in areas) / pixel_nm) for axis in (0, 1))
    device = next(collection.iterfind(".//{*}device"), Element("device"))
    scanner = parse_scanner_info({"leica.device-model": device.get("model", "")})
    reader = PyramidReader(levels, fill)
    return Slide("leica", reader, sources, levels[0], (left, top), scanner, describe_plane(planes))


def _find_scanned_areas(collection: Element, tiff: tifffile.TiffFile) -> list[_Area]:
    images = [
        _read_area(image, tiff)
        for image in collection.findall("{*}image")
        if image.findtext(".//{*}illuminationSource") == "brightfield"
    ]
    images = [area for area in images if area.size_nm != _read_xy_attributes(collection, "size")]
    if not images:
        raise StainlineError("the file has no brightfield scan: fluorescence cannot be scored")
    pixel_nm = min(area.get_pixel_nm() for area in images)
    scans = [area for area in images if area.get_pixel_nm() <= pixel_nm * (1 + MPP_TOLERANCE)]
    for area in images:
        ratio = area.get_pixel_nm() / pixel_nm
        is_macro = ratio >= _MIN_MACRO_RATIO and any(map(area.overlaps, scans))
        if ratio > 1 + MPP_TOLERANCE and not is_macro:
            raise StainlineError(
                f"the file has scans at {pixel_nm / 1000:.3g} and {ratio * pixel_nm / 1000:.3g} "
                "um/px; save each separately"
            )
    return scans


def _read_area(image: Element, tiff: tifffile.TiffFile) -> _Area:
    [view], dimensions = image.findall("{*}view"), image.findall(".//{*}dimension")
    planes = [float(dimension.get("z", "0")) for dimension in dimensions]
    nominal = select_nominal_plane(planes)
    ifds = [int(d.attrib["ifd"]) for d, z in zip(dimensions, planes, strict=True) if z == nominal]
    pages = sorted((tiff.pages[ifd].aspage() for ifd in ifds), key=get_page_size, reverse=True)
    offset_nm, size_nm = (_read_xy_attributes(view, name) for name in ("offset", "size"))
    return _Area(offset_nm, size_nm, pages, sorted({*planes}))


def _has_colour_conflict(path: Path, areas: Sequence[_Area], fill: int) -> bool:
    with suppress(UnsupportedLayoutError):
        return any(read_page_encoding(path, area.pages[0], fill)[1].note for area in areas)
    return False


def _open_level(
    path: Path, areas: Sequence[_Area], level: int, size_nm: Size, fill: int
) -> StoredTiles:
    areas = areas[::-1]  # Where areas overlap, OpenSlide shows the first.
    pages, pixel_sizes_nm = [a.pages[level] for a in areas], [a.get_pixel_nm(level) for a in areas]
    tables, codecs = zip(*(read_page_encoding(path, page, fill) for page in pages), strict=True)
    pixel_nm = min(pixel_sizes_nm)
    if (
        any(codec != codecs[0] for codec in codecs)
        or len({*map(get_tile_size, pages)}) > 1
        or max(pixel_sizes_nm) > pixel_nm * (1 + MPP_TOLERANCE)
    ):
        raise UnsupportedLayoutError("the scanned areas differ in codec, tile size or resolution")
    boxes = [
        compute_grid_boxes(get_page_size(page), get_tile_size(page))
        + [int(nm / pixel_nm) for nm in area.offset_nm] * 2
        for page, area in zip(pages, areas, strict=True)
    ]
    offsets = np.concatenate([table.offsets for table in tables])
    lengths = np.concatenate([table.lengths for table in tables])
    width, height = (math.ceil(nm / pixel_nm) for nm in size_nm)
    segments, tile_px = SegmentTable([path], offsets, lengths), get_tile_size(pages[0])
    return StoredTiles(segments, codecs[0], (width, height), tile_px, np.concatenate(boxes))


def _read_xy_attributes(element: Element, name: str) -> Size:
    return int(element.attrib[name + "X"]), int(element.attrib[name + "Y"])
