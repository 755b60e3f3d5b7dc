"""The cases and slides in the output directory of `score`, with the names of their pages."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from urllib.parse import quote

from msgspec import structs

from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.common.tables import normalise_cell
from stainline.engine.report import guidance
from stainline.engine.report.case_view import CaseView, SlideView, build_case_view, restore_case
from stainline.engine.report.details import (
    SlideDetails,
    read_batch_details,
    read_details,
)
from stainline.engine.report.guidance import Guidance
from stainline.engine.report.patient_rows import (
    PatientRow,
    matches_case,
    read_patient_rows,
    restore_format_1_case,
)
from stainline.engine.report.source_locator import SourceLocator
from stainline.engine.results.case_index import CaseEntry, read_case_index
from stainline.engine.results.cases import decide_case
from stainline.engine.results.result import SlideResult

log = logging.getLogger(__name__)

INDEX_STEM = "index"

_UNNAMED_SLIDE = "A slide in the slide table"


@dataclass
class BatchSlide:
    stem: str
    result: SlideResult
    """It has no rule-out if its case is incomplete, whatever `directory` stores."""
    directory: Path | None
    is_placeholder: bool
    case: CaseView | None = None
    """None if the result is of format 1, and its patient is therefore unknown."""

    @property
    def view(self) -> SlideView:
        view = SlideView.from_result(self.result, build_page_url(self.stem))
        return replace(view, guidance=guidance.UNUSABLE_RESULT) if self.is_placeholder else view

    def load_details(self) -> SlideDetails:
        if not self.directory:
            return SlideDetails(self.result, is_placeholder=self.is_placeholder)
        return replace(read_details(self.directory), result=self.result)


@dataclass
class Batch:
    """`slides` and `cases` are keyed by the stem of their page's file name."""

    name: str
    slides: dict[str, BatchSlide] = field(default_factory=dict)
    cases: dict[str, CaseView] = field(default_factory=dict)
    fault_count: int = 0
    """The number of slides and patients without a valid stored result."""


def read_batch(score_directory: Path, source_locator: SourceLocator) -> Batch:
    builder = _BatchBuilder(score_directory.resolve().name)
    for details in read_batch_details(score_directory):
        rules = dict(source_locator.get_rules(details.result))
        builder.add_slide(replace(details, result=structs.replace(details.result, rules=rules)))
    results = [slide.result for slide in builder.batch.slides.values()]
    rows = read_patient_rows(score_directory / "patients.csv", results)
    entries = read_case_index(score_directory)
    if entries or any(r.patient_id for r in results) or not rows or "reason_codes" in rows[0]:
        builder.add_cases(entries, rows)
    else:
        builder.add_format_1_cases(rows)
    return builder.batch


def build_page_url(stem: str) -> str:
    return f"./{quote(stem)}.html"


def generate_safe_stems(name: str) -> Iterator[str]:
    """Yield file name stems that are valid on any file system and need no shell quoting."""
    stem = re.sub(r"[^\w.-]|^[.-]", "_", name).encode()[:100].decode(errors="ignore")
    if stem != name or not name:
        stem += "_" + hashlib.sha256(name.encode()).hexdigest()[:8]
    yield stem
    yield from (f"{stem}_{number}" for number in count(2))


