"""Writers for Aperio, Philips, Leica, Ventana, OME and plain TIFF."""

from base64 import b64encode
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from stainline.benchmarks.synthetic.formats.encoding import (
    BARCODE,
    TileCodec,
    downsample_4x,
    encode_jpeg,
    generate_label_image,
    pad_to_multiple,
    split_into_tiles,
)
from stainline.engine.common.arrays import Pixels

_XMP_TAG = 700


def _write_page(
    tiff: tifffile.TiffWriter,
    pixels: Pixels,
    *,
    encode: TileCodec | None = encode_jpeg,
    side_px: int = 256,
    **options: Any,
) -> None:
    """If `encode` is None, tifffile compresses the tiles."""
    data = map(encode, split_into_tiles(pixels, side_px)) if encode else pixels
    options = {"compression": "jpeg", "photometric": "rgb", "metadata": None} | options
    tiff.write(data, shape=pixels.shape, dtype=np.uint8, tile=(side_px, side_px), **options)


def _build_resolution_options(mpp: float) -> dict[str, Any]:
    return {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "centimeter"}


def write_plain_tiff(path: Path, pixels: Pixels, mpp: float, **options: Any) -> Path:
    with tifffile.TiffWriter(path) as tiff:
        _write_page(tiff, pixels, **_build_resolution_options(mpp), **options)
        _write_page(tiff, downsample_4x(pixels), subfiletype=1, **options)
    return path


def write_aperio(
    path: Path, pixels: Pixels, mpp: float, side_px: int = 240, **options: Any
) -> Path:
    description = f"Aperio Image Library (generated)\n|MPP = {mpp}|Title = {BARCODE}"
    with tifffile.TiffWriter(path) as tiff:
        _write_page(tiff, pixels, side_px=side_px, description=description, **options)
        tiff.write(
            downsample_4x(downsample_4x(pixels)), description="Aperio thumbnail", metadata=None
        )
        _write_page(
            tiff, downsample_4x(pixels), side_px=side_px, description="Aperio level", **options
        )
        label = generate_label_image()
        tiff.write(label, subfiletype=1, description="Aperio\nlabel 640x640", metadata=None)
    return path


def write_ome_tiff(path: Path, pixels: Pixels, mpp: float, **options: Any) -> Path:
    """The label comes first, and the resolution is in nanometres."""
    sizes = {f"PhysicalSize{axis}": 1000 * mpp for axis in "XY"}
    units = {f"PhysicalSize{axis}Unit": "nm" for axis in "XY"}
    with tifffile.TiffWriter(path, ome=True) as tiff:
        _write_page(tiff, generate_label_image(), metadata={"Name": f"{BARCODE} label"})
        _write_page(tiff, pixels, subifds=1, metadata=sizes | units, **options)
        _write_page(tiff, downsample_4x(pixels), subfiletype=1, **options)
    return path


def write_philips(
    path: Path, pixels: Pixels, mpp: float, side_px: int = 512, **options: Any
) -> Path:
    """Each level is padded to whole tiles, so its size does not give its scale."""

    def format_attribute(name: str, value: str) -> str:
        return f'<Attribute Name="{name}">{value}</Attribute>'

    def format_object_array(name: str, kind: str, *bodies: str) -> str:
        inner = "".join(f'<DataObject ObjectType="{kind}">{body}</DataObject>' for body in bodies)
        return format_attribute(name, f"<Array>{inner}</Array>")

    fine, coarse = (
        format_attribute("DICOM_PIXEL_SPACING", f'"{mm:.9f}" "{mm:.9f}"')
        for mm in (mpp / 1e3, mpp / 250)
    )
    levels = format_object_array(
        "PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", "PixelDataRepresentation", fine, coarse
    )
    scan = format_attribute("PIM_DP_IMAGE_TYPE", "WSI") + fine + levels
    body = format_attribute("PIM_DP_UFS_BARCODE", b64encode(BARCODE.encode()).decode())
    body += format_object_array("PIM_DP_SCANNED_IMAGES", "DPScannedImage", scan)
    xml = f'<DataObject ObjectType="DPUfsImport">{body}</DataObject>'
    with tifffile.TiffWriter(path) as tiff:
        options |= {"side_px": side_px, "software": "Philips DP v1.0"}
        _write_page(tiff, pad_to_multiple(pixels, side_px, side_px), description=xml, **options)
        _write_page(
            tiff, pad_to_multiple(downsample_4x(pixels), side_px, side_px), subfiletype=1, **options
        )
    return path


