"""The output directories of `score` and `extract`: tables, details and feature files."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import msgspec

from stainline.engine.bundle.manifest import Target
from stainline.engine.common.choices import CoordsUnit
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.reason_codes import CELL_SEPARATOR, ReasonCode
from stainline.engine.common.storage import write_json
from stainline.engine.common.tables import Cell, normalise_key, write_table
from stainline.engine.features.feature_file import read_coords_unit, write_features
from stainline.engine.inputs.discovery import Source
from stainline.engine.preprocessing.tile_layout import TileLayout
from stainline.engine.qc.artefacts import format_qc_columns
from stainline.engine.results.cases import CaseResult
from stainline.engine.results.reader import read_extraction_record, read_result_record
from stainline.engine.results.result import RESULT_FORMAT, ResultRecord, SlideResult

SLIDE_COLUMNS = ("slide", "status", "reason", "tiles", "seconds", "precision")
PATIENT_COLUMNS = ("PATIENT", "status", "reason", "slides", "tiles")
SERVICE_DATABASE_FILENAME = "service.sqlite"
BAG_FILE = "bag.npy"
"""In a slide's details: the features that a `whole-bag` head pools with its patient's others."""

_AUDIT_COLUMNS = (
    "threshold_site",
    "threshold_scanner",
    "scanner_model",
    "reason_codes",
    "scored_at",
    "bundle",
)
_TILES_USED_COLUMN = "tiles_used"

_Columns = dict[str, Sequence[Any]]


class OutputStore(Protocol):
    """Keeps one record for each input."""

    def get_output_path(self, source: Source) -> Path: ...
    def load_record(self, source: Source) -> ResultRecord | None: ...
    def save_result(self, source: Source, key: str, result: SlideResult) -> None: ...


@dataclass(frozen=True)
class DetailsStore:
    output_directory: Path

    def get_output_path(self, source: Source) -> Path:
        return self.output_directory / "details" / source.name

    def load_record(self, source: Source) -> ResultRecord | None:
        with suppress(StainlineError):
            record = read_result_record(self.get_output_path(source) / "result.json")
            return record if (self.get_output_path(source) / "tiles.csv").is_file() else None
        return None

    def save_result(self, source: Source, key: str, result: SlideResult) -> None:
        write_details(self.get_output_path(source), key, result)

    def update_record(self, source: Source, record: ResultRecord) -> None:
        """Replace `result.json` alone, for a change of calls that leaves the tiles as they are."""
        write_json(self.get_output_path(source) / "result.json", record)


def write_details(directory: Path, key: str, result: SlideResult) -> None:
    """Remove `result.json` first and write it last, so that it never describes other tiles."""
    for name in ("result.json", "tiles.csv", "qc.csv", BAG_FILE):
        (directory / name).unlink(missing_ok=True)
    if result.tile_scores:
        _write_columns(directory / "tiles.csv", _format_tile_columns(result))
    if result.qc and result.features and (tile_metrics := result.features.tile_metrics):
        columns = _get_position_columns(tile_metrics.layout) | format_qc_columns(tile_metrics)
        _write_columns(directory / "qc.csv", columns)
    write_json(directory / "result.json", ResultRecord(RESULT_FORMAT, key, result.drop_arrays()))


@dataclass(frozen=True)
class FeatureStore:
    output_directory: Path
    input_px: int
    coords_unit: CoordsUnit = "um"

    def get_output_path(self, source: Source) -> Path:
        return self.output_directory / f"{source.stem}.h5"

    def load_record(self, source: Source) -> ResultRecord | None:
        path = self.get_output_path(source)
        try:
            record = read_extraction_record(path)
        except (OSError, msgspec.DecodeError):  # The file is absent or damaged.
            return None
        if record is None:
            raise StainlineError(f"{path} is another tool's file; move it, or choose another -o")
        is_reusable = read_coords_unit(path) == self.coords_unit
        return record if is_reusable else msgspec.structs.replace(record, key="")

    def load_other_results(self, sources: Sequence[Source]) -> Iterator[SlideResult]:
        """Yield the results in the feature files of slides other than `sources`."""
        paths = set(self.output_directory.glob("*.h5")) - set(map(self.get_output_path, sources))
        for path in sorted(paths):
            with suppress(OSError, msgspec.DecodeError):
                if record := read_extraction_record(path):
                    yield record.result

    def save_result(self, source: Source, key: str, result: SlideResult) -> None:
        path = self.get_output_path(source)
        if result.features:
            record = msgspec.json.encode(ResultRecord(RESULT_FORMAT, key, result.drop_arrays()))
            write_features(
                path,
                result.features,
                input_px=self.input_px,
                record=record,
                coords_unit=self.coords_unit,
            )
            return
        # If the slide has changed, rename its old features: they must not be scored or deleted.
        previous = self.load_record(source) if key and source.files else None
        if previous and previous.result.slide == result.slide:
            previous_digest = previous.result.typed_provenance.content_digest
            if previous_digest != result.typed_provenance.content_digest:
                path.replace(path.with_suffix(".h5.stale"))


def clear_tables(tables: Mapping[Path, Sequence[str]]) -> None:
    """Remove an earlier run's tables, so that they are not mistaken for this run's."""
    require_own_tables(tables)
    for path in tables:
        path.unlink(missing_ok=True)


def require_own_tables(tables: Mapping[Path, Sequence[str]]) -> None:
    """`tables` maps each path to its leading columns. Any other header raises `StainlineError`."""
    for path in filter(Path.exists, tables):
        with path.open(newline="", encoding="utf-8", errors="replace") as file:
            header, fixed = next(csv.reader(file), []), list(tables[path])
        targets = tuple(name.removesuffix("_call") for name in header if name.endswith("_call"))
        added = [
            name
            for name in header[len(fixed) :]
            if not name.startswith((*targets, _TILES_USED_COLUMN)) and name not in _AUDIT_COLUMNS
        ]
        if header and (header[: len(fixed)] != fixed or added):
            raise StainlineError(
                f"{path} is not our table, or has columns added; move it, or choose another -o"
            )


def write_slides_table(
    path: Path, results: Sequence[SlideResult], targets: Sequence[Target], *, triage: bool = False
) -> None:
    columns = list_slide_columns(targets, triage=triage)
    rows = (format_slide_row(result, targets) for result in results)
    write_table(path, columns, ([row.get(name) for name in columns] for row in rows))


def list_slide_columns(targets: Sequence[Target], *, triage: bool = False) -> list[str]:
    intervals = [f"{target.name}_interval_{end}" for target in targets for end in ("low", "high")]
    triage_columns = [_TILES_USED_COLUMN, *intervals] if triage else []
    return [
        *SLIDE_COLUMNS,
        *_list_score_columns(targets),
        *triage_columns,
        *_list_audit_columns(targets),
    ]


def list_patient_columns(targets: Sequence[Target], labels: Iterable[str] = ()) -> list[str]:
    return [*PATIENT_COLUMNS, *_list_score_columns(targets), *labels, *_list_audit_columns(targets)]


def format_slide_row(result: SlideResult, targets: Sequence[Target]) -> dict[str, Cell]:
    cells: list[Cell] = [result.slide, result.status, result.reason, result.tiles]
    cells += round(result.seconds, 3), result.precision
    cells += _iterate_score_cells(targets, result.probabilities, result.calls)
    row = dict(zip([*SLIDE_COLUMNS, *_list_score_columns(targets)], cells, strict=True))
    row |= _format_audit_cells([result], result.reason_codes) | _format_origin_cells([result])
    if result.triage:
        row[_TILES_USED_COLUMN] = result.triage.tiles_used
        for target, (low, high) in result.triage.intervals.items():
            row |= {f"{target}_interval_low": low, f"{target}_interval_high": high}
    return row


def write_patients_table(
    path: Path,
    cases: Mapping[str, CaseResult],
    targets: Sequence[Target],
    labels: Mapping[str, Mapping[str, str]],
) -> None:
    """`cases` are keyed by patient id, and `labels` by column and then by the normalised id."""
    columns = list_patient_columns(targets, labels)

    def format_row(patient_id: str, case: CaseResult) -> list[Cell]:
        row = format_patient_row(patient_id, case, targets)
        row |= {name: values.get(normalise_key(patient_id)) for name, values in labels.items()}
        return [row.get(name) for name in columns]

    write_table(path, columns, map(format_row, cases, cases.values()))


def format_patient_row(
    patient_id: str, case: CaseResult, targets: Sequence[Target]
) -> dict[str, Cell]:
    slides, calls = case.pooled_slides, case.calls if case.status == "scored" else {}
    cells: list[Cell] = [patient_id, case.status, case.reason, len(slides)]
    cells.append(sum(slide.tiles or 0 for slide in slides))
    cells += _iterate_score_cells(targets, case.probabilities, calls)
    row = dict(zip([*PATIENT_COLUMNS, *_list_score_columns(targets)], cells, strict=True))
    return row | _format_audit_cells(slides, case.reason_codes) | _format_origin_cells(case.slides)


def _list_audit_columns(targets: Sequence[Target]) -> list[str]:
    return [*_AUDIT_COLUMNS, *(f"{target.name}_threshold" for target in targets)]


def _format_audit_cells(
    slides: Sequence[SlideResult], codes: Sequence[ReasonCode]
) -> dict[str, Cell]:
    rules = [rule for slide in slides for rule in slide.rules.values()]
    groups = {
        "threshold_site": [rule.site for rule in rules],
        "threshold_scanner": [rule.scanner for rule in rules],
        "scanner_model": [slide.scanner_model for slide in slides],
        "reason_codes": codes,
    }
    # The last slide's rules are those that `decide_case` applies.
    thresholds = {f"{t}_threshold": r.threshold for s in slides for t, r in s.rules.items()}
    return {**{name: _join_distinct(group) for name, group in groups.items()}, **thresholds}


def _format_origin_cells(slides: Sequence[SlideResult]) -> dict[str, Cell]:
    provenances = [slide.typed_provenance for slide in slides]
    scored_at = max((item.scored_at for item in provenances if item.scored_at), default=None)
    return {
        "scored_at": scored_at.isoformat() if scored_at else None,
        "bundle": _join_distinct(item.bundle_digest for item in provenances),
    }


def _join_distinct(values: Iterable[str | None]) -> str:
    return CELL_SEPARATOR.join(dict.fromkeys(filter(None, values)))


def _list_score_columns(targets: Sequence[Target]) -> list[str]:
    return [name for target in targets for name in (*target.columns, target.call_column)]


def _iterate_score_cells(
    targets: Sequence[Target], probabilities: Mapping[str, float], calls: Mapping[str, str]
) -> Iterator[Cell]:
    for target in targets:
        yield from (probabilities.get(column) for column in target.columns)
        yield calls.get(target.name)


def _write_columns(path: Path, columns: _Columns) -> None:
    write_table(path, list(columns), zip(*columns.values(), strict=True))


def _get_position_columns(layout: TileLayout) -> _Columns:
    columns: _Columns = {}
    for unit, origins in (("px", layout.origins_px), ("um", layout.origins_um)):
        if origins is not None:
            columns[f"x_{unit}"], columns[f"y_{unit}"] = origins.T.tolist()
    return columns if layout.files is None else columns | {"file": layout.files}


def _format_tile_columns(result: SlideResult) -> _Columns:
    assert result.features
    arrays = {} if result.tumour is None else {"tumour": result.tumour}
    for target, scores in result.tile_scores.items():
        arrays |= {f"{target}_attention": scores.attention, f"{target}_score": scores.probability}
    return {
        "tile": range(len(result.features.values)),
        **_get_position_columns(result.features.layout),
        **{name: [f"{value:.6g}" for value in array.tolist()] for name, array in arrays.items()},
    }
