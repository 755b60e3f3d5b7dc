"""Writers for NDPI, MIRAX and CZI, which no library writes in the layout of the scanners."""

import re
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import cv2
import imagecodecs
import numpy as np

from stainline.benchmarks.synthetic.formats.encoding import (
    BARCODE,
    JPEG_QUALITY,
    downsample_4x,
    encode_jpeg,
    pad_to_multiple,
    split_into_tiles,
)
from stainline.engine.common.arrays import Pixels

type _NdpiTags = dict[int, tuple[str, list[int]]]

CZI_ORIGIN_PX = (-90_000, 7_000)


def write_ndpi(path: Path, pixels: Pixels, mpp: float, side_px: int = 1024) -> Path:
    return write_ndpi_planes(path, {0: pixels}, mpp, side_px)


def write_ndpi_planes(
    path: Path, planes: Mapping[int, Pixels], mpp: float, side_px: int, *, jpeg_xr: bool = False
) -> Path:
    """Write a TIFF whose offsets have 64 bits. `planes` has the pixels at each Z offset."""
    data, link_offset = bytearray(b"II*\0" + bytes(8)), 4
    for (z_offset, pixels), factor in product(planes.items(), (1, 4)):
        level = pad_to_multiple(pixels, side_px, 32)
        level = downsample_4x(level) if factor > 1 else level
        per_cm = [round(1e6 / mpp / factor), 100]
        tags: _NdpiTags = {
            **{256: ("I", [level.shape[1]]), 257: ("I", [len(level)]), 258: ("H", [8, 8, 8])},
            **{262: ("H", [6]), 271: ("B", [*b"Hamamatsu\0"]), 277: ("H", [3])},
            **{282: ("2I", per_cm), 283: ("2I", per_cm), 296: ("H", [3])},
            **{65420: ("I", [1]), 65421: ("f", [40 // factor]), 65424: ("i", [z_offset])},
            **{65427: ("B", [*BARCODE.encode(), 0])},
        }
        tags |= (_append_jpeg_xr if jpeg_xr else _append_jpeg)(data, level, side_px // factor)
        entries = b""
        for tag, (kind, values) in sorted(tags.items()):
            packed = struct.pack(f"<{len(values)}{kind[-1]}", *values)
            count = len(packed) // struct.calcsize(kind)
            if len(packed) > 4:
                packed, data = struct.pack("<I", len(data)), data + packed
            code = {"B": 2, "H": 3, "I": 4, "2I": 5, "i": 9, "f": 11}[kind]
            entries += struct.pack("<HHI4s", tag, code, count, packed)
        struct.pack_into("<Q", data, link_offset, len(data))
        data += struct.pack("<H", len(tags)) + entries
        link_offset = len(data)
        data += bytes(8 + 4 * len(tags))
    path.write_bytes(data)
    return path


def _append_jpeg(data: bytearray, level: Pixels, interval_px: int) -> _NdpiTags:
    """Append `level` as one JPEG with restart markers."""
    settings = [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY]
    settings += [cv2.IMWRITE_JPEG_RST_INTERVAL, interval_px // 8]
    settings += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    stream = cv2.imencode(".jpg", level[..., ::-1], settings)[1].tobytes()
    scan = stream.index(b"\xff\xda") + 14
    starts = [scan, *(m.end() + scan for m in re.finditer(rb"\xff[\xd0-\xd7]", stream[scan:]))]
    data += stream
    values = {273: [len(data) - len(stream)], 278: [len(level)], 279: [len(stream)], 65426: starts}
    return {259: ("H", [7])} | {tag: ("I", value) for tag, value in values.items()}


def _append_jpeg_xr(data: bytearray, level: Pixels, side_px: int) -> _NdpiTags:
    streams = [imagecodecs.jpegxr_encode(t, level=0.9) for t in split_into_tiles(level, side_px)]
    lengths = [len(stream) for stream in streams]
    offsets = np.cumsum([len(data), *lengths[:-1]]).tolist()
    data += b"".join(streams)
    values = {322: [side_px], 323: [side_px], 324: offsets, 325: lengths}
    return {259: ("H", [22610])} | {tag: ("I", value) for tag, value in values.items()}


def write_mirax(path: Path, pixels: Pixels, mpp: float, side_px: int = 320) -> Path:
    """Write camera frames of 2 x 2 images, with an overlap of 32 px and a random offset."""
    height, overlap = side_px * 3 // 4, 32
    stride = 2 * np.array([side_px, height]) - overlap
    across, down = 2 * -(-np.array(pixels.shape[1::-1]) // (2 * stride))
    frame_origins = np.indices((down, across)).transpose(1, 2, 0)[..., ::-1] * stride
    frame_origins = np.maximum(
        frame_origins + np.random.default_rng(0).integers(-9, 1, frame_origins.shape), 0
    )
    padded = pad_to_multiple(pixels, *((across, down) * stride + overlap))
    frames = np.vstack(
        [
            np.hstack([padded[y : y + 2 * height, x : x + 2 * side_px] for x, y in r])
            for r in frame_origins
        ]
    )
    data, lists = bytearray(), []
    for level, step in ((frames, 1), (downsample_4x(frames), 4)):
        lists.append([0, 0])
        for row, column in np.ndindex(2 * down // step, 2 * across // step):
            stream = encode_jpeg(
                level[height * row :][:height, side_px * column :][:, :side_px].copy(), "422"
            )
            lists[-1] += [(2 * across * row + column) * step, len(data), len(stream), 0]
            lists[-1][0] += 1
            data += stream
    positions = zlib.compress(
        b"".join(struct.pack("<Bii", 1, *xy) for xy in frame_origins.reshape(-1, 2))
    )
    lists.append([1, 0, 0, 0, len(data), len(positions), 0])
    header = b"01.02" + b"0" * 32
    words = [len(header) + 8, len(header) + 16, 0, 0, 0]
    pages: list[int] = []
    for index, page in enumerate(lists):  # Each list starts with an empty page.
        words[2 + index] = offset = len(header) + 4 * (5 + len(pages))
        pages += [0, offset + 8, *page]
    levels = "".join(
        f"[L{index}]\nIMAGE_CONCAT_FACTOR={2 * index}\nIMAGE_FORMAT=JPEG\n"
        f"OVERLAP_X={overlap // factor}\nOVERLAP_Y={overlap // factor}\n"
        f"MICROMETER_PER_PIXEL_X={mpp * factor}\nMICROMETER_PER_PIXEL_Y={mpp * factor}\n"
        f"DIGITIZER_WIDTH={side_px}\nDIGITIZER_HEIGHT={height}\nIMAGE_FILL_COLOR_BGR=16777215\n"
        for index, factor in enumerate((1, 4))
    )
    directory = path.with_suffix("")
    directory.mkdir()
    (directory / "Data0000.dat").write_bytes(data + positions)
    (directory / "Index.dat").write_bytes(header + np.array(words + pages, "<i4").tobytes())
    (directory / "Slidedat.ini").write_text(
        f"[GENERAL]\nSLIDE_ID={'0' * 32}\nSLIDE_NAME={BARCODE}\nIMAGENUMBER_X={2 * across}\n"
        f"IMAGENUMBER_Y={2 * down}\nCameraImageDivisionsPerSide=2\n[HIERARCHICAL]\nHIER_COUNT=1\n"
        "HIER_0_NAME=Slide zoom level\nHIER_0_COUNT=2\nHIER_0_VAL_0_SECTION=L0\n"
        "HIER_0_VAL_1_SECTION=L1\nNONHIER_COUNT=1\nNONHIER_0_NAME=StitchingIntensityLayer\n"
        "NONHIER_0_COUNT=1\nINDEXFILE=Index.dat\n[DATAFILE]\nFILE_COUNT=1\nFILE_0=Data0000.dat\n"
        + levels,
        encoding="utf-8-sig",
    )
    path.write_bytes(encode_jpeg(downsample_4x(downsample_4x(pixels))))
    return path


@dataclass(frozen=True)
class CziBlock:
    pixels: Pixels
    x_px: int
    y_px: int
    downsample: int = 1
    """Level-0 pixels per stored pixel."""
    scene: int = 0
    mosaic_index: int | None = None
    focal_plane: int | None = None


def write_czi(
    path: Path, pixels: Pixels, mpp: float, *, side_px: int = 1200, jpeg_xr: bool = False
) -> Path:
    """Write overlapping blocks, in stage coordinates whose origin is far from 0."""
    pixels = pad_to_multiple(pixels, 4, 4)
    blocks: list[CziBlock] = []
    for level, factor in ((pixels, 1), (downsample_4x(pixels), 4)):
        for y, x in product(*(range(0, length, side_px * 11 // 12) for length in level.shape[:2])):
            origin = CZI_ORIGIN_PX[0] + x * factor, CZI_ORIGIN_PX[1] + y * factor
            mosaic_index = len(blocks) if factor == 1 else None
            blocks.append(
                CziBlock(level[y : y + side_px, x : x + side_px], *origin, factor, 0, mosaic_index)
            )
    return write_czi_blocks(path, blocks, mpp, jpeg_xr=jpeg_xr)


def write_czi_blocks(
    path: Path, blocks: Sequence[CziBlock], mpp: float, *, jpeg_xr: bool = False
) -> Path:
    """Write one sub-block for each of `blocks`, in that order in the file and its directory."""

    def pack_segment(name: str, body: bytes) -> bytes:
        return struct.pack("<16sqq", name.encode(), len(body), len(body)) + body

    data = bytearray(32 + 512)
    entries: list[bytes] = []
    for block in blocks:
        height, width = block.pixels.shape[:2]
        axes = [(b"X", block.x_px, width * block.downsample, width), (b"C", 0, 1, 1)]
        axes += [(b"Y", block.y_px, height * block.downsample, height), (b"S", block.scene, 1, 1)]
        if block.mosaic_index is not None:
            axes.append((b"M", block.mosaic_index, 1, 1))
        if block.focal_plane is not None:
            axes.append((b"Z", block.focal_plane, 1, 1))
        compression, pyramid_type = 4 if jpeg_xr else 5, 2 * (block.downsample > 1)
        entry = struct.pack(
            "<2siqiiB5xi", b"DV", 3, len(data), 0, compression, pyramid_type, len(axes)
        )
        entry += b"".join(struct.pack("<4sii4xi", *axis) for axis in axes)
        stream = bytes(
            imagecodecs.jpegxr_encode(block.pixels.copy(), level=0.9)
            if jpeg_xr
            else imagecodecs.zstd_encode(block.pixels[..., ::-1].tobytes(), level=1)
        )
        stream = stream.replace(b"\x76\x8d\xc9\x0d", b"\x76\x8d\xc9\x0c", jpeg_xr)  # RGB to BGR
        sizes = struct.pack("<iiq", 0, 0, len(stream))
        data += pack_segment("ZISRAWSUBBLOCK", (sizes + entry).ljust(256, b"\0") + stream)
        entries.append(entry)
    base = [block for block in blocks if block.downsample == 1]
    width = max(b.x_px + b.pixels.shape[1] for b in base) - min(b.x_px for b in base)
    height = max(b.y_px + len(b.pixels) for b in base) - min(b.y_px for b in base)
    scene_count = len({block.scene for block in blocks})
    scales = "".join(f'<Distance Id="{a}"><Value>{mpp * 1e-6}</Value></Distance>' for a in "XY")
    xml = (
        f"<ImageDocument><Metadata><Information><Image><SizeX>{width}</SizeX><SizeY>"
        f"{height}</SizeY><SizeS>{scene_count}</SizeS></Image></Information>"
        f"<Scaling><Items>{scales}</Items></Scaling></Metadata></ImageDocument>"
    ).encode()
    metadata = pack_segment("ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    rest = metadata + pack_segment("ZISRAWATTDIR", bytes(256))
    file_header = struct.pack(
        "<ii44xqq4xq", 1, 0, len(data) + len(rest), len(data), len(data) + len(metadata)
    )
    data[: 32 + 512] = pack_segment("ZISRAWFILE", file_header.ljust(512, b"\0"))
    directory = pack_segment(
        "ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries)
    )
    path.write_bytes(data + rest + directory)
    return path
