"""Reading the per-slide results and tile tables in the output directory of `score`."""

import csv
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from stainline.engine.common.arrays import Floats
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.provenance import Provenance
from stainline.engine.common.tables import normalise_cell, parse_number, read_table
from stainline.engine.inputs.discovery import Source
from stainline.engine.report.geometry import ColumnTable, TileGeometry, Viewport, get_tile_corners
from stainline.engine.results.reader import read_result_record
from stainline.engine.results.result import SlideResult

log = logging.getLogger(__name__)

_OPTIONAL_COLUMNS = ("x_px", "y_px", "x_um", "y_um", "file", "tumour")
_TEXT_COLUMNS = ("file", "kind")
_LABELS_BY_SIGN = {1: "12345", -1: "ABCDE"}


@dataclass(frozen=True)
class TopTile:
    target: str
    sign: int
    """1 if it is ranked by the positive class's score, and -1 if by 1 - score."""
    label: str
    row: int
    attention: float
    """As a multiple of the slide's mean."""
    score: float


@dataclass(frozen=True)
class SlideDetails:
    result: SlideResult
    tiles: ColumnTable = field(default_factory=dict)
    cells: ColumnTable = field(default_factory=dict)
    """Every cell that QC examined, scored or not."""
    is_placeholder: bool = False
    """Whether `result` is a failure that replaces an unreadable stored result."""
    directory: Path | None = None
    """None if `result` was not read from a directory."""

    @property
    def called_targets(self) -> list[str]:
        """Empty unless the slide was scored, because other scores could be mistaken for a call."""
        return list(self.result.calls) if self.result.status == "scored" else []

    @cached_property
    def top_tiles(self) -> list[TopTile]:
        return [top for name in self.called_targets for top in select_top_tiles(self.tiles, name)]

    def get_top_corners_px(self) -> dict[int, tuple[int, int]]:
        """Return the level-0 x and y of the top tiles, by row index in tiles.csv."""
        rows = sorted({top.row for top in self.top_tiles})
        return {row: (int(self.tiles["x_px"][row]), int(self.tiles["y_px"][row])) for row in rows}

    def get_top_boxes_px(self, geometry: TileGeometry) -> dict[int, list[int]]:
        """Like `get_top_corners_px`, with each tile's width and height."""
        size = geometry.tile_size.astype(int).tolist()
        return {row: [*corner, *size] for row, corner in self.get_top_corners_px().items()}

    def infer_geometry(self) -> TileGeometry | None:
        return TileGeometry.from_table(self.tiles or self.cells, self.result.typed_provenance)

    def list_positions(self, geometry: TileGeometry) -> Floats:
        """Return the corners of the scored tiles and of the cells that QC examined."""
        return np.vstack([get_tile_corners(t, geometry.unit) for t in (self.tiles, self.cells)])

    def build_viewport(self) -> Viewport | None:
        """Return None if no tile has a position."""
        if (geometry := self.infer_geometry()) and len(positions := self.list_positions(geometry)):
            return Viewport.from_positions(geometry, positions)
        return None

    def find_top_files(self, source: Source) -> dict[int, Path]:
        """Return the images in `source` of the top tiles, by row index in tiles.csv."""
        if "file" not in self.tiles:
            return {}
        paths = {normalise_cell(path.name): path for path in source.files}
        names = {top.row: normalise_cell(self.tiles["file"][top.row]) for top in self.top_tiles}
        return {row: paths[name] for row, name in names.items() if name in paths}


def compute_relative_attention(tiles: ColumnTable, target: str) -> Floats:
    """Return attention as a multiple of its mean over the bag. Tiles outside the bag have 0."""
    weights = tiles[f"{target}_attention"]
    return weights * np.count_nonzero(weights)


def select_top_tiles(tiles: ColumnTable, target: str) -> list[TopTile]:
    """Return the top five by attention x score, then the top five by attention x (1 - score)."""
    weights, scores = compute_relative_attention(tiles, target), tiles[f"{target}_score"]
    top_tiles = []
    for sign, class_scores in ((1, scores), (-1, 1 - scores)):
        ranking = np.argsort(-weights * class_scores, kind="stable").tolist()
        for label, row in zip(_LABELS_BY_SIGN[sign], ranking, strict=False):
            if weights[row] > 0:
                top_tiles.append(TopTile(target, sign, label, row, weights[row], scores[row]))
    return top_tiles


