"""The stored list of each patient's slides, from which `report` detects absent results."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from stainline.engine.common.storage import read_json, write_json

CASE_INDEX_FILE = "stainline-cases.json"
FORMAT = 1


class CaseEntry(msgspec.Struct, frozen=True):
    patient_id: str
    slides: list[str] = []
    """The names of the slides that have a result."""
    missing_slides: list[str] = []
    excluded_slides: list[str] = []
    """The excluded slides that have no result."""


class _CaseIndex(msgspec.Struct, frozen=True):
    format: int
    cases: list[CaseEntry]


def write_case_index(output_directory: Path, entries: Iterable[CaseEntry]) -> None:
    """Remove the file if there are no `entries`, as in a run without a slide table."""
    if cases := list(entries):
        write_json(output_directory / CASE_INDEX_FILE, _CaseIndex(FORMAT, cases))
    else:
        (output_directory / CASE_INDEX_FILE).unlink(missing_ok=True)


def read_case_index(output_directory: Path) -> list[CaseEntry]:
    """Empty without a slide table, and for the output of a release that wrote no index."""
    path = output_directory / CASE_INDEX_FILE
    return read_json(path, _CaseIndex, newest_format=FORMAT).cases if path.exists() else []
