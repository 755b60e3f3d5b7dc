"""The lock that a command holds on its output directory.

It is a `flock` on a file, because NFS does not forward a lock on a directory to its server. The
kernel releases it when the process ends, so the file of a killed process blocks nothing.
"""

import errno
import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from stainline.engine.common.errors import StainlineError

log = logging.getLogger(__name__)

LOCK_FILENAME = ".stainline.lock"

_SHARED_TIMEOUT_S = 1.0
"""A process with a shared lock holds it exclusively for a moment, when it starts."""
_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@dataclass(frozen=True)
class DirectoryLock:
    path: Path
    descriptor: int

    def is_linked(self) -> bool:
        """Return whether `path` is still the file that `descriptor` refers to."""
        try:
            return os.path.samestat(self.path.stat(), os.fstat(self.descriptor))
        except OSError:
            return False

    def require_linked(self) -> None:
        if not self.is_linked():
            raise make_removal_error(self.path.parent)


def make_removal_error(path: Path) -> StainlineError:
    return StainlineError(f"{path} was removed or replaced while the command was writing to it")


@contextmanager
def lock_directory(
    directory: Path, command: str = "", *, shared: bool = False
) -> Iterator[DirectoryLock]:
    """Create and lock `directory`, or raise `StainlineError` if another command has locked it.

    `command` names the holder in that error. Holders with `shared` and the same `command` do not
    exclude each other. A directory that was created here is removed if it stays empty.
    """
    is_new = not directory.exists()
    lock = _acquire_lock(directory.absolute(), command, shared=shared)
    try:
        yield lock
    except (StainlineError, OSError):
        lock.require_linked()  # The removal is the cause of any error that follows it.
        raise
    finally:
        with suppress(OSError):  # The directory is not empty.
            # Where locks do not reach other nodes, a shared holder cannot tell that it is the last.
            if not shared and lock.is_linked():
                lock.path.unlink()
                if is_new:
                    directory.rmdir()
        os.close(lock.descriptor)


def _acquire_lock(directory: Path, command: str, *, shared: bool) -> DirectoryLock:
    path, deadline = directory / LOCK_FILENAME, time.monotonic() + _SHARED_TIMEOUT_S * shared
    owner = os.fsencode(f"`stainline {command}`" if command else "command")
    while True:
        directory.mkdir(parents=True, exist_ok=True)
        lock = DirectoryLock(path, os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666))
        try:
            is_held = _try_flock(lock, fcntl.LOCK_EX)
            if is_held:
                with suppress(PermissionError):
                    os.fchmod(lock.descriptor, 0o666)  # Another user may run the next command.
                os.ftruncate(lock.descriptor, 0)
                os.pwrite(lock.descriptor, owner, 0)
            if shared:
                is_held = _try_flock(lock, fcntl.LOCK_SH)
            holder = os.pread(lock.descriptor, 1024, 0)
        except OSError as error:
            os.close(lock.descriptor)
            raise StainlineError(f"cannot write to {directory}: {error.strerror}") from error
        is_linked = lock.is_linked()  # Otherwise the previous holder has just released it.
        if is_held and is_linked and holder == owner:
            return lock
        os.close(lock.descriptor)
        if is_linked and time.monotonic() >= deadline:
            raise StainlineError(
                f"another {os.fsdecode(holder) or 'command'} is using {directory}; "
                "wait until it ends, or choose another output directory"
            )
        time.sleep(0.02)


def _try_flock(lock: DirectoryLock, operation: int) -> bool:
    try:
        fcntl.flock(lock.descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        log.debug("The file system of %s has no locks: %s", lock.path, error)
    return True
