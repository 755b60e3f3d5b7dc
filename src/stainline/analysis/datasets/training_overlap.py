"""Which patients of a score table the model was trained on."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import starmap
from pathlib import Path

from stainline.analysis.datasets.content_digests import get_recorded_digests, read_feature_digests
from stainline.analysis.datasets.rows import ScoreRow, find_targets
from stainline.analysis.datasets.training_patients import (
    RUN_FILE_NAME,
    Key,
    TrainingPatients,
    load_training_patients,
    read_training_patients,
)
from stainline.engine.bundle.loader import Bundle, find_bundle

_MAX_LISTED_COUNT = 10


def find_training_patients(
    records: Sequence[TrainingPatients], patients: Mapping[str, Sequence[ScoreRow]]
) -> list[str]:
    """Return those names of `patients` whose id or input is in one of `records`."""
    return [
        name
        for name, rows in patients.items()
        if any(record.contains_any(_iterate_keys(row)) for record in records for row in rows)
    ]


def check_training_overlap(
    patients: Mapping[str, Sequence[ScoreRow]],
    column: str,
    bundle_path: Path | None = None,
    references: Sequence[Path] = (),
) -> tuple[list[str], list[str]]:
    """Return the training patients among `patients`, and notes for the user.

    `column` is a target's score or call column. The records come from `bundle_path`, else from the
    bundles that made the scores, and from any run directory among `references`.
    """
    # A run's own predictions have a fold, and each is from heads not trained on the patient.
    patients = {name: rows for name, rows in patients.items() if not all(r.fold for r in rows)}
    rows = [row for group in patients.values() for row in group]
    provenances = (slide.provenance for row in rows for slide in row.find_stored_slides())
    origins = {(provenance.bundle_path, provenance.bundle_digest) for provenance in provenances}
    bundles = [Bundle.from_directory(bundle_path)] if bundle_path else starmap(find_bundle, origins)
    records = [
        record
        for bundle, target in find_targets(bundles, column)
        if (record := load_training_patients(bundle, target))
    ]
    run_files = (reference / RUN_FILE_NAME for reference in references)
    records += [read_training_patients(path) for path in run_files if path.is_file()]
    if names := find_training_patients(records, patients):
        return names, [
            f"The model was trained on {len(names)} of these {len(patients)} patients, so the "
            f"figures overstate its performance: {format_names(names)}."
        ]
    if not records and any("status" in row.cells for row in rows):
        return [], [
            "Training patients were not looked for: the bundle that made these scores was not "
            "found, or does not record them. They would overstate the model's performance."
        ]
    return [], []


def format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_COUNT
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(names[:_MAX_LISTED_COUNT]) + suffix


def _iterate_keys(row: ScoreRow) -> Iterator[Key]:
    """Yield the keys that need no file read first."""
    yield "patient", row.patient or ""
    slides = row.find_stored_slides()
    if not slides:  # A name such as 1.svs recurs between sites, so use it only without digests.
        yield "slide", row.slide
    for slide in slides:
        yield "patient", slide.result.patient_id
        yield from (("content", digest) for digest in get_recorded_digests(slide.provenance))
    for path in filter(None, (slide.provenance.input_path for slide in slides)):
        yield from (("content", digest) for digest in read_feature_digests(path))
