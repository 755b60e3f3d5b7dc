"""The cases of a batch, each decided when its last slide completes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.inputs.cohort import Patient
from stainline.engine.results.case_index import CaseEntry
from stainline.engine.results.cases import CaseResult, decide_case, select_pooled
from stainline.engine.results.result import SlideResult, escape_surrogates
from stainline.engine.scoring.batch_runner import BatchObserver
from stainline.engine.scoring.case_bags import CaseBagScorer
from stainline.engine.scoring.scorer_info import ScorerInfo


class CaseCollector:
    """Reports a case at once, unless it has a rule-out.

    A rule-out waits for `finish_cases`, because any later input may be a copy of one of its slides
    for another patient, which would withdraw it.
    """

    def __init__(
        self,
        patients: Sequence[Patient],
        directories: Sequence[Path],
        info: ScorerInfo,
        observer: BatchObserver,
    ) -> None:
        """`directories` are the inputs' details, by index."""
        self._directories, self._bag_scorer = directories, CaseBagScorer(info)
        self._patients, self._observer = patients, observer
        self._networks = info.load_slide_networks()
        self._owners = {index: patient for patient in patients for index in patient.slide_indices}
        self._results: dict[int, SlideResult] = {}
        self._cases: dict[str, CaseResult] = {}

    def add_result(self, index: int, result: SlideResult) -> None:
        self._results[index], patient = result, self._owners.get(index)
        if patient and all(other in self._results for other in patient.slide_indices):
            case = self._cases[patient.id] = self._decide_patient(patient)
            if ReasonCode.RULED_OUT not in case.reason_codes:
                self._observer.report_case(patient.id, case)

    def finish_cases(
        self, conflicts: Mapping[int, SlideResult]
    ) -> tuple[list[SlideResult], dict[str, CaseResult]]:
        """Return every input's result with its final calls, and the cases by patient id."""
        self._results |= conflicts
        for result in conflicts.values():
            self._observer.report_conflict(result)
        cases = {}
        for patient in self._patients:
            has_conflict = any(index in conflicts for index in patient.slide_indices)
            case = self._decide_patient(patient) if has_conflict else self._cases[patient.id]
            if has_conflict or ReasonCode.RULED_OUT in case.reason_codes:
                self._observer.report_case(patient.id, case)
            cases[patient.id] = case
            for index, result in zip(patient.slide_indices, case.slides, strict=False):
                self._results[index] = replace(result, patient_id=patient.id)
        return [result for _, result in sorted(self._results.items())], cases

    def close(self) -> None:
        self._bag_scorer.close()

    def _decide_patient(self, patient: Patient) -> CaseResult:
        slides = [self._results[index] for index in patient.slide_indices]
        slides += [SlideResult.from_exclusion(name, "excluded") for name in patient.excluded_slides]
        pooled_indices = [i for i in patient.slide_indices if select_pooled([self._results[i]])]
        bags = self._bag_scorer.pool_stored_slides([self._directories[i] for i in pooled_indices])
        return decide_case(
            slides, networks=self._networks, whole_bags=bags, missing=patient.missing_slides
        )


def make_case_entry(patient: Patient, results: Sequence[SlideResult]) -> CaseEntry:
    return CaseEntry(
        patient.id,
        [results[index].slide for index in patient.slide_indices],
        [*map(escape_surrogates, patient.missing_slides)],
        [*map(escape_surrogates, patient.excluded_slides)],
    )
