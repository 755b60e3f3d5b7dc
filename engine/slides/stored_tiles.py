"""Reads and decodes the stored tiles of one pyramid level."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from stainline.engine.common.arrays import Ints, Pixels
from stainline.engine.common.errors import StainlineError
from stainline.engine.preprocessing.resize import compute_block_means
from stainline.engine.slides.codecs import Codec, Size, TileSegments
from stainline.engine.slides.segments import SegmentTable
from stainline.engine.slides.stored_grid import (
    compute_grid_boxes,
    require_valid_size,
)

_MAX_GAP_BYTES = 64
"""Up to this many unused bytes between two segments do not split a read."""


class UnsupportedLayoutError(StainlineError):
    """The direct readers do not support the file's layout. OpenSlide may still read it."""


class StoredTiles:
    """Thread-safe access to tiles by index. Where two tiles overlap, the higher index is on top."""

    def __init__(
        self,
        segments: SegmentTable,
        codec: Codec,
        size_px: Size,
        tile_px: Size,
        boxes: Ints | None = None,
    ) -> None:
        """`boxes` has each tile's left, top, right and bottom. The default is a regular grid."""
        require_valid_size(size_px, tile_px)
        self.codec, self.size_px, self.tile_px = codec, size_px, tile_px
        self.is_regular_grid = boxes is None
        self.boxes = compute_grid_boxes(size_px, tile_px) if boxes is None else boxes
        if not len(self.boxes) == len(segments.offsets) == len(segments.lengths):
            raise StainlineError("the file's table of tiles does not fit its size")
        segments.require_complete()
        self.path = segments.paths[0]
        self.lengths = segments.lengths.sum(axis=1)
        self.tile_errors = dict.fromkeys(
            segments.find_missing_lengths().tolist(), "its length is missing"
        )
        """The error message, by tile index, of each damaged tile found so far."""
        scanned = np.flatnonzero(self.lengths)
        self._indices_by_top = scanned[np.argsort(self.boxes[scanned, 1], kind="stable")]
        self._edges = np.ascontiguousarray(self.boxes[self._indices_by_top].T, np.int64)
        self._segments, self._lock = segments, threading.Lock()
        self._files: dict[int, BinaryIO] = {}

    def find_overlapping(self, x: int, y: int, size: Size) -> list[int]:
        """Return the indices of the scanned tiles that overlap a region, in drawing order."""
        band = slice(*self._edges[1].searchsorted((y - self.tile_px[1] + 1, y + size[1])))
        left, _, right, bottom = self._edges[:, band]
        overlaps = (left < x + size[0]) & (right > x) & (bottom > y)
        return sorted(self._indices_by_top[band][overlaps].tolist())

    def find_overlapping_cells(self, origins_px: Ints, cell_px: Size) -> Ints:
        """Return the ascending indices of the scanned tiles that overlap any of the grid cells."""
        start, stop = origins_px.min(axis=0), origins_px.max(axis=0) + cell_px
        band = slice(*self._edges[1].searchsorted((start[1] - self.tile_px[1] + 1, stop[1])))
        is_near = (self._edges[0, band] < stop[0]) & (self._edges[2, band] > start[0])
        near = band.start + np.flatnonzero(is_near)
        # A summed-area table counts the cells under each tile.
        shape, boxes = (stop - start) // cell_px, self._edges.take(near, axis=1)
        counts = np.zeros(tuple(shape + 1), np.int64)
        counts[*((origins_px - start) // cell_px + 1).T] = 1
        counts = counts.cumsum(axis=0).cumsum(axis=1)
        (left, right), (top, bottom) = (
            ((boxes[axis::2] - start[axis] + [[0], [side - 1]]) // side).clip(0, shape[axis])
            for axis, side in enumerate(cell_px)
        )
        totals = (
            counts[right, bottom] - counts[left, bottom] - counts[right, top] + counts[left, top]
        )
        return np.sort(self._indices_by_top[near[totals > 0]])

    def compose_region(
        self,
        x: int,
        y: int,
        size: Size,
        step: int,
        fill: int,
        load_tile: Callable[[int], Pixels | None],
    ) -> Pixels:
        """Return a region reduced by `step`. `load_tile` must return tiles at that reduction."""
        region = np.full((size[1] // step, size[0] // step, 3), fill, np.uint8)
        indices = self.find_overlapping(x, y, size)
        boxes = (self.boxes[indices] // step - (x // step, y // step) * 2).tolist()
        for index, (left, top, right, bottom) in zip(indices, boxes, strict=True):
            if (pixels := load_tile(index)) is not None:
                target = region[max(top, 0) : bottom, max(left, 0) : right]
                source = pixels[max(-top, 0) :, max(-left, 0) :]
                target[:] = source[: target.shape[0], : target.shape[1]]
        return region

    def read_segments(self, indices: Sequence[int]) -> list[TileSegments]:
        """Return the bytes of scanned tiles. Adjacent segments in a file are read in one call."""
        segments, per_tile = self._segments, self._segments.offsets.shape[1]
        runs: list[tuple[int, list[tuple[int, int]]]] = []
        for index in indices:
            file_index = segments.get_file_index(index)
            for segment_index in range(index * per_tile, (index + 1) * per_tile):
                start = segments.offsets.item(segment_index)
                if not (
                    runs
                    and runs[-1][0] == file_index
                    and 0 <= start - runs[-1][1][-1][1] <= _MAX_GAP_BYTES
                ):
                    runs.append((file_index, []))
                runs[-1][1].append((start, start + segments.lengths.item(segment_index)))
        parts = []
        for file_index, run in runs:
            first = run[0][0]
            data = self._read_range(file_index, first, run[-1][1] - first)
            parts += [data[start - first : stop - first] for start, stop in run]
        return [parts[i : i + per_tile] for i in range(0, len(parts), per_tile)]

    def read_packed(
        self, indices: Ints, allocate: Callable[[int], NDArray[np.uint8]]
    ) -> tuple[NDArray[np.uint8], Ints]:
        """A vectorised `read_segments`, for POSIX only.

        Returns a buffer from `allocate(byte_count)`, and each segment's offset and length in it,
        as (tiles, segments of a tile, 2).
        """
        segments, per_tile = self._segments, self._segments.offsets.shape[1]
        file_indices = segments.file_indices
        files = np.zeros_like(indices) if file_indices is None else file_indices[indices]
        spans = np.dstack([segments.offsets[indices], segments.lengths[indices]])
        spans = np.ascontiguousarray(spans, np.int64)
        flat_spans, files = spans.reshape(-1, 2), files.repeat(per_tile)
        order = np.lexsort((flat_spans[:, 0], files))
        files, starts = files[order], flat_spans[order, 0]
        ends = starts + flat_spans[order, 1]
        gaps = starts[1:] - ends[:-1]
        begins_run = np.append(
            True, (gaps < 0) | (gaps > _MAX_GAP_BYTES) | (files[1:] != files[:-1])
        )
        run_starts, run_ends = starts[begins_run], ends[np.roll(begins_run, -1)]
        bounds = np.append(0, np.cumsum(run_ends - run_starts))
        buffer = allocate(int(bounds[-1]))
        for run, file_index in enumerate(files[begins_run].tolist()):
            with self._lock:
                descriptor = self._open_file(file_index).fileno()
            target = buffer[bounds[run] : bounds[run + 1]].data
            if os.preadv(descriptor, [target], run_starts[run]) != len(target):
                raise StainlineError(f"{segments.paths[file_index].name} ends within a tile")
        flat_spans[order, 0] = starts + (bounds[:-1] - run_starts)[np.cumsum(begins_run) - 1]
        return buffer, spans

    def load_tile(self, index: int, reduction: int = 1, *, exact: bool = True) -> Pixels | None:
        return self.decode_tile(self.read_segments([index])[0], index, reduction, exact=exact)

    def decode_tile(
        self, parts: TileSegments, index: int, reduction: int = 1, *, exact: bool = True
    ) -> Pixels | None:
        """Return the means of `reduction` x `reduction` blocks, or None if the tile is damaged."""
        width, height = self.tile_px
        try:
            pixels, scale = self.codec.decode_tile(
                parts, index, self.tile_px, 1 if exact else reduction
            )
            if pixels.shape != (height // scale, width // scale, 3):
                left, top, right, bottom = self.boxes[index].tolist()
                if pixels.shape[0] < bottom - top or pixels.shape[1] < right - left:
                    raise ValueError(f"it has only {pixels.shape[1]} x {pixels.shape[0]} px")
                pixels = np.pad(
                    pixels, [(0, height - len(pixels)), (0, width - pixels.shape[1]), (0, 0)]
                )
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # noqa: BLE001 - The codecs have no common exception class.
            self.tile_errors[index] = str(error)
            return None
        return compute_block_means(pixels, reduction // scale)

    def close(self) -> None:
        with self._lock:
            while self._files:
                self._files.popitem()[1].close()

    def _read_range(self, file_index: int, start: int, length: int) -> bytes:
        with self._lock:
            file = self._open_file(file_index)
            file.seek(start)
            return file.read(length)

    def _open_file(self, file_index: int) -> BinaryIO:
        """The caller must hold `_lock`."""
        if file_index not in self._files:
            self._files[file_index] = self._segments.paths[file_index].open("rb")
        return self._files[file_index]
