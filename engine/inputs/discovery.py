"""Discovery of the slides, tile directories and feature files under the user's paths."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from stainline.engine.common.columns import normalise_key
from stainline.engine.common.errors import StainlineError
from stainline.engine.inputs.dicom_series import group_by_series, is_dicom
from stainline.engine.inputs.tile_directory import is_tile_tiff

log = logging.getLogger(__name__)

REPORT_MARKER_FILE = "stainline-report.json"
"""Marks a report directory, so that its heatmaps are not read as tile images."""

_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp"}
_TIFF_SUFFIXES = {".tif", ".tiff"}
_FEATURE_SUFFIXES = {".h5", ".hdf5"}
# Some of these cannot be read. They are listed so that they get a failed row with the cause.
_SLIDE_SUFFIXES = _TIFF_SUFFIXES | {
    *(".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".dcm", ".czi"),
    *(".avs", ".btf", ".tf2", ".tf8", ".isyntax", ".i2syntax", ".qptiff", ".vsi", ".kfb", ".sdpc"),
}
INPUT_SUFFIXES = _SLIDE_SUFFIXES | _FEATURE_SUFFIXES

SourceKind = Literal["slide", "tiles", "features"]
CHANGED_INPUT_MESSAGE = "it changed while being read; is it still being copied?"


@dataclass(frozen=True)
class Source:
    """One input, which gives one row of results."""

    name: str
    path: Path
    kind: SourceKind = "slide"
    files: tuple[Path, ...] = ()
    """Every file that stores part of its content."""
    error: str = ""
    """Why it cannot be used, if that is already known."""
    mpp: float | None = None
    """From the slide table."""

    @property
    def stem(self) -> str:
        """The name without its extension. A directory's name is kept whole, including any dots."""
        is_file = self.kind != "tiles" and self.name == self.path.name
        return self.path.stem if is_file else self.name

    def require_usable(self) -> None:
        if self.error:
            raise StainlineError(self.error)

    def make_absolute(self) -> "Source":
        return replace(self, path=self.path.absolute(), files=(*map(Path.absolute, self.files),))

    def read_signature(self) -> list[tuple[int, int]]:
        """Return each file's size and modification time, which change when it is written."""
        return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, self.files)]


SourceLike = str | os.PathLike[str] | Source


def resolve_source(source: SourceLike) -> Source:
    return source if isinstance(source, Source) else find_single_source(Path(source))


def find_sources(paths: Iterable[Path], *, skip: Path | None = None) -> list[Source]:
    """Return every input under `paths`, once and in order, without entering `skip`."""
    seen = {skip.resolve()} if skip else set()
    sources: dict[Path, Source] = {}
    for argument in paths:
        path = argument.resolve() if argument.name in ("", "..") else argument
        empty_source = _make_invalid_source(path, "no slide, tile image or feature file in it")
        for source in _scan_path(path, seen) or [empty_source]:
            sources.setdefault(source.path.parent.resolve() / source.path.name, source)
    return list(sources.values())


def find_single_source(path: Path) -> Source:
    sources = find_sources([path])
    if len(sources) > 1:
        return _make_invalid_source(
            path, f"this directory holds {len(sources)} inputs, and one was expected"
        )
    return sources[0]


def find_source_of_file(path: Path) -> Source | None:
    """Return the slide or feature file that the file `path` belongs to, if any."""
    suffix = path.suffix.lower()
    if suffix in _TIFF_SUFFIXES and is_tile_tiff(path):
        return None
    if is_dicom(path) and path.is_file():
        return _find_series_of_file(path)
    return _make_file_source(path) if suffix in INPUT_SUFFIXES else None


def list_companion_files(path: Path) -> list[Path]:
    """Return the files in a MIRAX slide's data directory."""
    is_mirax = path.suffix.lower() == ".mrxs"
    return sorted(filter(Path.is_file, path.with_suffix("").glob("*"))) if is_mirax else []


