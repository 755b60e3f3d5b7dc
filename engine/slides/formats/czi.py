"""Zeiss CZI through czifile, which decodes the JPEG XR that scanners write and OpenSlide lacks.

czifile parses the file and decodes sub-blocks. Regions are composited here, in the draw order and
with the nearest-neighbour sampling of Zeiss's libCZI.
"""

import logging
import math
import struct
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from xml.etree.ElementTree import fromstring

import czifile
import numpy as np

from stainline.engine.common.arrays import Ints, Pixels
from stainline.engine.common.errors import DamagedRegionError, StainlineError
from stainline.engine.common.resolution import MppSources
from stainline.engine.slides.codecs import Size
from stainline.engine.slides.focal_planes import describe_plane, select_nominal_plane
from stainline.engine.slides.slide import Slide
from stainline.engine.slides.stored_grid import require_valid_size

logging.getLogger("czifile").addHandler(logging.NullHandler())  # Faults are raised as errors here.

type _Directory = Sequence[czifile.CziDirectoryEntryDV]

_CACHE_BYTES = 192 << 20
_AXIS_NAMES = {"C": "channels", "T": "time points"}
_ZOOM_TOLERANCE = 1.05
"""A sub-block may be coarser than the requested level by this ratio: its stored size is rounded."""
_NEXT_LEVEL_RATIO = 1.9
"""A sub-block that is finer than another by this ratio belongs to a finer pyramid level."""


def open_czi(path: Path, fill: int) -> Slide:
    with ExitStack() as resources:
        # czifile rejects a path that does not end in .czi, but accepts any open file.
        document = czifile.CziFile(resources.enter_context(path.open("rb")))
        document.set_lock(True)
        entries = _read_directory(document)
        _require_brightfield(entries)
        _require_consistent_entries(document, entries)
        planes = [
            entry.start[entry.dims.index("Z")] if "Z" in entry.dims else 0 for entry in entries
        ]
        nominal = select_nominal_plane(planes)
        reader = _CziReader(document, _select_plane(entries, planes, nominal), fill)
        slide = Slide("zeiss", reader, _read_mpp(document), note=describe_plane(planes))
        resources.pop_all()
    return slide


def _read_segment[Data](document: czifile.CziFile, offset: int, kind: type[Data]) -> Data:
    """czifile's own accessors scan for a missing segment, which would accept a truncated file."""
    segment = czifile.CziSegment(document, offset)
    if segment.data_offset + segment.used_size > document.filesize:
        raise ValueError(f"the segment at offset {offset} extends past the end of the file")
    if not isinstance(data := segment.data(), kind):
        raise ValueError(f"the segment at offset {offset} has the unexpected type {segment.sid}")
    return data


def _read_directory(document: czifile.CziFile) -> _Directory:
    header, kind = document.header, czifile.CziSubBlockDirectorySegmentData
    entries = _read_segment(document, header.directory_position, kind).entries
    if any(entry.file_part not in (0, header.file_part) for entry in entries):
        raise StainlineError("the CZI image is stored in several files; save it as one file")
    return entries


def _require_consistent_entries(document: czifile.CziFile, entries: _Directory) -> None:
    """Each sub-block repeats its directory entry. One that cannot be parsed is damaged itself."""
    get_geometry = attrgetter("dims", "start", "shape", "stored_shape", "scene_index")
    for entry in entries:
        try:
            segment = _read_segment(document, entry.file_position, czifile.CziSubBlockSegmentData)
        except (ValueError, struct.error):
            continue
        if get_geometry(segment.directory_entry) != get_geometry(entry):
            raise StainlineError(
                f"the file is damaged: the sub-block at offset {entry.file_position} and its "
                "directory entry differ in position or size; copy it again"
            )


def _select_plane(entries: _Directory, planes: Sequence[int], nominal: float) -> _Directory:
    selected = [entry for entry, plane in zip(entries, planes, strict=True) if plane == nominal]
    if {entry.scene_index for entry in entries} - {entry.scene_index for entry in selected}:
        raise StainlineError("the scenes have different focal planes; save each separately")
    return selected


