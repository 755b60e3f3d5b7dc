"""The list of the files that `report` wrote. A file that was edited since is the user's."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from stainline.engine.common.directory_lock import lock_directory
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import compute_sha256, read_json, write_json
from stainline.engine.inputs.discovery import REPORT_MARKER_FILE

FORMAT = 1


class _Ledger(msgspec.Struct, frozen=True):
    format: int
    files: list[tuple[str, str]]
    """Names and SHA-256 digests."""


@contextmanager
def lock_report_directories(score_directory: Path, output_directory: Path) -> Iterator[None]:
    """Lock `output_directory`, and keep `score` from changing the results that the report reads."""
    with ExitStack() as locks:
        is_writable = score_directory.is_dir() and os.access(score_directory, os.W_OK)
        if is_writable and score_directory.resolve() != output_directory.resolve():
            locks.enter_context(lock_directory(score_directory, "report", shared=True))
        lock = locks.enter_context(lock_directory(output_directory, "report"))
        yield
        lock.require_linked()


def find_own_files(directory: Path) -> dict[str, str]:
    """Return the digest of each listed file that is unchanged, by name."""
    if not (directory / REPORT_MARKER_FILE).exists():
        return {}
    listed = set(read_json(directory / REPORT_MARKER_FILE, _Ledger, newest_format=FORMAT).files)
    names = {name for name, _ in listed}
    present = (file for file in directory.iterdir() if file.name in names and file.is_file())
    return dict(listed & {(file.name, compute_sha256(file)) for file in present})


def require_overwritable(directory: Path, names: Iterable[str], own_files: dict[str, str]) -> None:
    for name in sorted(names):
        if name not in own_files and (directory / name).exists():
            raise StainlineError(
                f"{directory / name} was not written by `report`, or has been edited; "
                "move it, or choose another directory with -o"
            )


def commit_staged_files(
    staging_directory: Path, directory: Path, own_files: dict[str, str]
) -> None:
    """The ledger first lists both old and new files, so that a killed run leaves none unlisted."""
    new_files = {file.name: compute_sha256(file) for file in sorted(staging_directory.iterdir())}
    require_overwritable(directory, new_files, own_files)
    ledger_path = directory / REPORT_MARKER_FILE
    write_json(ledger_path, _Ledger(FORMAT, [*own_files.items(), *new_files.items()]))
    for name in own_files:
        (directory / name).unlink()
    for name in new_files:
        (staging_directory / name).replace(directory / name)
    write_json(ledger_path, _Ledger(FORMAT, list(new_files.items())))


def remove_report(directory: Path) -> bool:
    """Remove the report's unedited files. Return whether there were any."""
    names = find_own_files(directory)
    for name in names:
        (directory / name).unlink()
    return bool(names)
