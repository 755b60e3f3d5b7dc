"""A DICOM series. Each level is one instance, a concatenation, or one of those per focal plane."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from pydicom import uid

from stainline.engine.common.arrays import Floats, Ints, Mask, Pixels
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.resolution import MppSources, is_plausible_mpp, select_mpp
from stainline.engine.slides.codecs import Codec, JpegCodec, Size, TileSegments
from stainline.engine.slides.colour_space import (
    convert_ycbcr_to_rgb,
    describe_conflict,
    resolve_is_ycbcr,
)
from stainline.engine.slides.focal_planes import describe_plane, select_nominal_plane
from stainline.engine.slides.formats.dicom_instance import DicomInstance
from stainline.engine.slides.formats.openslide import OpenSlideReader
from stainline.engine.slides.jpeg2000 import Jpeg2000Codec
from stainline.engine.slides.mosaic import PyramidReader
from stainline.engine.slides.scanner import parse_scanner_info
from stainline.engine.slides.segments import SegmentTable
from stainline.engine.slides.slide import RegionReader, Slide
from stainline.engine.slides.stored_grid import compute_grid_shape, require_valid_size
from stainline.engine.slides.stored_tiles import StoredTiles

_MAX_FULL_RESOLUTION_MPP = 0.6
_MAX_EXTENT_RATIO = 1.25
"""The imaged volume may omit the padding of the last frames."""
_ITEM_TAG = b"\xfe\xff\x00\xe0"
_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEG2000, uid.JPEG2000Lossless, uid.ExplicitVRLittleEndian)


@dataclass(frozen=True)
class _Level:
    tiles: StoredTiles
    planes: Sequence[float]


def open_dicom(files: Sequence[Path], fill: int, *, follow_authors_code: bool) -> Slide:
    finest_instances, *coarser_instances = _group_by_level(files)
    first = finest_instances[0]
    mpp_sources = _read_resolutions(first)
    mpp = select_mpp(mpp_sources)
    if "RESAMPLED" in first.header.ImageType and mpp and mpp[0] > _MAX_FULL_RESOLUTION_MPP:
        raise StainlineError(
            "the series lacks its full resolution: its finest level is resampled, and too coarse "
            f"at {mpp[0]:.3g} um/px"
        )
    levels = [finest := _open_level(finest_instances)]
    for instances in coarser_instances:
        with suppress(Exception):  # Tissue detection does not depend on a coarse level.
            levels.append(_open_level(instances))
    if (plane_count := max(len(level.planes) for level in levels)) > len(finest.planes):
        raise StainlineError(
            f"the series has {plane_count} focal planes, but only {len(finest.planes)} at full "
            "resolution; an instance is missing"
        )
    reader: RegionReader = PyramidReader([level.tiles for level in levels], fill)
    if follow_authors_code and plane_count == 1 and not any(v.tiles.codec.note for v in levels):
        with suppress(StainlineError):
            reader = OpenSlideReader(first.path, fill)
    keywords = ("ManufacturerModelName", "DeviceSerialNumber")
    scanner = parse_scanner_info({f"dicom.{k}": str(first.header.get(k) or "") for k in keywords})
    note = describe_plane(finest.planes)
    return Slide("dicom", reader, mpp_sources, finest.tiles, scanner=scanner, note=note)


def _group_by_level(files: Sequence[Path]) -> list[list[DicomInstance]]:
    """Return the scan's instances, from the finest level to the coarsest."""
    levels: dict[Size, dict[str, DicomInstance]] = defaultdict(dict)  # A copy has the same UID.
    for instance in map(DicomInstance.from_path, files):
        header = instance.header
        is_slide = header.get("SOPClassUID") == uid.VLWholeSlideMicroscopyImageStorage
        if is_slide and "VOLUME" in header.ImageType:
            levels[instance.size_px][header.SOPInstanceUID] = instance
    if not levels:
        raise StainlineError("the DICOM series has no whole-slide image of the type VOLUME")
    return [[*levels[size].values()] for size in sorted(levels, reverse=True)]


def _read_resolutions(instance: DicomInstance) -> MppSources:
    if not (spacing_mm := instance.get_shared_group("PixelMeasuresSequence").get("PixelSpacing")):
        return {}
    y, x = (1000 * float(value) for value in spacing_mm)
    sources = {"PixelSpacing": (x, y)}
    # Writers disagree on which side is the width, so the areas are compared.
    area_mm2 = math.prod(instance.header.get(f"ImagedVolume{s}") or 0 for s in ("Width", "Height"))
    if area_mm2 > 0 and is_plausible_mpp(x) and is_plausible_mpp(y):
        ratio = 1000 * math.sqrt(area_mm2 / math.prod(instance.size_px) / (x * y))
        if not 1 / _MAX_EXTENT_RATIO < ratio < _MAX_EXTENT_RATIO:
            sources["ImagedVolumeWidth and ImagedVolumeHeight"] = (x * ratio, y * ratio)
    return sources


