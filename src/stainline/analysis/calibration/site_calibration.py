"""The `calibrate` command: derive a site threshold, and write a copy of the bundle with it."""

import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from stainline.analysis.calibration import checks
from stainline.analysis.calibration import threshold_rule as rules
from stainline.analysis.calibration.cohort import CalibrationCohort, load_calibration_cohort
from stainline.analysis.calibration.groups import ScannerGroup, choose_groups, format_scanner_models
from stainline.analysis.datasets.reader import ScoreQuery
from stainline.analysis.datasets.rows import collect_identifiers
from stainline.analysis.datasets.sample import ExcludedRow
from stainline.analysis.stats.intervals import Interval, compute_proportion_interval
from stainline.engine.bundle import calibration as records
from stainline.engine.bundle.loader import MANIFEST_FILE, Bundle
from stainline.engine.bundle.manifest import Manifest, Target
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.common.storage import compute_sha256, write_directory_atomically, write_json

FORMAT = 1

type DocumentRenderers = Mapping[str, Callable[[Manifest], str]]
"""By file name: a function that renders that file from the manifest."""


@dataclass(frozen=True)
class CalibrationResult:
    bundle: str
    target: str
    threshold: float
    threshold_source: str
    earlier_threshold: float | None
    unit: records.CalibrationUnit
    n: int
    k: int
    sensitivity: float
    confidence: float
    true_sensitivity: Interval
    """The median and the central 95%."""
    negatives: int
    specificity: Interval
    redraw: rules.ResamplingSummary | None
    scanner_models: tuple[str, ...]
    """The models to which the threshold applies. "" is any input without scanner metadata."""
    used: list[str]
    left_out: list[ExcludedRow]
    notes: list[str]
    format: int = FORMAT


def calibrate_bundle(
    bundle_path: Path,
    paths: Sequence[Path],
    query: ScoreQuery,
    documents: DocumentRenderers,
    *,
    output_directory: Path,
    site: str,
    scanner: str,
    rule: rules.CalibrationRule,
    target_name: str | None,
    positive_count: int | None,
    seed: int,
    trust_scores: bool,
    **assumptions: bool,
) -> CalibrationResult:
    """`assumptions` are the boolean options of `load_calibration_cohort`."""
    bundle = Bundle.from_directory(bundle_path)
    is_in_bundle = output_directory.resolve().is_relative_to(bundle_path.resolve())
    if is_in_bundle or (output_directory.exists() and any(output_directory.iterdir())):
        raise StainlineError(
            f"{output_directory} is not empty, or is inside {bundle_path}; give -o a new directory"
        )
    target = records.select_target(bundle, target_name)
    query = query.apply_target(target)
    cohort = load_calibration_cohort(paths, query, **assumptions)
    is_verified = checks.verify_scores(bundle, cohort, query.score, trust_scores=trust_scores)
    checks.reject_training_patients(bundle, target, cohort)
    checks.require_matching_labels(target, query, cohort.sample)
    groups = choose_groups(
        cohort,
        query,
        bundle.manifest,
        rule,
        scanner=scanner,
        positive_count=positive_count,
        seed=seed,
    )
    checks.require_higher_scores(target, query, cohort.sample)
    # The lowest of the scanner models' thresholds preserves the confidence of each.
    lowest = min(groups, key=lambda group: group.lower_bound)
    if len(groups) > 1:
        cohort.sample.notes.append(
            "Each scanner model was calibrated on its own positives. The threshold is the lowest, "
            f"that of {format_scanner_models([lowest.scanner_model])}; the figures describe that "
            "model."
        )
    n, k, salt = len(lowest.cases), lowest.k, secrets.token_hex(16)
    threshold = max(lowest.lower_bound - cohort.compute_rounding_error(lowest.table_score), 0.0)
    confidence = min(
        float(rules.compute_confidence(len(g.cases), g.k, rule.sensitivity)) for g in groups
    )
    used_cases = [case for group in groups for case in group.cases]
    identifiers = collect_identifiers(case.rows[0] for case in used_cases)
    record = records.CalibrationRecord(
        format=records.FORMAT,
        site=site,
        scanner=scanner,
        unit=cohort.unit,
        n=n,
        k=k,
        threshold=threshold,
        sensitivity=rule.sensitivity,
        confidence=confidence,
        scores_verified=is_verified,
        tumour_only=cohort.has_reason_code(ReasonCode.TUMOUR_ONLY),
        knows_patients=cohort.has_patient_ids,
        scanner_models=tuple(group.scanner_model for group in groups),
        salt=salt,
        fingerprints=frozenset(records.compute_fingerprint(name, salt) for name in identifiers),
    )
    truth, scores = lowest.sample.truth_and_scores
    negatives = scores[~truth]
    resampling = rule.resample_cohort(scores[truth], negatives, n, seed)
    ruled_out_count = int((negatives < threshold).sum())
    _write_calibrated_bundle(bundle, target, record, output_directory, documents)
    return CalibrationResult(
        *(str(output_directory), target.name, threshold, record.source, target.threshold),
        *(cohort.unit, n, k, rule.sensitivity, confidence),
        true_sensitivity=rules.compute_sensitivity_interval(n, k),
        negatives=len(negatives),
        specificity=compute_proportion_interval(ruled_out_count, len(negatives) - ruled_out_count),
        redraw=resampling,
        scanner_models=record.scanner_models,
        used=[case.name for case in used_cases],
        left_out=cohort.sample.exclusions,
        notes=[*cohort.sample.notes, *_generate_notes(record, cohort, lowest, resampling)],
    )


