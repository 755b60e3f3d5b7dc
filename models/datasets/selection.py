"""Selecting a run's patients from a lab's tables, with the reason for each exclusion."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from stainline.analysis.datasets.content_digests import read_feature_digests
from stainline.analysis.datasets.negatives import require_known_negatives
from stainline.analysis.datasets.sample import count_classes
from stainline.analysis.datasets.training_patients import Key
from stainline.engine.common.arrays import Ints
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.storage import compute_content_digests
from stainline.engine.common.tables import normalise_key, normalise_label
from stainline.engine.inputs.cohort import (
    attach_resolutions,
    is_same_value,
    read_clinical_values,
    read_labels,
    read_patient_ids,
    read_patients,
)
from stainline.engine.inputs.discovery import Source, find_sources
from stainline.engine.inputs.exclusions import ExclusionLog
from stainline.models.datasets.settings import CohortConfig

Digests = dict[Source, tuple[str, str]]
"""The `compute_content_digests` of each readable source."""


@dataclass(frozen=True)
class TrainingCase:
    patient: str
    sources: list[Source]
    label: str
    site: str
    clinical_values: dict[str, str]


def select_cases(
    cohort: CohortConfig,
    target: str,
    exclusions: ExclusionLog,
    clinical_columns: Sequence[str],
    site_column: str | None = None,
    *,
    uses_tiles: bool,
) -> list[TrainingCase]:
    table, mapping = cohort.clini_table, cohort.table_mapping
    if normalise_key(target) in map(normalise_key, clinical_columns):
        raise StainlineError(f"{target} is the target, so it cannot be a clinical input too")
    sources = attach_resolutions(cohort.slide_table, _find_inputs(cohort, uses_tiles), mapping)
    labels = read_labels(table, [target, *cohort.where], mapping, required=True)
    cells = read_clinical_values(table, [*clinical_columns, *filter(None, [site_column])], mapping)
    patients = read_patients(cohort.slide_table, sources, mapping, exclusions)
    clinical_ids = read_patient_ids(table, mapping)
    for key in sorted(clinical_ids.keys() - read_patient_ids(cohort.slide_table, mapping).keys()):
        exclusions.add_entry("patient", clinical_ids[key], "not in the slide table")

    def find_exclusion_reason(key: str) -> str:
        if key not in clinical_ids:
            return "not in the clinical table"
        if key not in labels[target]:
            return f"no label for {target}"
        for column, value in cohort.where.items():
            if not is_same_value(labels[column].get(key, ""), value):
                return f"{column} is not {value}"
        return f"no {site_column}" if site_column and not cells[site_column][key] else ""

    cases = []
    for patient in patients:
        key = normalise_key(patient.id)
        if reason := find_exclusion_reason(key):
            exclusions.add_entry("patient", patient.id, reason)
            continue
        slides = [sources[index] for index in patient.slide_indices]
        values = {name: cells[name][key] for name in clinical_columns}
        site = normalise_key(cells[site_column][key]) if site_column else ""
        cases.append(TrainingCase(patient.id, slides, labels[target][key], site, values))
    if not cases:
        exclusions.log_warnings()
        raise StainlineError(f"no patient with a slide has a {target} label in {table}")
    return cases


def require_known_labels(
    cases: Sequence[TrainingCase], target: str, positive: str, cohort: CohortConfig
) -> None:
    """Raise if a label would count as negative without being a known or declared negative."""
    class_counts = count_classes(case.label for case in cases)
    source = f"{cohort.clini_table}: {target}"
    require_known_negatives(class_counts, positive, cohort.negatives, source)


def encode_labels(cases: Sequence[TrainingCase], classes: Sequence[str]) -> Ints:
    codes = {normalise_label(name): code for code, name in enumerate(classes)}
    for case in cases:
        if normalise_label(case.label) not in codes:
            raise StainlineError(
                f"{case.patient} has the label {case.label}, and the model knows only "
                f"{', '.join(classes)}; use --map to convert it to one of these"
            )
    return np.array([codes[normalise_label(case.label)] for case in cases], np.int64)


def hash_sources(cases: Sequence[TrainingCase]) -> Digests:
    digests = {}
    for source in (source for case in cases for source in case.sources):
        with suppress(OSError):  # `load_bags` excludes the source and records the cause.
            digests[source] = compute_content_digests(source.files)
    return digests


def fingerprint_cases(cases: Sequence[TrainingCase], digests: Digests) -> list[object]:
    """Return every property of `cases` that a result depends on. Paths are not included."""
    fingerprints: list[object] = []
    for case in cases:
        sources = [(s.name, s.mpp, s.error, digests.get(s)) for s in case.sources]
        fingerprints.append((case.patient, case.label, case.site, case.clinical_values, sources))
    return fingerprints


def iterate_case_keys(case: TrainingCase, digests: Digests) -> Iterator[Key]:
    """Yield the keys by which `TrainingPatients` recognises the patient or an input."""
    yield "patient", case.patient
    for source in case.sources:
        if source.files and source in digests:
            yield from (("content", digest) for digest in digests[source])
        if source.kind == "features":
            yield from (("content", digest) for digest in read_feature_digests(source.path))


def _find_inputs(cohort: CohortConfig, uses_tiles: bool) -> list[Source]:
    sources = [s for s in find_sources([cohort.inputs]) if (s.kind != "features") == uses_tiles]
    if not any(source.files for source in sources):
        expected = "feature files (.h5); create them with `stainline extract`"
        if uses_tiles:
            expected = "slides or tile directories, and this model learns from pixels"
        raise StainlineError(f"{cohort.inputs} holds no {expected}")
    return sources
