"""TIFF files whose tiles form a regular grid: Aperio, Philips, OME and generic TIFF."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import tifffile

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.resolution import MPP_TOLERANCE, Mpp, select_mpp
from stainline.engine.inputs.tiff_resolution import read_ome_resolution, read_tiff_resolutions
from stainline.engine.slides.focal_planes import describe_plane, select_nominal_plane
from stainline.engine.slides.formats.openslide import OpenSlideReader
from stainline.engine.slides.formats.tiff_tiles import (
    get_page_size,
    open_tiff_tiles,
    require_last_page,
)
from stainline.engine.slides.mosaic import PyramidReader
from stainline.engine.slides.scanner import parse_scanner_info, read_tiff_scanner_info
from stainline.engine.slides.slide import RegionReader, Slide
from stainline.engine.slides.stored_tiles import StoredTiles, UnsupportedLayoutError

_OFFSET_Z_PATTERN = re.compile(r"\bOffsetZ\s*=\s*([-+]?\d*[.,]?\d+(?:[eE]-?\d+)?)")
_ASSOCIATED_IMAGE_PATTERN = re.compile(
    "(?<![a-z])(label|macro|overview|thumbnail|preview)(?![a-z])", re.IGNORECASE
)


def open_tiff(
    path: Path, tiff: tifffile.TiffFile, vendor: str | None, fill: int, *, follow_authors_code: bool
) -> Slide:
    """`vendor` is the format name that OpenSlide detects."""
    if tiff.is_ome and vendor in (None, "generic-tiff"):
        return _open_ome(path, tiff, fill)
    if ".ome" in map(str.lower, path.suffixes[-2:]) and not tiff.pages.first.description:
        raise StainlineError("the file is cut short, or its OME metadata is damaged")
    name, description_page = vendor or "generic-tiff", tiff.pages.first
    pages, note = _find_pyramid_pages(tiff, name)
    first, scanner = pages[0], read_tiff_scanner_info(description_page)
    try:
        stored = open_tiff_tiles(path, first, fill)
    except UnsupportedLayoutError:
        if not vendor or note:
            raise
        stored = None
    sources = read_tiff_resolutions(description_page)
    # OpenSlide trusts the container's colour space, and cannot select a focal plane.
    needs_direct_reader = bool(note or (stored and stored.codec.note))
    # OpenSlide fills holes in the coarse levels of the vendors that it supports.
    # It also blanks Aperio's wherever level 0 has a hole, which would hide the hole.
    reader = None
    is_plain_aperio = (
        stored and name == "aperio" and stored.lengths.all() and not needs_direct_reader
    )
    if not stored or name == "philips" or is_plain_aperio:
        reader = OpenSlideReader(path, fill)
    elif name == "generic-tiff" and len(pages) > 1 and not (first.subifds or needs_direct_reader):
        with suppress(StainlineError):  # OpenSlide lacks WebP, JPEG 2000 and others here.
            reader = OpenSlideReader(path, fill)
    if not reader:
        assert stored
        levels = [stored, *(open_tiff_tiles(path, page, fill) for page in pages[1:])]
        return Slide(name, PyramidReader(levels, fill), sources, stored, scanner=scanner, note=note)
    scanner = scanner or parse_scanner_info(reader.properties)
    if name == "philips":
        sources = {"the Philips pixel spacing": _read_philips_mpp(reader)} | sources
    elif stored and not follow_authors_code:
        return Slide(
            name, _choose_fastest_reader(reader, stored, tiff), sources, stored, scanner=scanner
        )
    return Slide(name, reader, sources, stored, scanner=scanner)


def _choose_fastest_reader(
    reader: OpenSlideReader, stored: StoredTiles, tiff: tifffile.TiffFile
) -> RegionReader:
    """Return a direct reader of the same levels, unless one has holes that OpenSlide fills."""
    with suppress(StainlineError):
        pages = _sort_levels([page.aspage() for page in tiff.pages])[1:]
        coarser = [open_tiff_tiles(stored.path, page, reader.fill) for page in pages]
        pyramid = PyramidReader([stored, *coarser], reader.fill)
        if pyramid.levels_px == [*reader.levels_px] and all(c.lengths.all() for c in coarser):
            reader.close()
            return pyramid
    return reader


def _find_pyramid_pages(tiff: tifffile.TiffFile, name: str) -> tuple[list[tifffile.TiffPage], str]:
    """Return the levels of the nominal focal plane, finest first, and the note that names it."""
    first = tiff.pages.first
    pages = [page.aspage() for page in (*tiff.pages, *(first.pages or ()))]
    require_last_page(tiff)
    note = describe_plane(range(first.imagedepth))
    if name != "generic-tiff":  # These vendors store the label and the macro image in strips.
        pages = [first, *(page for page in pages[1:] if page.is_tiled)]
    if any(math.prod(get_page_size(page)) > math.prod(get_page_size(first)) for page in pages):
        raise StainlineError(
            "the first image is not the largest, and may be a label; this scanner is not supported"
        )
    if name == "aperio" and (offsets := _read_focal_offsets(pages)):
        nominal, note = select_nominal_plane(offsets), describe_plane(offsets)
        pages = [page for page, offset in zip(pages, offsets, strict=True) if offset == nominal]
        if pages[0].shape != first.shape:
            raise StainlineError("the nominal focal plane lacks its full resolution")
    # Padding can give a reduced Philips level the size of level 0.
    if any(p.shape == first.shape and not (p.is_reduced and name == "philips") for p in pages[1:]):
        raise StainlineError("the file has several images of full size; save each separately")
    if name != "aperio":
        pages = [first, *(page for page in pages[1:] if page.is_reduced)]
    return _sort_levels(pages), note


def _read_focal_offsets(pages: Sequence[tifffile.TiffPage]) -> list[float]:
    """Return each page's OffsetZ, or [] unless it is stated for several planes of full size."""
    matches = [_OFFSET_Z_PATTERN.search(page.description) for page in pages]
    stated = [float(match[1].replace(",", ".")) if match else None for match in matches]
    planes = [z for z, page in zip(stated, pages, strict=True) if page.shape == pages[0].shape]
    if len(planes) < 2 or None in planes:
        return []
    # Each level lists its planes in the same order.
    ranks = [sum(p.shape == page.shape for p in pages[:index]) for index, page in enumerate(pages)]
    return [planes[min(rank, len(planes) - 1)] or 0.0 for rank in ranks]


