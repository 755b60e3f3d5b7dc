"""Atomic writes, versioned JSON files and content digests."""

import errno
import hashlib
import logging
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

import msgspec
import xxhash
from filelock import FileLock

from stainline.engine.common.directory_lock import LOCK_FILENAME, lock_directory
from stainline.engine.common.errors import StainlineError

log = logging.getLogger(__name__)

_STALE_AGE_S = 600
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` unless the block raises."""
    temporary_path = _make_temporary_path(path)
    try:
        yield temporary_path
        _sync_file(temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        raise StainlineError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_directory_atomically(
    path: Path, *, marker: str, patterns: Iterable[str]
) -> Iterator[Path]:
    """Lock `path`, and yield a temporary directory that replaces it unless the block raises.

    An existing directory is replaced only if it is empty or is an earlier output, which contains
    the file `marker` and otherwise only files that match `patterns`.
    """
    path = path.resolve()
    if path.exists():
        present = set(path.iterdir()) - {path / LOCK_FILENAME} if path.is_dir() else {path}
        own_files = {file for pattern in (marker, *patterns) for file in path.glob(pattern)}
        foreign = present - own_files if path / marker in present else present
        if foreign:
            raise StainlineError(
                f"{path} exists, and replacing it would lose {min(foreign).name}; "
                "choose another output directory"
            )
    remove_stale_files(path.parent, glob_prefixes=[""])
    with lock_directory(path), create_lock_file(path.parent) as lock_path:
        temporary_path, backup_path = lock_path.with_suffix(".part"), _make_temporary_path(path)
        try:
            temporary_path.mkdir()
            yield temporary_path
            for file in temporary_path.iterdir():
                _sync_file(file)
            if (path / marker).exists():
                log.info("Replacing %s", path)
            with suppress(FileNotFoundError):
                path.rename(backup_path)
            temporary_path.rename(path)
            shutil.rmtree(backup_path, ignore_errors=True)
        except (StainlineError, OSError) as error:
            cause = error if isinstance(error, OSError) else error.__cause__
            if isinstance(cause, OSError) and cause.errno in _NO_SPACE_ERRNOS:
                raise StainlineError(f"cannot write {path}: {cause.strerror}") from error
            raise
        finally:
            shutil.rmtree(temporary_path, ignore_errors=True)


@contextmanager
def create_lock_file(directory: Path) -> Iterator[Path]:
    """Yield a new, locked file. `remove_stale_files` keeps it and the `.part` with its stem."""
    lock_path = _make_temporary_path(directory / "any").with_suffix(".lock")
    try:
        with FileLock(lock_path):
            yield lock_path
    finally:
        lock_path.unlink(missing_ok=True)


def remove_stale_files(
    directory: Path, *, glob_prefixes: Iterable[str] = ("", "details/*/")
) -> None:
    """Remove the temporary files and directories of processes that were killed.

    A path is kept if it is newer than `_STALE_AGE_S` or is locked, because a running process may
    own it. Training writes to one temporary directory for hours.
    """
    for prefix, suffix in product(glob_prefixes, (".part", ".lock")):
        for temporary_path in directory.glob(f"{prefix}.{'[0-9a-f]' * 32}{suffix}"):
            with suppress(OSError):
                if time.time() - temporary_path.stat().st_mtime > _STALE_AGE_S:
                    _remove_if_unlocked(temporary_path)


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def read_json[T](path: Path, kind: type[T], *, newest_format: int) -> T:
    """Decode a JSON file as `kind`. Its top-level `format` must not exceed `newest_format`."""
    try:
        text = path.read_bytes()
        require_format(msgspec.json.decode(text, type=_FormatHeader).format, newest_format, path)
        return msgspec.json.decode(text, type=kind)
    except (OSError, msgspec.DecodeError) as error:
        raise StainlineError(f"cannot read {path}: {error}") from error


def require_format(actual: int, newest: int, path: Path) -> None:
    if actual > newest:
        raise StainlineError(
            f"{path} has format {actual}, and this Stainline reads up to {newest}; upgrade it"
        )


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_content_digest(files: Iterable[Path]) -> str:
    """Return the digest of the files' names and bytes."""
    return compute_content_digests(files)[0]


def compute_content_digests(files: Iterable[Path]) -> tuple[str, str]:
    """Return the digest of the files' names and bytes, and the digest of their bytes alone.

    Both use XXH3, because a slide can have several gigabytes.
    """
    content_hash, file_digests = xxhash.xxh3_128(), []
    for path in files:
        content_hash.update(os.fsencode(path.name) + b"\0")
        file_hash = xxhash.xxh3_128()
        with path.open("rb") as file:
            while block := file.read(1 << 18):
                content_hash.update(block)
                file_hash.update(block)
        file_digests.append(file_hash.digest())
    return content_hash.hexdigest(), xxhash.xxh3_128_hexdigest(b"".join(sorted(file_digests)))


class _FormatHeader(msgspec.Struct):
    format: int


def _make_temporary_path(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{uuid.uuid4().hex}.part")


def _remove_if_unlocked(temporary_path: Path) -> None:
    """Raises OSError if a running process holds the path's lock."""
    if (lock_path := temporary_path.with_suffix(".lock")).exists():
        with FileLock(lock_path, blocking=False):
            pass
    if temporary_path.is_dir():
        shutil.rmtree(temporary_path)
    else:
        temporary_path.unlink(missing_ok=True)


def _sync_file(path: Path) -> None:
    """Without this, a power cut can leave the new name on an empty file."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