class _BatchBuilder:
    """Add every slide first, so that a case's page never takes a slide's file name."""

    def __init__(self, name: str) -> None:
        self.batch = Batch(name)
        self._used_stems = {INDEX_STEM}

    def add_slide(self, details: SlideDetails) -> None:
        stem = self._reserve_stem(details.result.slide)
        slide = BatchSlide(stem, details.result, details.directory, details.is_placeholder)
        self.batch.slides[stem] = slide
        self.batch.fault_count += details.is_placeholder

    def add_cases(self, entries: Sequence[CaseEntry], rows: Sequence[PatientRow]) -> None:
        """Add each patient, and then each slide without a patient as a case of its own."""
        rows_by_id = {normalise_cell(row["PATIENT"]): row for row in rows}
        entries_by_id = {normalise_cell(entry.patient_id): entry for entry in entries}
        owners = {normalise_cell(n): key for key, e in entries_by_id.items() for n in e.slides}
        members = defaultdict(list)
        for slide in self.batch.slides.values():  # A placeholder has no `patient_id`.
            key = normalise_cell(slide.result.patient_id)
            members[key or owners.get(normalise_cell(slide.result.slide))].append(slide)
        single_slides = members.pop(None, [])
        for key in filter(None, dict.fromkeys([*entries_by_id, *rows_by_id, *members])):
            entry = entries_by_id.get(key) or _infer_entry(key, members[key])
            self._add_case(entry, members[key], rows_by_id.get(key))
        for slide in single_slides:
            self._add_case(CaseEntry(slide.result.slide), [slide], None)

    def add_format_1_cases(self, rows: Sequence[PatientRow]) -> None:
        slides = self.batch.slides.values()
        scored = [slide.result for slide in slides if slide.result.status == "scored"]
        has_placeholder = any(slide.is_placeholder for slide in slides)
        for row in rows:
            case, fault = None, None
            if row["status"] != "scored":
                fault = Guidance(f"{row['reason']}.", guidance.SCORE_CASE_ACTION)
            elif has_placeholder and row["slides"] != "1":  # The lost result may be one of them.
                fault = guidance.UNUSABLE_RESULT
            elif not (case := restore_format_1_case(row, scored)):
                fault = self._record_mismatch(row["PATIENT"])
            stem = self._reserve_stem(f"case-{row['PATIENT']}")
            self.batch.cases[stem] = build_case_view(
                row["PATIENT"],
                case or decide_case([]),
                [],
                url=build_page_url(stem),
                batch=self.batch.name,
                fault=fault,
            )

    def _add_case(self, entry: CaseEntry, slides: list[BatchSlide], row: PatientRow | None) -> None:
        present = {normalise_cell(slide.result.slide) for slide in slides}
        lost = [name for name in entry.slides if normalise_cell(name) not in present]
        missing, fault = [*entry.missing_slides, *lost], None
        excluded = [SlideResult.from_exclusion(name, "excluded") for name in entry.excluded_slides]
        results = [*(slide.result for slide in slides), *excluded]
        case = restore_case(results, missing=missing)
        is_explained = lost or any(slide.is_placeholder for slide in slides)
        if row and not is_explained and not matches_case(row, case):
            case, fault = (
                decide_case(results, pending=True),
                self._record_mismatch(entry.patient_id),
            )
        for name in lost:
            log.warning("%s: it has no row in slides.csv; score it again", name)
            self.batch.fault_count += 1
        for slide, result in zip(slides, case.slides, strict=False):
            slide.result = result
        views = [
            *(slide.view for slide in slides),
            *map(SlideView.from_missing, entry.missing_slides),
            *(replace(SlideView.from_missing(n), guidance=guidance.UNUSABLE_RESULT) for n in lost),
            *map(SlideView.from_result, excluded),
        ]
        stem = self._reserve_stem(f"case-{entry.patient_id}")
        view = self.batch.cases[stem] = build_case_view(
            entry.patient_id,
            case,
            views,
            url=build_page_url(stem),
            batch=self.batch.name,
            fault=fault,
        )
        for slide in slides:
            slide.case = view

    def _record_mismatch(self, patient_id: str) -> Guidance:
        message = "%s: its row in patients.csv does not agree with the slides' stored results"
        log.warning(f"{message}; run `score` again", patient_id)
        self.batch.fault_count += 1
        return guidance.TABLE_MISMATCH

    def _reserve_stem(self, name: str) -> str:
        stem = next(s for s in generate_safe_stems(name) if s.casefold() not in self._used_stems)
        self._used_stems.add(stem.casefold())
        return stem


def _infer_entry(patient_id: str, slides: Sequence[BatchSlide]) -> CaseEntry:
    """Without a case index, the results record that a slide is missing, but not its name."""
    codes = {code for slide in slides for code in slide.result.reason_codes}
    is_missing = ReasonCode.CASE_SLIDE_MISSING in codes or not slides
    return CaseEntry(patient_id, missing_slides=[_UNNAMED_SLIDE] * is_missing)