def write_leica(
    path: Path,
    pixels: Pixels,
    mpp: float,
    *,
    side_px: int = 512,
    offset_px: tuple[int, int] = (0, 0),
) -> Path:
    """Write a macro image of the whole slide, then the scan, which is at `offset_px` on it."""
    pixels = pad_to_multiple(pixels, 4, 4)
    scan_nm = [round(length * mpp * 1000) for length in pixels.shape[1::-1]]
    offset_nm = [round((start + 0.25) * mpp * 1000) for start in offset_px]
    slide_nm = [start + length + 300_000 for start, length in zip(offset_nm, scan_nm, strict=True)]
    pages = [generate_label_image(), pixels, downsample_4x(pixels)]

    def format_image(size: list[int], start: list[int], *ifds: int) -> str:
        levels = "".join(
            f'<dimension sizeX="{pages[i].shape[1]}" sizeY="{len(pages[i])}" ifd="{i}"/>'
            for i in ifds
        )
        return (
            f'<image><pixels>{levels}</pixels><view sizeX="{size[0]}" sizeY="{size[1]}" '
            f'offsetX="{start[0]}" offsetY="{start[1]}"/><scanSettings><objectiveSettings>'
            "<objective>20</objective></objectiveSettings><illuminationSettings><illuminationSource>"
            "brightfield</illuminationSource></illuminationSettings></scanSettings></image>"
        )

    xml = (
        '<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="{slide_nm[0]}" sizeY="{slide_nm[1]}">'
        f"{format_image(slide_nm, [0, 0], 0)}{format_image(scan_nm, offset_nm, 1, 2)}"
        "</collection></scn>"
    )
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        _write_page(tiff, pages[0], side_px=side_px, description=xml)
        _write_page(tiff, pages[1], side_px=side_px, **_build_resolution_options(mpp))
        _write_page(tiff, pages[2], side_px=side_px)
    return path


def write_ventana(
    path: Path, pixels: Pixels, mpp: float, *, side_px: int = 1024, dp200: bool = False
) -> Path:
    """Write tiles whose horizontal overlaps alternate between 100 and 126 px per 1024 px.

    With `dp200`, those joints have the direction LEFT, and the rows do not overlap.
    """

    def compute_tile_offsets(length: int, overlaps: tuple[int, int]) -> list[int]:
        offsets = [0]
        while offsets[-1] + side_px < length or len(offsets) < 2:
            offsets.append(offsets[-1] + side_px - overlaps[len(offsets) % 2] * side_px // 1024)
        return offsets

    xs = compute_tile_offsets(pixels.shape[1], (126, 100))
    ys = compute_tile_offsets(len(pixels), (0, 0) if dp200 else (90, 70))
    padded = pad_to_multiple(pixels, xs[-1] + side_px, ys[-1] + side_px)
    stored = np.vstack(
        [np.hstack([padded[y : y + side_px, x : x + side_px] for x in xs]) for y in ys]
    )
    numbers = 1 + np.arange(len(ys) * len(xs)).reshape(len(ys), -1)
    numbers[1::2] = numbers[1::2, ::-1].copy()
    numbers = numbers[::-1]

    def format_joint(direction: str, first: int, second: int, x: int, y: int) -> str:
        return (
            f'<TileJointInfo FlagJoined="1" Confidence="100" Direction="{direction}" '
            f'Tile1="{first}" Tile2="{second}" OverlapX="{x}" OverlapY="{y}"/>'
        )

    joints = [
        format_joint("LEFT" if dp200 else "RIGHT", row[column], row[column + 1], a + side_px - b, 0)
        for row in numbers
        for column, (a, b) in enumerate(pairwise(xs))
    ] + [
        format_joint("UP", column[row + 1], column[row], 0, a + side_px - b)
        for column in numbers.T
        for row, (a, b) in enumerate(pairwise(ys))
    ]
    stitching = (
        f'<EncodeInfo><SlideStitchInfo><ImageInfo AOIScanned="1" Width="{side_px}" '
        f'Height="{side_px}" NumRows="{len(ys)}" NumCols="{len(xs)}" '
        f'Pos-X="{25165 * dp200}" Pos-Y="0">'
        f"{''.join(joints)}</ImageInfo>"
        '</SlideStitchInfo><AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin></EncodeInfo>'
    )
    scanner = (
        f'<Metadata><iScan Magnification="40" ScanRes="{mpp}" Barcode1D="{BARCODE}"/></Metadata>'
    )
    first, second = (
        [(_XMP_TAG, 1, None, xml.encode() + b"\0", True)] for xml in (scanner, stitching)
    )
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        _write_page(tiff, generate_label_image(), description="Label_Image", extratags=first)
        _write_page(tiff, stored, side_px=side_px, description="level=0 mag=40", extratags=second)
        _write_page(tiff, downsample_4x(stored), side_px=side_px, description="level=1 mag=10")
    return path
