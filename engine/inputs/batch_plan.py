"""The inputs of a batch, with their patients and the user's statements about tumour."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath

from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import is_missing, normalise_label, read_table
from stainline.engine.inputs.cohort import Patient, attach_resolutions, match_rows, read_patients
from stainline.engine.inputs.discovery import Source
from stainline.engine.inputs.exclusions import ExclusionLog
from stainline.engine.inputs.input_filter import InputFilter
from stainline.engine.inputs.table_mapping import TableMapping

NO_TUMOUR_REASON = "excluded, because the slide table's TUMOUR is no"

_FILTERED_REASON = "excluded by --include or --exclude"
_TUMOUR_CELL_VALUES = {
    **dict.fromkeys(("yes", "y", "true", "1", "present"), True),
    **dict.fromkeys(("no", "n", "false", "0", "absent"), False),
}


@dataclass(frozen=True)
class BatchPlan:
    sources: list[Source]
    patients: list[Patient] = field(default_factory=list)
    has_tumour: dict[int, bool] = field(default_factory=dict)
    """The slide table's statement, by index into `sources`."""
    absent_patients: list[Patient] = field(default_factory=list)
    """The patients in the slide table who have no slide among `sources`."""


def filter_sources(
    sources: Sequence[Source], input_filter: InputFilter, exclusions: ExclusionLog
) -> list[int]:
    """Return the indices of the accepted sources, and record the others in `exclusions`."""
    indices = []
    for index, source in enumerate(sources):
        if input_filter.is_accepted(source.name, source.path.absolute()):
            indices.append(index)
        else:
            exclusions.add_entry("slide", source.name, _FILTERED_REASON)
    if sources and not indices:
        raise StainlineError(
            f"--include and --exclude leave none of the {len(sources)} inputs, "
            f"such as {sources[0].name}"
        )
    return indices


def plan_batch(
    sources: Sequence[Source],
    input_filter: InputFilter,
    slide_table: Path | None,
    table_mapping: TableMapping,
    exclusions: ExclusionLog,
) -> BatchPlan:
    accepted = filter_sources(sources, input_filter, exclusions)
    if not slide_table:
        return BatchPlan([sources[index] for index in accepted])
    sources = attach_resolutions(slide_table, sources, table_mapping)
    patients = read_patients(slide_table, sources, table_mapping, exclusions, include_absent=True)
    cells_by_name, cells_by_index = _read_tumour_cells(slide_table, sources, table_mapping)
    has_tumour = {}
    for index, cells in cells_by_index.items():
        statement, *others = set(map(_parse_tumour_cell, cells))
        if statement is None or others:
            error = (
                f"its TUMOUR in {slide_table} is {' and '.join(sorted(cells))}; "
                "use either yes or no, or leave it empty"
            )
            sources[index] = replace(sources[index], error=error)
        else:
            has_tumour[index] = statement
    new_indices = {old: new for new, old in enumerate(accepted)}
    for patient in patients:
        absent, patient.missing_slides = patient.missing_slides, []
        for name in absent:
            path = PureWindowsPath(name)
            statements = set(map(_parse_tumour_cell, cells_by_name.get(name, ())))
            is_filtered = input_filter.is_excluded(path.name, path)
            is_excluded = statements == {False} or (is_filtered and True not in statements)
            (patient.excluded_slides if is_excluded else patient.missing_slides).append(name)
        old_indices, patient.slide_indices = patient.slide_indices, []
        for index in old_indices:
            if index in new_indices:
                patient.slide_indices.append(new_indices[index])
            elif has_tumour.get(index):  # The filtered slide must block the rule-out.
                patient.missing_slides.append(sources[index].name)
            else:
                patient.excluded_slides.append(sources[index].name)
    return BatchPlan(
        [sources[index] for index in accepted],
        [patient for patient in patients if patient.slide_indices],
        {new: has_tumour[old] for old, new in new_indices.items() if old in has_tumour},
        [patient for patient in patients if not patient.slide_indices],
    )


def _read_tumour_cells(
    table: Path, sources: Sequence[Source], table_mapping: TableMapping
) -> tuple[dict[str, set[str]], dict[int, set[str]]]:
    """Return the TUMOUR cells that are not missing, by FILENAME and by index into `sources`."""
    cells_by_name, cells_by_index = defaultdict(set), defaultdict(set)
    filename_column, tumour_column = map(table_mapping.get_column, ("FILENAME", "TUMOUR"))
    rows = read_table(table, [filename_column], optional=[tumour_column])
    for row, indices in match_rows(rows, sources):
        cell = table_mapping.map_value("TUMOUR", row.get("TUMOUR", ""))
        if not is_missing(cell):
            cells_by_name[row["FILENAME"]].add(cell)
            for index in indices:
                cells_by_index[index].add(cell)
    return cells_by_name, cells_by_index


def _parse_tumour_cell(cell: str) -> bool | None:
    return _TUMOUR_CELL_VALUES.get(normalise_label(cell))
