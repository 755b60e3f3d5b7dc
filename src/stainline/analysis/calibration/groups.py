"""Grouping the calibration patients by scanner model. Each model needs the full sample size."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from stainline.analysis.calibration.cohort import CalibrationCohort
from stainline.analysis.calibration.threshold_rule import CalibrationRule, select_kth_lowest
from stainline.analysis.datasets.reader import ScoreQuery
from stainline.analysis.datasets.rows import ScoredSlide, ScoreRow
from stainline.analysis.datasets.sample import LabelledCase, PatientSample
from stainline.engine.bundle.manifest import Manifest
from stainline.engine.bundle.score_error import estimate_score_error
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.reason_codes import CELL_SEPARATOR
from stainline.engine.common.tables import normalise_key


@dataclass(frozen=True)
class ScannerGroup:
    scanner_model: str
    sample: PatientSample
    """All of the model's patients."""
    cases: list[LabelledCase]
    """The positives that set the threshold."""
    k: int
    table_score: float
    """The k-th lowest score, as written in the table."""
    lower_bound: float
    """A lower bound of the k-th lowest float32 score, if the table is not rounded."""


def choose_groups(
    cohort: CalibrationCohort,
    query: ScoreQuery,
    manifest: Manifest,
    rule: CalibrationRule,
    *,
    scanner: str,
    positive_count: int | None,
    seed: int,
) -> list[ScannerGroup]:
    """Return a group for each model with enough positives, and add notes to `cohort.sample`."""
    goal = "MSIntuit's rule"
    if rule.confidence is not None:
        goal = f"{rule.confidence * 100:g}% confidence of {rule.sensitivity * 100:g}% sensitivity"
    if positive_count and positive_count < rule.min_positive_count:
        raise StainlineError(
            f"--use {positive_count} is too few: {goal} needs {rule.min_positive_count}"
        )
    required_count, sample = positive_count or rule.min_positive_count, cohort.sample
    keys_by_model = _group_by_scanner_model(sample, scanner)
    errors = {key: _find_score_error(manifest, case.rows[0]) for key, case in sample.cases.items()}
    if None in errors.values():
        sample.notes.append(
            "The table states no precision, so --trust-scores also assumes --precision fp32."
        )
    groups, shortfalls = [], []
    for model, model_keys in sorted(keys_by_model.items(), key=lambda item: item[0] or ""):
        if not (keys := sorted(key for key in model_keys if sample.cases[key].is_positive)):
            continue
        if model is None:
            shortfalls.append(f"{len(keys)} with slides from several scanner models")
        elif len(keys) < required_count:
            shortfalls.append(f"{len(keys)} from {format_scanner_models([model])}")
        else:
            indices = sorted(np.random.default_rng(seed).permutation(len(keys))[:positive_count])
            keys, k = [keys[index] for index in indices], rule.select_rank(len(indices))
            cases = [sample.cases[key] for key in keys]
            scores = np.array([case.score for case in cases])
            # `score` rules out by the float32 score, so subtract each score's precision error.
            lower_bounds = scores - np.array([errors[key] or 0.0 for key in keys])
            kth_values = select_kth_lowest(scores, k), select_kth_lowest(lower_bounds, k)
            groups.append(ScannerGroup(model, sample.select(model_keys), cases, k, *kth_values))
    requirement = (
        f"{'--use' if positive_count else goal} needs {required_count} from one scanner model"
    )
    if not groups:
        classes = ", ".join([f"{c}: {n}" for c, n in sample.class_counts.items()][:20])
        raise StainlineError(
            f"{cohort.source} has {', '.join(shortfalls) or 'none'} among the scored {cohort.unit} "
            f"with {query.truth} = {query.positive} ({classes or 'no labels'}; "
            f"{len(sample.exclusions)} rows left out), and {requirement}; score more"
        )
    if shortfalls:
        sample.notes.append(
            f"These positives were not used, as {requirement}: {', '.join(shortfalls)}. The "
            "threshold applies only to the scanner models listed above."
        )
    return groups


def format_scanner_models(models: Iterable[str]) -> str:
    return "; ".join(model or "inputs without scanner metadata" for model in models)


def _group_by_scanner_model(sample: PatientSample, scanner: str) -> dict[str | None, list[str]]:
    """Return the keys of each model's cases, and under None those with several models."""
    models = {key: _find_scanner_models(case.rows[0]) for key, case in sample.cases.items()}
    if not all(models.values()):
        sample.notes.append(
            f"The table names no scanner model, so --scanner {scanner} is taken as the model. It "
            "must equal the scanner_model that `score` reports, or no slide is ruled out."
        )
    keys_by_model = defaultdict(list)
    for key in sample.cases:
        model, *others = models[key] or {scanner}
        keys_by_model[None if others else model].append(key)
    return keys_by_model


def _find_scanner_models(row: ScoreRow) -> set[str]:
    """Return the models of a row's slides, with "" for an input without scanner metadata.

    The set is empty for a table that has neither details nor a `scanner_model` column.
    """
    if slides := row.find_stored_slides():
        return {slide.result.scanner_model for slide in slides}
    if (cell := row.cells.get("scanner_model")) is not None:
        return {cell} if row.slide else {model.strip() for model in cell.split(CELL_SEPARATOR)}
    models = {slide.result.scanner_model for slide in row.table.slides}
    if len(models) > 1:
        raise StainlineError(
            f"{row.table} does not say which scanner model {row.name} is from, and its slides "
            f"are from {format_scanner_models(sorted(models))}; run `score` again"
        )
    return models


def _find_score_error(manifest: Manifest, row: ScoreRow) -> float | None:
    """Return the error bound of the row's score; None if nothing states its precision."""
    if slides := row.find_stored_slides() or ([] if row.slide else row.table.slides):
        return max(_get_slide_error(manifest, slide) for slide in slides)
    if "precision" not in row.cells:
        return None
    precision, tiles = normalise_key(row.cells["precision"]), row.cells.get("tiles", "")
    tile_count = int(tiles) if tiles.isdecimal() else 1
    return max(
        estimate_score_error(manifest, precision, on_cpu=on_cpu, tile_count=tile_count)
        for on_cpu in (True, False)
    )


def _get_slide_error(manifest: Manifest, slide: ScoredSlide) -> float:
    """A format-1 result has a precision but no `score_error`."""
    result, on_cpu = slide.result, slide.provenance.device == "cpu"
    return result.score_error or estimate_score_error(
        manifest, result.precision, on_cpu=on_cpu, tile_count=result.tiles or 0
    )