def _sort_levels(pages: Sequence[tifffile.TiffPage]) -> list[tifffile.TiffPage]:
    """Return the first page, and then the tiled pages that have its aspect ratio."""
    width, height = get_page_size(pages[0])
    coarser = [
        page
        for page in pages[1:]
        if page.is_tiled
        and abs(page.imagewidth * height / width - page.imagelength) < 2 + height / width
    ]
    return [pages[0], *sorted(coarser, key=get_page_size, reverse=True)]


def _read_philips_mpp(reader: OpenSlideReader) -> Mpp:
    """The scanner's spacing is exact, but an export may omit the finest levels."""
    key = "philips.PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE[0].DICOM_PIXEL_SPACING"
    y, x = (1000 * float(mm) for mm in reader.properties[key].replace('"', " ").split())
    if not reader.mpp or not all(reader.mpp):
        return x, y
    factor = max(round(x / reader.mpp[0]), 1)
    return factor * reader.mpp[0], factor * reader.mpp[1]


def _open_ome(path: Path, tiff: tifffile.TiffFile, fill: int) -> Slide:
    images = ElementTree.fromstring(tiff.ome_metadata or "").findall("{*}Image")
    if len(images) != len(tiff.series) or any(series.is_multifile for series in tiff.series):
        raise StainlineError("the file is cut short, or is one part of a multi-file OME image")
    candidates = [
        (
            series,
            read_ome_resolution(image) | read_tiff_resolutions(series.keyframe),
            image.get("Name", ""),
        )
        for series, image in zip(tiff.series, images, strict=True)
    ]
    # Image names often contain the file's name, so a match never excludes every image.
    scans = [
        scan for scan in candidates if not _ASSOCIATED_IMAGE_PATTERN.search(scan[2])
    ] or candidates
    series, sources, _ = max(scans, key=lambda scan: scan[0].size)
    mpp = select_mpp(sources)
    is_similar = [
        bool(mpp and (m := select_mpp(stated)) and abs(m[0] / mpp[0] - 1) < MPP_TOLERANCE)
        or s.size > series.size / 2
        for s, stated, _ in scans
    ]
    if sum(is_similar) > 1:
        raise StainlineError("the file has several scans; save each separately")
    plane_count = len(series)
    if plane_count > 1 and plane_count != dict(zip(series.axes, series.shape, strict=True)).get(
        "Z"
    ):
        raise StainlineError(
            f"the file has {plane_count} planes (time or channel); save it as one RGB image"
        )
    index = int(select_nominal_plane(range(plane_count)))
    pages = [level[index] for level in series.levels]
    if not all(page is not None for page in pages):
        raise StainlineError("the file is cut short: the nominal focal plane is missing")
    levels = [open_tiff_tiles(path, page.aspage(), fill) for page in pages if page is not None]
    note = describe_plane(range(plane_count * series.keyframe.imagedepth))
    return Slide("ome-tiff", PyramidReader(levels, fill), sources, levels[0], note=note)
