"""The slide table and the clinical table: each patient's slides, labels and clinical values."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.resolution import PLAUSIBLE_MPP_RANGE, is_plausible_mpp
from stainline.engine.common.tables import is_missing, normalise_key, normalise_label, read_table
from stainline.engine.inputs.clinical import ClinicalValues, expand_alias, parse_number_or_nan
from stainline.engine.inputs.discovery import INPUT_SUFFIXES, Source
from stainline.engine.inputs.exclusions import ExclusionLog
from stainline.engine.inputs.table_mapping import DEFAULT_MAPPING, TableMapping

_UUID = re.compile(r"\.[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")
"""TCGA's file names have this suffix, and its tables often omit it."""

CellsByColumn = dict[str, dict[str, str]]
"""By column, and then by `normalise_key` of the patient's id."""


@dataclass
class Patient:
    id: str
    slide_indices: list[int] = field(default_factory=list)
    """Indices into the sources."""
    missing_slides: list[str] = field(default_factory=list)
    """Slides that the table lists and the inputs lack."""
    excluded_slides: list[str] = field(default_factory=list)
    """Slides that the table lists, that are not scored, and that do not block a call."""


def read_patients(
    table: Path,
    sources: Sequence[Source],
    table_mapping: TableMapping = DEFAULT_MAPPING,
    exclusions: ExclusionLog | None = None,
    *,
    include_absent: bool = False,
) -> list[Patient]:
    """Return the patients in `table`, in its order.

    Those without a slide among `sources` are omitted, unless `include_absent` is set.
    """
    patient_column, exclusions = table_mapping.get_column("PATIENT"), exclusions or ExclusionLog()
    rows = read_table(table, [patient_column, table_mapping.get_column("FILENAME")])
    patients: dict[str, Patient] = {}
    owners: dict[int, tuple[Patient, str]] = {}
    for row, matches in match_rows(rows, sources):
        name, patient_id = row["FILENAME"], row[patient_column.key]
        if not patient_id:
            raise StainlineError(f"{table} gives no PATIENT for the slide {name}")
        patient = patients.setdefault(normalise_key(patient_id), Patient(patient_id))
        if not matches:
            patient.missing_slides.append(name or "a slide without a FILENAME")
        for index in matches:
            if index not in owners:
                patient.slide_indices.append(index)
            owner, other = owners.setdefault(index, (patient, name))
            if owner is not patient:
                raise StainlineError(
                    f"{table} gives the slide {sources[index].name} to two patients, "
                    f"{owner.id} and {patient.id}"
                )
            if len({_split_extension(name)[1], _split_extension(other)[1]} - {""}) > 1:
                raise StainlineError(f"{table}: {sources[index].name} could be {other} or {name}")
    if not owners:
        raise StainlineError(
            f"no FILENAME in {table} matches an input, such as {sources[0].name} "
            "(if FILENAME includes a directory, the input must be in a directory of that name)"
        )
    for index in sorted({*range(len(sources))} - owners.keys()):
        exclusions.add_entry("slide", sources[index].name, "not in the slide table")
    for patient in patients.values():
        for name in patient.missing_slides:
            exclusions.add_entry("slide", name, "in the slide table, but not among the inputs")
        if not patient.slide_indices:
            exclusions.add_entry("patient", patient.id, "no slide among the inputs")
    return [patient for patient in patients.values() if patient.slide_indices or include_absent]


def attach_resolutions(
    table: Path,
    sources: Sequence[Source],
    table_mapping: TableMapping = DEFAULT_MAPPING,
    *,
    required: bool = False,
) -> list[Source]:
    """Return `sources` with `mpp` from the table's MPP column, or `error` for an invalid cell."""
    mpp = [table_mapping.get_column("MPP")]
    rows = read_table(table, [table_mapping.get_column("FILENAME"), *mpp * required], optional=mpp)
    updated = list(sources)
    for row, matches in match_rows(rows, sources):
        cell = row.get("MPP", "")
        for index in () if is_missing(cell) else matches:
            if updated[index].kind == "slide":
                updated[index] = _attach_resolution(updated[index], cell, table)
    return updated


def _attach_resolution(source: Source, cell: str, table: Path) -> Source:
    mpp = parse_number_or_nan(cell)
    if not is_plausible_mpp(mpp):
        low, high = PLAUSIBLE_MPP_RANGE
        return replace(source, error=f"its MPP in {table}, {cell}, is not {low:g} to {high:g}")
    if source.mpp not in (None, mpp):
        return replace(source, error=f"{table} gives it two MPPs, {source.mpp:g} and {mpp:g}")
    return replace(source, mpp=mpp)


