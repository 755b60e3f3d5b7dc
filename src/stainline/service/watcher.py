"""Detection of new and changed slides by polling, since a network share sends no events.

Each poll checks the most recently changed paths and the next batch of all others, so its cost does
not grow with the number of finished slides. Only changed files are opened.
"""

import logging
import os
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path

from stainline.engine.common.tables import normalise_key
from stainline.engine.inputs.discovery import (
    INPUT_SUFFIXES,
    REPORT_MARKER_FILE,
    find_source_of_file,
)
from stainline.engine.results.result import escape_surrogates
from stainline.service import quiet_time
from stainline.service.database import Database
from stainline.service.file_signatures import (
    SlideFiles,
    compute_file_signature,
    read_identity_columns,
)
from stainline.service.queue import JobQueue
from stainline.service.settings import ServiceSettings

log = logging.getLogger(__name__)

_MAX_RECENT_PATHS = 200
_SCAN_BATCH_SIZE = 500
_EXTENSION_CAUSE = "Its name does not end like a slide file's, such as in .svs or .ndpi."
_IMAGE_CAUSE = "It is a small image, not a whole slide."
_LINK_CAUSE = "It is a link that does not lead to a file."
_SUBDIRECTORY = -1
"""Stored instead of an inode for a subdirectory."""


@dataclass(slots=True)
class _DirectoryListing:
    modified_ns: int = 0
    device: int = 0
    entries: dict[str, int] = field(default_factory=dict)
    """The inode of each name, which reveals a file that was replaced by a rename."""


@dataclass(frozen=True, slots=True)
class IgnoredFile:
    """A directory entry that is not a slide."""

    signature: str
    label: str
    search_key: str
    cause: str


