"""MIRAX: camera frames, each cut into JPEG images and placed where the stage recorded it."""

import configparser
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from stainline.engine.common.arrays import Ints
from stainline.engine.common.errors import StainlineError
from stainline.engine.slides.codecs import JpegCodec, Size
from stainline.engine.slides.segments import SegmentTable
from stainline.engine.slides.stored_tiles import StoredTiles, UnsupportedLayoutError

_POSITION_DTYPE = np.dtype([("flag", "u1"), ("xy", "<i4", 2)])
_RAW_POSITION_LAYER, _ZLIB_POSITION_LAYER = "VIMSLIDE_POSITION_BUFFER", "StitchingIntensityLayer"


def open_mirax_tiles(path: Path, size_px: Size) -> StoredTiles:
    directory, ini = path.with_suffix(""), configparser.RawConfigParser(strict=False)
    ini.read(directory / "Slidedat.ini", encoding="utf-8-sig")
    general, layers, files = ini["GENERAL"], ini["HIERARCHICAL"], ini["DATAFILE"]
    if "FLUORESCENCE" in general.get("SLIDE_TYPE", ""):
        raise StainlineError("the image is not brightfield: fluorescence cannot be scored")
    level = ini[layers["HIER_0_VAL_0_SECTION"]]
    if level["IMAGE_FORMAT"] != "JPEG" or int(level["IMAGE_CONCAT_FACTOR"]):
        raise UnsupportedLayoutError("the images are not JPEG, or have a reduced resolution")
    paths = [directory / files[f"FILE_{number}"] for number in range(int(files["FILE_COUNT"]))]
    index = (directory / layers["INDEXFILE"]).read_bytes()
    levels_offset, records_offset = struct.unpack_from("<ii", index, 5 + len(general["SLIDE_ID"]))
    records = _read_linked_records(index, levels_offset, 4)
    numbers, offsets, lengths, file_indices = records[records[:, 0].argsort()].T
    if not lengths.all():
        raise StainlineError(f"the index file {layers['INDEXFILE']} is damaged")
    tile_px = (int(level["DIGITIZER_WIDTH"]), int(level["DIGITIZER_HEIGHT"]))
    column_count = int(general["IMAGENUMBER_X"])
    divisions = int(general.get("CameraImageDivisionsPerSide", "1"))
    cells = np.stack([numbers % column_count, numbers // column_count], axis=1)
    frames, subcells = np.divmod(cells, divisions)
    if (recorded := _read_frame_positions(index, records_offset, layers, paths)) is not None:
        corners = recorded[frames[:, 1] * (column_count // divisions) + frames[:, 0]]
    else:
        overlap = [float(level[f"OVERLAP_{axis}"].replace(",", ".")) for axis in "XY"]
        corners = (frames * (np.multiply(tile_px, divisions) - overlap)).astype(np.int64)
    used = corners.any(axis=1) | ~frames.any(axis=1)  # Omitted frames are at (0, 0).
    corners = (corners + subcells * tile_px)[used]
    segments = SegmentTable(paths, offsets[used, None], lengths[used, None], file_indices[used])
    boxes = np.hstack([corners, corners + tile_px])
    return StoredTiles(segments, JpegCodec(), size_px, tile_px, boxes)


def _read_linked_records(index: bytes, pointer_offset: int, width: int) -> Ints:
    """Read a linked list of pages: each has a record count, the next page's offset and records."""
    [page], pages, seen = struct.unpack_from("<i", index, pointer_offset), [], set()
    while page and page not in seen:
        seen.add(page)
        count, next_page = struct.unpack_from("<ii", index, page)
        pages.append(np.frombuffer(index, "<i4", count * width, page + 8))
        page = next_page
    return np.concatenate(pages).reshape(-1, width).astype(np.int64)


def _read_frame_positions(
    index: bytes, records_offset: int, layers: Mapping[str, str], paths: list[Path]
) -> Ints | None:
    first_record, count = {}, 0
    for layer in range(int(layers["NONHIER_COUNT"])):
        first_record[layers[f"NONHIER_{layer}_NAME"]] = count
        count += int(layers[f"NONHIER_{layer}_COUNT"])
    for name in (_RAW_POSITION_LAYER, _ZLIB_POSITION_LAYER):
        if name in first_record:
            pointer_offset = records_offset + 4 * first_record[name]
            *_, offset, length, file_index = _read_linked_records(index, pointer_offset, 5)[0]
            with paths[file_index].open("rb") as file:
                file.seek(offset)
                data = file.read(length)
            data = zlib.decompress(data) if name == _ZLIB_POSITION_LAYER else data
            return np.frombuffer(data, _POSITION_DTYPE)["xy"].astype(np.int64)
    return None