def match_rows(
    rows: Sequence[dict[str, str]], sources: Sequence[Source]
) -> Iterator[tuple[dict[str, str], list[int]]]:
    """Yield each of `rows` with the indices of the sources that its FILENAME matches."""
    by_stem = defaultdict(list)
    source_parts = [_split_extension(source.name) for source in sources]
    for index, (stem, _) in enumerate(source_parts):
        by_stem[stem].append(index)
    directories = [normalise_key(source.path.absolute().parent.name) for source in sources]
    listed = {_split_extension(row["FILENAME"]) for row in rows}
    for stem in sorted(by_stem.keys() - {stem for stem, _ in listed}):
        if uuid_match := _UUID.search(stem):
            by_stem[stem[: uuid_match.start()]] += by_stem[stem]
    for row in rows:
        stem, extension = _split_extension(row["FILENAME"])
        directory = PureWindowsPath(normalise_key(row["FILENAME"])).parent.name
        indices = by_stem.get(stem, [])
        if directory:
            indices = [i for i in indices if directories[i] == directory]
        if extension:  # a.svs matches a.h5, unless a.svs is an input or a.h5 has its own row.
            exact = [i for i in indices if source_parts[i][1] == extension]
            indices = exact or [i for i in indices if source_parts[i] not in listed]
        yield row, indices


def read_patient_ids(table: Path, table_mapping: TableMapping = DEFAULT_MAPPING) -> dict[str, str]:
    """Return every patient's id, keyed by its `normalise_key`."""
    patient_column = table_mapping.get_column("PATIENT")
    patient_ids = (row[patient_column.key] for row in read_table(table, [patient_column]))
    return {normalise_key(patient_id): patient_id for patient_id in patient_ids}


def read_labels(
    table: Path,
    targets: Sequence[str],
    table_mapping: TableMapping = DEFAULT_MAPPING,
    *,
    required: bool,
) -> CellsByColumn:
    """Return the labels that are not missing."""
    cells = _read_cells(table, targets, table_mapping, table_mapping.map_label, required=required)
    return {
        name: {p: label for p, label in by_patient.items() if label}
        for name, by_patient in cells.items()
    }


def read_clinical_values(
    table: Path, names: Sequence[str], table_mapping: TableMapping = DEFAULT_MAPPING
) -> CellsByColumn:
    """Return every patient's cells, including the empty ones."""
    return _read_cells(table, names, table_mapping, table_mapping.map_value, required=True)


def attach_clinical_values(
    table: Path,
    names: Sequence[str],
    sources: Sequence[Source],
    patients: Sequence[Patient],
    table_mapping: TableMapping,
) -> tuple[list[Source], dict[Source, ClinicalValues]]:
    """Return `sources`, with `error` set where `table` lacks the patient, and their values."""
    cells, values = read_clinical_values(table, names, table_mapping), {}
    owners = {index: patient.id for patient in patients for index in patient.slide_indices}
    updated = list(sources)
    for index, source in enumerate(sources):
        if normalise_key(owner := owners.get(index, "")) in cells[names[0]]:
            values[source] = {name: cells[name][normalise_key(owner)] for name in names}
        elif not source.error:
            cause = f"{owner} is not in {table}" if owner else "it is not in the slide table"
            updated[index] = replace(source, error=f"the heads take clinical data, and {cause}")
    return updated, dict(values)


def is_same_value(first: str, second: str) -> bool:
    return len({expand_alias(text) or normalise_label(text) for text in (first, second)}) == 1


def _read_cells(
    table: Path,
    names: Sequence[str],
    table_mapping: TableMapping,
    map_cell: Callable[[str, str], str],
    *,
    required: bool,
) -> CellsByColumn:
    patient_column = table_mapping.get_column("PATIENT")
    columns = [table_mapping.get_column(name) for name in names]
    cells: CellsByColumn = {name: {} for name in names if required}
    for row in read_table(table, [patient_column, *columns * required], optional=columns):
        patient_id = row[patient_column.key]
        for name in (name for name in names if patient_id and name in row):
            by_patient, patient = cells.setdefault(name, {}), normalise_key(patient_id)
            previous, cell = by_patient.get(patient), map_cell(name, row[name])
            if previous and cell and not is_same_value(previous, cell):
                raise StainlineError(
                    f"{table} gives {patient_id} two labels for {name}: {previous} and {cell}"
                )
            by_patient[patient] = previous or cell
    return cells


def _split_extension(name: str) -> tuple[str, str]:
    """Return the stem and the extension. Slide names contain dots, so only known ones count."""
    path = PureWindowsPath(normalise_key(name))
    return (path.stem, path.suffix) if path.suffix in INPUT_SUFFIXES else (path.name, "")
