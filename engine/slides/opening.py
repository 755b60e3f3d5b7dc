"""Detect a slide's format and select its reader, or raise an error that names the cause."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import openslide
import tifffile

from stainline.engine.common.errors import StainlineError
from stainline.engine.slides.formats.hamamatsu import open_ndpi
from stainline.engine.slides.formats.leica import open_scn
from stainline.engine.slides.formats.mirax import open_mirax_tiles
from stainline.engine.slides.formats.openslide import OpenSlideReader
from stainline.engine.slides.formats.tiff_slide import open_tiff
from stainline.engine.slides.formats.ventana import open_ventana
from stainline.engine.slides.formats.verification import open_verified_slide
from stainline.engine.slides.mosaic import PyramidReader
from stainline.engine.slides.slide import Slide

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # Faults are raised instead.

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_VENDOR_BY_SUFFIX = {".bif": "Ventana", ".ndpi": "Hamamatsu", ".scn": "Leica"}
_UNSUPPORTED_FORMATS = {
    ".i2syntax": "Philips i2Syntax",
    ".kfb": "KFBIO KFB",
    ".sdpc": "Sqray SDPC",
    ".vsi": "Olympus VSI",
}


def open_slide(
    path: Path,
    *,
    fill: int = 255,
    series_files: Sequence[Path] = (),
    follow_authors_code: bool = False,
) -> Slide:
    """`fill` is the grey level of unscanned areas. `series_files` are a DICOM slide's files.

    `follow_authors_code` reads coarse levels through OpenSlide, which interpolates and is slow.
    """
    try:
        slide = _open_by_format(path, fill, series_files or [path], follow_authors_code)
    except (StainlineError, ImportError, MemoryError):
        raise
    except Exception as error:  # Parsers raise arbitrary exception types on corrupt files.
        cause = str(error) or type(error).__name__
        raise StainlineError(
            f"not a readable slide; it may be damaged or cut short: {cause}"
        ) from error
    if slide.stored and slide.stored.codec.note and isinstance(slide.reader, OpenSlideReader):
        slide.reader.close()  # OpenSlide would trust the container's wrong colour space.
        return replace(slide, reader=PyramidReader([slide.stored], fill))
    return slide


def _open_by_format(
    path: Path, fill: int, series: Sequence[Path], follow_authors_code: bool
) -> Slide:
    with path.open("rb") as file:
        signature, suffix = file.read(132), path.suffix.lower()
    if suffix in _UNSUPPORTED_FORMATS:
        raise StainlineError(
            f"{_UNSUPPORTED_FORMATS[suffix]} is not supported; export it as OME-TIFF"
        )
    if signature.startswith(b"ZISRAWFILE"):
        from stainline.engine.slides.formats.czi import open_czi

        return open_czi(path, fill)
    if suffix == ".isyntax" and signature:
        from stainline.engine.slides.formats.isyntax import open_isyntax

        return open_isyntax(path, fill)
    vendor = openslide.OpenSlide.detect_format(path)
    # A file can be both TIFF and DICOM, and OpenSlide does not detect every DICOM object.
    if vendor == "dicom" or (not vendor and signature[128:] == b"DICM"):
        from stainline.engine.slides.formats.dicom import open_dicom

        return open_dicom(series, fill, follow_authors_code=follow_authors_code)
    is_tiff = signature.startswith(_TIFF_SIGNATURES)
    if is_tiff and vendor in (None, "generic-tiff") and suffix in _VENDOR_BY_SUFFIX:
        raise StainlineError(
            f"the file is cut short, or its {_VENDOR_BY_SUFFIX[suffix]} metadata is damaged"
        )
    if is_tiff and vendor == "hamamatsu":
        return open_ndpi(path, fill)
    if is_tiff and vendor in (None, "generic-tiff", "aperio", "leica", "philips", "ventana"):
        with tifffile.TiffFile(path) as tiff:
            if not tiff.pages:
                raise StainlineError("the file is cut short: it has no image")
            if vendor == "ventana":
                return open_ventana(path, tiff, fill)
            if vendor == "leica":
                return open_scn(path, tiff, fill)
            return open_tiff(path, tiff, vendor, fill, follow_authors_code=follow_authors_code)
    if not vendor:
        raise StainlineError(f"not a readable slide: {_describe_unknown_file(path)}")
    open_tiles = partial(open_mirax_tiles, path) if vendor == "mirax" else None
    return open_verified_slide(path, vendor, fill, open_tiles)


def _describe_unknown_file(path: Path) -> str:
    if path.suffix.lower() == ".mrxs":
        if path.suffix != ".mrxs":
            return "a MIRAX file's extension must be in lower case"
        return f"the MIRAX data file {path.stem}/Slidedat.ini is missing"
    if not path.stat().st_size:
        return "the file is empty"
    return "the file is damaged, or is not a whole-slide image in a known format"