def _make_invalid_source(path: Path, error: str) -> Source:
    return Source(path.name, path, error=error)


def _scan_path(path: Path, seen: set[Path]) -> list[Source]:
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()  # From Python 3.14, `is_dir` hides errors such as a denied permission.
        return list(_scan_directory(path, seen)) if path.is_dir() else [_make_file_source(path)]
    except OSError as error:
        return [_make_invalid_source(path, f"cannot scan the path: {error}")]


def _make_file_source(path: Path) -> Source:
    suffix = path.suffix.lower()
    if not path.is_file():
        return _make_invalid_source(path, f"no such file or directory: {path.resolve()}")
    if suffix in _IMAGE_SUFFIXES:
        return _make_invalid_source(
            path, "a single image is not a slide; give the directory of a slide's tiles"
        )
    if is_dicom(path) and (series := _find_series_of_file(path)):
        return series
    kind: SourceKind = "features" if suffix in _FEATURE_SUFFIXES else "slide"
    return Source(path.name, path, kind, (path, *list_companion_files(path)))


def _list_visible_entries(directory: Path) -> list[Path]:
    return sorted(entry for entry in directory.iterdir() if not entry.name.startswith("."))


def _scan_directory(directory: Path, seen: set[Path]) -> Iterator[Source]:
    entries = _list_visible_entries(directory)
    if directory / REPORT_MARKER_FILE in entries:
        return
    images: list[Path] = []
    sources: list[Source] = []
    mirax_data = {entry.stem for entry in entries if entry.suffix.lower() == ".mrxs"}
    for entry in entries:
        suffix = entry.suffix.lower()
        if entry.is_dir():
            ancestors = seen | {directory.resolve()}  # Prevents symbolic link cycles.
            if entry.name not in mirax_data and entry.resolve() not in ancestors:
                sources += _scan_path(entry, ancestors)
        elif suffix in _IMAGE_SUFFIXES or (suffix in _TIFF_SUFFIXES and is_tile_tiff(entry)):
            images.append(entry)
        elif suffix in INPUT_SUFFIXES - {".dcm"}:
            sources.append(_make_file_source(entry))
    sources += _find_dicom_sources(directory)
    kinds = {source.kind for source in sources if source.files}
    if not entries:
        yield _make_invalid_source(directory, "the directory is empty")
    elif images and "slide" in kinds:
        log.warning("%s: ignoring the images in it, because it also contains slides", directory)
    elif images and "tiles" in kinds:
        yield _make_invalid_source(
            directory, "it contains both tile images and tile directories; separate them"
        )
    elif images:
        yield Source(directory.name, directory, "tiles", tuple(images))
    yield from sources


def _find_series_of_file(path: Path) -> Source | None:
    series = _find_dicom_sources(path.parent.absolute())
    return next((source for source in series if path.absolute() in source.files), None)


def _find_dicom_sources(directory: Path) -> list[Source]:
    """Return one slide per series, named after its first file, or `directory` if alone in it."""
    entries = _list_visible_entries(directory)
    series = group_by_series(entries)
    unreadable = series.pop("", []) if len(series) == 2 else []  # It may be the finest level.
    error = f"its instance {unreadable[0].name} is damaged or cut short" if unreadable else ""
    is_only_input = len(series) == 1 and not any(
        entry.suffix.lower() in INPUT_SUFFIXES - {".dcm"} for entry in entries
    )
    name = directory.name if is_only_input else None
    return [
        Source(name or files[0].name, files[0], "slide", (*files, *unreadable), error)
        for files in series.values()
    ]


def strip_slide_suffix(name: str) -> str:
    """Return `name` without its extension if that is in `INPUT_SUFFIXES`, else unchanged."""
    stem, dot, extension = name.rpartition(".")
    return stem if stem and normalise_key(dot + extension) in INPUT_SUFFIXES else name
