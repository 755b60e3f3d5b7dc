"""Checks that a cohort may calibrate a target: its scores, its patients and its labels."""

import re

import numpy as np

from stainline.analysis.calibration.cohort import CalibrationCohort
from stainline.analysis.datasets.reader import ScoreQuery
from stainline.analysis.datasets.rows import ScoredSlide
from stainline.analysis.datasets.sample import PatientSample
from stainline.analysis.datasets.training_overlap import find_training_patients, format_names
from stainline.analysis.datasets.training_patients import load_training_patients
from stainline.analysis.stats.intervals import bootstrap_areas
from stainline.engine.bundle.calibration import get_lineage
from stainline.engine.bundle.loader import Bundle
from stainline.engine.bundle.manifest import Target
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import normalise_key, normalise_label
from stainline.engine.inputs.label_polarity import detect_label_inversion

_SCORE_TOLERANCE = 1e-9
_BIOMARKER_PATTERNS = (r"ms[is]|mmr", "braf", "kras", "nras")
_MIN_NEGATIVE_COUNT = 10
"""With fewer, even a good model's AUROC interval includes 0.5."""


def verify_scores(
    bundle: Bundle, cohort: CalibrationCohort, column: str, *, trust_scores: bool
) -> bool:
    """Check the rows against their stored results, and return whether every row has those."""
    tables = sorted({row.table for row in cohort.rows if not row.slide})
    table_scores = {table: [slide.get_score(column) for slide in table.slides] for table in tables}
    slides = [slide for table in tables for slide in table.slides]
    slides += [row.stored_slide for row in cohort.rows if row.stored_slide]
    lineage = get_lineage(bundle)
    for slide in slides:
        if slide.provenance.bundle_digest not in lineage:
            raise StainlineError(
                f"{slide.directory} was scored with another bundle than {bundle.path}; "
                "score the slides with this one"
            )
    unverified = []
    for row in cohort.rows:
        if row.stored_slide:
            stored_scores = [row.stored_slide.get_score(column)]
        elif not (table_scores.get(row.table) and "slides" in row.cells):
            unverified.append(row)
            continue
        elif row.cells["slides"] == "1":
            stored_scores = table_scores[row.table]
        else:  # The pooled score of several slides equals no stored score.
            continue
        tolerance = cohort.compute_rounding_error(row.score) + _SCORE_TOLERANCE
        if np.abs(np.subtract(stored_scores, row.score)).min() > tolerance:
            raise StainlineError(
                f"{row.location}: {column} is not what the details beside it record; run "
                "`score` again"
            )
    by_digest: dict[str, ScoredSlide] = {}
    for slide in slides:
        first = by_digest.setdefault(slide.content_digest, slide)
        if slide.content_digest and first is not slide:
            raise StainlineError(f"{first.directory} and {slide.directory} are one slide; keep one")
    if unverified and not trust_scores:
        raise StainlineError(
            f"{unverified[0].table} has no details for {unverified[0].name} beside it, so nothing "
            f"shows that {bundle.path} made its scores; give the whole output directory of "
            "`score`, or skip this check with --trust-scores"
        )
    return not unverified


def reject_training_patients(bundle: Bundle, target: Target, cohort: CalibrationCohort) -> None:
    if not (record := load_training_patients(bundle, target)):
        cohort.sample.notes.append(
            f"{bundle.path} has no record of its training patients, so they were not looked for. "
            "If its heads are from `train`, export the run again and calibrate that bundle."
        )
    elif names := find_training_patients([record], cohort.sample.rows_by_name):
        raise StainlineError(
            f"{cohort.source}: the {target.name} heads were trained on {len(names)} of these "
            f"{cohort.unit}, by id or by content, and their scores would set the threshold too "
            f"high: {format_names(names)}. Calibrate without them; if other patients only share "
            "their ids, give those a prefix"
        )


def require_matching_labels(target: Target, query: ScoreQuery, sample: PatientSample) -> None:
    if cause := detect_label_inversion(target.biomarker, target.classes, target.positive):
        raise StainlineError(
            f"the {target.name} heads must never rule out, since {cause}; train them again with "
            "--positive as the class that must not be missed"
        )
    cause = detect_label_inversion(query.truth, sample.class_counts, query.positive)
    other_classes = {*map(normalise_label, target.classes)} - {normalise_label(target.positive)}
    if normalise_label(query.positive) in other_classes:
        cause = f"{query.positive} is another of their classes"
    expected = _find_biomarkers(f"{target.name} {target.positive}")
    actual = _find_biomarkers(f"{query.truth} {query.positive}")
    if expected and actual and expected.isdisjoint(actual):
        cause = f"{query.truth} = {query.positive} is another biomarker"
    if cause:
        raise StainlineError(
            f"the {target.name} heads screen for {target.positive}, and {cause}; give --truth and "
            f"--positive that mean {target.positive}, or rename the classes with --map"
        )


def require_higher_scores(target: Target, query: ScoreQuery, sample: PatientSample) -> None:
    """Detect inverted or unrelated labels by the AUROC, if `sample` has negatives."""
    truth, scores = sample.truth_and_scores
    negative_count = int((~truth).sum())
    if target.threshold is None and negative_count < _MIN_NEGATIVE_COUNT:
        raise StainlineError(
            f"the {target.name} heads have no threshold, so nothing shows yet that they beat "
            f"chance; that needs {_MIN_NEGATIVE_COUNT} scored negatives, and there are "
            f"{negative_count}"
        )
    if not negative_count:
        return
    auroc = bootstrap_areas(truth, scores, draw_count=1000).auroc
    if auroc.low <= 0.5 if negative_count >= _MIN_NEGATIVE_COUNT else auroc.value < 0.5:
        raise StainlineError(
            f"{query.score} is not clearly higher for {query.truth} = {query.positive} than for "
            f"the {negative_count} others: AUROC {auroc.value:.2f} ({auroc.low:.2f} to "
            f"{auroc.high:.2f}). Check --truth and --positive; if they are correct, this model "
            "cannot screen at this site"
        )


def _find_biomarkers(text: str) -> set[str]:
    return {pattern for pattern in _BIOMARKER_PATTERNS if re.search(pattern, normalise_key(text))}
