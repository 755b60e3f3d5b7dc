"""Loading a cohort's bags: features from their files, or tiles preprocessed by the engine."""

import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stainline.engine.bundle.feature_space import FeatureSpace
from stainline.engine.bundle.recipe import Recipe
from stainline.engine.common.errors import NotAssessableError, StainlineError
from stainline.engine.common.worker_process import IsolatedDecoder
from stainline.engine.features.feature_file import read_features
from stainline.engine.inputs.discovery import Source
from stainline.engine.inputs.exclusions import ExclusionLog
from stainline.engine.slides.encoder_inputs import iterate_encoder_inputs
from stainline.models.datasets.selection import TrainingCase

TileRows = NDArray[Any]
"""One row per tile: its features or its pixels."""
BagReader = Callable[[Source], Iterator[TileRows]]


class BagStore:
    """Bags in one temporary file, so that a cohort need not fit in memory."""

    def __init__(self, directory: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self._template_row: TileRows = np.empty(0)
        self._offsets = [0]
        self.sizes: list[int] = []

    def append_rows(self, blocks: Iterable[TileRows]) -> int:
        """Append `blocks` to the open bag and return their row count. An error appends none."""
        start, row_count = self._file.tell(), 0
        try:
            for block in blocks:
                self._file.write(np.ascontiguousarray(block).reshape(-1).data)
                self._template_row, row_count = block[:1].copy(), row_count + len(block)
        except BaseException:
            self._file.seek(start)
            raise
        return row_count

    def end_bag(self, row_count: int) -> None:
        self._file.flush()
        self._offsets.append(self._file.tell())
        self.sizes.append(row_count)

    def __getitem__(self, bag_index: int) -> TileRows:
        """Map one bag. The mapping ends with the array, which bounds the address space in use."""
        start, end = self._offsets[bag_index : bag_index + 2]
        shape = self.sizes[bag_index], *self._template_row.shape[1:]
        padding = start % mmap.ALLOCATIONGRANULARITY
        if start == end:
            return np.empty(shape, self._template_row.dtype)
        pages = mmap.mmap(self._file.fileno(), end - start + padding, offset=start - padding)
        return np.frombuffer(pages, self._template_row.dtype, offset=padding).reshape(shape)

    def sample_rows(self, bag_index: int, max_count: int, rng: np.random.Generator) -> TileRows:
        """Return at most `max_count` rows, sampled without replacement."""
        if self.sizes[bag_index] <= max_count:
            return self[bag_index]
        return self[bag_index][np.sort(rng.choice(self.sizes[bag_index], max_count, replace=False))]

    def close(self) -> None:
        self._file.close()


class _FeatureSpaceMismatchError(StainlineError):
    """Ends the run instead of excluding the file, since the other files may be the wrong ones."""


class FeatureReader:
    def __init__(self, space: FeatureSpace | None = None, *, keep_features: bool) -> None:
        """Require every file to match `space`, or the first file's space if that is None.

        Without `keep_features`, each file yields one row of width 0.
        """
        self.space, self._keep_features = space, keep_features
        self._needed_by = "the heads" if space else "the files before it"

    def __call__(self, source: Source) -> Iterator[TileRows]:
        features = read_features(source.path)
        features.require_valid()
        self.space = self.space or features.space
        try:
            self.space.require_compatible(features.space, needed_by=self._needed_by)
        except StainlineError as error:
            raise _FeatureSpaceMismatchError(f"{source.path}: {error}") from error
        yield features.values if self._keep_features else features.values[:1, :0]


def create_tile_reader(recipe: Recipe, input_px: int, mpp: float | None) -> BagReader:
    """Decode in one worker process, which ends with the reader.

    A crash or stall raises `WorkerLostError` for that source, and the next starts a new worker.
    """
    decoder = IsolatedDecoder()
    return lambda source: decoder.iterate(
        iterate_encoder_inputs, source.make_absolute(), recipe, input_px, mpp
    )


def load_bags(
    bags: BagStore, cases: Sequence[TrainingCase], reader: BagReader, exclusions: ExclusionLog
) -> list[TrainingCase]:
    """Append one bag per case, and return the cases that have one. Exclude unusable slides."""
    loaded_cases = []
    for case in cases:
        row_count = 0
        for source in case.sources:
            try:
                if not (added_count := bags.append_rows(reader(source))):
                    raise NotAssessableError("no tissue: there are no usable tiles")
                row_count += added_count
            except _FeatureSpaceMismatchError:
                raise
            except StainlineError as error:
                exclusions.add_entry("slide", source.name, str(error))
        if row_count:
            bags.end_bag(row_count)
            loaded_cases.append(case)
        else:
            exclusions.add_entry("patient", case.patient, "no usable slide")
    if not loaded_cases:
        raise StainlineError(f"no slide can be used: {': '.join(exclusions.rows[-2][1:])}")
    return loaded_cases
