"""A score table's rows, and the results that `score` stored in `details` beside the table."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from stainline.engine.bundle.loader import Bundle
from stainline.engine.bundle.manifest import Target
from stainline.engine.common.arrays import Floats
from stainline.engine.common.columns import FILENAME_COLUMN
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.provenance import Provenance
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.common.tables import is_missing, normalise_key, parse_number, read_table
from stainline.engine.results.reader import parse_row_codes, read_result_record
from stainline.engine.results.result import SlideResult

SLIDES_FILENAME = "slides.csv"
SCORE_DECIMALS = 10
"""The score of a patient with one slide equals that slide's to about this many decimals."""


type Cells = Mapping[str, str]


@dataclass(frozen=True)
class ScoredSlide:
    name: str
    directory: Path
    result: SlideResult
    provenance: Provenance

    @property
    def content_digest(self) -> str:
        return self.provenance.content_digest or ""

    def get_score(self, column: str) -> float:
        """Return -1, which equals no probability, if the result lacks `column`."""
        return self.result.probabilities.get(column, -1)

    def read_tile_columns(
        self, required: Sequence[str], optional: Sequence[str] = ()
    ) -> dict[str, Floats]:
        """Read columns of `tiles.csv`. An empty cell is NaN."""
        path = self.directory / "tiles.csv"
        if not (rows := read_table(path, ["tile", *required], optional=optional)):
            raise StainlineError(f"{path} lists no tiles; score the slide again")
        return {c: np.array([parse_score(row[c], c, str(path)) for row in rows]) for c in rows[0]}


@dataclass(frozen=True, order=True)
class ScoreTable:
    """A table's path. Its stored results are read when they are first needed."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def load_slide(self, name: str) -> ScoredSlide | None:
        """Return None unless `details` has a `scored` result for the slide `name`."""
        path = self.path.parent / "details" / Path(name).name / "result.json"
        if not (name and path.is_file()):
            return None
        result = read_result_record(path).result
        if result.status != "scored":
            return None
        return ScoredSlide(name, path.parent, result, result.typed_provenance)

    @cached_property
    def slides(self) -> list[ScoredSlide]:
        return list(self.iterate_slides())

    def iterate_slides(self) -> Iterator[ScoredSlide]:
        """Yield the slides of the last run only; `details` may also hold those of earlier runs."""
        slides_table = self.path.with_name(SLIDES_FILENAME)
        if slides_table.is_file() and self.path.with_name("details").is_dir():
            rows = read_table(slides_table, ["slide"])
            yield from filter(None, (self.load_slide(row["slide"]) for row in rows))

    @cached_property
    def slides_by_patient(self) -> dict[str | float, list[ScoredSlide]]:
        """By normalised patient id. A format-1 result has none, so its scores are its keys."""
        index: dict[str | float, list[ScoredSlide]] = {}
        for slide in self.slides:
            scores = {round(p, SCORE_DECIMALS) for p in slide.result.probabilities.values()}
            for key in (
                [normalise_key(slide.result.patient_id)] if slide.result.patient_id else scores
            ):
                index.setdefault(key, []).append(slide)
        return index


@dataclass(frozen=True)
class ScoreRow:
    table: ScoreTable
    line_number: int
    patient: str | None
    """None if the table has no ids."""
    cells: Cells
    score: float = math.nan
    exclusion_reason: str = ""
    """Empty if the score is usable."""
    clinical_cells: Sequence[tuple[Path, Cells]] = ()
    """The patient's rows in the clinical tables."""

    @property
    def name(self) -> str:
        return self.patient or f"row {self.line_number}"

    @property
    def key(self) -> str:
        return normalise_key(self.name)

    @property
    def location(self) -> str:
        return f"{self.table}, row {self.line_number}"

    @property
    def all_cells(self) -> list[tuple[Path, Cells]]:
        return [(self.table.path, self.cells), *self.clinical_cells]

    @property
    def fold(self) -> str:
        return self.cells.get("fold", "")

    @property
    def slide(self) -> str:
        """Empty in a table by patient."""
        return self.cells.get(FILENAME_COLUMN.key, "")

    @cached_property
    def stored_slide(self) -> ScoredSlide | None:
        return self.table.load_slide(self.slide)

    def find_stored_slides(self) -> list[ScoredSlide]:
        """Return the row's slide, or its patient's slides (in format 1, only a single slide)."""
        if self.slide:
            return [self.stored_slide] if self.stored_slide else []
        index = self.table.slides_by_patient
        return index.get(self.key) or index.get(round(self.score, SCORE_DECIMALS), [])


def parse_score(cell: str, column: str, location: str) -> float:
    """Return NaN for a missing or infinite value. Other text raises: the column may be wrong."""
    try:
        value = math.nan if is_missing(cell) else parse_number(cell)
    except ValueError:
        raise StainlineError(
            f"{location}: {column} is {cell[:60]!r}, which is not a number; correct the cell, or "
            "empty it"
        ) from None
    return value if math.isfinite(value) else math.nan


def find_targets(bundles: Iterable[Bundle | None], column: str) -> Iterator[tuple[Bundle, Target]]:
    """Yield each target that has `column` as a probability column or as its call column."""
    for bundle in filter(None, bundles):
        for target in bundle.manifest.targets:
            if normalise_key(column) in map(normalise_key, (*target.columns, target.call_column)):
                yield bundle, target


def get_bundle_paths(rows: Iterable[ScoreRow]) -> dict[str | None, Path | None]:
    """Return, by digest, the recorded path of each bundle that scored the tables of `rows`."""
    slides = (slide for table in sorted({row.table for row in rows}) for slide in table.slides)
    return {slide.provenance.bundle_digest: slide.provenance.bundle_path for slide in slides}


def collect_identifiers(rows: Iterable[ScoreRow]) -> set[str]:
    """Return the patient ids, slide names and content digests that a calibration record hashes."""
    identifiers = set()
    for row in rows:
        digest = row.stored_slide.content_digest if row.stored_slide else ""
        identifiers |= {row.patient or "", row.slide, digest}
    return identifiers - {""}


def has_reason_code(code: ReasonCode, rows: Iterable[ScoreRow]) -> bool:
    return any(code in parse_row_codes(row.cells) for row in rows)


def build_scoring_notes(groups: Sequence[Sequence[ScoreRow]], unit: str) -> list[str]:
    """Return notes on the scoring options. Each group is the rows of one patient or slide."""
    notes = []
    if count := sum(has_reason_code(ReasonCode.QC_OFF, rows) for rows in groups):
        notes.append(
            f"QC was off for {count} of {len(groups)} {unit}, so slides that would get no call may "
            "have one here."
        )
    if count := sum(has_reason_code(ReasonCode.TRIAGE_ESTIMATE, rows) for rows in groups):
        notes.append(
            f"{count} of {len(groups)} scores were estimated by triage: use their calls, not their "
            "values."
        )
    if len({has_reason_code(ReasonCode.TUMOUR_ONLY, [row]) for rows in groups for row in rows}) > 1:
        notes.append("Only some of the scores were made with --tumour-only.")
    return notes
