"""External validation: each of a run's models, and their ensemble, on another cohort."""

import logging
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from stainline.analysis.datasets.training_overlap import format_names
from stainline.analysis.stats.metrics import CurveAreas, compute_areas
from stainline.engine.common import storage
from stainline.engine.common.arrays import Floats
from stainline.engine.common.choices import Stain
from stainline.engine.common.errors import StainlineError
from stainline.engine.inputs.discovery import Source
from stainline.engine.inputs.exclusions import EXCLUSIONS_FILE, ExclusionLog
from stainline.models.datasets import selection
from stainline.models.datasets.bags import (
    BagReader,
    BagStore,
    FeatureReader,
    create_tile_reader,
    load_bags,
)
from stainline.models.datasets.covariates import encode_cases
from stainline.models.datasets.settings import CohortConfig
from stainline.models.heads.ensemble import HEADS_FILE, Ensemble, load_run
from stainline.models.heads.stored_runs import PREDICTIONS_FILE
from stainline.models.training.fitting import ComputeConfig, compute_cache_key
from stainline.models.training.predictions import write_predictions

log = logging.getLogger(__name__)

VALIDATION_FORMAT = 1
VALIDATION_FILE = "validation.json"

_BATCH_SIZE = 64
_OUTPUT_FILE_PATTERNS = (PREDICTIONS_FILE, "fold-[0-9].csv", "fold-[0-9][0-9].csv", EXCLUSIONS_FILE)


class ValidationRecord(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: int
    target: str
    patients: int
    stain: Stain | None
    """None if the model takes no image, or the feature files do not record it."""
    folds: list[CurveAreas[float]]
    ensemble: CurveAreas[float]
    key: str


def validate_run(
    run_directory: Path,
    cohort: CohortConfig,
    output_directory: Path,
    *,
    stain: Stain | None = None,
    device: str = "auto",
) -> ValidationRecord:
    """Require the run's feature space, except that `stain` overrides its stain setting."""
    ensemble, exclusions = load_run(run_directory), ExclusionLog()
    task, names = ensemble.task, [item.name for item in ensemble.task.clinical]
    uses_tiles = bool(ensemble.encoder)
    cases = selection.select_cases(cohort, task.target, exclusions, names, uses_tiles=uses_tiles)
    digests = selection.hash_sources(cases)
    if not (trained_on := ensemble.training_patients):
        raise StainlineError(
            f"{run_directory} has no usable {PREDICTIONS_FILE}, "
            "so its training patients cannot be excluded"
        )
    overlap = [c for c in cases if trained_on.contains_any(selection.iterate_case_keys(c, digests))]
    if overlap:
        raise StainlineError(
            f"{len(overlap)} patients of {cohort.clini_table} are in the training cohort of "
            f"{run_directory} too, by id or by content; remove them for an external test: "
            f"{format_names([case.patient for case in overlap])}"
        )
    # Report errors in the tables before any slide is read.
    negatives = (*cohort.negatives, *(name for name in task.classes if name != task.positive))
    cohort = replace(cohort, negatives=negatives)
    selection.require_known_labels(cases, task.target, task.positive, cohort)
    selection.encode_labels(cases, task.classes)
    encode_cases(task.clinical, cases, cohort.clini_table)
    heads = storage.compute_content_digest([run_directory / HEADS_FILE])
    fingerprints = selection.fingerprint_cases(cases, digests)
    key = compute_cache_key(task, heads, stain, cohort.mpp, exclusions.rows, fingerprints)
    record_path = output_directory / VALIDATION_FILE
    if record_path.exists() and (output_directory / PREDICTIONS_FILE).exists():
        record = storage.read_json(record_path, ValidationRecord, newest_format=VALIDATION_FORMAT)
        if record.key == key:
            log.info("%s already holds this validation", output_directory)
            return record
    compute = ComputeConfig.from_options(device, "fp32")
    output = storage.write_directory_atomically(
        output_directory, marker=VALIDATION_FILE, patterns=_OUTPUT_FILE_PATTERNS
    )
    with output as directory, closing(BagStore(directory)) as bags:
        reader, stain = _create_reader(ensemble, stain, cohort.mpp, compute, directory)
        cases = load_bags(bags, cases, reader, exclusions)
        exclusions.log_warnings()
        exclusions.write_csv(directory)
        labels = selection.encode_labels(cases, task.classes)
        positive = task.classes.index(task.positive)
        if len({*(labels == positive)}) < 2:
            raise StainlineError(
                f"{cohort.clini_table} must have {task.positive} and another class"
            )
        by_case = [
            ensemble.compute_probabilities(bags[index], case.clinical_values)
            for index, case in enumerate(cases)
        ]
        by_fold = np.stack(by_case, axis=1)
        tables = {f"fold-{index}.csv": table for index, table in enumerate(by_fold)}
        tables[PREDICTIONS_FILE] = by_fold.mean(axis=0)
        for name, probabilities in tables.items():
            write_predictions(directory / name, task, cases, labels, probabilities)
        *folds, mean = (compute_areas(labels == positive, t[:, positive]) for t in tables.values())
        record = ValidationRecord(
            VALIDATION_FORMAT, task.target, len(cases), stain, folds, mean, key
        )
        storage.write_json(directory / VALIDATION_FILE, record)
    return record


def _create_reader(
    ensemble: Ensemble,
    stain: Stain | None,
    mpp: float | None,
    compute: ComputeConfig,
    temporary_directory: Path,
) -> tuple[BagReader, Stain | None]:
    """Return a reader that yields features, and the stain setting of those features."""
    space, encoder = ensemble.task.space, ensemble.encoder
    if not ensemble.feature_width:
        return FeatureReader(keep_features=False), None
    # Another tool's features: only the user knows their stain setting.
    if not (space and space.recipe):
        return FeatureReader(space, keep_features=True), stain
    recipe = replace(space.recipe, stain=stain or space.recipe.stain)
    if not encoder:
        return FeatureReader(replace(space, recipe=recipe), keep_features=True), recipe.stain
    read_tiles = create_tile_reader(recipe, encoder.input_px, mpp)
    encoder.to(compute.device)

    def encode_source(source: Source) -> Iterator[Floats]:
        """Buffer the tiles on disk, or they would queue in memory ahead of a slower encoder."""
        with closing(BagStore(temporary_directory)) as tiles:
            tiles.end_bag(tiles.append_rows(read_tiles(source)))
            for start in range(0, tiles.sizes[0], _BATCH_SIZE):
                yield encoder.encode_tiles(tiles[0][start : start + _BATCH_SIZE]).astype(np.float16)

    return encode_source, recipe.stain
