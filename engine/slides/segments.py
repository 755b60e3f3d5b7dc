"""The byte ranges of a level's stored tiles in its files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stainline.engine.common.arrays import Ints
from stainline.engine.common.errors import StainlineError


@dataclass(frozen=True)
class SegmentTable:
    """Byte ranges, as (tiles, segments of a tile). A length of 0 means that nothing is stored."""

    paths: Sequence[Path]
    offsets: Ints
    lengths: Ints
    file_indices: Ints | None = None
    """By tile, an index into `paths`, if there are several."""

    def read_first_segment(self, index: int) -> bytes:
        with self.paths[self.get_file_index(index)].open("rb") as file:
            file.seek(self.offsets[index, 0])
            return file.read(self.lengths[index, 0])

    def get_file_index(self, index: int) -> int:
        return 0 if self.file_indices is None else self.file_indices.item(index)

    def read_samples(self) -> Iterator[bytes]:
        """Read the longest tile in each of up to 16 parts of the slide, as any may be damaged."""
        self.require_complete()
        present = np.flatnonzero(self.lengths[:, 0])
        parts = (part for part in np.array_split(present, 16) if len(part))
        return (self.read_first_segment(part[self.lengths[part, 0].argmax()]) for part in parts)

    def require_complete(self) -> None:
        if min(self.offsets.min(initial=0), self.lengths.min(initial=0)) < 0:
            raise StainlineError("the file's tile table is damaged: it has a negative value")
        ends = np.where(self.lengths > 0, self.offsets + self.lengths, 0).max(axis=1)
        for file_index, path in enumerate(self.paths):
            file_ends = ends if self.file_indices is None else ends[self.file_indices == file_index]
            if file_ends.any() and file_ends.max() > path.stat().st_size:
                raise StainlineError(f"{path.name} is cut short: its tiles extend past its end")

    def find_missing_lengths(self) -> Ints:
        """Return the empty tiles with a unique offset. An unscanned tile's is 0 or shared."""
        offsets, empty = self.offsets[:, 0], ~self.lengths.any(axis=1)
        if not (suspects := np.flatnonzero(empty & (offsets > 0))).size:
            return suspects
        unique_offsets, counts = np.unique(offsets, return_counts=True)
        return suspects[counts[unique_offsets.searchsorted(offsets[suspects])] == 1]
