"""One instance of a DICOM whole-slide image: its header, and the table of its frames."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pydicom
from pydicom import encaps
from pydicom.filereader import read_partial

from stainline.engine.common.arrays import Floats, Ints
from stainline.engine.common.errors import StainlineError
from stainline.engine.slides.codecs import Size
from stainline.engine.slides.stored_grid import compute_grid_shape

ITEM_HEADER_BYTES = 8
_PER_FRAME_TAG = 0x52009230
_CHUNK_BYTES = 1 << 16
_FRAME_SIGNATURES = (b"\xff\xd8\xff", b"\xff\x4f\xff")
# Elements in explicit VR little endian. The per-frame groups are searched for them, because pydicom
# would allocate 7 KB for each frame.
_PIXEL_DATA_PATTERN = re.compile(rb"\xe0\x7f\x10\x00O[BW]\0\0(.{4})", re.DOTALL)
_COLUMN_PATTERN = re.compile(rb"\x48\x00\x1e\x02SL\x04\0(.{4})", re.DOTALL)
_ROW_PATTERN = re.compile(rb"\x48\x00\x1f\x02SL\x04\0(.{4})", re.DOTALL)
_Z_OFFSET_PATTERN = re.compile(rb"\x40\x00\x4a\x07DS.\0 *([-+.\deE]+)", re.DOTALL)


@dataclass(frozen=True)
class FrameTable:
    """Each array has one item for each frame."""

    tile_indices: Ints
    z_offsets_um: Floats
    offsets: Ints
    lengths: Ints
    """A frame in several fragments includes the item headers between them."""
    is_fragmented: bool


@dataclass(frozen=True)
class DicomInstance:
    path: Path
    header: pydicom.FileDataset
    """The elements before the per-frame functional groups."""
    header_bytes: int

    @classmethod
    def from_path(cls, path: Path) -> "DicomInstance":
        with path.open("rb") as file:
            return cls(path, read_partial(file, lambda tag, *_: tag >= _PER_FRAME_TAG), file.tell())

    @property
    def size_px(self) -> Size:
        return self.header.TotalPixelMatrixColumns, self.header.TotalPixelMatrixRows

    @property
    def tile_px(self) -> Size:
        return self.header.Columns, self.header.Rows

    @property
    def is_tiled_full(self) -> bool:
        return bool(self.header.get("DimensionOrganizationType") == "TILED_FULL")

    @property
    def plane_count(self) -> int:
        return int(self.header.get("TotalPixelMatrixFocalPlanes") or 1)

    def get_shared_group(self, keyword: str) -> pydicom.Dataset:
        return _get_item(_get_item(self.header, "SharedFunctionalGroupsSequence"), keyword)

    def read_frame_table(self) -> FrameTable:
        frame_count = int(self.header.get("NumberOfFrames", 1))
        with self.path.open("rb") as file:
            groups, data_bytes = self._read_to_pixel_data(file)
            if self.header.file_meta.TransferSyntaxUID.is_compressed:
                offsets, lengths, is_fragmented = self._read_fragments(file, frame_count)
            else:
                frame_bytes = 3 * self.header.Rows * self.header.Columns
                if data_bytes // frame_bytes != frame_count:
                    raise StainlineError(
                        f"{self.path.name} has {data_bytes:,} bytes of pixels, which is not "
                        f"{frame_count} frames of 3 bytes per pixel"
                    )
                lengths, is_fragmented = np.full(frame_count, frame_bytes), False
                offsets = file.tell() + np.arange(frame_count) * lengths
        if self.is_tiled_full:
            indices, z_offsets_um = self._compute_positions(frame_count)
        else:
            indices, z_offsets_um = self._parse_positions(groups, frame_count)
        return FrameTable(indices, z_offsets_um, offsets, lengths, is_fragmented)

    def _read_to_pixel_data(self, file: BinaryIO) -> tuple[bytes, int]:
        """Seek to the pixel data's value. Return the per-frame groups and the value's length."""
        file.seek(self.header_bytes)
        data = bytearray()
        while chunk := file.read(_CHUNK_BYTES):
            data += chunk
            if match := _PIXEL_DATA_PATTERN.search(data, max(len(data) - 2 * _CHUNK_BYTES, 0)):
                file.seek(self.header_bytes + match.end())
                return bytes(data[: match.start()]), int.from_bytes(match[1], "little")
        raise StainlineError(f"{self.path.name} is cut short: it has no pixel data")

    def _read_fragments(self, file: BinaryIO, frame_count: int) -> tuple[Ints, Ints, bool]:
        def read_at(offset: int, length: int) -> bytes:
            file.seek(offset)
            return file.read(length)

        try:
            encaps.parse_basic_offsets(file)
            fragment_count, starts = encaps.parse_fragments(file)
        except ValueError as error:
            raise StainlineError(f"the frame table of {self.path.name} is damaged") from error
        if fragment_count < frame_count:
            raise StainlineError(
                f"{self.path.name} is cut short: {fragment_count} of {frame_count} frames"
            )
        end = starts[-1] + ITEM_HEADER_BYTES + int.from_bytes(read_at(starts[-1] + 4, 4), "little")
        if is_fragmented := fragment_count > frame_count:
            starts = [s for s in starts if read_at(s + ITEM_HEADER_BYTES, 3) in _FRAME_SIGNATURES]
            if len(starts) != frame_count:
                raise StainlineError(
                    f"{self.path.name} states {frame_count} frames, but contains {len(starts)}"
                )
        lengths = np.diff([*starts, end]) - ITEM_HEADER_BYTES
        return np.add(starts, ITEM_HEADER_BYTES), lengths, is_fragmented

    def _compute_positions(self, frame_count: int) -> tuple[Ints, Floats]:
        """TILED_FULL orders the frames by optical path, focal plane, row and column."""
        columns, rows = compute_grid_shape(self.size_px, self.tile_px)
        first = int(self.header.get("ConcatenationFrameOffsetNumber") or 0)
        planes, indices = np.divmod(first + np.arange(frame_count), columns * rows)
        spacing_mm = self.get_shared_group("PixelMeasuresSequence").get("SpacingBetweenSlices")
        step_um = 1000 * float(spacing_mm or 0) or 1e-3  # Without a spacing, only order matters.
        # A second optical path repeats the positions of the first.
        return indices, self._get_z_offset_um() + planes % self.plane_count * step_um

    def _parse_positions(self, groups: bytes, frame_count: int) -> tuple[Ints, Floats]:
        columns, rows = compute_grid_shape(self.size_px, self.tile_px)
        x, y = (
            np.frombuffer(b"".join(pattern.findall(groups)), "<i4").astype(np.int64) - 1
            for pattern in (_COLUMN_PATTERN, _ROW_PATTERN)
        )
        z_offsets_um = np.array([*map(float, _Z_OFFSET_PATTERN.findall(groups))])
        if not len(z_offsets_um):
            z_offsets_um = np.full(frame_count, self._get_z_offset_um())
        if not len(x) and frame_count == columns * rows:  # The standard's order is the default.
            return np.arange(frame_count), z_offsets_um
        if not len(x) == len(y) == len(z_offsets_um) == frame_count:
            raise StainlineError(f"{self.path.name} lacks the positions of some of its frames")
        cells, remainders = np.divmod(np.stack([x, y], axis=1), self.tile_px)
        if remainders.any() or cells.min() < 0 or (cells >= (columns, rows)).any():
            width, height = self.tile_px
            raise StainlineError(f"the frames are not on the image's grid of {width} x {height} px")
        return cells[:, 1] * columns + cells[:, 0], z_offsets_um

    def _get_z_offset_um(self) -> float:
        items = (
            self.get_shared_group("PlanePositionSlideSequence"),
            _get_item(self.header, "TotalPixelMatrixOriginSequence"),
        )
        return float(
            next(filter(None, (i.get("ZOffsetInSlideCoordinateSystem") for i in items)), 0)
        )


def _get_item(dataset: pydicom.Dataset, keyword: str) -> pydicom.Dataset:
    """Return the first item of a sequence, which is empty if there is none."""
    return next(iter(dataset.get(keyword) or ()), pydicom.Dataset())
