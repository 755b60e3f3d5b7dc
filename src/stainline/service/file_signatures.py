"""Signatures that detect changes to a slide's files without opening them."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import xxhash

from stainline.engine.inputs.discovery import Source, find_single_source, list_companion_files


@dataclass(frozen=True)
class SlideFiles:
    source: Source
    signatures: dict[Path, str]
    """For each path that identifies `source`. A DICOM series has several."""

    @classmethod
    def from_source(cls, source: Source) -> Self:
        siblings = (file for file in source.files if file.parent == source.path.parent)
        paths = dict.fromkeys([source.path, *siblings])
        return cls(source, {path: compute_file_signature(path) for path in paths})

    @classmethod
    def from_path(cls, path: Path) -> Self:
        path.stat()  # Raises OSError with the errno, which `find_single_source` would hide.
        return cls.from_source(find_single_source(path))

    @property
    def combined_signature(self) -> str:
        return _compute_digest([(str(path), value) for path, value in self.signatures.items()])


def compute_file_signature(path: Path) -> str:
    """Return the signature of a file with its companion files, or of a directory of tiles.

    It includes the ctime, because a copy can preallocate the size and preserve the mtime.
    """
    files = sorted(path.iterdir()) if path.is_dir() else [path, *list_companion_files(path)]
    return _compute_digest([(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files)])


def read_identity_columns(path: Path) -> dict[str, object]:
    """Return the columns of `slides` that a rename leaves unchanged."""
    try:
        status = path.stat()
    except OSError:
        return {"file_identity": None}
    return {
        "file_identity": f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}",
        "modified": min(max(status.st_mtime, 0), time.time()),
    }


def _compute_digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())
