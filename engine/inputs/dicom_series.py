"""Detection of DICOM instances, and their grouping into series."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

_SERIES_TAG = 0x0020000E
_DIRECTORY_CLASS = "1.2.840.10008.1.3.10"
_COMPANION_MODALITIES = {"ANN", "DOC", "KO", "PR", "SEG", "SR"}
"""Annotations, documents, key objects, presentation states, segmentations and reports."""
_ASSOCIATED_IMAGE_TYPES = {"LABEL", "OVERVIEW", "THUMBNAIL"}


@dataclass(frozen=True)
class _Identity:
    series_id: str = ""
    study_id: str = ""
    is_companion: bool = False
    is_associated_image: bool = False


def group_by_series(files: Iterable[Path]) -> dict[str, list[Path]]:
    """Return the instances among `files` by series id, which is "" if it cannot be read.

    Objects that accompany a slide are omitted, as is a series of labels beside a scan of its study.
    """
    identities = {f: _read_identity(f, f.lstat().st_mtime_ns) for f in filter(is_dicom, files)}
    images = {file: item for file, item in identities.items() if not item.is_companion}
    scans = [item for item in images.values() if not item.is_associated_image]
    series_ids, study_ids = {s.series_id for s in scans}, {s.study_id for s in scans} - {""}
    series: dict[str, list[Path]] = defaultdict(list)
    for file, item in images.items():
        if item.series_id in series_ids or item.study_id not in study_ids:
            series[item.series_id].append(file)
    return series


def is_dicom(path: Path) -> bool:
    """Archives often name an instance without an extension, or by its id, which ends in `.<n>`."""
    suffix = path.suffix.lower()
    if suffix == ".dcm" or not (path.is_file() and re.fullmatch(r"(\.\d+)?", suffix)):
        return suffix == ".dcm"
    with path.open("rb") as file:
        return file.read(132).endswith(b"DICM") and path.name != "DICOMDIR"


@lru_cache(maxsize=4096)  # Otherwise, n files given as *.dcm would take n * n reads.
def _read_identity(path: Path, modified_ns: int) -> _Identity:
    from pydicom.filereader import read_partial  # Deferred: the import takes 0.2 s.

    try:
        with path.open("rb") as file:
            header = read_partial(file, lambda tag, *_: tag > _SERIES_TAG)
        is_directory = header.file_meta.get("MediaStorageSOPClassUID") == _DIRECTORY_CLASS
        if is_directory or header.get("Modality") in _COMPANION_MODALITIES:
            return _Identity(is_companion=True)
        return _Identity(
            str(header.SeriesInstanceUID),
            str(header.get("StudyInstanceUID", "")),
            is_associated_image=not _ASSOCIATED_IMAGE_TYPES.isdisjoint(header.get("ImageType", ())),
        )
    except Exception:  # noqa: BLE001 - It fails the directory's series, or gets its own failed row.
        return _Identity()
