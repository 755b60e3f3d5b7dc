"""Digests that identify an input's content, whatever its file or its patient is called."""

from pathlib import Path

import h5py
import msgspec
import numpy as np
import xxhash

from stainline.engine.common.provenance import Provenance
from stainline.engine.results.reader import read_extraction_result

_FEATURE_SUFFIXES = (".h5", ".hdf5")
_SAMPLED_TILE_COUNT = 16


def get_recorded_digests(provenance: Provenance) -> list[str]:
    return list(filter(None, (provenance.content_digest, provenance.bytes_digest)))


def read_feature_digests(path: Path) -> list[str]:
    """Return a digest of a feature file's values, and those that it records of its source slide.

    Only the shape and the first tiles are hashed, so the cost does not grow with the file. The
    list is empty if `path` is not a readable feature file.
    """
    if path.suffix.lower() not in _FEATURE_SUFFIXES:
        return []
    try:
        with h5py.File(path, "r") as file, np.errstate(over="ignore"):
            table = file["feats" if "feats" in file else "features"]
            values = table[:_SAMPLED_TILE_COUNT].astype(np.float16)
            digest = xxhash.xxh3_128_hexdigest(str(table.shape).encode() + values.tobytes())
        extraction = read_extraction_result(path)
    except (OSError, KeyError, TypeError, ValueError, msgspec.DecodeError):
        return []
    return [digest, *(get_recorded_digests(extraction.typed_provenance) if extraction else ())]
