"""Detection of the inputs of a batch that are copies of one slide."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from stainline.engine.bundle.manifest import Target
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.inputs.cohort import Patient
from stainline.engine.results.result import SlideResult
from stainline.engine.scoring.job import JobOutcome

log = logging.getLogger(__name__)


def find_patient_conflicts(
    outcomes: Sequence[JobOutcome], patients: Sequence[Patient], targets: Sequence[Target]
) -> dict[int, SlideResult]:
    """Return, by index, a result without a call for each slide that several patients share.

    Other duplicates only log a warning.
    """
    owners = {index: patient.id for patient in patients for index in patient.slide_indices}
    conflicts = {}
    uses_tiles = any(target.model != "clinical-only" for target in targets)
    for group in _group_duplicates(outcomes, uses_tiles):
        names = [outcomes[index].result.slide for index in group]
        names_by_patient = {
            owners[i]: name for i, name in zip(group, names, strict=True) if i in owners
        }
        if len(names_by_patient) < 2:
            log.warning("These inputs are copies of one slide: %s", ", ".join(names))
            continue
        assignments = " and ".join(
            f"as {name} for {patient_id}" for patient_id, name in list(names_by_patient.items())[:2]
        )
        log.warning("No call, because several patients have the same slide: %s", ", ".join(names))
        cause = f"one slide is given {assignments}"
        for index in group:
            if (result := outcomes[index].result).bags and not result.is_excluded:
                conflicts[index] = result.mark_not_assessable(
                    ReasonCode.PATIENT_CONFLICT, cause, "find out whose it is, and score again"
                )
    return conflicts


def _group_duplicates(outcomes: Sequence[JobOutcome], uses_tiles: bool) -> list[tuple[int, ...]]:
    """Copies have the same bytes. Their feature files differ, but give identical logits."""
    groups: dict[str | bytes, list[int]] = defaultdict(list)
    for index, outcome in enumerate(outcomes):
        if outcome.bytes_digest:
            groups[outcome.bytes_digest].append(index)
        if outcome.result.bags and uses_tiles:
            groups[msgspec.json.encode(outcome.result.bags)].append(index)
    duplicates = dict.fromkeys(tuple(group) for group in groups.values() if len(group) > 1)
    return [group for group in duplicates if any(outcomes[index].result.bags for index in group)]