def read_details(directory: Path) -> SlideDetails:
    try:
        result = read_result_record(directory / "result.json").result
        Provenance.from_mapping(result.provenance)  # Raises ValueError if a value is malformed.
    except ValueError as error:
        raise StainlineError(f"{directory / 'result.json'} is damaged: {error}") from error
    tiles: ColumnTable = {}
    cells: ColumnTable = {}
    if result.bags:
        scores = [f"{target}_{kind}" for target in result.bags for kind in ("attention", "score")]
        tiles = _read_column_table(directory / "tiles.csv", ["tile", *scores])
        tile_count = result.triage.tiles_used if result.triage else result.tiles
        if len(tiles.get("tile", ())) != tile_count:
            raise StainlineError(f"{directory / 'tiles.csv'} should have {tile_count} tiles")
    if result.qc and (directory / "qc.csv").is_file():
        cells = _read_column_table(directory / "qc.csv", ["kind", "scored"])
    return SlideDetails(result, tiles, cells, directory=directory)


def read_batch_details(score_directory: Path) -> Iterator[SlideDetails]:
    """Return the details of each row of slides.csv, ignoring any that earlier runs left."""
    if not (score_directory / "slides.csv").is_file():
        raise StainlineError(
            f"{score_directory} has no slides.csv; "
            "give the output directory of a completed `stainline score`"
        )
    path = score_directory / "slides.csv"
    call_columns = re.findall(r'[^,;\t|"]+_call\b', _read_first_line(path))
    rows = read_table(path, ["slide", "status", "reason"], optional=call_columns)
    directories = defaultdict(list)
    for directory in sorted(score_directory.glob("details/*")):
        directories[normalise_cell(directory.name)].append(directory)
    return (_read_row_details(row, directories[normalise_cell(row["slide"])]) for row in rows)


def _read_row_details(row: dict[str, str], directories: list[Path]) -> SlideDetails:
    name = row["slide"]
    try:
        if not directories:
            raise StainlineError("it has no directory in details/")
        details = read_details(directories.pop(0))
        calls = details.result.calls.items()
        is_same_call = all(row.get(f"{target}_call", call) == call for target, call in calls)
        if details.result.status != row["status"] or not is_same_call:
            raise StainlineError("its result.json and slides.csv do not agree")
    except StainlineError as error:
        if row["status"] == "failed":
            return SlideDetails(SlideResult.from_failure(name, row["reason"]))
        log.warning("%s: %s; score it again", name, error)
        reason = f"its stored result cannot be used: {error}"
        return SlideDetails(SlideResult.from_failure(name, reason), is_placeholder=True)
    return details


def _read_first_line(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.readline()


def _read_column_table(path: Path, required: Sequence[str]) -> ColumnTable:
    try:
        table = _read_unedited_table(path, required) or _read_any_table(path, required)
    except ValueError as error:
        raise StainlineError(f"{path} is damaged: {error}") from error
    for name, values in table.items():
        if name not in _TEXT_COLUMNS and not np.isfinite(values).all():
            raise StainlineError(f"{path} is damaged: a value of {name} is not a finite number")
    return table


def _read_unedited_table(path: Path, required: Sequence[str]) -> ColumnTable | None:
    """Convert whole columns, which is much faster than `read_table`.

    Returns None for a table that a spreadsheet has changed, or that has escaped file names.
    """
    with suppress(OSError, ValueError, csv.Error), path.open(newline="", encoding="utf-8") as file:
        cells = {name: rest for name, *rest in zip(*csv.reader(file), strict=True) if rest}
        if cells.keys() >= {*required} and "file" not in cells:
            names = (name for name in (*required, *_OPTIONAL_COLUMNS) if name in cells)
            return {n: np.array(cells[n], str if n in _TEXT_COLUMNS else float) for n in names}
    return None


def _read_any_table(path: Path, required: Sequence[str]) -> ColumnTable:
    rows = read_table(path, required, optional=_OPTIONAL_COLUMNS)
    return {
        name: np.array([r[name] if name in _TEXT_COLUMNS else parse_number(r[name]) for r in rows])
        for name in (rows[0] if rows else ())
    }