def _read_mpp(document: czifile.CziFile) -> MppSources:
    offset = document.header.metadata_position
    metadata = fromstring(_read_segment(document, offset, czifile.CziMetadataSegmentData).data())
    x, y = (
        1e6 * float(metadata.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value") or 0)
        for axis in "XY"
    )
    return {"the CZI scaling": (x, y)} if x and y else {}


def _require_brightfield(entries: _Directory) -> None:
    limits: dict[str, set[int]] = defaultdict(set)
    for entry in entries:
        for axis, start, stop in zip(entry.dims, entry.start, entry.stop, strict=True):
            # czifile's S is the colour sample, not the scene.
            if axis not in "XYS" and (axis != "Z" or stop - start > 1):
                limits[axis] |= {start, stop}
    for axis, values in limits.items():
        if (plane_count := max(values) - min(values)) > 1:
            planes = _AXIS_NAMES.get(axis, f"planes along {axis}")
            raise StainlineError(
                f"the file has {plane_count} {planes}; save only the one brightfield image"
            )
    for entry in entries:
        if entry.pixel_type != czifile.CziPixelType.BGR24:
            pixel_type = entry.pixel_type.name.title()
            raise StainlineError(f"the file is not an 8-bit RGB image, but {pixel_type}")


@dataclass(frozen=True, slots=True, eq=False)
class _SubBlock:
    entry: czifile.CziDirectoryEntryDV
    origin_px: tuple[int, int]
    """In level-0 stage coordinates."""
    size_px: Size
    """The extent at level 0."""
    stored_px: Size
    zoom: float
    """Stored pixels per level-0 pixel, along the longer side, where rounding matters least."""
    lock: threading.Lock = field(default_factory=threading.Lock)

    @classmethod
    def from_entry(cls, entry: czifile.CziDirectoryEntryDV) -> "_SubBlock":
        x, y = entry.dims.index("X"), entry.dims.index("Y")
        size_px = entry.shape[x], entry.shape[y]
        stored_px = entry.stored_shape[x], entry.stored_shape[y]
        require_valid_size(size_px)
        require_valid_size((1, 1), stored_px)
        longer = x if stored_px[0] > stored_px[1] else y
        zoom = entry.stored_shape[longer] / entry.shape[longer]
        return cls(entry, (entry.start[x], entry.start[y]), size_px, stored_px, zoom)


class _CziReader:
    """All scenes lie on one plane, whose corner is the origin."""

    name = "czifile"

    def __init__(self, document: czifile.CziFile, entries: _Directory, fill: int) -> None:
        self._document, self._file_bytes, self.fill = document, document.filesize, fill
        self._blocks = blocks = [_SubBlock.from_entry(entry) for entry in entries]
        is_base = [block.size_px == block.stored_px for block in blocks]
        if not any(is_base):
            raise StainlineError("the file has no sub-block at full resolution")
        starts = np.array([block.origin_px for block in blocks], np.int64)
        stops = starts + np.array([block.size_px for block in blocks])
        self._edges = np.ascontiguousarray(np.hstack([starts, stops]).T)
        self.origin_px = starts[is_base].min(axis=0).tolist()
        width, height = (stops[is_base].max(axis=0) - self.origin_px).tolist()
        require_valid_size((width, height))
        self.downsamples = sorted({max(round(1 / block.zoom), 1) for block in blocks})
        self.levels_px = [(width // factor, height // factor) for factor in self.downsamples]
        max_block_bytes = 3 * max(math.prod(block.stored_px) for block in blocks)
        self._load_block = lru_cache(_CACHE_BYTES // max_block_bytes)(self._decode_block)

    def read(self, x_px: int, y_px: int, size: tuple[int, int], level: int = 0) -> Pixels:
        x, y, factor = self.origin_px[0] + x_px, self.origin_px[1] + y_px, self.downsamples[level]
        region = np.full((size[1], size[0], 3), self.fill, np.uint8)
        for block in self._select_blocks(x, y, (size[0] * factor, size[1] * factor), factor):
            with block.lock:  # Concurrent requests share one decode.
                pixels = self._load_block(block)
            left, top = block.origin_px[0] - x, block.origin_px[1] - y
            if factor == 1 and block.size_px == block.stored_px:
                source = pixels[max(-top, 0) : size[1] - top, max(-left, 0) : size[0] - left]
            else:
                width, height = block.size_px
                left, columns = _sample_axis(left, width, pixels.shape[1], factor, size[0])
                top, rows = _sample_axis(top, height, len(pixels), factor, size[1])
                source = pixels.take(rows, axis=0).take(columns, axis=1)
            region[max(top, 0) :, max(left, 0) :][: len(source), : source.shape[1]] = source
        return region

    def close(self) -> None:
        self._document.filehandle.close()
        self._load_block.cache_clear()

    def _select_blocks(self, x: int, y: int, size: Size, factor: int) -> Iterator[_SubBlock]:
        """Yield the sub-blocks to draw in a level-0 rectangle, in draw order.

        Each scene contributes the coarsest of its levels there that is at least as fine as
        `factor`, so a scene with a shorter pyramid is still drawn.
        """
        left, top, right, bottom = self._edges
        overlaps = (left < x + size[0]) & (right > x) & (top < y + size[1]) & (bottom > y)
        candidates = defaultdict(list)
        for index in np.flatnonzero(overlaps).tolist():
            block = self._blocks[index]
            if block.zoom * _ZOOM_TOLERANCE >= 1 / factor:
                mosaic_index = block.entry.mosaic_index if block.zoom == 1 else -1
                candidates[block.entry.scene_index].append((block.zoom, mosaic_index, index))
        for scene in sorted(candidates):
            ordered = sorted(candidates[scene])
            zoom_limit = ordered[0][0] * _NEXT_LEVEL_RATIO
            yield from (self._blocks[index] for zoom, _, index in ordered if zoom < zoom_limit)

    def _decode_block(self, block: _SubBlock) -> Pixels:
        try:
            segment = block.entry.read_segment_data(self._document)
            if not isinstance(segment, czifile.CziSubBlockSegmentData):
                raise ValueError(f"its segment has the unexpected type {segment.SID}")
            if segment.data_offset + segment.data_size > self._file_bytes:
                raise ValueError("it extends past the end of the file")
            data = segment.data(copy=False)
            height, width = (data.shape[block.entry.dims.index(axis)] for axis in "YX")
            # ZEN can round a pyramid sub-block's size up in the directory and down in the stream.
            tolerance_px = int(block.size_px != block.stored_px)
            if max(block.stored_px[0] - width, block.stored_px[1] - height) > tolerance_px:
                raise ValueError(f"it has only {width} x {height} px")
            return data.reshape(height, width, 3)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # Each codec has its own exception classes.
            offset = block.entry.file_position
            raise DamagedRegionError(f"the sub-block at offset {offset}: {error}") from error


def _sample_axis(
    offset_px: int, extent_px: int, stored_px: int, factor: int, region_px: int
) -> tuple[int, Ints]:
    """The first region pixel that a sub-block covers on one axis, and the stored pixel of each.

    `offset_px` (from the region's origin) and `extent_px` are the sub-block's, at level 0.
    """
    region_extent_px = region_px * factor
    start_px, stop_px = max(offset_px, 0), min(offset_px + extent_px, region_extent_px)
    # Positions often fall halfway between two stored pixels. Scaling both ends of the intersection
    # to [0, 1] first, as libCZI does, makes floating-point rounding break those ties its way.
    source_start, source_stop = ((end - offset_px) / extent_px for end in (start_px, stop_px))
    target_start, target_stop = (end / region_extent_px for end in (start_px, stop_px))
    source, source_length = source_start * stored_px, (source_stop - source_start) * stored_px
    target, target_length = target_start * region_px, (target_stop - target_start) * region_px
    first = max(math.ceil(target - source * target_length / source_length), int(target))
    last = min(
        math.ceil((stored_px - 1 - source) * target_length / source_length + target),
        int(target + target_length),
        region_px - 1,
    )
    positions = (np.arange(first, last + 1) - target) * (source_length / target_length) + source
    fractions, integers = np.modf(positions)  # Adding 0.5 would round 0.49999999999999994 up.
    return first, (integers + (fractions >= 0.5)).astype(np.int64).clip(0, stored_px - 1)