def _write_calibrated_bundle(
    bundle: Bundle,
    target: Target,
    record: records.CalibrationRecord,
    path: Path,
    documents: DocumentRenderers,
) -> None:
    original, record_name = bundle.manifest, records.get_calibration_filename(bundle, target)
    calibrated = structs.replace(target, threshold=record.threshold, threshold_source=record.source)
    provenance = {
        records.ANCESTORS_KEY: " ".join(records.get_lineage(bundle)),
        f"{target.name} scanner models": format_scanner_models(record.scanner_models),
    }
    with write_directory_atomically(path, marker=MANIFEST_FILE, patterns=()) as directory:
        for name in original.files:
            shutil.copyfile(bundle.path / name, directory / name)
        write_json(directory / record_name, record)
        manifest = structs.replace(
            original,
            targets=tuple(calibrated if other is target else other for other in original.targets),
            files=original.files | {record_name: compute_sha256(directory / record_name)},
            provenance=original.provenance | provenance,
        )
        write_json(directory / MANIFEST_FILE, manifest)
        for name, render_document in documents.items():
            (directory / name).write_text(render_document(manifest), encoding="utf-8")
        Bundle.from_directory(directory)  # Verify the copy before it is renamed to `path`.


def _generate_notes(
    record: records.CalibrationRecord,
    cohort: CalibrationCohort,
    group: ScannerGroup,
    resampling: rules.ResamplingSummary | None,
) -> Iterator[str]:
    score = group.table_score
    if record.unit == "patients":
        yield (
            "The confidence is for patients. Score with --slide-table, so that a patient's slides "
            "get one call."
        )
    if group.lower_bound < score:
        yield (
            f"The scores are not float32, so the threshold is {score - group.lower_bound:.2g} "
            "lower, by their precision error. Scores from --precision fp32 need no such margin."
        )
    if record.confidence < rules.DEFAULT_CONFIDENCE:
        yield (
            f"With this rule and sample size, {1 - record.confidence:.0%} of sites have less than "
            f"{record.sensitivity * 100:g}% sensitivity."
        )
    if cohort.compute_rounding_error(score) > 1e-9:
        yield (
            f"The table's scores are rounded, so the threshold is {score:g} minus the largest "
            "possible rounding error."
        )
    if cohort.has_reason_code(ReasonCode.QC_OFF):
        yield "QC was off, so slides that would get no call have helped set the threshold."
    if not record.threshold:
        yield "The threshold is 0, so this bundle rules nobody out."
    if not resampling:
        minimum = rules.MSINTUIT_POSITIVE_COUNT + rules.MIN_TEST_POSITIVE_COUNT
        yield f"The redraw needs at least {minimum} positives."
