"""Use a direct reader for a format without a public specification only if OpenSlide agrees."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from stainline.engine.common.errors import DamagedRegionError, StainlineError
from stainline.engine.slides.codecs import Size
from stainline.engine.slides.formats.openslide import OpenSlideReader
from stainline.engine.slides.scanner import parse_scanner_info
from stainline.engine.slides.slide import RegionReader, Slide
from stainline.engine.slides.stored_tiles import StoredTiles, UnsupportedLayoutError

log = logging.getLogger(__name__)

_PROBE_PX = 64


def open_verified_slide(
    path: Path, vendor: str, fill: int, open_tiles: Callable[[Size], StoredTiles] | None = None
) -> Slide:
    """`open_tiles` takes the size of level 0. The caller has already made the format's checks."""
    reader = OpenSlideReader(path, fill)
    stored = _open_verified_tiles(path, reader, open_tiles) if open_tiles else None
    sources = {"the scanner's metadata": reader.mpp} if reader.mpp else {}
    scanner = parse_scanner_info(reader.properties)
    return Slide(vendor, reader, sources, stored, reader.bounds_px, scanner)


def _open_verified_tiles(
    path: Path, reader: RegionReader, open_tiles: Callable[[Size], StoredTiles]
) -> StoredTiles | None:
    try:
        stored = open_tiles(reader.levels_px[0])
    except Exception as error:
        if isinstance(error, StainlineError) and not isinstance(error, UnsupportedLayoutError):
            raise
        log.debug("%s: no direct reader for this layout; using OpenSlide", path, exc_info=True)
        return None
    if _is_consistent_with_reader(stored, reader):
        return stored
    stored.close()
    return None


def _is_consistent_with_reader(stored: StoredTiles, reader: RegionReader) -> bool:
    """Compare patches at the top-left corners of three detailed tiles across the slide."""
    detailed = np.flatnonzero(stored.lengths >= np.quantile(stored.lengths, 0.75))
    errors, size = [], (_PROBE_PX, _PROBE_PX)
    for index in detailed[np.linspace(0, len(detailed) - 1, 3).astype(int)]:
        x, y = (stored.boxes[index, :2] - _PROBE_PX // 2).clip(0).tolist()
        with suppress(DamagedRegionError):
            expected = reader.read(x, y, size).astype(np.int16)
            actual = stored.compose_region(x, y, size, 1, reader.fill, stored.load_tile)
            errors.append(np.abs(actual - expected).mean())
    return bool(errors and max(errors) < 1)