def _open_level(instances: Sequence[DicomInstance]) -> _Level:
    first = instances[0]
    size_px, tile_px = first.size_px, first.tile_px
    require_valid_size(size_px, tile_px)
    if len({_get_encoding(instance) for instance in instances}) > 1:
        raise StainlineError("the instances of one level differ in frame size or encoding")
    tables = [instance.read_frame_table() for instance in instances]
    indices, offsets, lengths, z_offsets_um = (
        np.concatenate([getattr(table, name) for table in tables])
        for name in ("tile_indices", "offsets", "lengths", "z_offsets_um")
    )
    file_indices = np.repeat(np.arange(len(tables)), [len(table.offsets) for table in tables])
    tile_count = math.prod(compute_grid_shape(size_px, tile_px))
    selected, planes = _select_frames(indices, z_offsets_um.round(6))
    if first.is_tiled_full and len(indices) < tile_count * max(len(planes), first.plane_count):
        raise StainlineError("some frames of the series are missing")
    table = np.zeros((3, tile_count), np.int64)
    table[:, indices[selected]] = offsets[selected], lengths[selected], file_indices[selected]
    paths = [instance.path for instance in instances]
    segments = SegmentTable(paths, table[0, :, None], table[1, :, None], table[2])
    codec = _create_codec(first, segments, is_fragmented=any(t.is_fragmented for t in tables))
    return _Level(StoredTiles(segments, codec, size_px, tile_px), planes)


def _get_encoding(instance: DicomInstance) -> tuple[object, ...]:
    """Return the attributes that select a codec. Raise if there is no codec for them."""
    header = instance.header
    syntax, photometric = header.file_meta.TransferSyntaxUID, header.PhotometricInterpretation
    if syntax not in _SYNTAXES:
        raise StainlineError(
            f"the DICOM transfer syntax '{syntax.name}' is not supported; convert the series to "
            "baseline JPEG or JPEG 2000"
        )
    if header.SamplesPerPixel != 3 or not photometric.startswith(("RGB", "YBR")):
        raise StainlineError("the image is not RGB: greyscale or fluorescence cannot be scored")
    if header.BitsAllocated != 8:
        raise StainlineError(
            f"the image has {header.BitsAllocated} bits per sample; save it with 8"
        )
    return syntax, photometric, instance.tile_px, header.get("PlanarConfiguration")


def _select_frames(indices: Ints, z_offsets_um: Floats) -> tuple[Mask, list[float]]:
    """Return the mask of the nominal plane's frames, and each plane's offset."""
    order = np.lexsort((z_offsets_um, indices))
    if not np.diff([indices[order], z_offsets_um[order]]).any(axis=0).all():
        raise StainlineError(
            "the series has several frames at one position and focal plane, such as several "
            "optical paths or scans; save only the one brightfield image"
        )
    _, starts, counts = np.unique(indices[order], return_index=True, return_counts=True)
    planes = np.unique(z_offsets_um).tolist()
    if len(planes) == counts.max():
        return z_offsets_um == select_nominal_plane(planes), planes
    # The offsets follow the surface of the section, so each position has its own central plane.
    selected = np.zeros(len(indices), bool)
    selected[order[starts + (counts - 1) // 2]] = True
    return selected, [*range(counts.max())]


def _create_codec(instance: DicomInstance, segments: SegmentTable, *, is_fragmented: bool) -> Codec:
    header, samples = instance.header, segments.read_samples()
    syntax, ycbcr = header.file_meta.TransferSyntaxUID, header.PhotometricInterpretation != "RGB"
    if not syntax.is_compressed:
        is_planar = bool(header.get("PlanarConfiguration"))
        decode = partial(_reshape_frame, tile_px=instance.tile_px, is_planar=is_planar)
        actual = resolve_is_ycbcr(samples, decode, stated=ycbcr)
        return _RawCodec(is_planar, actual, describe_conflict(stated=ycbcr, actual=actual))
    if is_fragmented:
        samples = map(_join_fragments, samples)
    codec: Codec
    if syntax == uid.JPEGBaseline8Bit:
        codec = JpegCodec.from_samples(samples, rgb=not ycbcr)
    else:
        expects_transform = header.PhotometricInterpretation in ("YBR_ICT", "YBR_RCT")
        codec = Jpeg2000Codec.from_samples(
            samples, instance.tile_px, ycbcr=ycbcr, expects_transform=expects_transform
        )
    return _FragmentCodec(codec, codec.name, codec.note) if is_fragmented else codec


def _reshape_frame(data: bytes, tile_px: Size, is_planar: bool) -> Pixels:
    values, (width, height) = np.frombuffer(data, np.uint8), tile_px
    return (
        np.dstack([*values.reshape(3, height, width)])
        if is_planar
        else values.reshape(height, width, 3)
    )


def _join_fragments(data: bytes) -> bytes:
    """Remove the item headers: an item tag followed by the distance to the next, or to the end."""
    parts, end = [], len(data)
    offset = data.rfind(_ITEM_TAG)
    while offset >= 0:
        if int.from_bytes(data[offset + 4 : offset + 8], "little") == end - offset - 8:
            parts.append(data[offset + 8 : end])
            end = offset
        offset = data.rfind(_ITEM_TAG, 0, offset)
    return b"".join([data[:end], *reversed(parts)])


@dataclass(frozen=True)
class _RawCodec(Codec):
    is_planar: bool
    is_ycbcr: bool
    note: str = ""
    name = "none"

    def decode_tile(
        self, parts: TileSegments, index: int, tile_px: Size, max_reduction: int
    ) -> tuple[Pixels, int]:
        pixels = _reshape_frame(parts[0], tile_px, self.is_planar)
        return convert_ycbcr_to_rgb(pixels) if self.is_ycbcr else pixels, 1


@dataclass(frozen=True)
class _FragmentCodec(Codec):
    codec: Codec
    name: str
    note: str = ""

    def decode_tile(
        self, parts: TileSegments, index: int, tile_px: Size, max_reduction: int
    ) -> tuple[Pixels, int]:
        return self.codec.decode_tile([_join_fragments(parts[0])], index, tile_px, max_reduction)