class DirectoryWatcher:
    def __init__(self, settings: ServiceSettings, queue: JobQueue) -> None:
        self._settings, self._queue = settings, queue
        self.observation = quiet_time.Observation()
        self._round_start: float | None = None
        self._listings: dict[Path, _DirectoryListing] = {}
        self._recent_paths: OrderedDict[Path, None] = OrderedDict()
        self._scan_iterator: Iterator[Path] = iter(())
        self.listing_errors: dict[Path, str] = {}
        """The error message for each directory that cannot be listed."""
        self.ignored_files: dict[Path, IgnoredFile] = {}
        """In the order in which they were last seen to change."""

    def poll(self, database: Database) -> None:
        completed_round_start = None
        if not (batch := list(islice(self._scan_iterator, _SCAN_BATCH_SIZE))):
            completed_round_start, self._round_start = self._round_start, quiet_time.read_clock()
            self._scan_iterator = self._iterate_known_paths()
            batch = list(islice(self._scan_iterator, _SCAN_BATCH_SIZE))
        # A directory's mtime can be coarse or cached, so one in `batch` is always listed.
        recent = dict.fromkeys([*self._settings.root_directories, *self._recent_paths], False)
        for path, in_batch in (recent | dict.fromkeys(batch, True)).items():
            if path in self._listings or path in self._settings.root_directories:
                self._scan_directory(database, path, force=in_batch)
            else:
                self._check_file(database, path)
        if len(batch) < _SCAN_BATCH_SIZE:
            completed_round_start = self._round_start
        self.observation.record_poll(completed_round_start, has_problems=bool(self.listing_errors))

    def _iterate_known_paths(self) -> Iterator[Path]:
        for directory, listing in list(self._listings.items()):
            yield directory
            for name, inode in listing.entries.items():
                if inode != _SUBDIRECTORY:
                    yield directory / name

    def _scan_directory(self, database: Database, directory: Path, *, force: bool = True) -> None:
        listing = self._listings.setdefault(directory, _DirectoryListing())
        try:
            status = directory.stat()
            if status.st_mtime_ns == listing.modified_ns and not force:
                return
            entries = self._list_entries(directory)
            is_unmounted = bool(listing.entries) and status.st_dev != listing.device
            if directory in self._settings.watch_directories:
                is_unmounted |= _has_lost_mount(database, directory, is_empty=not entries)
            if is_unmounted and not entries:
                raise OSError(0, "it is empty and on another disk; is its share still mounted?")
        except OSError as error:
            listing.modified_ns = 0
            is_removed = isinstance(error, FileNotFoundError | NotADirectoryError)
            if directory in self._settings.root_directories or not is_removed:
                self._set_listing_error(directory, f"cannot list {directory}: {error.strerror}")
            return
        self._set_listing_error(directory, "")
        previous, listing.entries = listing.entries, entries
        listing.modified_ns, listing.device = status.st_mtime_ns, status.st_dev
        for name, inode in previous.items() - entries.items():
            self.ignored_files.pop(directory / name, None)
            if inode == _SUBDIRECTORY:
                self._remove_listing(directory / name)
        for name, inode in sorted(entries.items() - previous.items()):
            self._add_recent_path(directory / name)
            if inode == _SUBDIRECTORY:
                self._scan_directory(database, directory / name)
            else:
                self._check_file(database, directory / name)

    def _list_entries(self, directory: Path) -> dict[str, int]:
        with os.scandir(directory) as iterator:
            entries = {
                item.name: _SUBDIRECTORY if item.is_dir(follow_symlinks=False) else item.inode()
                for item in iterator
                if not item.name.startswith(".")
            }
        if directory == self._settings.output_directory or REPORT_MARKER_FILE in entries:
            return {}
        for name in [name for name in entries if name.endswith(".mrxs")]:
            if entries.get(data_name := name.removesuffix(".mrxs")) == _SUBDIRECTORY:
                del entries[data_name]  # It is part of that file's signature.
        return entries

    def _check_file(self, database: Database, path: Path) -> None:
        if not (listing := self._listings.get(path.parent)) or path.name not in listing.entries:
            return
        with suppress(OSError):  # The file is unreachable or deleted. Its result stays.
            signature = compute_file_signature(path) if path.is_file() else ""
            if (ignored := self.ignored_files.get(path)) and ignored.signature == signature:
                return
            self.ignored_files.pop(path, None)
            if not signature:
                if path.is_symlink():
                    self._ignore_file(path, signature, _LINK_CAUSE)
                return
            query = "SELECT slide_id FROM files WHERE path = ? AND signature = ?"
            if slide_id := database.fetch_value(query, bytes(path), signature):
                if not self.observation.has_polled():
                    _record_missing_identity(database, slide_id, path)
                return
            if source := find_source_of_file(path):
                self._queue.register_slide(database, SlideFiles.from_source(source))
            else:
                is_image = path.suffix.lower() in INPUT_SUFFIXES
                self._ignore_file(path, signature, _IMAGE_CAUSE if is_image else _EXTENSION_CAUSE)
            self._add_recent_path(path)

    def _ignore_file(self, path: Path, signature: str, cause: str) -> None:
        label = escape_surrogates(str(self._settings.get_relative_path(path)))
        self.ignored_files[path] = IgnoredFile(signature, label, normalise_key(label), cause)

    def _add_recent_path(self, path: Path) -> None:
        """Add `path` and its parents, in which the scanner is likely to create new directories."""
        for recent_path in (path, *takewhile(self._listings.__contains__, path.parents)):
            self._recent_paths[recent_path] = None
            self._recent_paths.move_to_end(recent_path)
        while len(self._recent_paths) > _MAX_RECENT_PATHS:
            self._recent_paths.popitem(last=False)

    def _remove_listing(self, directory: Path) -> None:
        self.listing_errors.pop(directory, None)
        for name, inode in self._listings.pop(directory, _DirectoryListing()).entries.items():
            self.ignored_files.pop(directory / name, None)
            if inode == _SUBDIRECTORY:
                self._remove_listing(directory / name)

    def _set_listing_error(self, directory: Path, message: str) -> None:
        if message and message != self.listing_errors.get(directory):
            log.warning("%s", message)
            self.listing_errors[directory] = message
        elif not message and self.listing_errors.pop(directory, ""):
            log.info("%s can be listed again", directory)


def _record_missing_identity(database: Database, slide_id: int, path: Path) -> None:
    """Format 1 stored no `file_identity`, which is needed to see a later rename at once."""
    query = "SELECT 1 FROM slides WHERE id = ? AND path = ? AND file_identity IS NULL"
    if database.fetch_value(query, slide_id, bytes(path)):
        database.update_row("slides", slide_id, **read_identity_columns(path))


def _has_lost_mount(database: Database, directory: Path, *, is_empty: bool) -> bool:
    """Whether `directory` was a mount point, in this run or an earlier one, and is none now.

    It is taken for an ordinary directory again once it has entries.
    """
    name, is_mount = f"mount point {directory.as_posix()!a}", os.path.ismount(directory)
    was_mount = bool(database.fetch_value("SELECT 1 FROM options WHERE name = ?", name))
    if is_mount and not was_mount:
        database.insert_row("options", name=name, value="")
    elif was_mount and not is_mount and not is_empty:
        database.execute("DELETE FROM options WHERE name = ?", name)
    return was_mount and not is_mount
